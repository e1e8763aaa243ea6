"""The reduction family: sums along rows, and down columns."""

from ..arrays import aligned
from ..graph import Tensor
from ..types import FLOATS, TYPES
from .elementwise import copy, elementwise, in_tiles, simplify
from .expr import COLUMN, INDEX, Expr, arg, fold, over_row, stride
from .tasks import Map, Strided, lowers, views

# Terms in one partial sum. A long sum goes in stages, which spreads it over the device and keeps it accurate.
_ALONG_ROW = 16384
_DOWN_COLUMN = 32


def total(dst: Strided, src: Strided) -> list[Map]:
    """Sum `src` over the axes on which `dst`, of the same sizes, has stride 0."""
    tasks, offset = [], 0
    partial_type = "f32" if src.operand.type in FLOATS else "i64"
    while True:
        src, dst = simplify([src, dst])
        summed = [axis for axis, step in enumerate(dst.strides) if step == 0]
        if not summed:
            return [copy(dst, src)]
        along_row = summed[0] == 0 and src.sizes[0] >= 16
        axis = 0 if along_row else max(summed, key=lambda axis: src.sizes[axis])
        terms = min(src.sizes[axis], _ALONG_ROW if along_row else _DOWN_COLUMN)
        parts = -(-src.sizes[axis] // terms)
        others = [other for other in range(len(src.sizes)) if other != axis]
        dst = dst.with_axes([*(dst.axes[other] for other in others), (parts, 0)])
        is_last = parts == 1 and len(summed) == 1
        sums = dst if is_last else Strided.scratch(partial_type, dst.sizes, offset)
        by_part = [*(src.axes[other] for other in others), (parts, terms * src.strides[axis])]
        split = src.with_axes([(terms, src.strides[axis]), *by_part])
        tasks.append(_stage(sums, split, src.sizes[axis], along_row))
        if is_last:
            return tasks
        src, offset = sums, offset + aligned(sums.operand.size * TYPES[partial_type].size)


def _stage(sums: Strided, src: Strided, length: int, along_row: bool) -> Map:
    """Sum the first axis of `src`. Its last axis numbers the parts of a sum of `length` terms."""
    terms = src.sizes[0]
    index = INDEX[along_row:][: len(sums.sizes)]

    def term(k: Expr) -> Expr:
        exists = index[-1] * stride(terms) + k < stride(length) if length % terms else None
        return src.load([k, *index], exists)

    if along_row:
        return Map(src.sizes, sums.store(index, over_row("sum", term(COLUMN))))
    zero = 0.0 if src.operand.type in FLOATS else 0
    value = fold(arg(terms), zero, lambda so_far, k: so_far + term(k))
    return Map(sums.sizes, sums.store(index, value))


@lowers("REPEAT_BACK")
def repeat_back(node: Tensor) -> list[Map]:
    dst, src = views(node)
    if 0 in src.sizes:
        return [elementwise(dst.bits, [], lambda: 0)]
    return total(in_tiles(dst, dst.sizes, src.sizes), in_tiles(src, dst.sizes, src.sizes))
