"""What both OpenCL C backends run."""

from ggmlops import portable
from ggmlops.gates import KernelTable, Limit
from ggmlops.graph import Tensor
from ggmlops.types import INTEGERS, PLAIN, QUANTISED

from . import block_dots


def _integer_conversion(node: Tensor) -> str | None:
    source = node.src[0].type
    return f"{source} to {node.type}" if (source in INTEGERS) != (node.type in INTEGERS) else None


def shared_kernels() -> KernelTable:
    kernels = KernelTable(portable.kernels)
    kernels.relower("MUL_MAT", block_dots.mul_mat)
    kernels.add("PAD", PLAIN)  # not circular, as in llama.cpp #16985
    kernels.refuse("WIN_PART WIN_UNPART GET_REL_POS")  # as in llama.cpp #17383
    # As in llama.cpp #15783.
    kernels.add(
        "CPY", PLAIN + QUANTISED, limits=[Limit("no conversion between i32 and floats", _integer_conversion)]
    )
    return kernels
