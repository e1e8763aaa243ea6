"""sycl-dpctl: SYCL queues and USM through dpctl."""

from ggmlops.gates import KernelBackend
from ggmlops.kernels.tasks import Map

from .supports import table

backend = KernelBackend(
    "sycl-dpctl",
    table,
    "ggmlops_sycl_dpctl.device",
    "install ggmlops with its [sycl] extra",
    aliases=("sycl",),
    priority=20,
    fuses=(Map,),
)
supports_op = backend.supports_op
