"""cuda-torch: torch's memory and streams, Triton kernels, and a CUDA graph for each replay."""

from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.waves import WIDEST_WAVE
from ggmlops.runtime.backend import Capabilities
from ggmlops.runtime.kernel_table import Fusion, KernelBackend

from .lowering import can_pair
from .supports import table_for

backend = KernelBackend(
    "cuda-torch",
    table_for(Capabilities()),
    "ggmlops_cuda_torch.device",
    "install ggmlops with its [cuda] extra, on Linux",
    aliases=("cuda",),
    priority=30,
    fusion=Fusion((Map, MatMul), can_pair, side_by_side=WIDEST_WAVE),
    table_for=table_for,
)
supports_op = backend.supports_op
