"""Where the OpenCL C backends depart from the shared lowerings."""

from ggmlops.codegen.map import Map
from ggmlops.codegen.strided import views
from ggmlops.core.tensor import Tensor
from ggmlops.lowering import matmul
from ggmlops.runtime.task import Task

from .kernels.mmvq import APART, Mmvq


def mul_mat(node: Tensor) -> list[Task]:
    tasks = matmul.mul_mat(node)
    dst, a, b = views(node)
    is_plain = a.strides[0] == b.strides[0] == 1 and b.operand.type == "f32" and dst.sizes[2:] == (1, 1)
    is_aligned = a.is_aligned and b.is_aligned and b.moves[1] % 4 == 0
    has_kernel = a.operand.type in APART and is_plain and is_aligned and 0 < a.sizes[0] < 2**30
    if has_kernel and len(tasks) == 1 and isinstance(tasks[0], Map):  # as it is for a few columns
        return [Mmvq(tasks[0], dst, a, b)]
    return tasks
