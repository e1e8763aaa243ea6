"""Pooling, and its gradient."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..codegen.elementwise import zeros
from ..codegen.expr import Expr, Value, arg, largest, maximum, minimum, real, to_float, where
from ..codegen.map import Map
from ..codegen.sliding import Slide, in_memory_order, interior, leaving_axes, over_window, overlap, sum_window
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS
from ..runtime.task import Task
from .table import lowers

_LOWEST = float(np.finfo(np.float32).min)


def _window(node: Tensor) -> list[Slide]:
    axes = range(len(node.params) // 3)
    return [Slide(*(node.params[f"{name}{axis}"] for name in "ksp")) for axis in axes]


def _number(window: Sequence[Slide], tap: Sequence[Expr]) -> Expr:
    return tap[0] + tap[1] * (window[0].taps if tap[1].op == "const" else arg(window[0].taps))


class _Windows:
    """Formulas over the part of an image that each element of `dst` sees."""

    def __init__(self, dst: Strided, image: Strided, window: Sequence[Slide]) -> None:
        self._dst = dst
        self._image = image
        self._window = window
        self._sizes, self.index = in_memory_order(dst)
        self._leaving = leaving_axes(image, window, dst.sizes)

    def _seen(self, tap: Sequence[Expr]) -> list[Expr]:
        moved = [slide.tap(at, k) for slide, at, k in zip(self._window, self.index, tap, strict=False)]
        return [*moved, *self.index[len(moved) :]]

    def _pixel(self, tap: Sequence[Expr], padding: float) -> Expr:
        seen = self._seen(tap)
        inside = self._image.contains(seen, self._leaving)
        pixel = self._image.load(seen, inside)
        return pixel if inside is None or not padding else where(inside, pixel, padding)

    def fold(self, initial: Value, padding: float, step: Callable[..., Expr]) -> Expr:
        """`step(total, pixel, *tap)` for each tap."""
        taps = [slide.taps for slide in self._window]
        return over_window(taps, initial, lambda total, *tap: step(total, self._pixel(tap, padding), *tap))

    def total(self) -> Expr:
        taps = [slide.taps for slide in self._window]
        return sum_window(taps, lambda total, *tap: total + self._pixel(tap, 0))

    def largest(self, clamps: bool = False) -> Expr:
        """With `clamps` a tap in the padding needs no test: it reads the edge, which is in its window."""
        axes = zip(self._window, self._dst.sizes, self._image.sizes, strict=False)
        if clamps and all(
            n and s.pad < s.taps and (count - 1) * s.stride - s.pad < n for s, count, n in axes
        ):

            def step(top: Expr, *tap: Expr) -> Expr:
                return largest(self._image.load(self._image.nearest(self._seen(tap), self._leaving)), top)

            return over_window([slide.taps for slide in self._window], _LOWEST, step)
        return self.fold(_LOWEST, _LOWEST, lambda top, x, *_: largest(x, top))

    def task(self, value: Expr) -> Map:
        lean = interior(self._image, self._window, self.index, self._leaving)
        return Map(self._sizes, self._dst.store(self.index, value), interior=lean)


@lowers("POOL_1D POOL_2D", FLOATS, op=("max", "avg"))
def pool(node: Tensor, clamps: bool = False) -> list[Task]:
    dst, image = views(node)
    window = _window(node)
    windows = _Windows(dst, image, window)
    if node.params.op == "max":
        return [windows.task(windows.largest(clamps))]
    total = windows.total()
    if len(window) > 1 or not window[0].pad:
        return [windows.task(total * real(1 / math.prod(slide.taps for slide in window)))]
    first = windows.index[0] * arg(window[0].stride) - arg(window[0].pad)  # POOL_1D counts no padding
    count = minimum(first + arg(window[0].taps), arg(image.sizes[0])) - maximum(first, 0)
    return [windows.task(total / to_float(maximum(count, 1)))]


@lowers("POOL_2D_BACK", FLOATS, op=("max", "avg"))
def pool_2d_back(node: Tensor, overlap: Callable[..., Map] = overlap) -> list[Task]:
    dst, gradient, image = views(node)
    window = _window(node)
    if 0 in gradient.sizes:
        return [zeros(dst)]
    taps = math.prod(slide.taps for slide in window)
    winners = Strided.scratch("i8" if taps < 128 else "i32", gradient.sizes)

    def share(at: Sequence[Expr], tap: Sequence[Expr], outer: Sequence[Expr], exists: Expr | None) -> Expr:
        given = gradient.load([*at, *outer], exists)
        if node.params.op == "avg":
            return given * real(1 / taps)
        return where(winners.load([*at, *outer], exists).equals(_number(window, tap)), given, 0.0)

    spread = overlap(dst, window, gradient.sizes, share)
    if node.params.op == "avg":
        return [spread]
    windows = _Windows(winners, image, window)
    top = windows.largest()
    nobody = arg(taps)

    def earliest(found: Expr, x: Expr, *tap: Expr) -> Expr:
        if_it_wins = minimum(found, _number(window, tap))
        return where(x.equals(x), where(x.equals(top), if_it_wins, found), if_it_wins)

    return [windows.task(windows.fold(nobody, -math.inf, earliest)), spread]
