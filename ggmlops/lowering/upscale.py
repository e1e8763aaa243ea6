"""Resizing, one axis at a time. Positions are fractions of integers, so every device picks the same taps."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import TypeVar

from ..codegen.expr import COLUMN, INDEX, ROW, Expr, arg, fma, lift, long_sum, maximum, real, to_float, where
from ..codegen.map import Map
from ..codegen.strided import Strided, views
from ..core.integers import ceil_div
from ..core.params import Params
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .table import lowers

Read = Callable[[Expr], Expr]  # the source's element at a position on the axis, or at the nearer edge
_Position = TypeVar("_Position", Expr, int)
_BAND = 8  # rows


def _scaled(position: Expr, step: Fraction) -> Expr:
    return position if step == 1 else position * arg(step.numerator) // arg(step.denominator)


def _centre(position: Expr, step: Fraction, align_corners: bool) -> tuple[Expr, Expr]:
    """Where an element's centre lies in the source: the element before it, and how far past that."""
    whole = 2 * step.denominator
    start = 0 if align_corners else step.numerator - step.denominator
    shifted = position * arg(2 * step.numerator) + arg(start + whole)  # by one element: never negative
    after = shifted // arg(whole)
    return after - 1, to_float(shifted - after * arg(whole)) * real(1 / whole)


def _linear(read: Read, before: Expr, past: Expr) -> Expr:
    here = read(before)  # where the neighbour has no weight, its NaN or infinity must not count
    return where(past > 0, fma(read(before + 1), past, here * (1 - past)), here)


def _cubic(read: Callable[[_Position], Expr], before: _Position, past: Expr) -> Expr:
    rest = 1 - past
    inner: list[Expr] = [fma(t * t, fma(t, 1.25, -2.25), 1.0) for t in (past, rest)]
    outer = past * rest * -0.75
    total = read(before - 1) * (outer * rest)
    taps = [read(before + offset) for offset in range(3)]
    for tap, weight in zip(taps, (*inner, outer * past), strict=True):
        total = fma(tap, weight, total)
    return where(past > 0, total, taps[0])


def _averaged(read: Read, before: Expr, past: Expr, radius: Fraction, n: int) -> Expr:
    """A triangle filter, cut off at the edges."""
    reach = math.ceil(radius)

    def weighted(value: Callable[[Expr], Expr | int]) -> Expr:
        def step(total: Expr, k: Expr) -> Expr:
            offset = k - arg(reach - 1)
            position = before + offset
            distance = (to_float(offset) - past) * real(float(1 / radius))
            weight = 1 - maximum(distance, -distance)
            counts = (position >= 0) & (position < arg(n)) & (weight > 0)
            return total + where(counts, weight * value(position), 0)

        return long_sum(arg(2 * reach), 2 * reach, step)

    return weighted(read) / weighted(lambda position: 1)


def _resize(dst: Strided, src: Strided, axes: Sequence[int], params: Params) -> Map:
    """Resize these axes by the mode, from the last, and the two outer ones by the nearest element."""
    steps = [Fraction(n, size) for n, size in zip(src.sizes, dst.sizes, strict=True)]
    for axis in axes:
        if params.align_corners and min(n := src.sizes[axis], size := dst.sizes[axis]) > 1:
            steps[axis] = Fraction(n - 1, size - 1)

    def value(index: Sequence[Expr], axes: Sequence[int]) -> Expr:
        if not axes or params.mode == "nearest":
            return src.load(index)
        axis, *others = axes
        n = src.sizes[axes[0]]

        def read(position: Expr) -> Expr:
            return value(src.nearest([*index[:axis], position, *index[axis + 1 :]], [axis]), others)

        if n == dst.sizes[axis]:
            return value(index, others)
        if params.antialias and steps[axis] > 1:
            return _averaged(read, *centres[axis], steps[axis], n)
        return (_cubic if params.mode == "bicubic" else _linear)(read, *centres[axis])

    centres = {axis: _centre(INDEX[axis], steps[axis], params.align_corners) for axis in axes}
    nearest = [_scaled(position, step) for position, step in zip(INDEX, steps, strict=False)]
    task = Map(dst.sizes, dst.store(INDEX, value(nearest, axes)))
    task.needs_64_bits |= any(
        (step.numerator + 1) * (count + 1) >= 2**29 for step, count in zip(steps, dst.sizes, strict=True)
    )
    return task


def enlarge_in_bands(node: Tensor) -> Map | None:
    """Bicubic in one pass, if the taps repeat every few rows: those rows then share their sums across."""
    dst, src = views(node)
    mode, align_corners, _ = node.params.values()
    across, down, *outer = (Fraction(n, size) for n, size in zip(src.sizes, dst.sizes, strict=True))
    if mode != "bicubic" or align_corners or outer != [1, 1] or across == 1 or down >= 1:
        return None
    if down.denominator > _BAND or (across.numerator + 1) * (dst.sizes[0] + 1) >= 2**29:
        return None
    band = _BAND // down.denominator * down.denominator
    centre = _centre(COLUMN, across, False)
    top = ROW * arg(int(band * down))

    @cache
    def summed(row: int) -> Expr:
        return _cubic(lambda x: src.load(src.nearest([x, top + row, *INDEX[2:4]], [0, 1])), *centre)

    stores = []
    for row in range(band):
        before, past = divmod((row + Fraction(1, 2)) * down - Fraction(1, 2), 1)
        index = [COLUMN, ROW * band + row, *INDEX[2:4]]
        value = _cubic(summed, before, lift(float(past)))
        stores.append(dst.store(index, value, dst.contains(index, [1] if dst.sizes[1] % band else [])))
    return Map((dst.sizes[0], ceil_div(dst.sizes[1], band), *dst.sizes[2:]), *stores)


@lowers(
    "UPSCALE",
    FLOATS,
    mode=("nearest", "bilinear", "bicubic"),
    align_corners=(False, True),
    antialias=(False, True),
)
def upscale(node: Tensor, in_one_pass: Sequence[str] = ()) -> list[Map]:
    """`in_one_pass` has the modes whose taps a backend gathers faster than it passes over memory again."""
    dst, src = views(node)
    changed = [axis for axis in (0, 1) if dst.sizes[axis] != src.sizes[axis]]
    if len(changed) < 2:
        return [_resize(dst, src, changed, node.params)]
    # The pass along the rows gathers, so it goes where the rows are fewer.
    first, second = (0, 1) if src.sizes[1] < dst.sizes[1] else (1, 0)
    if node.params.mode in in_one_pass and not node.params.antialias:
        return [_resize(dst, src, [second, first], node.params)]
    between = Strided.scratch("f32", [(src if axis == second else dst).sizes[axis] for axis in range(4)])
    return [_resize(between, src, [first], node.params), _resize(dst, between, [second], node.params)]
