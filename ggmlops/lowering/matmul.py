"""Matrix products, as MatMul tasks. Quantised operands are decoded on the way."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..codegen.elementwise import copy, zeros
from ..codegen.expr import INDEX, arg
from ..codegen.gpu.products import GroupProduct
from ..codegen.map import Map
from ..codegen.matmul import MatMul
from ..codegen.quantised import panels, row_dot
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED
from ..runtime.task import Task, scratch_end
from .table import lowers


def product(dst: Strided, a: Strided, b: Strided, precision: str = "f32") -> Task:
    """The task for a product. If all of `b` shares one matrix, its batches become columns where they can."""
    if a.sizes[0] == 0:
        return zeros(dst)
    for axis in (2, 3):
        columns, count = b.sizes[1], b.sizes[axis]
        follows = columns == 1 or all(each.strides[axis] == columns * each.strides[1] for each in (dst, b))
        if a.sizes[axis] == 1 and count > 1 and follows:
            dst, b = (_joined(each, axis) for each in (dst, b))
    return MatMul(dst, a, b, precision)


def _joined(tensor: Strided, axis: int) -> Strided:
    axes = tensor.axes
    columns, step = axes[1]
    count, far_step = axes[axis]
    axes[1], axes[axis] = (columns * count, step if columns > 1 else far_step), (1, 0)
    return tensor.with_axes(axes)


class Decoding(NamedTuple):
    """How a device likes to work with quantised operands. The defaults suit a CPU."""

    type: str = "f32"  # of what is decoded into scratch
    panel: int = 2**21  # elements of it at a time
    few_columns: int = 2  # a matrix that meets no more rows of `b` is decoded again for each
    wide: bool = False  # see `row_dot`

    def at_least(self, precision: str, other: str) -> Decoding:
        """For a node's `prec_src`, and the type of its other operand."""
        if "f32" in (self.type, precision):
            return self._replace(type="f32")
        return self._replace(type="bf16") if "bf16" in (precision, other) else self


IN_F32 = Decoding()


def quantised_product(
    dst: Strided, a: Strided, b: Strided, how: Decoding = IN_F32, offset: int = 0
) -> list[Task]:
    """`product`, where `a` or `b` is quantised. It may use the scratch from `offset` on."""
    if a.sizes[0] == 0:
        return [product(dst, a, b)]
    shares = [n // m for n, m in zip(b.sizes[2:], a.sizes[2:], strict=True)]
    columns = b.sizes[1] * math.prod(shares)
    tasks: list[Task] = []
    if b.operand.type in QUANTISED:
        given = b
        b = Strided.scratch("f32", b.sizes, offset)
        tasks = [task := copy(b, given)]
        offset = scratch_end([task])
    if a.operand.type not in QUANTISED:
        return [*tasks, product(dst, a, b)]
    if columns <= how.few_columns:
        row, column, *batch = INDEX[1:5]
        matrix = [at // arg(share) if share > 1 else at for at, share in zip(batch, shares, strict=True)]
        width, total = row_dot(a, [row, *matrix], lambda k: b.load([k, column, *batch]), wide=how.wide)
        return [*tasks, Map((width, *dst.sizes), dst.store(INDEX[1:5], total))]
    for start, part in panels(a, 1, how.panel):
        values = Strided.scratch(how.type, part.sizes, offset)
        tasks += [copy(values, part), product(dst.part(0, start, part.sizes[1]), values, b, how.type)]
    return tasks


@lowers(
    "MUL_MAT",
    FLOATS + QUANTISED,
    prec_acc=("default", "f32", "bf16", "f16"),
    prec_src=("default", "f32", "bf16", "f16", "q8", "q4"),
    hint=("none", "hadamard"),
)
def mul_mat(node: Tensor, how: Decoding = IN_F32) -> list[Task]:
    dst, a, b = views(node)
    least = node.params.prec_src
    if a.operand.type in QUANTISED or b.operand.type in QUANTISED:
        return quantised_product(dst, a, b, how.at_least(least, b.operand.type))
    return [product(dst, a, b, rounding(a, b, least))]


def in_groups(node: Tensor) -> list[Task]:
    """MUL_MAT by the kernels of `codegen.gpu`, which read any type where it lies."""
    dst, a, b = views(node)
    task = product(dst, a, b)
    return [GroupProduct(task.dst, task.a, task.b) if isinstance(task, MatMul) else task]


def rounding(a: Strided, b: Strided, least: str) -> str:
    """The precision of a product of floats, for a node's `prec_src`."""
    narrow = a.operand.type
    # bf16 ranks above f16 for its range: asking for it forbids f16.
    may_round = b.operand.type == narrow or (least != "f32" and (least, narrow) != ("bf16", "f16"))
    return narrow if may_round else "f32"


@lowers("OUT_PROD", FLOATS + QUANTISED)
def out_prod(node: Tensor, how: Decoding = IN_F32) -> list[Task]:
    dst, a, b = views(node)
    if a.operand.type not in QUANTISED or a.sizes[1] == 0:
        return [product(dst, a.transposed, b.transposed, rounding(a, b, "f32"))]
    tasks: list[Task] = []
    for start, part in panels(a, 0, how.panel):
        values = Strided.scratch("f32", part.sizes)
        tasks += [
            copy(values, part),
            product(dst.part(0, start, part.sizes[0]), values.transposed, b.transposed),
        ]
    return tasks
