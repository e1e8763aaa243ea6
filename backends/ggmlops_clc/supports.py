"""The table that opencl and sycl-dpctl both start from. Each states its refusals in its own supports.py."""

from ggmlops.core.tensor import Tensor
from ggmlops.core.types import INTEGERS
from ggmlops.lowering.table import shared_table
from ggmlops.runtime.kernel_table import KernelTable, Limit

from . import lowering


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
