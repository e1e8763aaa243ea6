"""The kernels that are written once, as formulas, and so run on every backend built from a KernelTable.

A backend starts from this table, and then narrows, replaces or refuses single ops in its own gate.
"""

from .gates import KernelTable, Limit
from .kernels.activations import GLU_OPS, UNARY_OPS
from .kernels.recurrent import SCAN_MODES, SCAN_OPS, too_wide
from .kernels.scanning import WIDEST_STATE
from .ops.gradients import GET_ROWS_BACK
from .ops.pooling import POOLS
from .ops.products import ACCUMULATORS, HINTS, OPERANDS
from .ops.rearranging import TRIANGLES
from .ops.rotary import ROPE_MODES
from .types import FLOATS, INTEGERS, PLAIN, QUANTISED, WRITTEN

kernels = KernelTable()

# Elementwise
kernels.add("ADD", FLOATS + QUANTISED)
kernels.add("SUB MUL DIV SCALE CLAMP", FLOATS)
kernels.add(UNARY_OPS, FLOATS)
kernels.add(GLU_OPS, FLOATS, swapped=(False, True))
kernels.add("ADD_REL_POS", FLOATS, inplace=(False, True))
kernels.add("FILL ARANGE TIMESTEP_EMBEDDING", FLOATS)
kernels.add("ADD_ID", (*FLOATS, "i32"))
kernels.add("ACC", FLOATS, inplace=(False, True))

# Rotations
kernels.add("ROPE ROPE_BACK", (*FLOATS, "i32"), mode=[*ROPE_MODES], no_trunc=(False, True))

# Copies and index remaps
kernels.add("REPEAT PAD_REFLECT_1D", PLAIN)
kernels.add("CPY CONT DUP CONCAT GET_ROWS", PLAIN + QUANTISED)
kernels.add("SET_ROWS", PLAIN + WRITTEN)
kernels.add("PAD", PLAIN, circular=(False, True))
kernels.add("WIN_PART WIN_UNPART GET_REL_POS", FLOATS)
kernels.add("DIAG ROLL", PLAIN)
kernels.add("TRI", PLAIN, triangle=[*TRIANGLES])
kernels.add("SET", PLAIN, inplace=(False, True))

# Reductions
kernels.add("SUM SUM_ROWS MEAN L2_NORM GROUP_NORM", FLOATS)
kernels.add("COUNT_EQUAL", INTEGERS)
kernels.add("REPEAT_BACK", PLAIN)
kernels.add("NORM RMS_NORM SOFT_MAX", FLOATS)

# Sorts
kernels.add("ARGMAX ARGSORT TOP_K TOP_K_MASK", (*FLOATS, "i32"), order=("asc", "desc"))

# Products: these lower to MatMul and Attention, the two tasks that each backend writes by hand
kernels.add("MUL_MAT", FLOATS + QUANTISED, prec_acc=[*ACCUMULATORS], prec_src=[*OPERANDS], hint=[*HINTS])
kernels.add("MUL_MAT_ID", (*FLOATS, *QUANTISED, "i32"), prec_acc=[*ACCUMULATORS], prec_src=[*OPERANDS])
kernels.add("OUT_PROD LIGHTNING_INDEXER", FLOATS + QUANTISED)
kernels.add("FLASH_ATTN_EXT", (*FLOATS, *QUANTISED, "i32"), prec_acc=[*ACCUMULATORS])
kernels.add("CONV_2D CONV_3D CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D", FLOATS)

# Scans
kernels.add("CUMSUM", FLOATS)
_NARROW = Limit(f"rows of state of up to {WIDEST_STATE} elements", too_wide)
kernels.add(SCAN_OPS, (*FLOATS, "i32"), None, [_NARROW], **SCAN_MODES)

# Training
kernels.add("SILU_BACK SIGMOID_BACK RMS_NORM_BACK SOFT_MAX_BACK", FLOATS)
kernels.add("CROSS_ENTROPY_LOSS CROSS_ENTROPY_LOSS_BACK OPT_STEP_ADAMW OPT_STEP_SGD", FLOATS)
kernels.add("GET_ROWS_BACK", GET_ROWS_BACK.types)

# Hyper-connections
kernels.add("DSV4_HC_COMB DSV4_HC_PRE DSV4_HC_POST", FLOATS, gated=(False, True))

# Sliding windows
kernels.add("SSM_CONV", FLOATS)
kernels.add("CONV_2D_DW", FLOATS)
kernels.add("IM2COL IM2COL_BACK", FLOATS, is_2D=(False, True))
kernels.add("IM2COL_3D COL2IM_1D", FLOATS)
kernels.add("POOL_1D POOL_2D POOL_2D_BACK", FLOATS, op=[*POOLS])
kernels.add(
    "UPSCALE",
    FLOATS,
    mode=("nearest", "bilinear", "bicubic"),
    align_corners=(False, True),
    antialias=(False, True),
)
