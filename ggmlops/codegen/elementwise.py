"""Maps over tensors that line up through their strides alone: formulas, copies and conversions."""

from collections.abc import Callable, Sequence

from .expr import COLUMN, INDEX, Expr, Value
from .map import Map
from .quantised import decode, encode
from .strided import Strided


def simplify(tensors: Sequence[Strided]) -> list[Strided]:
    """The same elements with the fewest axes, in the memory order of the first tensor.

    If another tensor is packed along a different axis, that axis comes second, so that a backend can
    work in tiles that suit both.
    """
    assert all(tensor.block == 1 for tensor in tensors), "blocks need `copy`, or the tasks of `quantised`"
    sizes = tensors[0].sizes
    axes: list[tuple[int, list[int]]] = []
    for axis in sorted(range(len(sizes)), key=lambda axis: tensors[0].strides[axis]):
        n = sizes[axis]
        steps = [tensor.strides[axis] for tensor in tensors]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1]]:
            axes[-1] = (axes[-1][0] * n, axes[-1][1])
        elif n != 1:
            axes.append((n, steps))
    axes = axes or [(1, [1] * len(tensors))]
    for which, step in enumerate(axes[0][1]):
        packed = [axis for axis, (_, steps) in enumerate(axes) if steps[which] == 1]
        if step > 1 and packed:
            axes.insert(1, axes.pop(packed[0]))
            break
    return [
        tensor.with_axes([(n, steps[which]) for n, steps in axes]) for which, tensor in enumerate(tensors)
    ]


def elementwise(dst: Strided, sources: Sequence[Strided], formula: Callable[..., Value]) -> Map:
    """`dst = formula(*sources)`, for tensors of equal sizes."""
    dst, *sources = simplify([dst, *sources])
    return Map(dst.sizes, dst.store(INDEX, formula(*(source.load(INDEX) for source in sources))))


def zeros(dst: Strided) -> Map:
    return elementwise(dst.bits, [], lambda: 0)


def in_tiles(tensor: Strided, tile: Sequence[int], whole: Sequence[int]) -> Strided:
    """Each axis split in two: the place within a tile, then the tile. A tensor of one tile repeats."""
    axes = []
    for (n, step), within, total in zip(tensor.axes, tile, whole, strict=True):
        axes += [(within, step), (total // within, step * within if n == total else 0)]
    return tensor.with_axes(axes)


def copy(dst: Strided, src: Strided) -> Map:
    """Moves, converts, decodes or quantises, between tensors of equal sizes."""
    if dst.operand.type == src.operand.type:
        dst = dst.bits
        src = src.bits
    if dst.block > 1:
        return encode(dst, src)
    if src.block > 1:
        return decode(dst, src)
    return elementwise(dst, [src], lambda value: value)


def remap(
    dst: Strided, src: Strided, index: Sequence[Expr], when: Expr | None = None, interior: range | None = None
) -> list[Map]:
    """`dst[INDEX] = src[index]` where `when` holds, and 0 elsewhere."""
    if index[0] is COLUMN and (wide_dst := dst.words) and (wide_src := src.words):
        dst, src = wide_dst, wide_src
    return [Map(dst.sizes, dst.bits.store(INDEX, src.bits.load(index, when)), interior=interior)]


def by_rows(tensors: Sequence[Strided]) -> list[Strided]:
    """The same rows, numbered by the fewest axes."""
    outer = simplify([tensor.with_axes(tensor.axes[1:]) for tensor in tensors])
    return [each.with_axes([each.axes[0], *rows.axes]) for each, rows in zip(tensors, outer, strict=True)]
