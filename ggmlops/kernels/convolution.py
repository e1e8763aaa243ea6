"""Dense convolutions: patches gathered into scratch memory, and a matrix product."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..arrays import aligned
from ..graph import Tensor
from ..types import TYPES
from .elementwise import copy, elementwise
from .expr import COLUMN, INDEX, Expr, arg
from .products import product
from .sliding import in_memory_order, interior, leaving_axes, over_window, tap
from .tasks import Map, Strided, Task, all_of, lowers, views

# The axes of patches. A kernel has the first three, and then its filters.
KX, KY, CHANNEL, X, Y, IMAGE = range(6)
_WIDE = 8  # elements in a run that is worth making the columns of a task
_BAND_BYTES = 64 * 2**20  # patches are many times the image, so they are made a band of rows at a time


class _Steps(list[Task]):
    """A node's tasks, and the scratch memory that they have taken."""

    taken = 0

    def scratch(self, type: str, sizes: Sequence[int], order: Sequence[int] = ()) -> Strided:
        """A new tensor whose axes lie in memory in this order, fastest first."""
        order = order or range(len(sizes))
        packed = Strided.scratch(type, [sizes[axis] for axis in order], self.taken)
        self.taken += aligned(packed.operand.size * TYPES[type].size)
        return packed.with_axes([packed.axes[order.index(axis)] for axis in range(len(sizes))])

    def joined(self, tensor: Strided, *groups: Sequence[int]) -> Strided:
        """Each group of axes as one, filled up to four. The tensor is copied if its strides forbid that."""
        axes = [_as_one([tensor.axes[axis] for axis in group]) for group in groups]
        if all(axes):
            return tensor.with_axes([*filter(None, axes), (1, 0), (1, 0)][:4])
        packed = self.scratch(tensor.operand.type, tensor.sizes, [axis for group in groups for axis in group])
        self.append(copy(packed, tensor))
        return self.joined(packed, *groups)


