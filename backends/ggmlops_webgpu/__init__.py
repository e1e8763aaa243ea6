"""webgpu: WGSL through wgpu, on Vulkan, Metal or Direct3D 12."""

from functools import partial

from ggmlops.codegen.gpu.products import can_pair
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.waves import WIDEST_WAVE
from ggmlops.runtime.kernel_table import Fusion, KernelBackend

from .supports import MINIMUMS, table, within

backend = KernelBackend(
    "webgpu",
    within(table, MINIMUMS),
    "ggmlops_webgpu.device",
    "install ggmlops with its [webgpu] extra",
    priority=25,
    fusion=Fusion((Map, MatMul), can_pair, WIDEST_WAVE, most_operands=MINIMUMS.most_buffers),
    table_for=partial(within, table),
)
supports_op = backend.supports_op
