"""The value of an element of each quantised type, with ggml's roundings.

A decoder takes a block and a place in it. With the lane as the column, scales are worked out once for
sixteen elements, and codes are loaded as runs.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from ..core.types import Array
from .blocks import LANES, SPAN, Block, bits, counted, table
from .expr import COLUMN, Expr, Value, apply, fma, from_bits, to_bits, to_float, where

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_iq4_level = table("f32", 16, lambda: np.array(IQ4_LEVELS))
_doubled_f4 = table("f32", 16, lambda: np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]))
# An eighth sign makes the number of negative ones even.
_eight_signs = table("i16", 128, lambda: np.array([n | n.bit_count() % 2 << 7 for n in range(128)]))


class Place(NamedTuple):
    span: Expr  # which 32 elements of the block
    half: Expr | int  # which sixteen of those
    lane: Expr

    @property
    def group(self) -> Expr:
        """Which sixteen of the block."""
        return self.span * 2 + self.half

    @property
    def in_span(self) -> Expr:
        return self.lane + self.half * LANES


class Scaled(NamedTuple):
    """An element. Its level is a float that a signed byte could hold, and sixteen lanes share the rest."""

    level: Expr
    scale: Expr
    offset: Expr | None = None

    @property
    def value(self) -> Expr:
        """The product is exact where there is an offset, so fusing changes nothing."""
        return self.level * self.scale if self.offset is None else fma(self.level, self.scale, self.offset)


def _legacy(x: Block, at: Place, *, has_minimum: bool, has_fifth_bit: bool) -> Scaled:
    start = 4 if has_minimum else 2
    code = bits(x.u8(at.lane + (start + 4 * has_fifth_bit)), at.half * 4, 4)
    if has_fifth_bit:
        code |= bits(x.u16(at.half * 2 + start), at.lane, 1) << 4
    if has_minimum:
        return Scaled(counted(code), x.f16(0), x.f16(2))
    return Scaled(counted(code, -16 if has_fifth_bit else -8), x.f16(0))


def _pair_of_bits(x: Block, at: Place, start: int) -> Expr:
    """Four spans share 32 bytes."""
    return bits(x.u8((at.span >> 2) * SPAN + start + at.in_span), (at.span & 3) * 2, 2)


def _q2_k(x: Block, at: Place) -> Scaled:
    both = x.u8(at.group)
    scale, minimum = x.f16(80) * to_float(both & 15), x.f16(82) * to_float(both >> 4)
    return Scaled(counted(_pair_of_bits(x, at, 16)), scale, -minimum)


def _q3_k(x: Block, at: Place) -> Scaled:
    group = at.group
    low = bits(x.u8((group & 7) + 96), (group >> 3) * 4, 4)
    high = bits(x.u8((group & 3) + 104), (group >> 2) * 2, 2)
    code = _pair_of_bits(x, at, 32) | bits(x.u8(at.in_span), at.span, 1) << 2
    return Scaled(counted(code, -4), x.f16(108) * to_float((low | high << 4) - 32))


def _q4_or_q5_k(x: Block, at: Place, *, has_fifth_bit: bool) -> Scaled:
    def six_bits(which: int) -> Expr:
        """The first four spans have a byte each. Its two spare bits go to one of the last four."""
        own, shared = x.u8((at.span & 3) + (4 + 4 * which)), x.u8((at.span & 3) + 12)
        return to_float(where(at.span < 4, own & 63, bits(shared, 4 * which, 4) | own >> 6 << 4))

    start = (at.span >> 1) * SPAN + (48 if has_fifth_bit else 16)
    code = bits(x.u8(start + at.in_span), (at.span & 1) * 4, 4)
    if has_fifth_bit:
        code |= bits(x.u8(at.in_span + 16), at.span, 1) << 4
    return Scaled(counted(code), x.f16(0) * six_bits(0), -(x.f16(2) * six_bits(1)))


def _q6_k(x: Block, at: Place) -> Scaled:
    low = bits(x.u8((at.span & 4) * 16 + (at.span & 1) * SPAN + at.in_span), (at.span & 2) * 2, 4)
    scale = x.f16(208) * to_float(x.load("i8", at.group + 192))
    return Scaled(counted(low | _pair_of_bits(x, at, 128) << 4, -32), scale)


def _tq1_0(x: Block, at: Place) -> Scaled:
    """Runs of 32, 16 and 4 bytes. Each is a fraction of 256, whose digits in base 3 are the codes."""
    group = at.group
    in_run = x.u8(where(group < 10, at.half * LANES, 32) + at.lane)
    fraction = where(group < 15, in_run, bits(x.word(48), (at.lane & 3) * 8, 8))
    digit = where(group < 15, where(group < 10, at.span, group - 10), at.lane >> 2)
    power = where(digit < 4, bits(27 << 24 | 9 << 16 | 3 << 8 | 1, (digit & 3) * 8, 8), 81)
    return Scaled(counted((fraction * power & 255) * 3 >> 8, -1), x.f16(52))


# The codebook that each type takes its levels from, by its name in the `gguf` package.
CODEBOOKS = {type: type.upper() for type in ("iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")}
CODEBOOKS["iq1_m"] = "IQ1_S"


@cache
def codebook(name: str) -> Array:
    """The entries' levels side by side, a byte each."""
    import gguf.quants  # slow to import, and gates need none of it

    holder = getattr(gguf.quants, name)
    holder.init_grid()
    return np.asarray(holder.grid, np.int8).reshape(-1)