def _as_one(axes: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    (count, step), *slower = [axis for axis in axes if axis[0] > 1] or [(1, 1)]
    for n, stride in slower:
        if stride != count * step:
            return None
        count *= n
    return count, step


def _rows(tensor: Strided, axis: int, first: int, count: int) -> Strided:
    skipped, operand = first * tensor.strides[axis], tensor.operand
    offset = operand.offset + skipped * TYPES[operand.type].size
    sizes = (*tensor.sizes[:axis], count, *tensor.sizes[axis + 1 :])
    moved = replace(operand, offset=offset, size=operand.size - skipped)
    return Strided(moved, sizes, tensor.strides, tensor.is_aligned and offset % 16 == 0)


def _for_each_image(kernel: Strided, count: int) -> Strided:
    return kernel.with_axes([*kernel.axes[:2], (count, 0), (1, 0)])


def _zeros(dst: Strided) -> list[Task]:
    return [elementwise(dst.bits, [], lambda: 0)]


def _best_order(image: Strided, taps_across: int) -> tuple[int, ...]:
    """The layout of patches in which gathering them reads and writes long runs."""
    if image.strides[2] == 1 and image.sizes[2] >= _WIDE:
        return CHANNEL, KX, KY, X, Y, IMAGE
    return (KX, KY, CHANNEL, X, Y, IMAGE) if taps_across >= _WIDE else (X, Y, KX, KY, CHANNEL, IMAGE)


def _gather(patches: Strided, image: Strided, steps: Sequence[int], top: int = 0) -> Map:
    """Fill `patches`, whose first row is row `top` of the result."""
    s0, s1, p0, p1, d0, d1 = steps
    sizes, index = in_memory_order(patches)
    across = tap(index[X], index[KX], s0, p0, d0)
    down = tap(index[Y], index[KY], s1, p1 - top * s1, d1)
    position = [across, down, index[CHANNEL], index[IMAGE]]
    inside = image.contains(position, leaving_axes(image, patches.sizes, steps))
    if image.operand.type == patches.operand.type:
        image, patches = image.bits, patches.bits
    lean = interior(image.sizes[0], patches.sizes[KX], s0, p0, d0) if index[X] is COLUMN else range(0)
    is_checked = inside is not None and COLUMN in inside.free
    return Map(
        sizes, patches.store(index, image.load(position, inside)), interior=lean if is_checked else None
    )


@lowers("IM2COL")
def im2col(node: Tensor) -> list[Task]:
    (dst, kernel, image), (*steps, is_2d) = views(node), node.params.values()
    if 0 in image.sizes:
        return _zeros(dst)
    taps, positions = kernel.sizes[:3], dst.sizes[1:]
    if not is_2d:  # images of one row
        image, steps[1::2] = image.with_axes([image.axes[0], (1, 0), *image.axes[1:3]]), (1, 0, 1)
        taps, positions = (taps[0], 1, taps[1]), (positions[0], 1, positions[1])
    sizes = (*taps, *positions)
    dst = dst.with_axes([(n, math.prod(sizes[:axis])) for axis, n in enumerate(sizes)])
    if taps[0] >= _WIDE:
        return [_gather(dst, image, steps)]
    tasks = _Steps()  # short runs are slow: gather along the image's rows, and transpose
    planes = tasks.scratch(dst.operand.type, sizes, (X, Y, IMAGE, KX, KY, CHANNEL))
    return [_gather(planes, image, steps), copy(dst, planes)]


@lowers("CONV_2D")
def conv_2d(node: Tensor) -> list[Task]:
    (dst, kernel, image), steps, tasks = views(node), list(node.params.values()), _Steps()
    if 0 in image.sizes:
        return _zeros(dst)
    (width, height, _, batch), type = dst.sizes, kernel.operand.type
    order = _best_order(image, kernel.sizes[0])
    taps = [axis for axis in order if axis < X]
    filters = _for_each_image(tasks.joined(kernel, taps, [3]), batch)
    sums = dst if node.type == "f32" else tasks.scratch("f32", dst.sizes)

    if kernel.sizes[:2] == (1, 1) and steps[:4] == [1, 1, 0, 0]:  # the pixels are the patches
        pixels = tasks.joined(image, [2], [0, 1], [3])
        tasks.append(product(tasks.joined(sums, [0, 1], [2], [3]), pixels, filters, type))
    else:
        row_bytes = math.prod(kernel.sizes[:3]) * width * batch * TYPES[type].size
        band, free = max(_BAND_BYTES // row_bytes, 1), tasks.taken
        for top in range(0, height, band):
            rows, tasks.taken = min(band, height - top), free
            patches = tasks.scratch(type, [*kernel.sizes[:3], width, rows, batch], order)
            result = tasks.joined(_rows(sums, 1, top, rows), [0, 1], [2], [3])
            tasks.append(_gather(patches, image, steps, top))
            tasks.append(product(result, tasks.joined(patches, taps, [X, Y], [IMAGE]), filters, type))
    return tasks if sums is dst else [*tasks, copy(dst, sums)]


@lowers("CONV_TRANSPOSE_2D")
def conv_transpose_2d(node: Tensor) -> list[Task]:
    (dst, kernel, image), stride, tasks = views(node), node.params.stride, _Steps()
    if 0 in image.sizes:
        return _zeros(dst)
    width, height, _, batch = image.sizes
    pixels, filters = tasks.joined(image, [2], [0, 1], [3]), tasks.joined(kernel, [3], [0, 1, 2])
    stamps = tasks.scratch("f32", [width, height, *kernel.sizes[:3], batch])
    as_matrix = tasks.joined(stamps, [0, 1], [2, 3, 4], [5])
    tasks.append(product(as_matrix, pixels, _for_each_image(filters, batch), kernel.operand.type))
    return [*tasks, _overlap(dst, stamps, stride)]


def _overlap(dst: Strided, stamps: Strided, stride: int) -> Map:
    """Add up `stamps` [W,H,KW,KH,OC,N]. A position is a cell and a phase in it, which saves dividing."""
    cell_x, cell_y, phase_x, phase_y, channel, image = INDEX[:6]
    step = arg(stride)

    def add(total: Expr, left: Expr, up: Expr) -> Expr:
        index = [cell_x - left, cell_y - up, phase_x + left * step, phase_y + up * step, channel, image]
        return total + stamps.load(index, stamps.contains(index, range(4)))

    value = over_window([-(-taps // stride) for taps in stamps.sizes[2:4]], 0.0, add)
    x, y = cell_x * step + phase_x, cell_y * step + phase_y
    exists = all_of([x < arg(dst.sizes[0]), y < arg(dst.sizes[1])])
    cells, phases = [-(-n // stride) for n in dst.sizes[:2]], [min(n, stride) for n in dst.sizes[:2]]
    store = dst.store([x, y, channel, image], value, exists)
    return Map([*cells, *phases, *dst.sizes[2:]], store, interior=range(0))
