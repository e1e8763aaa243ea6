"""How mmvq's columns meet its weights: in f32, or in integers.

A column of blocks passes through shared memory, since an item's part of it is a whole cache line.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from ..blocks import LANES
from ..expr import (
    Expr,
    Value,
    apply,
    fma,
    from_bits,
    lift,
    maximum,
    size_bits,
    to_bits,
    to_float,
    to_int,
    where,
)
from ..strided import Strided
from .printer import ITEM, GroupPrinter, in_pairs
from .spans import Half, any_element, dot_of_bytes, in_bytes, in_levels, under_one_scale
from .tiles import QUADS
from .words import EACH_BYTE, quad, side_by_side

_PITCH = QUADS + 1  # of a span, so that neighbours lie in different banks
_BITS = 30  # of a span's largest value, without its sign


class InQuads:
    """For weights of floats. An item has a quad of them in each turn."""

    def __init__(self, kernel: GroupPrinter, a: Strided, team: int, columns: int) -> None:
        self._kernel, self._a, self._team, self._columns = kernel, a, team, columns

    def weights(self, a: Strided, part: Expr, row: Sequence[Expr]) -> list[Half]:
        return [Half(quad(a, part, row), lift(1.0))]

    def places(self, turn: Expr) -> list[tuple[Expr, Value]]:
        """The number and the column of each quad that an item loads."""
        return [(turn * self._team + ITEM % self._team, column) for column in range(self._columns)]

    def staged(self, quads: list[list[Expr]]) -> Callable[[int], Any]:
        """What it returns gives the item's terms of a column."""
        return quads.__getitem__

    def dot(self, weights: Sequence[Half], terms: Any) -> Expr:
        return _dot(weights[0].levels, terms)


class InSpans(InQuads):
    """A scale multiplies the sum of its terms, and an offset the sum of the column's values."""

    def __init__(self, kernel: GroupPrinter, a: Strided, team: int, columns: int) -> None:
        super().__init__(kernel, a, team, columns)
        self._staged = kernel.shared("staged", columns * team * _PITCH, 4)
        self._count = columns * team * QUADS
        self._own = [ITEM + first for first in range(0, self._count, kernel.items)]

    def weights(self, a: Strided, part: Expr, row: Sequence[Expr]) -> list[Half]:
        return in_levels(a, part, row)

    def places(self, turn: Expr) -> list[tuple[Expr, Value]]:
        each = self._team * QUADS
        return [(turn * each + at % each, at // each) for at in self._own]

    def staged(self, quads: list[list[Expr]]) -> Callable[[int], Any]:
        self._stage(dict(zip(self._own, quads, strict=True)))
        self._kernel.barrier()
        return lambda column: self._terms((ITEM % self._team + column * self._team) * _PITCH)

    def _stage(self, quads: dict[Expr, list[Expr]]) -> None:
        self._kernel.barrier()
        for at, values in quads.items():
            with self._kernel.when(at < self._count):
                self._kernel.write(self._staged, at + at // QUADS, values)

    def _terms(self, first: Expr) -> Any:
        values = [x for k in range(QUADS) for x in self._kernel.read(self._staged, first + k)]
        return [(half, self._kernel.now(in_pairs(half))) for half in (values[:LANES], values[LANES:])]

    def dot(self, weights: Sequence[Half], terms: Any) -> Expr:
        pairs = zip(weights, terms, strict=True)
        return in_pairs([_scaled(half, _dot(half.levels, values), total) for half, (values, total) in pairs])


class InBytes(InSpans):
    """A span's values become integers of four signed bytes, counted from the largest.

    A staged quad has a word for each of those bytes, and a ninth has the span's unit and its sums.
    One value that is not finite spoils its span.
    """

    def __init__(self, kernel: GroupPrinter, a: Strided, team: int, columns: int) -> None:
        super().__init__(kernel, a, team, columns)
        self._exponents, self._sums = (
            kernel.shared(name, len(self._own) * kernel.items) for name in ("exponents", "quad_sums")
        )
        self._has_offset = any_element(a).offset is not None

    def weights(self, a: Strided, part: Expr, row: Sequence[Expr]) -> list[Half]:
        return in_bytes(a, part, (0, 1), row)

    def _stage(self, quads: dict[Expr, list[Expr]]) -> None:
        kernel = self._kernel
        for at, values in quads.items():
            kernel.write(self._exponents, at, [to_float(reduce(maximum, map(size_bits, values)) >> 23)])
            if self._has_offset:
                kernel.write(self._sums, at, [in_pairs(values)])
        kernel.barrier()
        for at, values in quads.items():
            with kernel.when(at < self._count):
                self._write(at, values)

    def _write(self, at: Expr, values: Sequence[Expr]) -> None:
        kernel = self._kernel
        exponents = [kernel.read(self._exponents, (at & -QUADS) + k)[0] for k in range(QUADS)]
        exponent = to_int(reduce(maximum, exponents, lift(float(_BITS))))
        gain = from_bits(2 * 127 + _BITS - 1 - exponent << 23)
        # With 128 added to each byte and taken off again, they all count with their sign.
        numbers = [apply("xor", to_int(x * gain) + 128 * EACH_BYTE, 128 * EACH_BYTE) for x in values]
        words = [side_by_side([each >> 8 * k for each in numbers]) for k in range(4)]
        kernel.write(self._staged, at + at // QUADS, [*map(from_bits, words)])
        with kernel.when((at % QUADS).equals(0)):
            unit = from_bits(where(exponent < 255, exponent - (_BITS - 1) << 23, -1))
            low, high = (
                kernel.total(self._sums, (at & -QUADS) + k, 4) if self._has_offset else unit for k in (0, 4)
            )
            kernel.write(self._staged, at + at // QUADS + QUADS, [unit, low + high, low, high])

    def _terms(self, first: Expr) -> Any:
        return [self._kernel.read(self._staged, first + k) for k in range(_PITCH)]

    def dot(self, weights: Sequence[Half], terms: Any) -> Expr:
        *quads, (unit, whole, *by_half) = terms
        parts = []
        for run in under_one_scale(self._a):
            levels = [word for half in run for word in weights[half].levels]
            own = [each for half in run for each in quads[4 * half : 4 * half + 4]]
            dot = _whole([dot_of_bytes(levels, [to_bits(each[k]) for each in own]) for k in range(4)]) * unit
            parts.append(_scaled(weights[run[0]], dot, whole if len(run) > 1 else by_half[run[0]]))
        return in_pairs(parts)


def _whole(by_byte: Sequence[Expr]) -> Expr:
    low, high = (to_float(by_byte[k + 1] * 256 + by_byte[k]) for k in (0, 2))
    return fma(high, 65536.0, low)


def _scaled(half: Half, dot: Expr, total: Expr) -> Expr:
    return dot * half.scale if half.offset is None else fma(half.offset, total, dot * half.scale)


def _dot(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """In two sums, which do not wait for each other."""
    totals = [a[0] * b[0], a[1] * b[1]]
    for k in range(2, len(a)):
        totals[k % 2] = fma(a[k], b[k], totals[k % 2])
    return totals[0] + totals[1]
