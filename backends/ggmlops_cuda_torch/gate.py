"""What cuda-torch runs."""

from ggmlops.gates import KernelTable
from ggmlops.types import FLOATS, PLAIN

kernels = KernelTable()
kernels.add("ADD SUB MUL DIV SCALE CLAMP CONV_2D_DW", FLOATS)
kernels.add("CPY CONT DUP REPEAT PAD_REFLECT_1D", PLAIN)
kernels.add("PAD", PLAIN, circular=(False, True))
kernels.add("WIN_PART WIN_UNPART GET_REL_POS", FLOATS)
kernels.add("ADD_REL_POS", FLOATS, inplace=(False, True))
kernels.add("REPEAT_BACK", ["f32"])  # as in llama.cpp #16734
