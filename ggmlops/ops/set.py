"""A tensor with a part replaced or added to: SET and ACC."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require
from ..core.layout import Layout
from ..core.params import Param, Params
from ..core.tensor import Tensor
from ..core.types import FLOATS, PLAIN, TYPES, Array
from .common.gradients import gradient_of, packed, zeros
from .common.samples import ORDINARY, few_sources, layouts
from .leaves import new_tensor

__all__ = ["acc", "acc_inplace", "set", "set_1d", "set_1d_inplace", "set_2d", "set_2d_inplace", "set_inplace"]

_PARAMS = (
    *(Param(name, word, default=0, minimum=0) for word, name in enumerate(("nb1", "nb2", "nb3", "offset"))),
    Param("inplace", 4, "bool", False),
)


def patch_layout(a: Tensor, b: Tensor, params: Params) -> Layout:
    """Where the elements of `b` go, from the byte `offset` of the packed result on."""
    return Layout.of(a.type, b.ne, [TYPES[a.type].size, params.nb1, params.nb2, params.nb3])


def _infer_patch(draft: Draft) -> Result:
    a, b = draft.src
    offset = draft.params.offset
    require(a.type == b.type or (a.type in FLOATS and b.type in FLOATS), f"cannot put {b.type} into {a.type}")
    patch = patch_layout(a, b, draft.params)
    size = TYPES[a.type].size
    require(offset % size == 0, f"offset must be a multiple of {size} bytes, got {offset}")
    require(not patch.may_overlap_itself, f"the strides make elements of b overlap: {patch}")
    end = offset + patch.nbytes
    room = a.layout.packed_bytes
    require(end <= room, f"{patch} at offset={offset} ends at byte {end}, beyond the {room} bytes of a")
    is_packed = a.layout.is_contiguous or not draft.params.inplace
    require(is_packed, f"in place, a must be contiguous, got {a.layout}; use cpy into a view")
    return Result.like(a)


def _reference_patch(node: Tensor, a: Array, b: Array) -> Array:
    p = node.params
    size = TYPES[node.type].size
    i3, i2, i1, i0 = np.ix_(*map(range, b.shape))
    places = (p.offset + i3 * p.nb3 + i2 * p.nb2 + i1 * p.nb1) // size + i0
    result = a.flatten()
    result[places] = b + result[places] if node.op is ACC else b
    return result.reshape(a.shape)


def _at(op: Op, a: Tensor, b: Tensor, *corner: int, inplace: bool = False) -> Tensor:
    """With `b` as a box in `a`, from the position `corner` on."""
    nb = Layout.of(a.type, a.ne).nb
    offset = sum(start * step for start, step in zip(corner, nb, strict=False))
    return op(a, b, nb1=nb[1], nb2=nb[2], nb3=nb[3], offset=offset, inplace=inplace)


def _patch_samples(name: str) -> Iterator[Tensor]:
    op = registry[name]
    box = (7, 3, 2, 2)
    a = new_tensor("f32", ORDINARY)
    yield from (_at(op, each, new_tensor(each.type, each.ne)) for each in few_sources())
    yield from (_at(op, a, b, 3, 1, 2, 1) for b in layouts("f32", box))
    yield _at(op, a, new_tensor("f32", box), 1, 2, inplace=True)
    yield _at(op, a, new_tensor("f16", box), 1, 2)
    yield _at(op, a, new_tensor("f32", [0]), 5)
    yield op(a, new_tensor("f32", [3, 4, 5]), nb1=400, nb2=16, nb3=0, offset=12)
    if op is SET:
        yield from (_at(op, new_tensor(t, ORDINARY), new_tensor(t, box), 1) for t in ("i8", "i32", "i64"))
        yield from (form(a, new_tensor("f32", [33]), 20) for form in (set_1d, set_1d_inplace))
        yield from (form(a, new_tensor("f32", [3, 4]), 80, 8) for form in (set_2d, set_2d_inplace))


def _patch_beyond_ggml(node: Tensor) -> str | None:
    a, b = node.src
    if node.op is ACC and not (a.type == b.type == "f32" and a.layout.is_contiguous):
        return f"ggml's ACC needs f32 and a contiguous a, not {a.layout} and {b.layout}"
    return "ggml needs an offset below 1 GiB" if node.params.offset >= 2**30 else None


def _patch(name: str, summary: str, types: tuple[str, ...], tolerance: float) -> Op:
    op: Op = Op(
        name,
        summary,
        ("a", "b"),
        _infer_patch,
        _reference_patch,
        partial(_patch_samples, name),
        params=_PARAMS,
        types=types,
        tolerance=tolerance,
        beyond_ggml=_patch_beyond_ggml,
        benchmarks=lambda: [_at(op, new_tensor("f32", [4096, 4096]), new_tensor("f32", [4096, 576]), 0, 35)],
        has_inplace=True,
    )
    return registry.add(op)


ACC = _patch("ACC", "a, with b added to the part that the strides and the offset describe.", FLOATS, 1e-7)
SET = _patch("SET", "a, with b in the part that the strides and the offset describe.", PLAIN, 0)


def acc(a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
    """`a`, with `b` added to a view of it that has the shape of `b`. Strides and offset count bytes."""
    return ACC(a, b, nb1=nb1, nb2=nb2, nb3=nb3, offset=offset)


def acc_inplace(a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
    """`acc`, written into `a`."""
    return ACC(a, b, nb1=nb1, nb2=nb2, nb3=nb3, offset=offset, inplace=True)


def set(a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
    """`a`, with `b` in a view of it. Strides and offset count bytes of the result, which is packed."""
    return SET(a, b, nb1=nb1, nb2=nb2, nb3=nb3, offset=offset)


def set_inplace(a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
    """`set`, written into `a`."""
    return SET(a, b, nb1=nb1, nb2=nb2, nb3=nb3, offset=offset, inplace=True)


def _own_strides(a: Tensor) -> tuple[int, int, int]:
    require(isinstance(a, Tensor), f"SET: a must be a Tensor, got a {type(a).__name__}; see gg.tensor")
    require(a.layout.is_contiguous, f"SET: this form takes its strides from a contiguous a, got {a.layout}")
    return a.nb[1:]


def set_1d(a: Tensor, b: Tensor, offset: int) -> Tensor:
    """`set` with the strides of `a`, which must be contiguous."""
    return set(a, b, *_own_strides(a), offset)


def set_1d_inplace(a: Tensor, b: Tensor, offset: int) -> Tensor:
    """`set_1d`, written into `a`."""
    return set_inplace(a, b, *_own_strides(a), offset)


def set_2d(a: Tensor, b: Tensor, nb1: int, offset: int) -> Tensor:
    """`set` with rows `nb1` bytes apart, and beyond that the strides of `a`, which must be contiguous."""
    return set(a, b, nb1, *_own_strides(a)[1:], offset)


def set_2d_inplace(a: Tensor, b: Tensor, nb1: int, offset: int) -> Tensor:
    """`set_2d`, written into `a`."""
    return set_inplace(a, b, nb1, *_own_strides(a)[1:], offset)


@gradient_of("ACC SET")
def _patch_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    b = node.src[1]
    size = TYPES[node.type].size
    nb1, nb2, nb3, offset = (4 * node.params[name] // size for name in ("nb1", "nb2", "nb3", "offset"))
    of_a = dy if node.op is ACC else set(dy, zeros(b.ne), nb1, nb2, nb3, offset)
    ne0, ne1, ne2, ne3 = b.ne
    return of_a, ops.view_4d(packed(dy), ne0, ne1, ne2, ne3, nb1, nb2, nb3, offset)
