"""sycl-dpctl: SYCL queues and USM through dpctl."""

from ggmlops.codegen.map import Map
from ggmlops.runtime.kernel_table import Fusion, KernelBackend

from .supports import table

backend = KernelBackend(
    "sycl-dpctl",
    table,
    "ggmlops_sycl_dpctl.device",
    "install ggmlops with its [sycl] extra",
    aliases=("sycl",),
    priority=20,
    fusion=Fusion((Map,)),
)
supports_op = backend.supports_op
