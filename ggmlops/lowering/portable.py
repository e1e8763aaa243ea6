"""The lowerings that are written once, as formulas, and so run on every backend built from a KernelTable.

A backend's supports.py starts from this table. Modes are written out, and never taken from a descriptor,
so that a new one is refused until its lowering handles it.
"""

from ..codegen.scan import WIDEST_STATE
from ..core.types import FLOATS, INTEGERS, PLAIN, QUANTISED, WRITTEN
from ..ops.rows import GET_ROWS_BACK
from ..runtime.kernel_table import KernelTable, Limit
from .glu import GLU
from .ssm import SCAN_OPS, too_wide
from .unary import UNARY

table = KernelTable()

# binary
table.add("ADD", FLOATS + QUANTISED)
table.add("SUB MUL DIV", FLOATS)
table.add("ADD_ID", (*FLOATS, "i32"))

# unary
table.add(" ".join(UNARY), FLOATS)
table.add("SCALE CLAMP", FLOATS)

# glu
table.add(" ".join(GLU), FLOATS, swapped=(False, True))

# copy
table.add("CPY CONT DUP", PLAIN + QUANTISED)
table.add("CONCAT", PLAIN + QUANTISED)
table.add("SET", PLAIN, inplace=(False, True))
table.add("ACC", FLOATS, inplace=(False, True))

# fill
table.add("FILL ARANGE TIMESTEP_EMBEDDING", FLOATS)
table.add("DIAG", PLAIN)
table.add("TRI", PLAIN, triangle=("upper_diag", "upper", "lower_diag", "lower"))

# pad
table.add("PAD", PLAIN, circular=(False, True))
table.add("PAD_REFLECT_1D", PLAIN)
table.add("ROLL", PLAIN)

# repeat
table.add("REPEAT REPEAT_BACK", PLAIN)

# rows
table.add("GET_ROWS", PLAIN + QUANTISED)
table.add("SET_ROWS", PLAIN + WRITTEN)
table.add("GET_ROWS_BACK", GET_ROWS_BACK.types)

# reduce
table.add("SUM SUM_ROWS MEAN", FLOATS)
table.add("COUNT_EQUAL", INTEGERS)
table.add("CUMSUM", FLOATS)

# norm
table.add("NORM RMS_NORM L2_NORM GROUP_NORM", FLOATS)

# softmax
table.add("SOFT_MAX", FLOATS)

# rope
table.add(
    "ROPE ROPE_BACK",
    (*FLOATS, "i32"),
    mode=("normal", "neox", "mrope", "vision", "imrope"),
    no_trunc=(False, True),
)

# matmul: these lower to MatMul, which each backend writes by hand
table.add(
    "MUL_MAT",
    FLOATS + QUANTISED,
    prec_acc=("default", "f32", "bf16", "f16"),
    prec_src=("default", "f32", "bf16", "f16", "q8", "q4"),
    hint=("none", "hadamard"),
)
table.add(
    "MUL_MAT_ID",
    (*FLOATS, *QUANTISED, "i32"),
    prec_acc=("default", "f32", "bf16", "f16"),
    prec_src=("default", "f32", "bf16", "f16", "q8", "q4"),
)
table.add("OUT_PROD", FLOATS + QUANTISED)

# attention: likewise Attention
table.add("FLASH_ATTN_EXT", (*FLOATS, *QUANTISED, "i32"), prec_acc=("default", "f32", "bf16", "f16"))
table.add("LIGHTNING_INDEXER", FLOATS + QUANTISED)

# conv
table.add("CONV_2D CONV_3D CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D", FLOATS)
table.add("CONV_2D_DW", FLOATS)

# im2col
table.add("IM2COL IM2COL_BACK", FLOATS, is_2D=(False, True))
table.add("IM2COL_3D COL2IM_1D", FLOATS)

# pool
table.add("POOL_1D POOL_2D POOL_2D_BACK", FLOATS, op=("max", "avg"))

# upscale
table.add(
    "UPSCALE",
    FLOATS,
    mode=("nearest", "bilinear", "bicubic"),
    align_corners=(False, True),
    antialias=(False, True),
)

# window
table.add("WIN_PART WIN_UNPART GET_REL_POS", FLOATS)
table.add("ADD_REL_POS", FLOATS, inplace=(False, True))

# sort
table.add("ARGMAX ARGSORT TOP_K TOP_K_MASK", (*FLOATS, "i32"), order=("asc", "desc"))

# ssm
table.add("SSM_CONV", FLOATS)
table.add(SCAN_OPS, (*FLOATS, "i32"), right=(False, True), upper=(False, True), uni=(False, True))
wide_state = Limit(f"rows of state of up to {WIDEST_STATE} elements", too_wide)  # for a GPU's table

# hyper-connections
table.add("DSV4_HC_COMB DSV4_HC_PRE DSV4_HC_POST", FLOATS, gated=(False, True))

# train
table.add("SILU_BACK SIGMOID_BACK RMS_NORM_BACK SOFT_MAX_BACK", FLOATS)
table.add("CROSS_ENTROPY_LOSS CROSS_ENTROPY_LOSS_BACK OPT_STEP_ADAMW OPT_STEP_SGD", FLOATS)
