"""The blocks of the written types, with the bits of ggml's reference functions.

A block is one row of a task of sixteen columns, each of which has two elements: its own, and the one
sixteen further on. A value that is not finite makes its block's scale so, which keeps the fault visible.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..core.types import Array
from .blocks import LANES, SPAN, Block, table
from .decoders import IQ4_LEVELS
from .expr import (
    COLUMN,
    SIZE_MASK,
    Expr,
    Value,
    apply,
    arg,
    fma,
    fold,
    from_bits,
    least_of_row,
    maximum,
    minimum,
    over_row,
    quotient,
    size_bits,
    to_bits,
    to_float,
    to_int,
    where,
)
from .functions import fabs

Source = Callable[[Expr], Expr]  # a block's elements by their position in it
_HALVES = (COLUMN, COLUMN + LANES)
_SMALLEST_NORMAL = 2.0**-126
_WHOLE = 1.5 * 2**23  # a sum with it is an integer, in its low bits


def _top(x: Source, score: Callable[[Expr], Expr]) -> Expr:
    """Scores are integers, which compare cheaply on every device, and leave NaN a place."""
    return over_row("max", maximum(*(score(x(position)) for position in _HALVES)))


def _first(x: Source, bits: Expr, compared: Value) -> Expr:
    """The first element that agrees with these bits, in the `compared` ones."""
    early, late = ((apply("xor", to_bits(x(position)), bits) & compared).equals(0) for position in _HALVES)
    return x(least_of_row(where(early, _HALVES[0], where(late, _HALVES[1], SPAN - 1))))


def _extreme(x: Source) -> Expr:
    return _first(x, _top(x, size_bits), SIZE_MASK) + 0.0  # a zero loses its sign


def _in_order(bits: Expr) -> Expr:
    """A float's bits as an integer in the floats' order, and back. NaN lies at either end."""
    return apply("xor", bits, bits >> 31 & SIZE_MASK)


def _ends(x: Source) -> tuple[Expr, Expr]:
    """The lowest and the highest. If the lowest is a zero, it has the sign of the first zero."""
    highest = _in_order(_top(x, lambda value: _in_order(to_bits(value))))
    lowest = _in_order(least_of_row(minimum(*(_in_order(to_bits(x(position))) for position in _HALVES))))
    return _first(x, lowest, where((lowest & SIZE_MASK).equals(0), SIZE_MASK, -1)), from_bits(highest)


def _inverse(d: Expr) -> Expr:
    return where(fabs(d) < _SMALLEST_NORMAL, 0, quotient(1.0, d))


def _packed(block: Block, start: int, codes: list[Expr], width: int = 4) -> list[Expr]:
    """The fifth bits, if there are any, and then two codes in each byte."""
    early, late = (minimum(code, 2**width - 1) for code in codes)
    fifths = [over_row("sum", (code >> 4 & 1) << COLUMN) for code in (early, late) if width > 4]
    stores = [block.store("i16", start + 2 * k, word) for k, word in enumerate(fifths)]
    return [block.store("i8", COLUMN + (start + 2 * len(fifths)), early & 15 | late << 4), *stores]


def _centred(width: int, block: Block, x: Source) -> list[Expr]:
    half = 2 ** (width - 1)
    d = _extreme(x) * (-1 / half)
    codes = [to_int(x(position) * _inverse(d) + (half + 0.5)) for position in _HALVES]
    return [*_packed(block, 2, codes, width), block.store("f16", 0, d)]


def _from_minimum(width: int, block: Block, x: Source) -> list[Expr]:
    lowest, highest = _ends(x)
    d = quotient(highest - lowest + 0.0, 2**width - 1)
    codes = [to_int((x(position) - lowest) * _inverse(d) + 0.5) for position in _HALVES]
    return [*_packed(block, 4, codes, width), block.store("f16", 0, d), block.store("f16", 2, lowest)]


def _rounded(value: Expr) -> Expr:
    """The nearest byte. The sum rounds halves to even, so a last bit first moves them away from zero."""
    return to_bits(from_bits(to_bits(value) | 1) + _WHOLE) & 255


def _q8_0(block: Block, x: Source) -> list[Expr]:
    d = quotient(from_bits(_top(x, size_bits)), 127)
    codes = [block.store("i8", position + 2, _rounded(x(position) * _inverse(d))) for position in _HALVES]
    return [*codes, block.store("f16", 0, d)]


def _iq4_codes() -> Array:
    """The nearest level to each half from -128 on. Every border between two levels is such a half."""
    doubled_borders = np.add(IQ4_LEVELS[1:], IQ4_LEVELS[:-1])
    return np.asarray((np.arange(-256, 256)[:, None] >= doubled_borders).sum(1))


_iq4_code = table("i32", 512, _iq4_codes)
_iq4_level = table("f32", 512, lambda: np.take(IQ4_LEVELS, _iq4_codes()))


def _iq4_nl(block: Block, x: Source) -> list[Expr]:
    extreme = _extreme(x)
    is_empty = fabs(extreme) < 1e-15
    inverse = quotient(1.0, quotient(extreme, IQ4_LEVELS[0]))

    def half_of(value: Expr) -> Expr:
        """In the tables, whatever the value. -0 gets the half below, which has the same level."""
        doubled = value * inverse * 2
        nearest = (to_bits(doubled + _WHOLE) + 256) & 511
        excess = to_bits(doubled - to_float(nearest - 256)) >> 31  # -1 if it was rounded up
        return (nearest + excess) & 511

    def weighted_sum(factor: Callable[[Expr, Expr], Expr]) -> Expr:
        def add(total: Expr, position: Expr) -> Expr:
            value = x(position)
            level = _iq4_level(half_of(value))
            # Intel's OpenCL compiler reorders a loop of plain additions.
            return fma(value * value * level * factor(value, level), 1.0, total)

        return fold(arg(SPAN), 0.0, add)  # in order, since that decides the last bit

    d = quotient(weighted_sum(lambda value, level: value), weighted_sum(lambda value, level: level))
    codes = [where(is_empty, 0, _iq4_code(half_of(x(position)))) for position in _HALVES]
    return [*_packed(block, 2, codes), block.store("f16", 0, where(is_empty, 0, d), COLUMN < 1)]


ENCODERS: dict[str, Callable[[Block, Source], list[Expr]]] = {
    "q4_0": partial(_centred, 4),
    "q4_1": partial(_from_minimum, 4),
    "q5_0": partial(_centred, 5),
    "q5_1": partial(_from_minimum, 5),
    "q8_0": _q8_0,
    "iq4_nl": _iq4_nl,
}


def f8_e4m3(value: Expr) -> Expr:
    """The byte for a value: to nearest even, and saturating."""
    size = minimum(fabs(value), 448)
    exact = to_bits(size)
    normal = (exact + (exact >> 20 & 1) + (2**19 - 1) >> 20) - (120 << 3)
    subnormal = to_bits(size + 2.0**14) & 15  # next to 2**14, f32's steps are those of f8's subnormals
    code = where(size < 2.0**-6, subnormal, normal) | to_bits(value) >> 24 & 128
    return where(value.equals(value), code, 127)
