"""The table that opencl and sycl-dpctl both start from. Each states its refusals in its own supports.py."""

from ggmlops.core.errors import size_text
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import FLOATS, INTEGERS
from ggmlops.lowering import attention, matmul, rope
from ggmlops.lowering.table import shared_table
from ggmlops.runtime.backend import Capabilities
from ggmlops.runtime.kernel_table import KernelTable, Limit
from ggmlops.runtime.task import Task

from .kernels.matmul import FEW_ROWS
from .kernels.program import TILE_BYTES

_ACCUMULATORS = ("default", "f32", "bf16", "f16")
_TILED_OPS = """MUL_MAT MUL_MAT_ID OUT_PROD FLASH_ATTN_EXT LIGHTNING_INDEXER
CONV_2D CONV_3D CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D"""


def _integer_conversion(node: Tensor) -> str | None:
    source = node.src[0].type
    return f"{source} to {node.type}" if (source in INTEGERS) != (node.type in INTEGERS) else None


between_i32_and_float = Limit("no conversion between i32 and floats", _integer_conversion)

opencl_c = KernelTable(shared_table)


def within(table: KernelTable, limits: Capabilities) -> KernelTable:
    """For an open device. Only OpenCL's embedded profile may have less local memory than the tiles take."""
    fitted = KernelTable(table)
    if limits.shared_memory < TILE_BYTES:
        fitted.refuse(
            _TILED_OPS, why=f"tiles need 32 KiB of local memory, not {size_text(limits.shared_memory)}"
        )
    if limits.has_work_groups:
        precisions = {"prec_acc": _ACCUMULATORS, "prec_src": (*_ACCUMULATORS, "q8", "q4")}
        fitted.relower("MUL_MAT", _mul_mat, hint=("none", "hadamard"), **precisions)
        fitted.relower("FLASH_ATTN_EXT", attention.in_groups, prec_acc=_ACCUMULATORS)
        fitted.relower("ROPE ROPE_BACK", rope.on_a_gpu, **rope.MODES)
    return fitted


def _mul_mat(node: Tensor) -> list[Task]:
    """mmvf.cl has wider loads, for a few columns of floats."""
    is_thin = {source.type for source in node.src} <= {*FLOATS} and min(node.ne[:2]) <= FEW_ROWS
    return matmul.mul_mat(node) if is_thin else matmul.in_groups(node)
