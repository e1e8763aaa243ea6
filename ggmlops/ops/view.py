"""The view ops: another layout for the same memory."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require
from ..core.layout import Layout, four, integer
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import TYPES, Array
from .common.gradients import gradient_of, shaped, zeros
from .leaves import new_tensor

__all__ = [
    "permute",
    "reshape",
    "reshape_1d",
    "reshape_2d",
    "reshape_3d",
    "reshape_4d",
    "transpose",
    "view_1d",
    "view_2d",
    "view_3d",
    "view_4d",
    "view_tensor",
]


def ne_of(like: Tensor | Sequence[int]) -> Sequence[int]:
    """The sizes that a shape argument stands for."""
    return like.ne[: max(like.rank, 1)] if isinstance(like, Tensor) else like


def require_same_count(a: Tensor, ne: Sequence[int]) -> None:
    count = math.prod(ne)
    require(count == a.layout.count, f"ne={list(ne)} has {count} elements, but a is {a.layout}")


def _infer_reshape(draft: Draft) -> Result:
    (a,) = draft.src
    require(a.layout.is_contiguous, f"a must be contiguous, got {a.layout}; use gg.cont first")
    require_same_count(a, draft.wanted_ne())
    return Result(a.type, draft.wanted_ne())


RESHAPE = registry.add(
    Op("RESHAPE", "The same packed elements in another shape.", ("a",), _infer_reshape, is_view=True)
)


def reshape(a: Tensor, b: Tensor | Sequence[int]) -> Tensor:
    """View the contiguous `a` in the shape of `b`, a tensor or an `ne` list."""
    return RESHAPE(a, ne=ne_of(b))


def reshape_1d(a: Tensor, ne0: int) -> Tensor:
    """View the contiguous `a` as one row."""
    return RESHAPE(a, ne=[ne0])


def reshape_2d(a: Tensor, ne0: int, ne1: int) -> Tensor:
    """View the contiguous `a` with two axes."""
    return RESHAPE(a, ne=[ne0, ne1])


def reshape_3d(a: Tensor, ne0: int, ne1: int, ne2: int) -> Tensor:
    """View the contiguous `a` with three axes."""
    return RESHAPE(a, ne=[ne0, ne1, ne2])


def reshape_4d(a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int) -> Tensor:
    """View the contiguous `a` with four axes."""
    return RESHAPE(a, ne=[ne0, ne1, ne2, ne3])


def _infer_view(draft: Draft) -> Result:
    (a,) = draft.src
    offset = draft.params.offset
    size = TYPES[a.type].size
    layout = Layout.of(a.type, draft.wanted_ne(), draft.nb)
    require(offset % size == 0, f"offset must be a multiple of {size} bytes for {a.type}, got {offset}")
    end = offset + layout.nbytes
    available = a.root.layout.nbytes - a.view_offs
    require(
        end <= available or layout.count == 0,
        f"{layout} at offset={offset} ends at byte {end}, but a's memory has {available}",
    )
    return Result(a.type, draft.wanted_ne(), layout.nb)


VIEW = registry.add(
    Op(
        "VIEW",
        "A part of a tensor's memory, by sizes, strides and an offset in bytes.",
        ("a",),
        _infer_view,
        params=(Param("offset", 0, "size", default=0, minimum=0),),
        is_view=True,
    )
)


def _view(a: Tensor, ne: list[int], nb: list[int], offset: int) -> Tensor:
    size = TYPES[a.type].size if isinstance(a, Tensor) else 0
    return VIEW(a, ne=ne, nb=[size, *nb], offset=offset)


def view_tensor(src: Tensor) -> Tensor:
    """A view of all of `src`, with the same strides."""
    require(isinstance(src, Tensor), f"view_tensor: needs a Tensor, got a {type(src).__name__}")
    return VIEW(src, ne=ne_of(src), nb=src.nb)


def view_1d(a: Tensor, ne0: int, offset: int = 0) -> Tensor:
    """`ne0` elements of `a`'s memory, from `offset` bytes on."""
    return _view(a, [ne0], [], offset)


def view_2d(a: Tensor, ne0: int, ne1: int, nb1: int, offset: int = 0) -> Tensor:
    """A two-axis view of `a`'s memory. The stride and the offset are in bytes."""
    return _view(a, [ne0, ne1], [nb1], offset)


def view_3d(a: Tensor, ne0: int, ne1: int, ne2: int, nb1: int, nb2: int, offset: int = 0) -> Tensor:
    """A three-axis view of `a`'s memory. The strides and the offset are in bytes."""
    return _view(a, [ne0, ne1, ne2], [nb1, nb2], offset)


def view_4d(
    a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int, nb1: int, nb2: int, nb3: int, offset: int = 0
) -> Tensor:
    """A four-axis view of `a`'s memory. The strides and the offset are in bytes."""
    return _view(a, [ne0, ne1, ne2, ne3], [nb1, nb2, nb3], offset)


def part(a: Tensor, axis: int, start: int, size: int) -> Tensor:
    """A view of `size` positions of one axis, from `start` on."""
    if size == a.ne[axis]:
        return a
    return VIEW(a, ne=[*a.ne[:axis], size, *a.ne[axis + 1 :]], nb=a.nb, offset=start * a.nb[axis])


