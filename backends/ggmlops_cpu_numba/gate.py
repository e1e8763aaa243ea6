"""What cpu-numba runs: everything."""

from ggmlops import portable
from ggmlops.gates import KernelTable
from ggmlops.kernels.recurrent import SCAN_MODES, SCAN_OPS
from ggmlops.types import FLOATS

from . import tasks

kernels = KernelTable(portable.kernels)
kernels.add(SCAN_OPS, (*FLOATS, "i32"), tasks.scan, (), **SCAN_MODES)
kernels.add("ARGMAX ARGSORT TOP_K", (*FLOATS, "i32"), tasks.sort, order=("asc", "desc"))
