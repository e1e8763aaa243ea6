"""What cpu-numba runs: everything."""

from ggmlops.gates import KernelTable
from ggmlops.ops.products import ACCUMULATORS, HINTS, OPERANDS
from ggmlops.types import FLOATS, PLAIN

kernels = KernelTable()
kernels.add("ADD SUB MUL DIV SCALE CLAMP CONV_2D_DW", FLOATS)
kernels.add("CPY CONT DUP REPEAT REPEAT_BACK PAD_REFLECT_1D", PLAIN)
kernels.add("PAD", PLAIN, circular=(False, True))
kernels.add("WIN_PART WIN_UNPART GET_REL_POS", FLOATS)
kernels.add("ADD_REL_POS", FLOATS, inplace=(False, True))
kernels.add("MUL_MAT", FLOATS, prec_acc=[*ACCUMULATORS], prec_src=[*OPERANDS], hint=[*HINTS])
kernels.add("FLASH_ATTN_EXT", FLOATS, prec_acc=[*ACCUMULATORS])
