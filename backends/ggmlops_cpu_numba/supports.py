"""What cpu-numba runs: everything."""

from ggmlops import portable
from ggmlops.gates import KernelTable
from ggmlops.kernels.recurrent import SCAN_MODES, SCAN_OPS
from ggmlops.ops.products import ACCUMULATORS, HINTS, OPERANDS
from ggmlops.types import FLOATS, QUANTISED

from . import tasks

kernels = KernelTable(portable.kernels)
kernels.add(SCAN_OPS, (*FLOATS, "i32"), tasks.scan, (), **SCAN_MODES)
kernels.add("ARGMAX ARGSORT TOP_K", (*FLOATS, "i32"), tasks.sort, order=("asc", "desc"))
precisions = {"prec_acc": [*ACCUMULATORS], "prec_src": [*OPERANDS]}
kernels.add("MUL_MAT", FLOATS + QUANTISED, tasks.mul_mat, (), hint=[*HINTS], **precisions)
kernels.add("MUL_MAT_ID", (*FLOATS, *QUANTISED, "i32"), tasks.mul_mat_id, (), **precisions)
