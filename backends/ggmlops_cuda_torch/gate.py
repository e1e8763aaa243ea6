"""What cuda-torch runs."""

from ggmlops.gates import KernelTable, Limit
from ggmlops.graph import Tensor
from ggmlops.ops.products import ACCUMULATORS, HINTS, OPERANDS
from ggmlops.types import FLOATS, PLAIN

from . import tasks


def _wide_head(node: Tensor) -> str | None:
    width = max(source.ne[0] for source in node.src[:3])
    return f"a head of {width}" if width > tasks.WIDEST_HEAD else None


kernels = KernelTable()
kernels.add("ADD SUB MUL DIV SCALE CLAMP CONV_2D_DW", FLOATS)
kernels.add("CPY CONT DUP REPEAT PAD_REFLECT_1D", PLAIN)
kernels.add("PAD", PLAIN, circular=(False, True))
kernels.add("WIN_PART WIN_UNPART GET_REL_POS", FLOATS)
kernels.add("ADD_REL_POS", FLOATS, inplace=(False, True))
kernels.add("REPEAT_BACK", ["f32"])  # as in llama.cpp #16734
kernels.add("MUL_MAT", FLOATS, tasks.mul_mat, prec_acc=[*ACCUMULATORS], prec_src=[*OPERANDS], hint=[*HINTS])
kernels.add(
    "FLASH_ATTN_EXT",
    FLOATS,
    tasks.flash_attn_ext,
    [Limit(f"heads of up to {tasks.WIDEST_HEAD} elements", _wide_head)],
    prec_acc=[*ACCUMULATORS],
)
