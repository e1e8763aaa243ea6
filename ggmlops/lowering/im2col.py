"""Dense convolutions over any number of axes: patches gathered into scratch memory, and a matrix product.

Images have their spatial axes, then channels and a batch. Patches have a tap on each spatial axis, a channel,
a position on each spatial axis, and an image. A kernel has taps and channels, and then its filters.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from ..codegen.elementwise import copy, zeros
from ..codegen.expr import COLUMN
from ..codegen.scratch import Steps
from ..codegen.sliding import Slide, in_memory_order, leaving_axes, overlap, slides
from ..codegen.strided import Map, Strided, Task, lowers, views
from ..core.tensor import Tensor
from ..core.types import TYPES
from .matmul import product

_WIDE = 8  # elements in a run that is worth making the columns of a task
_BOX_BYTES = 64 * 2**20  # patches are many times the image, so they are made for a part of it at a time

# To or from patches: the result comes first.
Mover = Callable[[Strided, Strided, Sequence[Slide]], list[Task]]


def _split(tensor: Strided, axis: int, *sizes: int) -> Strided:
    """One axis as several, fastest first."""
    parts = [(n, tensor.strides[axis] * math.prod(sizes[:k])) for k, n in enumerate(sizes)]
    return tensor.with_axes([*tensor.axes[:axis], *parts, *tensor.axes[axis + 1 :]])


def _first(tensor: Strided, count: int) -> Strided:
    return tensor.with_axes(tensor.axes[:count])


def _for_each_image(kernel: Strided, count: int) -> Strided:
    return kernel.with_axes([*kernel.axes[:2], (count, 0), (1, 0)])


def _patch_axes(rank: int) -> tuple[range, int, range, int]:
    """Taps, channel, positions and image."""
    return range(rank), rank, range(rank + 1, 2 * rank + 1), 2 * rank + 1


def _by_planes(rank: int) -> list[int]:
    """The layout of patches in which their runs are the image's rows."""
    taps, channel, positions, image = _patch_axes(rank)
    return [*positions, image, *taps, channel]


def _best_order(image: Strided, window: Sequence[Slide]) -> list[int]:
    """The layout of patches in which gathering them reads and writes long runs."""
    taps, channel, positions, batch = _patch_axes(len(window))
    if image.strides[channel] == 1 and image.sizes[channel] >= _WIDE:
        return [channel, *taps, *positions, batch]
    if window[0].taps >= _WIDE:
        return [*taps, channel, *positions, batch]
    return [*positions, *taps, channel, batch]


def _gather(patches: Strided, image: Strided, window: Sequence[Slide]) -> Map:
    rank, (sizes, index) = len(window), in_memory_order(patches)
    seen = [slide.tap(index[rank + 1 + axis], index[axis]) for axis, slide in enumerate(window)]
    position = [*seen, index[rank], index[-1]]
    inside = image.contains(position, leaving_axes(image, window, patches.sizes[rank + 1 :]))
    if image.operand.type == patches.operand.type:
        image, patches = image.bits, patches.bits
    lean = window[0].interior(image.sizes[0]) if index[rank + 1] is COLUMN else range(0)
    is_checked = inside is not None and COLUMN in inside.free
    return Map(
        sizes, patches.store(index, image.load(position, inside)), interior=lean if is_checked else None
    )


def unfold(patches: Strided, image: Strided, window: Sequence[Slide]) -> list[Task]:
    if 0 in image.sizes:
        return [zeros(patches)]
    if window[0].taps >= _WIDE:
        return [_gather(patches, image, window)]
    # Short runs are slow: gather along the image's rows, and transpose.
    planes = Steps().scratch(patches.operand.type, patches.sizes, _by_planes(len(window)))
    return [_gather(planes, image, window), copy(patches, planes)]


def fold_back(image: Strided, patches: Strided, window: Sequence[Slide]) -> list[Task]:
    """The adjoint of `unfold`: each pixel is the sum of its places in the patches."""
    if 0 in patches.sizes:
        return [zeros(image)]
    tasks, rank = Steps(), len(window)
    if patches.strides[rank + 1] > 1 and min(window[0].taps, window[0].stride) < _WIDE:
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
    patches = _split(_first(rows, rank + 2), 0, *kernel.sizes[:rank], image.sizes[rank])
    return patches, _first(image, rank + 2), slides(kernel.sizes[:2], steps)[:rank]


@lowers("IM2COL")
def im2col(node: Tensor, unfold: Mover = unfold) -> list[Task]:
    return unfold(*_as_im2col(node, *views(node)))


@lowers("IM2COL_BACK")
def im2col_back(node: Tensor, fold_back: Mover = fold_back) -> list[Task]:
    dst, gradient, kernel = views(node)
    patches, image, window = _as_im2col(node, gradient, kernel, dst)
    return fold_back(image, patches, window)