@cache
def _codebook(name: str, count: int) -> Callable[[Expr], Expr]:
    return table("i8", count + 2 * LANES, lambda: np.pad(codebook(name), LANES))


def _in_parts(lane: Expr, count: int, of_part: Callable[[Value, Expr, Expr | None], Expr]) -> Expr:
    """For a half in equal parts. `of_part` takes a part's number, the lane within it, and when to load.

    A lane picks its part. Columns instead work every part out as a whole run, and keep their own.
    """
    width = LANES // count
    if lane is not COLUMN:
        return of_part(lane >> width.bit_length() - 1, lane & width - 1, None)
    runs = [
        of_part(k, lane - k * width, (lane >= k * width) & (lane < (k + 1) * width)) for k in range(count)
    ]
    return reduce(lambda value, k: where(lane < k * width, value, runs[k]), range(1, count), runs[0])


def _level(name: str, size: int, width: int, lane: Expr, entry: Callable[[Value], Expr]) -> Expr:
    """From a codebook of so many entries, which lie side by side in a half."""
    look_up = _codebook(name, size * width)
    return _in_parts(lane, LANES // width, lambda k, within, _: look_up(entry(k) * width + LANES + within))


def _odd(scale: Expr) -> Expr:
    return to_float(scale * 2 + 1)


def _signed(level: Expr, signs: Expr, bit: Expr) -> Expr:
    return from_bits(apply("xor", to_bits(to_float(level)), bits(signs, bit, 1) << 31))


def _signed_by_seven(level: Expr, lane: Expr, seven: Callable[[Value], Expr]) -> Expr:
    return _signed(level, _in_parts(lane, 2, lambda k, *_: _eight_signs(seven(k))), lane & 7)


def _scaled_by_word(word: Expr, at: Place, unit: Expr, level: Expr) -> Scaled:
    """The word has seven signs for each eight elements of the span, and then its scale."""
    signed = _signed_by_seven(level, at.lane, lambda k: bits(word, at.half * 14 + 7 * k, 7))
    return Scaled(signed, unit * _odd(bits(word, 28, 4)))


def _iq2_xxs(x: Block, at: Place) -> Scaled:
    level = _level("IQ2_XXS", 256, 8, at.lane, lambda k: x.u8(at.span * 8 + (at.half * 2 + 2 + k)))
    return _scaled_by_word(x.word(at.span * 8 + 6), at, x.f16(0) * 0.125, level)


def _iq3_xxs(x: Block, at: Place) -> Scaled:
    level = _level("IQ3_XXS", 256, 4, at.lane, lambda k: x.u8(at.group * 4 + (2 + k)))
    return _scaled_by_word(x.word(at.span * 4 + 66), at, x.f16(0) * 0.25, level)


def _iq2_xs(x: Block, at: Place) -> Scaled:
    def code(k: Value) -> Expr:
        return x.u16(at.group * 4 + (2 + 2 * k))

    scale = x.f16(0) * 0.125 * _odd(bits(x.u8(at.span + 66), at.half * 4, 4))
    level = _level("IQ2_XS", 512, 8, at.lane, lambda k: code(k) & 511)
    return Scaled(_signed_by_seven(level, at.lane, lambda k: code(k) >> 9), scale)


def _iq2_s(x: Block, at: Place) -> Scaled:
    high = x.u8(at.span + 66) >> at.half * 4
    level = _level(
        "IQ2_S", 1024, 8, at.lane, lambda k: x.u8(at.group * 2 + (2 + k)) | bits(high, 2 * k, 2) << 8
    )
    scale = x.f16(0) * 0.125 * _odd(bits(x.u8(at.span + 74), at.half * 4, 4))
    return Scaled(_signed(level, x.u16(at.group * 2 + 34), at.lane), scale)


def _iq3_s(x: Block, at: Place) -> Scaled:
    high = x.u8(at.span + 66) >> at.half * 4
    level = _level("IQ3_S", 512, 4, at.lane, lambda k: x.u8(at.group * 4 + (2 + k)) | bits(high, k, 1) << 8)
    scale = x.f16(0) * _odd(bits(x.u8((at.span >> 1) + 106), (at.span & 1) * 4, 4))
    return Scaled(_signed(level, x.u16(at.group * 2 + 74), at.lane), scale)


def _shifted(lane: Expr, entry: Callable[[Value], Expr], is_lowered: Expr, scale: Expr) -> Scaled:
    """Each level moves by an eighth, so they are counted in eighths."""
    eighths = _level("IQ1_S", 2048, 8, lane, entry) * 8 + where(is_lowered.equals(0), 129, 127)
    return Scaled(counted(eighths, -128), scale * 0.125)


def _iq1_s(x: Block, at: Place) -> Scaled:
    def entry(k: Value) -> Expr:
        return x.u8(at.group * 2 + (2 + k)) | bits(high, at.half * 6 + 3 * k, 3) << 8

    high = x.u16(at.span * 2 + 34)
    return _shifted(at.lane, entry, high >> 15, x.f16(0) * _odd(bits(high, 12, 3)))


def _iq1_m(x: Block, at: Place) -> Scaled:
    """The top four bits of each of the last four pairs of bytes are a quarter of an f16 scale."""

    def entry(k: Value) -> Expr:
        return x.u8(at.group * 2 + k) | bits(high, 4 * k, 3) << 8

    a, b, c, top = (x.u8(49 + 2 * k) >> 4 for k in range(4))
    code = a | b << 4 | c << 8 | (top & 7) << 12
    size = where(code < 0x7C00, _magnitude(code, 10, 15), from_bits(code << 13 | 0xFF << 23))
    scale = _odd(bits(x.u16((at.span & 6) + 48), (at.span & 1) * 6 + at.half * 3, 3))
    high = x.u8(at.group + 32)
    is_lowered = _in_parts(at.lane, 2, lambda k, *_: bits(high, 4 * k + 3, 1))
    return _shifted(at.lane, entry, is_lowered, where(top < 8, size, -size) * scale)


def _nibble(x: Block, at: Place, start: Value) -> Expr:
    return bits(x.u8(at.lane + start), at.half * 4, 4)


def _iq4_xs(x: Block, at: Place) -> Scaled:
    scale = bits(x.word(4), at.span * 4, 4) | bits(x.u16(2), at.span * 2, 2) << 4
    return Scaled(_iq4_level(_nibble(x, at, at.span * LANES + 8)), x.f16(0) * to_float(scale - 32))


def _magnitude(code: Expr, mantissa_bits: int, bias: int) -> Expr:
    """A small float that is finite and has no sign. No step is subnormal: those are slow, or flushed."""
    subnormal = counted(code) * 2.0 ** (1 - bias - mantissa_bits)
    normal = from_bits((code << 23 - mantissa_bits) + (127 - bias << 23))
    return where(code < 2**mantissa_bits, subnormal, normal)


class _TinyScaled(Scaled):
    """Its scale may be subnormal, which a device that flushes must keep all the same."""

    @property
    def value(self) -> Expr:
        return Expr("mul", "float", self.level, self.scale, detail="tiny")


def _mxfp4(x: Block, at: Place) -> Scaled:
    exponent = x.u8(0)
    scale = from_bits(where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23))
    return _TinyScaled(_doubled_f4(_nibble(x, at, 1)), scale)


