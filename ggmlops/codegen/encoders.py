"""The blocks of the written types, with the bits of ggml's reference functions.

A block is one row of a task of sixteen columns, each of which has two elements: its own, and the one
sixteen further on. A value that is not finite makes its block's scale so, which keeps the fault visible.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..core.types import Array
from .blocks import LANES, SPAN, Block, table
from .decoders import IQ4_LEVELS
from .expr import (
    COLUMN,
    Expr,
    arg,
    fma,
    fold,
    least_of_row,
    maximum,
    minimum,
    over_row,
    quotient,
    to_bits,
    to_int,
    top_number,
    where,
)
from .functions import fabs, floor, nearest

Source = Callable[[Expr], Expr]  # a block's elements by their position in it
_HALVES = (COLUMN, COLUMN + LANES)
_SMALLEST_NORMAL = 2.0**-126


def _top(early: Expr, late: Expr) -> Expr:
    return top_number(maximum(early, late))


def _ranked(score: Expr) -> Expr:
    """NaN as the highest score."""
    return where(score.equals(score), score, math.inf)


def _best(x: Source, score: Callable[[Expr], Expr]) -> Expr:
    """The first element with the highest score."""
    early, late = (_ranked(score(x(position))) for position in _HALVES)
    top = _top(early, late)
    position = where(early.equals(top), _HALVES[0], where(late.equals(top), _HALVES[1], SPAN - 1))
    return x(least_of_row(position))


def _extreme(x: Source) -> Expr:
    return _best(x, fabs) + 0.0  # a zero loses its sign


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
    lowest = _best(x, Expr.__neg__)
    highest = _top(*map(x, _HALVES))
    d = quotient(highest - lowest + 0.0, 2**width - 1)
    codes = [to_int((x(position) - lowest) * _inverse(d) + 0.5) for position in _HALVES]
    return [*_packed(block, 4, codes, width), block.store("f16", 0, d), block.store("f16", 2, lowest)]


def _q8_0(block: Block, x: Source) -> list[Expr]:
    d = quotient(_top(*(_ranked(fabs(x(position))) for position in _HALVES)), 127)
    codes = [
        block.store("i8", position + 2, to_int(nearest(x(position) * _inverse(d)))) for position in _HALVES
    ]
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
        return to_int(floor(minimum(maximum(value * inverse * 2, -256), 255))) + 256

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
