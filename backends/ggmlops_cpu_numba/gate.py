"""What cpu-numba runs: everything."""

from ggmlops import portable
from ggmlops.gates import KernelTable
from ggmlops.ops.products import ACCUMULATORS, HINTS, OPERANDS
from ggmlops.types import FLOATS

from . import tasks

kernels = KernelTable(portable.kernels)
kernels.add("ARGMAX ARGSORT TOP_K", (*FLOATS, "i32"), tasks.sort, order=("asc", "desc"))
kernels.add("CONV_2D CONV_TRANSPOSE_2D", FLOATS)
kernels.add("MUL_MAT", FLOATS, prec_acc=[*ACCUMULATORS], prec_src=[*OPERANDS], hint=[*HINTS])
kernels.add("FLASH_ATTN_EXT", FLOATS, prec_acc=[*ACCUMULATORS])
