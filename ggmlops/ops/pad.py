"""Padding with zeros, by wrapping round and by reflection, and ROLL."""

from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require, unless_packed
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import PLAIN, Array
from .common.gradients import gradient_of, untiled
from .common.samples import ORDINARY, few_sources, sources
from .copy import concat
from .leaves import new_tensor, tensor
from .repeat import repeat
from .unary import infer_unary
from .view import part

__all__ = ["pad", "pad_circular", "pad_ext", "pad_ext_circular", "pad_reflect_1d", "roll"]

_SIDES = [f"{side}p{axis}" for axis in range(4) for side in "lr"]
SHIFTS = tuple(f"shift{axis}" for axis in range(4))


def _pads(params: Mapping[str, Any]) -> list[tuple[int, int]]:
    return [(params[f"lp{axis}"], params[f"rp{axis}"]) for axis in range(4)]


def _infer_pad(draft: Draft) -> Result:
    (a,) = draft.src
    ne = []
    rank = a.rank
    for axis, (n, (left, right)) in enumerate(zip(a.ne, _pads(draft.params), strict=True)):
        given = f"lp{axis}={left}, rp{axis}={right}"
        require(n + left + right >= 0, f"{given} crop more than the {n} elements of axis {axis}")
        require(n or not draft.params.circular or left + right == 0, f"{given} cannot wrap an empty axis")
        ne.append(n + left + right)
        rank = max(rank, axis + 1) if left or right else rank
    return Result(a.type, ne[:rank])


def _reference_pad(node: Tensor, a: Array) -> Array:
    for axis, (left, right) in zip((3, 2, 1, 0), _pads(node.params), strict=True):
        n = a.shape[axis]
        index = np.arange(-left, n + right)
        if node.params.circular:
            a = a.take(index % n, axis)
        else:
            with_zero = np.insert(a, n, 0, axis)
            a = with_zero.take(np.where((index >= 0) & (index < n), index, n), axis)
    return a


def _wrapped(a: Tensor, axis: int, start: int, length: int) -> Tensor:
    """`length` positions from `start` on: the end of one period, whole periods, and the start of one more."""
    n = a.ne[axis]
    head = min(-start % n, length)
    periods, tail = divmod(length - head, n)
    pieces = [part(a, axis, start % n, head)] if head else []
    if periods:
        pieces.append(a if periods == 1 else repeat(a, [*a.ne[:axis], periods * n, *a.ne[axis + 1 :]]))
    pieces += [part(a, axis, 0, tail)] if tail else []
    return reduce(partial(concat, dim=axis), pieces)


def _rewrite_pad(node: Tensor) -> Tensor | None:
    (a,) = node.src
    if not node.params.circular:
        return None
    if node.layout.count == 0:
        return PAD(a, **{**node.params, "circular": False})
    result: Tensor = a
    for axis, (left, _) in enumerate(_pads(node.params)):
        result = _wrapped(result, axis, -left, node.ne[axis])
    return result


def _pad_samples() -> Iterator[Tensor]:
    for build in (pad_ext, pad_ext_circular):
        for a in sources(PLAIN):
            yield build(a, 1, 2, 0, 1) if a.ne[0] else build(a, 0, 0, 1, 1)
        a = new_tensor("f32", [9, 5, 4, 3])
        yield build(a, 1, 2, 3, 4, 1, 0, 2, 1)
        yield build(a, 0, 0, 2, 1)
        yield build(a, -2, 1, 1, -3, -1, -1, 0, -1)  # a negative pad crops
        yield build(a, 20, 31, 6, 11, 9, 5, 4, 7)  # wider than the source
        yield build(new_tensor("f32", [2, 2]), 3)
    yield pad(new_tensor("f32", [0, 3]), 2)


PAD = registry.add(
    Op(
        "PAD",
        "Extend or crop each axis; new elements are zeros, or wrap round.",
        ("a",),
        _infer_pad,
        _reference_pad,
        _pad_samples,
        params=(
            *(Param(name, word, default=0) for word, name in enumerate(_SIDES)),
            Param("circular", 8, "bool", default=False),
        ),
        types=PLAIN,
        tolerance=0,
        benchmarks=lambda: [
            build(new_tensor("f32", [512, 512, 128]), 1, 1, 1, 1) for build in (pad_ext, pad_ext_circular)
        ],
        rewrite=_rewrite_pad,
    )
)


def pad(a: Tensor, p0: int = 0, p1: int = 0, p2: int = 0, p3: int = 0) -> Tensor:
    """Add zeros at the end of each axis."""
    return PAD(a, rp0=p0, rp1=p1, rp2=p2, rp3=p3)


def pad_circular(a: Tensor, p0: int = 0, p1: int = 0, p2: int = 0, p3: int = 0) -> Tensor:
    """Extend the end of each axis by wrapping round."""
    return PAD(a, rp0=p0, rp1=p1, rp2=p2, rp3=p3, circular=True)


def pad_ext(
    a: Tensor,
    lp0: int = 0,
    rp0: int = 0,
    lp1: int = 0,
    rp1: int = 0,
    lp2: int = 0,
    rp2: int = 0,
    lp3: int = 0,
    rp3: int = 0,
) -> Tensor:
    """Add zeros to the left and right of each axis. A negative pad crops."""
    return PAD(a, lp0=lp0, rp0=rp0, lp1=lp1, rp1=rp1, lp2=lp2, rp2=rp2, lp3=lp3, rp3=rp3)


