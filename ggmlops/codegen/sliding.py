"""Sliding windows: formulas in which each element of the result reads a neighbourhood."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ..core.integers import ceil_div
from .access import all_of
from .expr import COLUMN, INDEX, RUN, Expr, Value, arg, fold, lift, long_sum, stride
from .map import Map
from .strided import Strided

_UNROLLED_TAPS = 5  # a small window stays in registers for the whole row
_CELL = 4  # pixels, each of which is a store

Term = Callable[[Sequence[Expr], Sequence[Expr], Sequence[Expr], Expr | None], Expr]


def in_memory_order(dst: Strided) -> tuple[list[int], list[Expr]]:
    """A task's sizes, with columns along the result's fastest axis, and the index on each of its axes."""
    order = sorted(range(len(dst.sizes)), key=lambda axis: (dst.sizes[axis] == 1, dst.strides[axis]))
    return [dst.sizes[axis] for axis in order], [INDEX[order.index(axis)] for axis in range(len(order))]


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    pad: int = 0
    dilation: int = 1

    def tap(self, position: Expr, k: Expr) -> Expr:
        """Where tap `k` of the window at `position` lies in the source."""
        step, pad, dilation = _arguments(self, COLUMN in position.free | k.free)
        return position * step + (k * dilation - pad)

    def interior(self, n: int) -> range:
        """The positions whose windows lie wholly inside a source of `n` elements."""
        last = (n - 1 + self.pad - (self.taps - 1) * self.dilation) // self.stride
        return range(ceil_div(self.pad, self.stride), last + 1)

    @property
    def visits(self) -> int:
        """How many windows `visitor` must try."""
        return ceil_div(self.taps, self.stride) if self.dilation == 1 else self.taps

    def visitor(self, place: Expr, attempt: Expr) -> tuple[Expr, Expr, Expr | None]:
        """A window that may cover a place, the tap that would lie there, and whether it does."""
        step, pad, dilation = _arguments(self, COLUMN in place.free)
        cell, phase = self._divided(place + pad)
        if self.dilation > 1:
            back, rest = self._divided(attempt * dilation)
            return cell - back, attempt, rest.equals(phase) if self.stride > 1 else None
        k = phase + attempt * step
        return cell - attempt, k, k < arg(self.taps) if self.taps % self.stride else None

    def covering(self, phase: int) -> list[tuple[int, int]]:
        """Each window over the place `cell * stride + phase`, counted from `cell`, and its tap there."""
        shifts = [divmod(phase + self.pad - k * self.dilation, self.stride) for k in range(self.taps)]
        return [(shift, k) for k, (shift, rest) in enumerate(shifts) if not rest]

    def _divided(self, value: Expr) -> tuple[Expr, Expr]:
        if self.stride == 1:
            return value, lift(0)
        if self.stride.bit_count() == 1:
            return value >> arg(self.stride.bit_length() - 1), value & arg(self.stride - 1)
        step = _arguments(self, False)[0]
        whole = value // step
        return whole, value - whole * step


@lru_cache(maxsize=256)
def _arguments(slide: Slide, along_columns: bool) -> tuple[Value, Value, Value]:
    """Its stride, pad and dilation. All taps get the same ones, so that a compiler shares their work.

    Only along the columns do the plain values make loads wider, and so earn a kernel of their own.
    """
    if not along_columns:
        return arg(slide.stride), arg(slide.pad), arg(slide.dilation)
    step, dilation = (1 if n == 1 else stride(n) for n in (slide.stride, slide.dilation))
    return step, arg(slide.pad) if slide.pad else 0, dilation


def slides(taps: Sequence[int], steps: Sequence[int]) -> list[Slide]:
    """A window from ggml's order of parameters: all strides, all pads, all dilations."""
    return [Slide(n, *steps[axis :: len(taps)]) for axis, n in enumerate(taps)]


def leaving_axes(image: Strided, window: Sequence[Slide], positions: Sequence[int]) -> list[int]:
    """The axes on which some window reaches outside the image."""
    inside = [slide.interior(n) for slide, n in zip(window, image.sizes, strict=False)]
    return [axis for axis, span in enumerate(inside) if span.start > 0 or span.stop < positions[axis]]


