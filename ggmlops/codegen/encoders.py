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
    to_int,
    where,
)
from .functions import fabs

Source = Callable[[Expr], Expr]  # a block's elements by their position in it
_HALVES = (COLUMN, COLUMN + LANES)
_SIGN = ~SIZE_MASK
_SMALLEST_NORMAL = 2.0**-126
_WHOLE = 1.5 * 2**23  # a sum with it is an integer, in its low bits


def _top(x: Source, score: Callable[[Expr], Expr]) -> Expr:
    """Scores are integers, which compare cheaply on every device, and leave NaN a place."""
    return over_row("max", maximum(*(score(x(position)) for position in _HALVES)))


def _largest_sizes(x: Source) -> tuple[Expr, Expr]:
    """The bits of the largest size with a plus, and with a minus. Each is negative if there is none."""
    return _top(x, to_bits), _top(x, lambda value: apply("xor", to_bits(value), _SIGN))


def _sign_of_first(x: Source, size: Expr, when: Expr) -> Expr:
    """The sign bit of the first element of this size. It is seldom needed, and only right `when` it is."""

    def rank(at: Expr) -> Expr:
        return where(size_bits(x(at)).equals(size), (SPAN - at) * 2 + (to_bits(x(at)) >> 31 & 1), 0)

    return (over_row("max", maximum(*map(rank, _HALVES)), when) & 1) * _SIGN


def _extreme(x: Source) -> Expr:
    """The first of the largest size. A zero loses its sign."""
    plus, minus = _largest_sizes(x)
    is_tie = plus.equals(minus) & (minus > 0)
    sign = where(is_tie, _sign_of_first(x, plus, is_tie), where(minus > maximum(plus, 0), _SIGN, 0))
    return from_bits(maximum(plus, minus) | sign)


def _ends(x: Source) -> tuple[Expr, Expr]:
    """The lowest and the highest. If the lowest is a zero, it has the sign of the first zero."""
    plus, minus = _largest_sizes(x)
    innermost = least_of_row(minimum(*(to_bits(x(position)) for position in _HALVES)))  # if all have one sign
    is_zero = minus.equals(0)
    lowest = where(is_zero, _sign_of_first(x, minus, is_zero), where(minus < 0, innermost, minus | _SIGN))
    return from_bits(lowest), from_bits(where(plus < 0, innermost, plus))


def _inverse(d: Expr) -> Expr:
    return where(fabs(d) < _SMALLEST_NORMAL, 0, quotient(1.0, d))


def _packed(block: Block, start: int, codes: list[Expr], width: int = 4) -> list[Expr]:
    """The fifth bits, if there are any, and then two codes in each byte."""
    early, late = codes
    fifths = [over_row("sum", (code & 16) << COLUMN) >> 4 for code in codes if width > 4]
    stores = [block.store("i16", start + 2 * k, word) for k, word in enumerate(fifths)]
    return [block.store("i8", COLUMN + (start + 2 * len(fifths)), early & 15 | late << 4), *stores]


def _centred(width: int, block: Block, x: Source) -> list[Expr]:
    half = 2 ** (width - 1)
    d = _extreme(x) * (-1 / half)
    codes = [to_int(x(position) * _inverse(d) + (half + 0.5)) for position in _HALVES]
    return [
        *_packed(block, 2, [minimum(code, 2**width - 1) for code in codes], width),
        block.store("f16", 0, d),
    ]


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


def _iq4_entries() -> Array:
    """For each half from -128 on, the nearest level's bits and its code. Every border is such a half."""
    doubled_borders = np.add(IQ4_LEVELS[1:], IQ4_LEVELS[:-1])
    codes = (np.arange(-256, 256)[:, None] >= doubled_borders).sum(1)
    return np.asarray(np.array(IQ4_LEVELS, np.float32).view(np.int32)[codes] | codes)


_iq4_entry = table("i32", 512, _iq4_entries)


def _iq4_nl(block: Block, x: Source) -> list[Expr]:
    extreme = _extreme(x)
    is_empty = fabs(extreme) < 1e-15
    inverse = quotient(1.0, quotient(extreme, IQ4_LEVELS[0]))

    def entry(value: Expr) -> Expr:
        """Less a half, a value on a border is a tie. It rounds back up: borders are even in quarters."""
        quarters = to_bits(value * (inverse * 4) - 0.5 + (_WHOLE + 512))
        return _iq4_entry(quarters >> 1 & 511)

    def weighted_sum(factor: Callable[[Expr, Expr], Expr]) -> Expr:
        def add(total: Expr, position: Expr) -> Expr:
            value = x(position)
            level = from_bits(entry(value) & -16)
            # Intel's OpenCL compiler reorders a loop of plain additions.
            return fma(value * value * level * factor(value, level), 1.0, total)

        return fold(arg(SPAN), 0.0, add)  # in order, since that decides the last bit

    d = quotient(weighted_sum(lambda value, level: value), weighted_sum(lambda value, level: level))
    codes = [entry(x(position)) & where(is_empty, 0, 15) for position in _HALVES]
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