def pad_ext_circular(
    a: Tensor,
    lp0: int = 0,
    rp0: int = 0,
    lp1: int = 0,
    rp1: int = 0,
    lp2: int = 0,
    rp2: int = 0,
    lp3: int = 0,
    rp3: int = 0,
) -> Tensor:
    """Extend each axis to the left and right by wrapping round, as often as needed."""
    return PAD(a, lp0=lp0, rp0=rp0, lp1=lp1, rp1=rp1, lp2=lp2, rp2=rp2, lp3=lp3, rp3=rp3, circular=True)


def _infer_reflect(draft: Draft) -> Result:
    (a,) = draft.src
    for name, value in draft.params.items():
        require(value < max(a.ne[0], 1), f"{name} must be below a's ne[0] = {a.ne[0]}, got {value}")
    return Result(a.type, (a.ne[0] + sum(draft.params.values()), *a.ne[1 : a.rank]))


def _reference_reflect(node: Tensor, a: Array) -> Array:
    return np.pad(a, [(0, 0)] * 3 + [(node.params.p0, node.params.p1)], mode="reflect")


def _reflect_samples() -> Iterator[Tensor]:
    for a in sources(PLAIN):
        widest = max(a.ne[0] - 1, 0)
        yield pad_reflect_1d(a, min(widest, 3), min(widest, 40))


PAD_REFLECT_1D = registry.add(
    Op(
        "PAD_REFLECT_1D",
        "Extend each row with its mirror image, without repeating the edge.",
        ("a",),
        _infer_reflect,
        _reference_reflect,
        _reflect_samples,
        params=(Param("p0", 0, default=0, minimum=0), Param("p1", 1, default=0, minimum=0)),
        types=PLAIN,
        tolerance=0,
        beyond_ggml=lambda node: (
            unless_packed(node) if node.type == "f32" else f"ggml reflects only f32, not {node.type}"
        ),
        benchmarks=lambda: [pad_reflect_1d(new_tensor("f32", [3000, 384, 32]), 10, 9)],
    )
)


def pad_reflect_1d(a: Tensor, p0: int = 0, p1: int = 0) -> Tensor:
    """Reflect `p0` elements to the left of each row and `p1` to the right. Each must be below ne0."""
    return PAD_REFLECT_1D(a, p0=p0, p1=p1)


def _roll_samples() -> Iterator[Tensor]:
    yield from (roll(a, 1, -1, 1, -1) for a in few_sources())
    a = new_tensor("f32", ORDINARY)
    yield from (roll(a, *shifts) for shifts in ([0], [-9], [0, 4], [3, -2, 1, -1], [-23, 5, 9, 3]))
    yield roll(new_tensor("i8", ORDINARY), 3)


def _roll_beyond_ggml(node: Tensor) -> str | None:
    if node.src[0].layout.strides[0] != 1:
        return f"ggml's ROLL needs packed rows, not {node.src[0].layout}"
    is_short = all(abs(node.params[name]) < n for name, n in zip(SHIFTS, node.ne, strict=True))
    return None if is_short else "ggml's ROLL needs each shift to be shorter than its axis"


ROLL = registry.add(
    Op(
        "ROLL",
        "a, shifted along each axis; what leaves at one end enters at the other.",
        ("a",),
        infer_unary,
        lambda node, a: np.roll(a, list(node.params.values()), (3, 2, 1, 0)),
        _roll_samples,
        params=tuple(Param(name, word, default=0) for word, name in enumerate(SHIFTS)),
        types=PLAIN,
        tolerance=0,
        beyond_ggml=_roll_beyond_ggml,
        benchmarks=lambda: [
            roll(new_tensor("f32", [192, 96, 96, 8]), 0, -6, -6),
            roll(new_tensor("f32", [750, 375, 16]), 4),
        ],
    )
)


def roll(a: Tensor, shift0: int = 0, shift1: int = 0, shift2: int = 0, shift3: int = 0) -> Tensor:
    """`y[i] = a[(i - shift) mod n]` on each axis."""
    return ROLL(a, shift0=shift0, shift1=shift1, shift2=shift2, shift3=shift3)


@gradient_of("PAD")
def _pad_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    if not node.params.circular:
        return [pad_ext(dy, *(-node.params[side] for side in _SIDES))]
    sizes = node.src[0].ne
    to_whole_periods = [-pad % n for n, both in zip(sizes, _pads(node.params), strict=True) for pad in both]
    return [untiled(pad_ext(dy, *to_whole_periods), sizes)]


@gradient_of("PAD_REFLECT_1D")
def _reflect_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    left, right = node.params.values()
    n = node.src[0].ne[0]
    total = part(dy, 0, left, n)
    for start, size, place in ((0, left, 1), (left + n, right, n - 1 - right)):
        if size:
            mirrored = ops.mul_mat(tensor(np.eye(size)[::-1]), part(dy, 0, start, size))
            total += pad_ext(mirrored, place, n - place - size)
    return [total]


gradient_of("ROLL")(lambda node, dy: [roll(dy, *(-shift for shift in node.params.values()))])