def _nvfp4(x: Block, at: Place) -> Scaled:
    scale = x.u8(at.group)
    code = _in_parts(
        at.lane, 2, lambda k, within, when: bits(x.u8(at.group * 8 + 4 + within, when), 4 * k, 4)
    )
    return Scaled(_doubled_f4(code), where(scale.equals(127), 0, _magnitude(scale & 127, 3, 8)))


def from_f8_e4m3(byte: Expr) -> Expr:
    code = byte & 127
    size = where(code < 127, _magnitude(code, 3, 7), float("nan"))
    return where(byte < 0, -size, size)


DECODERS: dict[str, Callable[[Block, Place], Scaled]] = {
    "q1_0": lambda x, at: Scaled(counted(bits(x.u16(at.group * 2 + 2), at.lane, 1) << 1, -1), x.f16(0)),
    "q2_0": lambda x, at: Scaled(counted(bits(x.word(at.group * 4 + 2), at.lane * 2, 2), -1), x.f16(0)),
    "q4_0": partial(_legacy, has_minimum=False, has_fifth_bit=False),
    "q4_1": partial(_legacy, has_minimum=True, has_fifth_bit=False),
    "q5_0": partial(_legacy, has_minimum=False, has_fifth_bit=True),
    "q5_1": partial(_legacy, has_minimum=True, has_fifth_bit=True),
    "q8_0": lambda x, at: Scaled(to_float(x.load("i8", at.in_span + 2)), x.f16(0)),
    "q2_K": _q2_k,
    "q3_K": _q3_k,
    "q4_K": partial(_q4_or_q5_k, has_fifth_bit=False),
    "q5_K": partial(_q4_or_q5_k, has_fifth_bit=True),
    "q6_K": _q6_k,
    "iq1_s": _iq1_s,
    "iq1_m": _iq1_m,
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _iq2_s,
    "iq3_xxs": _iq3_xxs,
    "iq3_s": _iq3_s,
    "iq4_nl": lambda x, at: Scaled(_iq4_level(_nibble(x, at, 2)), x.f16(0)),
    "iq4_xs": _iq4_xs,
    "tq1_0": _tq1_0,
    "tq2_0": lambda x, at: Scaled(counted(_pair_of_bits(x, at, 0), -1), x.f16(64)),
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}
