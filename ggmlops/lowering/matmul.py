"""Matrix products and attention. Each backend writes these two tasks by hand."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..codegen.elementwise import copy, zeros
from ..codegen.expr import INDEX, arg, variable
from ..codegen.quantised import panels, row_dot
from ..codegen.strided import Map, Operand, Strided, Task, lowers, optional_view, scratch_end, views
from ..core.tensor import Tensor
from ..core.types import QUANTISED
from .attention import staged

PRODUCT, TWIN_PRODUCT = (variable("float", *INDEX[:4]) for _ in range(2))


class Routes(NamedTuple):
    """Lets data choose the matrix of `a` for each matrix of the result, and which rows of `b` meet it.

    `table` is packed i32, with three numbers for each (i, j): the matrix, and the start and the stop of the
    rows. `a` is the matrix numbered `first`, and the others follow it `step` apart. A route to none of those
    `matrices` does nothing. The second size of `b` and `dst` is only the most rows that a route may have.
    """

    table: Strided
    first: int
    matrices: int
    step: int


@dataclass(frozen=True)
class MatMul:
    """`dst[m,n,i,j] = sum over k of a[k,m,i',j'] * b[k,n,i,j]`, summed in f32, at any strides.

    Neighbouring matrices of `b` share one of `a`: i' = i // (b's size / a's size), and j' likewise.
    No size is 0.
    """

    dst: Strided
    a: Strided
    b: Strided
    precision: str = "f32"  # both operands may be rounded to this type
    # Set by fusion, if a backend asks for it: what to do with each PRODUCT instead of storing it in `dst`.
    finish: Map | None = None
    routes: Routes | None = None
    takes_twin: bool = False
    # Set by fusion: a second matrix, laid out as `a`, whose sums with `b` reach `finish` as TWIN_PRODUCT.
    twin: Operand | None = None

    @property
    def flops(self) -> int:
        return (4 if self.twin else 2) * math.prod(self.dst.sizes) * self.a.sizes[0]

    @cached_property
    def finishing(self) -> Map:
        return self.finish or Map(self.dst.sizes, self.dst.store(INDEX, PRODUCT))

    @property
    def operands(self) -> list[Operand]:
        table = [self.routes.table.operand] if self.routes else []
        return [*self.finishing.operands, self.a.operand, self.b.operand, *table, *filter(None, [self.twin])]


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
    (columns, step), (count, far_step) = axes[1], axes[axis]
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
        given, b = b, Strided.scratch("f32", b.sizes, offset)
        tasks, offset = [task := copy(b, given)], scratch_end([task])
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


@lowers("MUL_MAT")
def mul_mat(node: Tensor, how: Decoding = IN_F32) -> list[Task]:
    (dst, a, b), least = views(node), node.params.prec_src
    if a.operand.type in QUANTISED or b.operand.type in QUANTISED:
        return quantised_product(dst, a, b, how.at_least(least, b.operand.type))
    return [product(dst, a, b, rounding(a, b, least))]


def rounding(a: Strided, b: Strided, least: str) -> str:
    """The precision of a product of floats, for a node's `prec_src`."""
    narrow = a.operand.type
    # bf16 ranks above f16 for its range: asking for it forbids f16.
    may_round = b.operand.type == narrow or (least != "f32" and (least, narrow) != ("bf16", "f16"))
    return narrow if may_round else "f32"


@lowers("OUT_PROD")
def out_prod(node: Tensor, how: Decoding = IN_F32) -> list[Task]:
    dst, a, b = views(node)
    if a.operand.type not in QUANTISED or a.sizes[1] == 0:
        return [product(dst, a.turned, b.turned, rounding(a, b, "f32"))]
    tasks: list[Task] = []
    for start, part in panels(a, 0, how.panel):
        values = Strided.scratch("f32", part.sizes)
        tasks += [copy(values, part), product(dst.part(0, start, part.sizes[0]), values.turned, b.turned)]
    return tasks


@dataclass(frozen=True)
class Attention:
    """FLASH_ATTN_EXT at any strides. No size is 0. `dst` has the axes of `q`: size, query, head, batch.

    Neighbouring heads and batches share one of `k` and of `v`, as in MatMul; `mask` is tiled over them.
    """

    dst: Strided
    q: Strided
    k: Strided
    v: Strided
    mask: Strided | None
    sinks: Strided | None
    scale: float
    max_bias: float
    softcap: float
    precision: str  # q, k, v and the weights may be rounded to this type

    @property
    def flops(self) -> int:
        """With nothing masked."""
        return 2 * (math.prod(self.q.sizes) + math.prod(self.dst.sizes)) * self.k.sizes[1]

    @property
    def operands(self) -> list[Operand]:
        return [each.operand for each in (self.dst, self.q, self.k, self.v, self.mask, self.sinks) if each]


@lowers("FLASH_ATTN_EXT")
def flash_attn_ext(node: Tensor, how: Decoding = IN_F32) -> list[Task]:
    """The last task is the attention, unless there are no keys."""
    dst, q, k, v, *_ = views(node)
    mask, sinks, rows = (optional_view(node, slot) for slot in (3, 4, 5))
    if (rows.sizes[0] if rows else k.sizes[1]) == 0:
        return [zeros(dst)]
    staging, (k, v) = staged(k, v, mask, rows, how.type)
    by_query = dst.with_axes([dst.axes[axis] for axis in (0, 2, 1, 3)])
    precision = k.operand.type if k.operand.type == v.operand.type else "f32"
    numbers = node.params.scale, node.params.max_bias, node.params.logit_softcap
    return [*staging, Attention(by_query, q, k, v, mask, sinks, *numbers, precision)]
