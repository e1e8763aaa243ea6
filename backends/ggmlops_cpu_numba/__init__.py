"""cpu-numba: compiled, threaded, vectorised kernels for every valid node."""

from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.runtime.kernel_table import Fusion, KernelBackend

from .supports import table, table_for

backend = KernelBackend(
    "cpu-numba",
    table,
    "ggmlops_cpu_numba.device",
    "pip install numba",
    aliases=("cpu",),
    fusion=Fusion((Map, MatMul)),
    fork_safe=True,
    table_for=table_for,
)
supports_op = backend.supports_op
