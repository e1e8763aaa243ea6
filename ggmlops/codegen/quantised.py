"""Tasks and formulas over whole rows of quantised blocks."""

import math
from collections.abc import Callable, Iterator, Sequence

from .blocks import LANES, SPAN, Block
from .decoders import Place
from .encoders import ENCODERS
from .expr import COLUMN, INDEX, ROW, Expr, Value, arg, fma, long_sum, over_row
from .map import Map
from .strided import Strided, decoded

OUTER = INDEX[2:5]  # the row of a tensor, in a task whose sizes come from `by_spans`


def by_spans(sizes: Sequence[int]) -> tuple[int, ...]:
    """The sizes of a task whose columns are lanes, and whose rows are the spans of a tensor's row."""
    return (LANES, sizes[0] // SPAN, *sizes[1:])


def in_lanes(
    tensor: Strided, span: Expr, row: Sequence[Value], when: Expr | None = None
) -> list[tuple[Expr, Expr]]:
    """The position and the value of both elements that a lane has in a span of a row."""
    places = [Place(span, half, COLUMN) for half in range(2)]
    return [(span * SPAN + at.in_span, decoded(tensor, at, row, when)) for at in places]


def encoded(
    dst: Strided, row: Sequence[Value], value: Callable[[Expr], Expr], when: Expr | None = None
) -> list[Expr]:
    """The stores of a task `by_spans` that quantise a row, given its value at each position."""
    block = Block(dst.operand, dst.address([ROW, *row]), when)
    return ENCODERS[block.type](block, lambda position: value(ROW * SPAN + position))


def decode(dst: Strided, src: Strided) -> Map:
    """`dst = src`, for tensors of equal sizes, where `src` has blocks. `elementwise.copy` takes any types."""
    dst, src = _long_rows(dst, src)
    stores = [dst.store([position, *OUTER], value) for position, value in in_lanes(src, ROW, OUTER)]
    return Map(by_spans(dst.sizes), *stores)


def encode(dst: Strided, src: Strided) -> Map:
    """`dst = src`, for tensors of equal sizes, where `dst` has blocks."""
    dst, src = _long_rows(dst, src)
    return Map(by_spans(dst.sizes), *encoded(dst, OUTER, lambda position: src.load([position, *OUTER])))


def _long_rows(*tensors: Strided) -> list[Strided]:
    """Joins the rows that follow each other in every tensor."""
    length, *heights = tensors[0].sizes
    kept = []
    for axis, height in enumerate(heights, 1):
        if all(each.strides[axis] == length // each.block * each.strides[0] for each in tensors):
            length *= height
        elif height > 1:
            kept.append(axis)
    return [
        each.with_axes([(length, each.strides[0]), *(each.axes[axis] for axis in kept)]) for each in tensors
    ]


def row_dot(
    a: Strided,
    row: Sequence[Value],
    other: Callable[[Expr], Expr],
    when: Expr | None = None,
    wide: bool = False,
) -> tuple[int, Expr]:
    """The dot product of a row of `a` with `other(position)`, after the number of columns its task needs.

    LANES columns work through the row together, unless it is `wide`: then each element is a column.
    """
    if wide or a.block == 1:
        return a.sizes[0], over_row("sum", a.load([COLUMN, *row], when) * other(COLUMN))

    def add_span(total: Expr, span: Expr) -> Expr:
        (first, early), (second, late) = in_lanes(a, span, row, when)
        return total + fma(early, other(first), late * other(second))

    spans = a.sizes[0] // SPAN
    return LANES, over_row("sum", long_sum(arg(spans), spans, add_span))


def panels(tensor: Strided, axis: int, elements: int) -> Iterator[tuple[int, Strided]]:
    """Cuts along an axis into about that many elements, each after its start."""
    multiple = (256, 64, 1, 1)[axis]  # whole blocks, and whole tiles of a product
    across = math.prod(n for other, n in enumerate(tensor.sizes) if other != axis)
    step = max(elements // across // multiple, 1) * multiple
    for start in range(0, tensor.sizes[axis], step):
        yield start, tensor.part(axis, start, min(step, tensor.sizes[axis] - start))
