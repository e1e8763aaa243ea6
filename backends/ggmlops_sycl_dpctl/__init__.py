"""sycl-dpctl: SYCL queues and USM through dpctl."""

from functools import partial

from ggmlops.codegen.gpu.products import GroupProduct, can_pair
from ggmlops.codegen.map import Map
from ggmlops.codegen.waves import WIDEST_WAVE
from ggmlops.runtime.kernel_table import Fusion, KernelBackend
from ggmlops_clc.supports import within

from .supports import table

backend = KernelBackend(
    "sycl-dpctl",
    table,
    "ggmlops_sycl_dpctl.device",
    "install ggmlops with its [sycl] extra, on Linux for x86-64",
    aliases=("sycl",),
    priority=20,
    fusion=Fusion((Map, GroupProduct), can_pair, WIDEST_WAVE),
    table_for=partial(within, table),
)
supports_op = backend.supports_op
