"""Between images and patches of few taps in one pass: a tile is transposed through shared memory."""

import math
from collections.abc import Sequence
from operator import add

from ggmlops.codegen.expr import COLUMN, INDEX, ROW, Expr, Value, arg, lift, restated
from ggmlops.codegen.map import Map
from ggmlops.codegen.sliding import Slide, Term, leaving_axes, overlap, overlap_by_cells
from ggmlops.codegen.strided import Strided
from ggmlops.core.integers import ceil_div
from ggmlops.lowering import im2col
from ggmlops.runtime.task import Task

from .map_tiles import CYCLE, PLACE, Paired, Periodic, Transposing

_LONG_RUN = 8  # taps along a row, from which patches need no turning
_WORTH_A_KERNEL = 2**19  # elements, from which a kernel is compiled for the very taps
_BAND, _LOADS_HELD = 8, 72
_LONGEST_PERIOD = 9  # the branches for a longer one outgrow the instruction cache


def _digits(number: Expr, bases: Sequence[Value]) -> list[Expr]:
    """Fastest first, and then what is left above them."""
    digits = []
    for base in bases:
        digits.append(number % base)
        number //= base
    return [*digits, number]


def unfold(patches: Strided, image: Strided, window: Sequence[Slide]) -> list[Task]:
    """The columns are the elements of a patch, and the rows are the positions. Both are packed."""
    counts = [slide.taps for slide in window]
    if 0 in image.sizes or counts[0] >= _LONG_RUN:
        return im2col.unfold(patches, image, window)
    positions = patches.sizes[len(window) + 1 :]
    width = math.prod(patches.sizes[: len(window) + 1])
    rows = patches.with_axes([(width, 1), (math.prod(positions), width)])
    if image.operand.type == rows.operand.type:
        image = image.bits
        rows = rows.bits
    if rows.operand.size < _WORTH_A_KERNEL:
        value = _pixel(image, window, positions, _digits(COLUMN, [*map(arg, counts)]))
        return [Transposing(rows.sizes, rows.store(INDEX, value))]
    inner = counts[: 2 if math.prod(counts[:2]) <= _LONGEST_PERIOD else 1]
    place = [*_digits(PLACE, inner[:-1]), *_digits(CYCLE, [*map(arg, counts[len(inner) :])])]
    value = _pixel(image, window, positions, place)
    return [Periodic(rows.sizes, rows.store(INDEX, value), period=math.prod(inner))]


def _pixel(image: Strided, window: Sequence[Slide], positions: Sequence[int], place: Sequence[Expr]) -> Expr:
    """At this place, which is a tap on each axis and a channel, in the row's patch."""
    *taps, channel = place
    *position, batch = _digits(ROW, [*map(arg, positions[:-1])])
    corner = [slide.tap(at, lift(0)) for slide, at in zip(window, position, strict=True)]
    within = [tap * (1 if x.dilation == 1 else arg(x.dilation)) for x, tap in zip(window, taps, strict=True)]
    inside = image.contains([*map(add, corner, within)], leaving_axes(image, window, positions))
    # The first tap goes last: where it is a constant, the loads along a line share one pointer.
    line = image.address([*corner, 0, batch]) + image.address([0, *within[1:], channel])
    return image.with_axes([(image.operand.size, 1)]).load([line + image.address(within[:1])], inside)


def overlap_in_pairs(dst: Strided, window: Sequence[Slide], positions: Sequence[int], term: Term) -> Map:
    """By cells where a cell's pixels are neighbours in memory, two to a row."""
    if window[0].stride != 2 or dst.strides[0] != 1:
        return overlap(dst, window, positions, term)
    task = overlap_by_cells(dst, window, positions, term)
    return Paired(task.sizes, *task.stores) if len(task.stores) > 1 else task


def fold_back(image: Strided, patches: Strided, window: Sequence[Slide]) -> list[Task]:
    """The rows are the channels, whose taps are neighbours in a patch.

    In a large image an element does a band of lines, which between them use every tap that a load brings in.
    """
    rank = len(window)
    if 0 in patches.sizes or window[0].taps >= _LONG_RUN:
        return im2col.fold_back(image, patches, window)
    total = overlap(
        image,
        window,
        patches.sizes[rank + 1 :],
        lambda at, tap, outer, exists: patches.load([*tap, outer[0], *at, outer[1]], exists),
        order=[0, rank, *range(1, rank), rank + 1],
    )
    lines = min(_LOADS_HELD // len(total.loads), _BAND, image.sizes[1])
    if rank != 2 or lines < 2 or total.has_loops or total.elements < _WORTH_A_KERNEL:
        return [Transposing(total.sizes, *total.stores)]
    x, channel, y, batch = INDEX[:4]
    pixel = [x, y, channel, batch]
    store = image.store(
        pixel, total.stores[0].args[1], image.contains(pixel, [1] * bool(image.sizes[1] % lines))
    )
    width, channels, height, images = total.sizes
    stores = [restated([store], {y: y * lines + k})[0] for k in range(lines)]
    return [Transposing((width, channels, ceil_div(height, lines), images), *stores)]
