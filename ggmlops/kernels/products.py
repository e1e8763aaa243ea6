"""Matrix products and attention. Each backend writes these two tasks by hand."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ..graph import Tensor
from .elementwise import elementwise
from .expr import INDEX, variable
from .tasks import Map, Operand, Strided, Task, lowers, views

PRODUCT = variable("float", *INDEX[:4])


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

    @cached_property
    def finishing(self) -> Map:
        return self.finish or Map(self.dst.sizes, self.dst.store(INDEX, PRODUCT))

    @property
    def operands(self) -> list[Operand]:
        return [*self.finishing.operands, self.a.operand, self.b.operand]


def product(dst: Strided, a: Strided, b: Strided, precision: str = "f32") -> Task:
    """The task for a product. If all of `b` shares one matrix, its batches become columns where they can."""
    if a.sizes[0] == 0:
        return elementwise(dst.bits, [], lambda: 0)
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


@lowers("MUL_MAT")
def mul_mat(node: Tensor) -> list[Task]:
    (dst, a, b), least = views(node), node.params.prec_src
    narrow = a.operand.type
    # bf16 ranks above f16 for its range: asking for it forbids f16.
    may_round = b.operand.type == narrow or (least != "f32" and (least, narrow) != ("bf16", "f16"))
    return [product(dst, a, b, narrow if may_round else "f32")]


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
    def operands(self) -> list[Operand]:
        return [each.operand for each in (self.dst, self.q, self.k, self.v, self.mask, self.sinks) if each]


@lowers("FLASH_ATTN_EXT")
def flash_attn_ext(node: Tensor) -> list[Task]:
    dst, q, k, v, *_ = views(node)
    if k.sizes[1] == 0:
        return [elementwise(dst.bits, [], lambda: 0)]
    given = (*node.src, None, None)
    mask, sinks = (Strided.of(slot, each) if (each := given[slot]) else None for slot in (3, 4))
    by_query = dst.with_axes([dst.axes[axis] for axis in (0, 2, 1, 3)])
    precision = k.operand.type if k.operand.type == v.operand.type else "f32"
    numbers = node.params.scale, node.params.max_bias, node.params.logit_softcap
    return [Attention(by_query, q, k, v, mask, sinks, *numbers, precision)]
