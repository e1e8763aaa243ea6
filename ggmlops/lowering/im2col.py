"""Between images and their patches, over any number of axes.

Images have their spatial axes, then channels and a batch. Patches have a tap on each spatial axis, a channel,
a position on each spatial axis, and an image.
"""

import math
from collections.abc import Callable, Sequence

from ..codegen.elementwise import copy, zeros
from ..codegen.expr import COLUMN
from ..codegen.map import Map
from ..codegen.scratch import Steps
from ..codegen.sliding import Slide, in_memory_order, leaving_axes, overlap, slides
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS
from ..runtime.task import Task
from .table import lowers

WIDE_RUN = 8  # elements in a run that is worth making the columns of a task

# To or from patches: the result comes first.
Mover = Callable[[Strided, Strided, Sequence[Slide]], list[Task]]


def split_axis(tensor: Strided, axis: int, *sizes: int) -> Strided:
    """One axis as several, fastest first."""
    parts = [(n, tensor.strides[axis] * math.prod(sizes[:k])) for k, n in enumerate(sizes)]
    return tensor.with_axes([*tensor.axes[:axis], *parts, *tensor.axes[axis + 1 :]])


def first_axes(tensor: Strided, count: int) -> Strided:
    return tensor.with_axes(tensor.axes[:count])


def patch_axes(rank: int) -> tuple[range, int, range, int]:
    """Taps, channel, positions and image."""
    return range(rank), rank, range(rank + 1, 2 * rank + 1), 2 * rank + 1


def _by_planes(rank: int) -> list[int]:
    """The layout of patches in which their runs are the image's rows."""
    taps, channel, positions, image = patch_axes(rank)
    return [*positions, image, *taps, channel]


def gather_patches(patches: Strided, image: Strided, window: Sequence[Slide]) -> Map:
    rank = len(window)
    sizes, index = in_memory_order(patches)
    seen = [slide.tap(index[rank + 1 + axis], index[axis]) for axis, slide in enumerate(window)]
    position = [*seen, index[rank], index[-1]]
    inside = image.contains(position, leaving_axes(image, window, patches.sizes[rank + 1 :]))
    if image.operand.type == patches.operand.type:
        image = image.bits
        patches = patches.bits
    lean = window[0].interior(image.sizes[0]) if index[rank + 1] is COLUMN else range(0)
    is_checked = inside is not None and COLUMN in inside.free
    return Map(
        sizes, patches.store(index, image.load(position, inside)), interior=lean if is_checked else None
    )


def unfold(patches: Strided, image: Strided, window: Sequence[Slide]) -> list[Task]:
    if 0 in image.sizes:
        return [zeros(patches)]
    if window[0].taps >= WIDE_RUN:
        return [gather_patches(patches, image, window)]
    # Short runs are slow: gather along the image's rows, and transpose.
    planes = Steps().scratch(patches.operand.type, patches.sizes, _by_planes(len(window)))
    return [gather_patches(planes, image, window), copy(patches, planes)]


def fold_back(image: Strided, patches: Strided, window: Sequence[Slide]) -> list[Task]:
    """The adjoint of `unfold`: each pixel is the sum of its places in the patches."""
    if 0 in patches.sizes:
        return [zeros(image)]
    tasks = Steps()
    rank = len(window)
    if patches.strides[rank + 1] > 1 and min(window[0].taps, window[0].stride) < WIDE_RUN:
        patches = tasks.copied(patches, patches.operand.type, _by_planes(rank))
    total = overlap(
        image,
        window,
        patches.sizes[rank + 1 :],
        lambda at, tap, outer, exists: patches.load([*tap, outer[0], *at, outer[1]], exists),
    )
    return [*tasks, total]


def _as_im2col(
    node: Tensor, rows: Strided, kernel: Strided, image: Strided
) -> tuple[Strided, Strided, list[Slide]]:
    """The patches, the images and the window that IM2COL's parameters describe."""
    *steps, is_2d = node.params.values()
    rank = 1 + is_2d
    patches = split_axis(first_axes(rows, rank + 2), 0, *kernel.sizes[:rank], image.sizes[rank])
    return patches, first_axes(image, rank + 2), slides(kernel.sizes[:2], steps)[:rank]


@lowers("IM2COL", FLOATS, is_2D=(False, True))
def im2col(node: Tensor, unfold: Mover = unfold) -> list[Task]:
    return unfold(*_as_im2col(node, *views(node)))


@lowers("IM2COL_BACK", FLOATS, is_2D=(False, True))
def im2col_back(node: Tensor, fold_back: Mover = fold_back) -> list[Task]:
    dst, gradient, kernel = views(node)
    patches, image, window = _as_im2col(node, gradient, kernel, dst)
    return fold_back(image, patches, window)


@lowers("IM2COL_3D", FLOATS)
def im2col_3d(node: Tensor, unfold: Mover = unfold) -> list[Task]:
    dst, kernel, image = views(node)
    *steps, channels = node.params.values()
    taps = kernel.sizes[:3]
    batch = image.sizes[3] // channels
    patches = split_axis(split_axis(dst, 3, dst.sizes[3] // batch, batch), 0, *taps, channels)
    return unfold(patches, split_axis(image, 3, channels, batch), slides(taps, steps))


@lowers("COL2IM_1D", FLOATS)
def col2im_1d(node: Tensor) -> list[Task]:
    dst, columns = views(node)
    stride, channels, pad = node.params.values()
    taps = columns.sizes[0] // channels
    return fold_back(
        first_axes(dst, 3), split_axis(first_axes(columns, 3), 0, taps, channels), [Slide(taps, stride, pad)]
    )