@lowers("IM2COL_3D")
def im2col_3d(node: Tensor, unfold: Mover = unfold) -> list[Task]:
    (dst, kernel, image), (*steps, channels) = views(node), node.params.values()
    taps, batch = kernel.sizes[:3], image.sizes[3] // channels
    patches = _split(_split(dst, 3, dst.sizes[3] // batch, batch), 0, *taps, channels)
    return unfold(patches, _split(image, 3, channels, batch), slides(taps, steps))


@lowers("COL2IM_1D")
def col2im_1d(node: Tensor) -> list[Task]:
    (dst, columns), (stride, channels, pad) = views(node), node.params.values()
    taps = columns.sizes[0] // channels
    return fold_back(
        _first(dst, 3), _split(_first(columns, 3), 0, taps, channels), [Slide(taps, stride, pad)]
    )


def _boxes(sizes: Sequence[int], most: int) -> Iterator[tuple[range, ...]]:
    """Runs of at most that many positions, or else single rows."""
    spans = [sizes[0], *(max(most // math.prod(sizes[:axis]), 1) for axis in range(1, len(sizes)))]
    cuts = [
        [range(start, min(start + span, n)) for start in range(0, n, span)]
        for n, span in zip(sizes, spans, strict=True)
    ]
    return (box[::-1] for box in itertools.product(*cuts[::-1]))


def _convolve(dst: Strided, kernel: Strided, image: Strided, window: Sequence[Slide]) -> list[Task]:
    if 0 in (*image.sizes, *kernel.sizes):
        return [zeros(dst)]
    tasks, batch, precision = Steps(), dst.sizes[-1], kernel.operand.type
    # Pixels may lie outside f16's range. Only the product can round them, since it scales them first.
    type = "f32" if precision == "f16" and image.operand.type != "f16" else precision
    (space, channel, positions, which), order = _patch_axes(len(window)), _best_order(image, window)
    terms, depth = [axis for axis in order if axis <= channel], kernel.sizes[:-1]
    filters = _for_each_image(tasks.joined(kernel, terms, [channel + 1]), batch)
    sums = dst if dst.operand.type == "f32" else tasks.scratch("f32", dst.sizes)

    def multiply(part: Strided, patches: Strided) -> None:
        tasks.append(
            product(tasks.joined(part, space, [channel], [channel + 1]), patches, filters, precision)
        )

    if all((slide.taps, slide.stride, slide.pad) == (1, 1, 0) for slide in window):
        multiply(sums, tasks.joined(image, [channel], space, [channel + 1]))  # the pixels are the patches
    else:
        free, most = tasks.taken, _BOX_BYTES // (math.prod(depth) * batch * TYPES[type].size)
        for box in _boxes(dst.sizes[:channel], most):
            part, moved, tasks.taken = sums, [], free
            for axis, (span, slide) in enumerate(zip(box, window, strict=True)):
                part = part.part(axis, span.start, len(span))
                moved.append(slide._replace(pad=slide.pad - span.start * slide.stride))
            patches = tasks.scratch(type, [*depth, *map(len, box), batch], order)
            tasks.append(_gather(patches, image, moved))
            multiply(part, tasks.joined(patches, terms, positions, [which]))
    return tasks if sums is dst else [*tasks, copy(dst, sums)]


@lowers("CONV_2D")
def conv_2d(node: Tensor) -> list[Task]:
    dst, kernel, image = views(node)
    return _convolve(dst, kernel, image, slides(kernel.sizes[:2], list(node.params.values())))


@lowers("CONV_3D")
def conv_3d(node: Tensor) -> list[Task]:
    (dst, kernel, image), (*steps, channels, batch, filters) = views(node), node.params.values()
    return _convolve(
        _split(dst, 3, filters, batch),
        _split(kernel, 3, channels, filters),
        _split(image, 3, channels, batch),
        slides(kernel.sizes[:3], steps),
    )


def _stamp(dst: Strided, kernel: Strided, image: Strided, window: Sequence[Slide]) -> list[Task]:
    """A transposed convolution: a product makes each pixel's patch, and the patches are added up."""
    if 0 in image.sizes:
        return [zeros(dst)]
    tasks, batch, (space, channel, positions, which) = Steps(), image.sizes[-1], _patch_axes(len(window))
    pixels = tasks.joined(image, [channel], space, [channel + 1])
    filters = _for_each_image(tasks.joined(kernel, [channel + 1], [*space, channel]), batch)
    sizes = [*kernel.sizes[:-1], *image.sizes[:channel], batch]
    patches = tasks.scratch("f32", sizes, [*positions, *space, channel, which])
    as_matrix = tasks.joined(patches, positions, [*space, channel], [which])
    tasks.append(product(as_matrix, pixels, filters, kernel.operand.type))
    return [*tasks, *fold_back(dst, patches, window)]


@lowers("CONV_TRANSPOSE_1D")
def conv_transpose_1d(node: Tensor) -> list[Task]:
    dst, kernel, signal = (_first(each, 3) for each in views(node))
    return _stamp(dst, kernel, signal, [Slide(kernel.sizes[0], *node.params.values())])


@lowers("CONV_TRANSPOSE_2D")
def conv_transpose_2d(node: Tensor) -> list[Task]:
    dst, kernel, image = views(node)
    return _stamp(dst, kernel, image, [Slide(taps, node.params.stride) for taps in kernel.sizes[:2]])
