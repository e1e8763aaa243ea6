"""Between images and patches of few taps in one pass: a tile is turned on its way through shared memory."""

import math
from collections.abc import Sequence

from ggmlops.kernels import convolution
from ggmlops.kernels.expr import COLUMN, INDEX, arg, lift, where
from ggmlops.kernels.sliding import Slide, Term, leaving_axes, overlap, overlap_by_cells
from ggmlops.kernels.tasks import Map, Strided, Task

from .tiling import Paired, Turned

_LONG_RUN = 8  # taps along a row, from which patches need no turning
_BITS = 31


def unfold(patches: Strided, image: Strided, window: Sequence[Slide]) -> list[Task]:
    """The columns are the elements of a patch, which is packed, and the rows are the positions."""
    rank = len(window)
    if 0 in image.sizes or window[0].taps >= _LONG_RUN or sum(slide.taps for slide in window) > _BITS:
        return convolution.unfold(patches, image, window)
    rows = patches.with_axes([(math.prod(patches.sizes[: rank + 1]), 1), *patches.axes[rank + 1 :]])
    if image.operand.type == rows.operand.type:
        image, rows = image.bits, rows.bits
    channel, taps = COLUMN, []
    for count in (arg(slide.taps) for slide in window):
        taps.append(channel % count)
        channel //= count
    # One part of the address and of the test is the row's, and one the column's: an element only joins them.
    corner = [slide.tap(position, lift(0)) for slide, position in zip(window, INDEX[1:], strict=False)]
    within = [tap * arg(slide.dilation) for slide, tap in zip(window, taps, strict=True)]
    address = image.address([*corner, 0, INDEX[rank + 1]]) + image.address([*within, channel])
    outside, mine, first = lift(0), lift(0), 0  # a bit for each tap of each axis
    for axis in leaving_axes(image, window, patches.sizes[rank + 1 :]):
        mine |= lift(1 << first) << taps[axis]
        for k in range(window[axis].taps):
            inside = image.contains([window[axis].tap(INDEX[1 + axis], lift(k))] * rank, [axis])
            assert inside is not None
            outside |= where(inside, 0, 1 << first + k)
        first += window[axis].taps
    value = image.with_axes([(image.operand.size, 1)]).load(
        [address], (outside & mine).equals(0) if first else None
    )
    return [Turned(rows.sizes, rows.store(INDEX, value))]


def overlap_in_pairs(dst: Strided, window: Sequence[Slide], positions: Sequence[int], term: Term) -> Map:
    """By cells where a cell's pixels are neighbours in memory, two to a row."""
    if window[0].stride != 2 or dst.strides[0] != 1:
        return overlap(dst, window, positions, term)
    task = overlap_by_cells(dst, window, positions, term)
    return Paired(task.sizes, *task.stores) if len(task.stores) > 1 else task


def fold_back(image: Strided, patches: Strided, window: Sequence[Slide]) -> list[Task]:
    """The rows are the channels, whose taps are neighbours in a patch."""
    rank = len(window)
    if 0 in patches.sizes or window[0].taps >= _LONG_RUN:
        return convolution.fold_back(image, patches, window)
    total = overlap(
        image,
        window,
        patches.sizes[rank + 1 :],
        lambda at, tap, outer, exists: patches.load([*tap, outer[0], *at, outer[1]], exists),
        order=[0, rank, *range(1, rank), rank + 1],
    )
    return [Turned(total.sizes, *total.stores)]
