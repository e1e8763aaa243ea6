"""cuda-torch: torch's memory and streams, Triton kernels, and a CUDA graph for each replay."""

from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.runtime.kernel_table import Fusion, KernelBackend

from .lowering import can_pair
from .supports import table
from .waves import WIDEST_WAVE

backend = KernelBackend(
    "cuda-torch",
    table,
    "ggmlops_cuda_torch.device",
    "install ggmlops with its [cuda] extra",
    aliases=("cuda",),
    priority=30,
    fusion=Fusion((Map, MatMul), can_pair, side_by_side=WIDEST_WAVE),
)
supports_op = backend.supports_op
