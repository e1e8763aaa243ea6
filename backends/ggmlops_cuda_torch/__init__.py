"""cuda-torch: torch's memory and streams, Triton kernels, and a CUDA graph for each replay."""

from ggmlops.gates import KernelBackend
from ggmlops.kernels.products import MatMul
from ggmlops.kernels.tasks import Map

from .supports import table
from .waves import WIDEST_WAVE

backend = KernelBackend(
    "cuda-torch",
    table,
    "ggmlops_cuda_torch.device",
    "install ggmlops with its [cuda] extra",
    aliases=("cuda",),
    priority=30,
    fuses=(Map, MatMul),
    side_by_side=WIDEST_WAVE,
)
supports_op = backend.supports_op