def by_strides(a: Tensor, ne: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor | None:
    """Elements of `a`'s memory, by the views that ggml has builders for. Strides and offset count elements.

    A view's first stride is always 1, so there is none for four axes that all have gaps.
    """
    ne, strides = four(ne), four(strides)
    long = sorted((axis for axis in range(4) if ne[axis] > 1), key=strides.__getitem__)
    short = [axis for axis in range(4) if ne[axis] <= 1]
    if long == sorted(long) and (0 in short or strides[0] == 1):
        order = [0, 1, 2, 3]
    elif strides[long[0]] == 1:
        order = long + short
    elif short:
        order = short[:1] + long + short[1:]
    else:
        return None
    size = TYPES[a.type].size
    lengths, nb = [ne[axis] for axis in order], [size]
    for before, axis in pairwise(order):
        nb.append(strides[axis] * size if ne[axis] > 1 else nb[-1] * ne[before])
    layout = Layout.of(a.type, lengths, nb)
    rank = max([1, *(axis + 1 for axis, n in enumerate(lengths) if n != 1)])
    if offset or layout.count != a.layout.count or not (layout.is_contiguous and a.layout.is_contiguous):
        a = VIEW(a, ne=lengths[:rank], nb=nb[:rank], offset=offset * size)
    elif layout.ne != a.ne:
        a = RESHAPE(a, ne=lengths[:rank])
    return a if order == [0, 1, 2, 3] else transpose(a) if order == [1, 0, 2, 3] else permute(a, *order)


def strided(layout: Layout, offset: int = 0) -> Tensor:
    """A stand-in for any tensor of this layout: an input, or a view of one that is just large enough."""
    if offset == 0 and layout == Layout.of(layout.type, layout.ne):
        return new_tensor(layout.type, layout.ne)
    info = TYPES[layout.type]
    blocks = (layout.nbytes + max(integer(offset, "offset"), 0)) // info.size
    return VIEW(new_tensor(layout.type, [blocks * info.block]), ne=layout.ne, nb=layout.nb, offset=offset)


def _moved(a: Tensor, axes: Sequence[int], rank: int) -> Result:
    require(axes[0] == 0 or TYPES[a.type].block == 1, f"the blocks of a {a.type} tensor must stay on axis 0")
    origins = [axes.index(axis) for axis in range(4)]
    return Result(a.type, [a.ne[origin] for origin in origins[:rank]], [a.nb[origin] for origin in origins])


def _infer_permute(draft: Draft) -> Result:
    (a,) = draft.src
    axes = list(draft.params.values())
    require(sorted(axes) == [0, 1, 2, 3], f"the axes must be 0, 1, 2 and 3 in some order, got {axes}")
    return _moved(a, axes, max(axes[: a.rank], default=-1) + 1)


PERMUTE = registry.add(
    Op(
        "PERMUTE",
        "The axes in another order.",
        ("a",),
        _infer_permute,
        params=tuple(Param(f"axis{axis}", axis, default=axis) for axis in range(4)),
        is_view=True,
    )
)


def permute(a: Tensor, axis0: int, axis1: int, axis2: int, axis3: int) -> Tensor:
    """Send axis 0 of `a` to `axis0`, axis 1 to `axis1`, and so on. NumPy's transpose asks the reverse."""
    return PERMUTE(a, axis0=axis0, axis1=axis1, axis2=axis2, axis3=axis3)


TRANSPOSE = registry.add(
    Op(
        "TRANSPOSE",
        "Axes 0 and 1 swapped.",
        ("a",),
        lambda draft: _moved(draft.src[0], [1, 0, 2, 3], max(draft.src[0].rank, 2)),
        is_view=True,
    )
)


def transpose(a: Tensor) -> Tensor:
    """Swap axes 0 and 1."""
    return TRANSPOSE(a)


gradient_of("RESHAPE")(lambda node, dy: [shaped(dy, *node.src[0].ne)])
gradient_of("TRANSPOSE")(lambda node, dy: [transpose(dy)])
gradient_of("PERMUTE")(lambda node, dy: [permute(dy, *map(list(node.params.values()).index, range(4)))])


def _corner(node: Tensor) -> list[int] | None:
    """Where the view starts on each axis of its source, if it is a box in that."""
    (a,) = node.src
    corner, rest = [0] * 4, node.params.offset
    for axis in sorted(range(4), key=lambda axis: -a.nb[axis]):
        corner[axis], rest = divmod(rest, a.nb[axis]) if a.ne[axis] > 1 and a.nb[axis] else (0, rest)
    axes = zip(corner, node.ne, a.ne, node.nb, a.nb, strict=True)
    fits = all(start + n <= whole and (n == 1 or step == theirs) for start, n, whole, step, theirs in axes)
    return corner if fits and not rest else None


def _is_among(node: Tensor, a: Tensor) -> bool:
    if node.params.offset + node.layout.nbytes > a.layout.nbytes:
        return False
    if a.layout.is_contiguous:
        return True
    size = TYPES[a.type].size
    marks = np.zeros(a.layout.nbytes // size, bool)

    def marks_of(x: Tensor, start: int) -> Array:
        return np.lib.stride_tricks.as_strided(marks[start:], x.ne, x.layout.strides)

    marks_of(a, 0)[...] = True
    return bool(marks.sum() == a.layout.count and marks_of(node, node.params.offset // size).all())


@gradient_of("VIEW")
def _view_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    (a,) = node.src
    if corner := _corner(node):
        pads = [
            each
            for start, n, whole in zip(corner, node.ne, a.ne, strict=True)
            for each in (start, whole - n - start)
        ]
        return [ops.pad_ext(dy, *pads) if any(pads) else dy]
    size = TYPES[a.type].size
    require(
        TYPES[a.type].block == 1 and _is_among(node, a), "each of its elements must be one of its source's"
    )
    require(node.ne[0] == 1 or node.nb[0] == size, "its rows must be packed")
    _, nb1, nb2, nb3, offset = (4 * each // size for each in (*node.nb, node.params.offset))
    return [
        by_strides(
            ops.acc(zeros([a.layout.nbytes // size]), dy, nb1, nb2, nb3, offset), a.ne, a.layout.strides
        )
    ]
