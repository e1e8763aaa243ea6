"""cpu-numba: compiled, threaded, vectorised kernels for every valid node."""

from ggmlops.gates import KernelBackend
from ggmlops.kernels.products import MatMul
from ggmlops.kernels.tasks import Map

from .supports import table

backend = KernelBackend(
    "cpu-numba",
    table,
    "ggmlops_cpu_numba.device",
    "pip install numba",
    aliases=("cpu",),
    fuses=(Map, MatMul),
    fork_safe=True,
)
supports_op = backend.supports_op