def interior(
    image: Strided, window: Sequence[Slide], index: Sequence[Expr], leaving: list[int]
) -> range | None:
    """For a task over the windows' positions, if its columns run along an axis that they leave."""
    return next((window[axis].interior(image.sizes[axis]) for axis in leaving if index[axis] is COLUMN), None)


def over_window(taps: Sequence[int], initial: Value, step: Callable[..., Expr]) -> Expr:
    """Fold `step(total, x, y, ...)` over a window."""
    counts = [n if max(taps) <= _UNROLLED_TAPS else arg(n) for n in taps]

    def within(total: Value, *outer: Expr) -> Expr:
        if len(outer) == len(counts):
            return step(total, *outer)
        return fold(counts[-1 - len(outer)], total, lambda so_far, k: within(so_far, k, *outer))

    return within(initial)


def sum_window(taps: Sequence[int], step: Callable[..., Expr]) -> Expr:
    """`over_window` for a step that adds. In a large window, each line is summed by itself."""
    if math.prod(taps) <= RUN:
        return over_window(taps, 0.0, step)

    def within(*outer: Expr) -> Expr:
        n = taps[-1 - len(outer)]
        is_line = len(outer) == len(taps) - 1
        if is_line:
            return long_sum(arg(n), n, lambda total, k: step(total, k, *outer))
        return long_sum(arg(n), n, lambda total, k: total + within(k, *outer))

    return within()


def _within(position: Sequence[Expr], limits: Sequence[Expr]) -> list[Expr]:
    return [(at >= 0) & (at < n) for at, n in zip(position, limits, strict=False)]


def overlap(
    dst: Strided,
    window: Sequence[Slide],
    positions: Sequence[int],
    term: Term,
    order: Sequence[int] = (),
) -> Map:
    """Each element is the sum of `term(position, tap, outer axes, when)` over the windows that cover it.

    The term must be 0 unless `when` holds. `order` has the axes of `dst` as the task's, if those differ.
    """
    order = order or range(len(dst.sizes))
    index = [INDEX[order.index(axis)] for axis in range(len(order))]

    limits = [arg(n) for n in positions]

    def add(total: Expr, *attempts: Expr) -> Expr:
        found = [slide.visitor(*each) for slide, *each in zip(window, index, attempts, strict=False)]
        at, tap, fits = zip(*found, strict=True)
        return total + term(at, tap, index[len(window) :], all_of([*fits, *_within(at, limits)]))

    total = sum_window([slide.visits for slide in window], add)
    return Map([dst.sizes[axis] for axis in order], dst.store(index, total))


def overlap_by_cells(dst: Strided, window: Sequence[Slide], positions: Sequence[int], term: Term) -> Map:
    """`overlap`, where each element of the task writes the cell of pixels that one stride moves over.

    Which taps reach which pixel of a cell is known before compiling, and the pixels share their loads.
    """
    rank = len(window)
    limits = [arg(n) for n in positions]
    stores = []
    if (
        math.prod(slide.stride for slide in window) > _CELL
        or max(slide.taps for slide in window) > _UNROLLED_TAPS
    ):
        return overlap(dst, window, positions, term)
    outer = INDEX[rank : len(dst.sizes)]
    cells = [ceil_div(n, each.stride) for n, each in zip(dst.sizes, window, strict=False)]
    ragged = [axis for axis, slide in enumerate(window) if dst.sizes[axis] % slide.stride]
    for phases in product(*(range(slide.stride) for slide in window)):
        total = lift(0.0)
        for found in product(*map(Slide.covering, window, phases)):
            at = [cell + shift for cell, (shift, _) in zip(INDEX, found, strict=False)]
            total += term(at, [lift(k) for _, k in found], outer, all_of(_within(at, limits)))
        pixel = [
            cell * slide.stride + phase for cell, slide, phase in zip(INDEX, window, phases, strict=False)
        ]
        stores.append(dst.store([*pixel, *outer], total, dst.contains(pixel, ragged)))
    return Map([*cells, *dst.sizes[rank:]], *stores)
