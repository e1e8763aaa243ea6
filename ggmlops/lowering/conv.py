"""Convolutions. A dense one is patches gathered into scratch memory, and a matrix product.

Images and patches are laid out as in `im2col`. A kernel has taps and channels, and then its filters.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from ..codegen.elementwise import copy, zeros
from ..codegen.expr import Expr, fma
from ..codegen.map import Map
from ..codegen.scratch import Steps
from ..codegen.sliding import Slide, in_memory_order, interior, leaving_axes, slides, sum_window
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS, TYPES
from ..runtime.task import Task
from .im2col import WIDE_RUN, gather_patches, patch_axes, split_axis
from .matmul import product
from .table import lowers

_BOX_BYTES = 64 * 2**20  # patches are many times the image, so they are made for a part of it at a time


def for_each_image(kernel: Strided, count: int) -> Strided:
    return kernel.with_axes([*kernel.axes[:2], (count, 0), (1, 0)])


def _best_order(image: Strided, window: Sequence[Slide]) -> list[int]:
    """The layout of patches in which gathering them reads and writes long runs."""
    taps, channel, positions, batch = patch_axes(len(window))
    if image.strides[channel] == 1 and image.sizes[channel] >= WIDE_RUN:
        return [channel, *taps, *positions, batch]
    if window[0].taps >= WIDE_RUN:
        return [*taps, channel, *positions, batch]
    return [*positions, *taps, channel, batch]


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
    tasks = Steps()
    batch = dst.sizes[-1]
    precision = kernel.operand.type
    # Pixels may lie outside f16's range. Only the product can round them, since it scales them first.
    type = "f32" if precision == "f16" and image.operand.type != "f16" else precision
    space, channel, positions, which = patch_axes(len(window))
    order = _best_order(image, window)
    terms = [axis for axis in order if axis <= channel]
    depth = kernel.sizes[:-1]
    filters = for_each_image(tasks.joined(kernel, terms, [channel + 1]), batch)
    sums = dst if dst.operand.type == "f32" else tasks.scratch("f32", dst.sizes)

    def multiply(part: Strided, patches: Strided) -> None:
        tasks.append(
            product(tasks.joined(part, space, [channel], [channel + 1]), patches, filters, precision)
        )

    if all((slide.taps, slide.stride, slide.pad) == (1, 1, 0) for slide in window):
        multiply(sums, tasks.joined(image, [channel], space, [channel + 1]))  # the pixels are the patches
    else:
        free = tasks.taken
        most = _BOX_BYTES // (math.prod(depth) * batch * TYPES[type].size)
        for box in _boxes(dst.sizes[:channel], most):
            part = sums
            moved = []
            tasks.taken = free
            for axis, (span, slide) in enumerate(zip(box, window, strict=True)):
                part = part.part(axis, span.start, len(span))
                moved.append(slide._replace(pad=slide.pad - span.start * slide.stride))
            patches = tasks.scratch(type, [*depth, *map(len, box), batch], order)
            tasks.append(gather_patches(patches, image, moved))
            multiply(part, tasks.joined(patches, terms, positions, [which]))
    return tasks if sums is dst else [*tasks, copy(dst, sums)]


@lowers("CONV_2D", FLOATS)
def conv_2d(node: Tensor) -> list[Task]:
    dst, kernel, image = views(node)
    return _convolve(dst, kernel, image, slides(kernel.sizes[:2], list(node.params.values())))


@lowers("CONV_3D", FLOATS)
def conv_3d(node: Tensor) -> list[Task]:
    dst, kernel, image = views(node)
    *steps, channels, batch, filters = node.params.values()
    return _convolve(
        split_axis(dst, 3, filters, batch),
        split_axis(kernel, 3, channels, filters),
        split_axis(image, 3, channels, batch),
        slides(kernel.sizes[:3], steps),
    )


@lowers("CONV_2D_DW", FLOATS)
def conv_2d_dw(node: Tensor) -> list[Map]:
    dst, kernel, image = views(node)
    window = slides(kernel.sizes[:2], list(node.params.values()))
    sizes, position = in_memory_order(dst)
    x, y, channel, batch = position
    padded = leaving_axes(image, window, dst.sizes)

    def step(total: Expr, kx: Expr, ky: Expr) -> Expr:
        index = [window[0].tap(x, kx), window[1].tap(y, ky), channel, batch]
        pixel = image.load(index, image.contains(index, padded))
        return fma(pixel, kernel.load([kx, ky, 0, channel]), total)

    store = dst.store(position, sum_window(kernel.sizes[:2], step))
    return [Map(sizes, store, interior=interior(image, window, position, padded))]
