"""The table that opencl and sycl-dpctl both start from. Each states its refusals in its own supports.py."""

from ggmlops.core.errors import size_text
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import INTEGERS
from ggmlops.lowering.table import shared_table
from ggmlops.runtime.backend import Capabilities
from ggmlops.runtime.kernel_table import KernelTable, Limit

from . import lowering

_TILE_BYTES = 32 * 1024
_TILED_OPS = """MUL_MAT MUL_MAT_ID OUT_PROD FLASH_ATTN_EXT LIGHTNING_INDEXER
CONV_2D CONV_3D CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D"""


def _integer_conversion(node: Tensor) -> str | None:
    source = node.src[0].type
    return f"{source} to {node.type}" if (source in INTEGERS) != (node.type in INTEGERS) else None


between_i32_and_float = Limit("no conversion between i32 and floats", _integer_conversion)

opencl_c = KernelTable(shared_table)
opencl_c.relower(
    "MUL_MAT",
    lowering.mul_mat,
    prec_acc=("default", "f32", "bf16", "f16"),
    prec_src=("default", "f32", "bf16", "f16", "q8", "q4"),
    hint=("none", "hadamard"),
)


def within(table: KernelTable, limits: Capabilities) -> KernelTable:
    """For an open device. Only OpenCL's embedded profile may have less local memory than the tiles take."""
    if limits.shared_memory >= _TILE_BYTES:
        return table
    small = KernelTable(table)
    small.refuse(_TILED_OPS, why=f"tiles need 32 KiB of local memory, not {size_text(limits.shared_memory)}")
    return small
