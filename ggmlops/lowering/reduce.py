"""Sums along rows, and down columns."""

import math
from collections.abc import Callable, Sequence

from ..codegen.elementwise import copy, elementwise, simplify
from ..codegen.expr import COLUMN, INDEX, Expr, arg, fold, over_row, real, stride, where
from ..codegen.map import Map
from ..codegen.strided import Strided, views
from ..core.arrays import aligned
from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import FLOATS, INTEGERS, TYPES
from .table import lowers

# Terms in one partial sum. A long sum goes in stages, which spreads it over the device and keeps it accurate.
ALONG_ROW = 16384
DOWN_COLUMN = 16


def total(
    dst: Strided,
    *sources: Strided,
    term: Callable[..., Expr] | None = None,
    divisor: int = 1,
    offset: int = 0,
    down_column: Sequence[int] = (DOWN_COLUMN,),
    along_row: int = ALONG_ROW,
    most_across: int = 0,
) -> list[Map]:
    """Sum `term` of the sources, or the one source, over the axes on which `dst` has stride 0.

    All have the same sizes. The sum is divided by `divisor`. Scratch memory is used from `offset` on.
    `down_column` has the terms in a partial sum of each stage; the last entry holds for the rest.
    `along_row` is the same for sums along the first axis, in every stage.
    A stage of at most `most_across` terms in all takes any axis as it would the first, which spares launches.
    """

    def scaled(value: Expr) -> Expr:
        return value if divisor == 1 else value / real(divisor)

    tasks: list[Map] = []
    partial_type = "f32" if sources[0].operand.type in FLOATS else "i64"
    while True:
        *tensors, dst = simplify([*sources, dst])
        sizes = dst.sizes
        summed = [axis for axis, step in enumerate(dst.strides) if step == 0]
        if not summed:
            return [elementwise(dst, tensors, term) if term else copy(dst, tensors[0])]
        in_row = summed[0] == 0 and sizes[0] >= 16
        axis = 0 if in_row else max(summed, key=lambda axis: sizes[axis])
        in_row |= sizes[axis] > DOWN_COLUMN and math.prod(sizes) <= most_across
        terms = min(sizes[axis], along_row if in_row else down_column[min(len(tasks), len(down_column) - 1)])
        parts = ceil_div(sizes[axis], terms)
        dst = dst.with_axes([*dst.axes[:axis], *dst.axes[axis + 1 :], (parts, 0)])
        is_last = parts == 1 and len(summed) == 1
        sums = dst if is_last else Strided.scratch(partial_type, dst.sizes, offset)
        split = [_in_parts(each, axis, terms) for each in tensors]
        index, value = _partial_sums(split, sizes[axis], in_row, term)
        box = split[0].sizes if in_row else sums.sizes
        tasks.append(Map(box, sums.store(index, scaled(value) if is_last else value)))
        if is_last:
            return tasks
        sources = (sums,)
        term = None
        offset += aligned(sums.operand.size * TYPES[partial_type].size)


def _in_parts(tensor: Strided, axis: int, terms: int) -> Strided:
    """The terms of one part as the first axis, and the parts as the last."""
    n, step = tensor.axes[axis]
    others = [*tensor.axes[:axis], *tensor.axes[axis + 1 :]]
    return tensor.with_axes([(terms, step), *others, (ceil_div(n, terms), terms * step)])


def _partial_sums(
    sources: Sequence[Strided], length: int, along_row: bool, term: Callable[..., Expr] | None
) -> tuple[Sequence[Expr], Expr]:
    """The index and the value of each part of a sum of `length` terms."""
    terms, *others = sources[0].sizes
    index = INDEX[along_row:][: len(others)]

    def value(k: Expr) -> Expr:
        exists = index[-1] * stride(terms) + k < stride(length) if length % terms else None
        loaded = [each.load([k, *index], exists) for each in sources]
        if term is None:
            return loaded[0]
        return term(*loaded) if exists is None else where(exists, term(*loaded), 0)

    if along_row:
        return index, over_row("sum", value(COLUMN))
    zero = 0.0 if sources[0].operand.type in FLOATS else 0
    return index, fold(arg(terms), zero, lambda so_far, k: so_far + value(k))


def stretched(dst: Strided, sizes: Sequence[int]) -> Strided:
    """With stride 0 on the axes where `dst` has one element and `sizes` has more."""
    return dst.with_axes(
        [(n, step if n == own else 0) for n, (own, step) in zip(sizes, dst.axes, strict=True)]
    )


@lowers("SUM SUM_ROWS MEAN", FLOATS)
@lowers("COUNT_EQUAL", INTEGERS)
def sums(node: Tensor, along_row: int = ALONG_ROW) -> list[Map]:
    dst, *sources = views(node)
    name = node.op.name
    sizes = sources[0].sizes
    if 0 in sizes:
        return [elementwise(dst, [], lambda: math.nan if name == "MEAN" else 0)]
    term = (lambda a, b: where(a.equals(b), 1, 0)) if name == "COUNT_EQUAL" else None
    divisor = sizes[0] if name == "MEAN" else 1
    return total(stretched(dst, sizes), *sources, term=term, divisor=divisor, along_row=along_row)
