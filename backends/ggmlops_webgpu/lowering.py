"""Where webgpu departs from the shared lowerings: its products read blocks where they lie."""

from ggmlops.codegen.strided import views
from ggmlops.core.tensor import Tensor
from ggmlops.lowering import matmul, moe
from ggmlops.runtime.task import Task


def mul_mat(node: Tensor) -> list[Task]:
    dst, a, b = views(node)
    return [matmul.product(dst, a, b)]


def mul_mat_id(node: Tensor) -> list[Task]:
    return moe.mul_mat_id(node, takes_blocks=True, for_many=True)
