"""What both OpenCL C backends run."""

from ggmlops.gates import KernelTable, Limit
from ggmlops.graph import Tensor
from ggmlops.types import FLOATS, PLAIN


def _integer_conversion(node: Tensor) -> str | None:
    source = node.src[0].type
    return f"{source} to {node.type}" if (source in FLOATS) != (node.type in FLOATS) else None


def shared_kernels() -> KernelTable:
    """Circular PAD (llama.cpp #16985) and the window ops (#17383) are left out, as they are in ggml."""
    kernels = KernelTable()
    kernels.add("ADD SUB MUL DIV SCALE CLAMP CONV_2D_DW", FLOATS)
    kernels.add("CONT DUP REPEAT PAD PAD_REFLECT_1D", PLAIN)
    kernels.add("ADD_REL_POS", FLOATS, inplace=(False, True))
    # As in llama.cpp #15783.
    kernels.add("CPY", PLAIN, limits=[Limit("no conversion between i32 and floats", _integer_conversion)])
    return kernels
