"""Quantised blocks as vectors of bytes, for integer products. They are read where they lie."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ggmlops.core.types import TYPES
from ggmlops.quants.formats import IQ4_LEVELS

from . import codebooks
from .simd import F32, I16, I32
from .units import GROUP, UNIT, Unit, by_word, half_at, packed, quarters, times
from .vectors import I8, IS_SIGNED, SATURATES, Bytes, Vec, bits_of, looked_up

_NIBBLES, _PAIRS = 0x0F0F0F0F, 0x03030303
_TWICE = [*range(8)] * 2
_IQ4 = [int(level) + 128 for level in IQ4_LEVELS]
_FP4 = [12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]  # doubled


class Format(NamedTuple):
    """`units` decodes one block, or two if they have 32 elements."""

    units: Callable[[Bytes, Bytes], Iterator[Unit]]
    largest: int  # size of a code, less the zero
    zero: int = 0
    has_offsets: bool = False
    group: int = GROUP  # elements that share a scale


def _halves(first: Bytes, second: Bytes, at: int) -> Vec:
    """Whole heads are loaded, since spreading a number within 16 bytes takes one shuffle."""
    return first.load(I16, 8).joined(second.load(I16, 8), by_word(at // 2, 8 + at // 2)).from_f16()


def _q8_0(first: Bytes, second: Bytes) -> Iterator[Unit]:
    codes = first.load(I32, 8, 2).joined(second.load(I32, 8, 2))
    yield Unit((codes.view(I8) + 128).view(I32), _halves(first, second, 0))


def _nibble_codes(first: Bytes, second: Bytes, at: int) -> Vec:
    """Of two groups. Byte j has element j in its low half, and element j + 16 in its high one."""
    early, late = (block.load(I32, 4, at) for block in (first, second))
    return early.joined(late, [0, 1, 2, 3] * 2 + [4, 5, 6, 7] * 2) >> by_word(0, 4, 0, 4) & _NIBBLES


def _nibbles(first: Bytes, second: Bytes, has_offsets: bool, has_fifth: bool) -> Iterator[Unit]:
    head = 4 if has_offsets else 2
    codes = _nibble_codes(first, second, head + 4 * has_fifth)
    if has_fifth:
        is_set = bits_of(first.load(I32, 1, head).joined(second.load(I32, 1, head)))
        codes |= (is_set.cast("sext", I8) & 16).view(I32)
    yield Unit(codes, _halves(first, second, 0), _halves(first, second, 2) if has_offsets else None)


def k_factors(block: Bytes) -> Vec:
    """The scales of the eight groups, then their offsets. They lie in twelve bytes, with six bits each."""
    head = block.load(I8, 16)
    low = head[[*range(4, 8), *range(12, 16), *range(8, 16)]].cast("zext", I32)
    high = head[[*range(4, 8)] * 2 + [*range(8, 12)] * 2].cast("zext", I32)
    small = low >> by_word(0, 0, 0, 4) & by_word(63, 15, 63, 15) | high >> 2 & by_word(0, 48, 0, 48)
    return small.cast("sitofp", F32) * (head.view(I16)[by_word(0, 1)].from_f16() * by_word(1, -1))


def _k_nibbles(block: Bytes, _: Bytes, has_fifth: bool) -> Iterator[Unit]:
    factors = k_factors(block)
    for pair in range(4):
        codes = block.load(I32, 8, 16 + 32 * (has_fifth + pair))[_TWICE] >> by_word(0, 4) & _NIBBLES
        groups = by_word(2 * pair, 2 * pair + 1)
        if has_fifth:
            codes |= (block.load(I32, 8, 16)[_TWICE] >> groups & 0x01010101) << 4
        yield Unit(codes, factors[groups], factors[[8 + group for group in groups]])


def _pairs(block: Bytes, at: int, quarter: int) -> Vec:
    """Two bits for each element. Byte j of 32 has the elements j, j + 32, j + 64 and j + 96."""
    shift = quarter % 2 * 4
    return block.load(I32, 8, at + 32 * (quarter // 2))[_TWICE] >> by_word(shift, shift + 2) & _PAIRS


def _q2_K(block: Bytes, _: Bytes) -> Iterator[Unit]:
    both = block.load(I8, 16).cast("zext", I32)
    offsets = times(half_at(block, 82) * -1, both >> 4)
    return quarters(partial(_pairs, block, 16), times(half_at(block, 80), both & 15), offsets)


def _q3_K(block: Bytes, _: Bytes) -> Iterator[Unit]:
    def codes(quarter: int) -> Vec:
        third = block.load(I32, 8)[_TWICE] >> by_word(2 * quarter, 2 * quarter + 1) & 0x01010101
        return _pairs(block, 32, quarter) | third << 2

    scales = packed(block, 96, 8, 4, run=8) | packed(block, 104, 4, 2, run=4) << 4
    return quarters(codes, times(half_at(block, 108), scales - 32))


def _q6_K(block: Bytes, _: Bytes) -> Iterator[Unit]:
    def codes(quarter: int) -> Vec:
        low = block.load(I32, 16, 64 * (quarter // 2)) >> quarter % 2 * 4 & _NIBBLES
        return low | _pairs(block, 128, quarter) << 4

    return quarters(codes, times(half_at(block, 208), block.load(I8, 16, 192)))


def _q1_0(block: Bytes, _: Bytes) -> Iterator[Unit]:
    for at in (2, 10):
        yield Unit((bits_of(block.load(I32, 2, at)).cast("sext", I8) & 2).view(I32), half_at(block, 0))


def _q2_0(block: Bytes, _: Bytes) -> Iterator[Unit]:
    """A byte holds four neighbours."""
    fours = block.load(I8, 16, 2).cast("zext", I32)
    twos = fours | fours << 12
    yield Unit((twos | twos << 6) & _PAIRS, half_at(block, 0))


def _tq1_0(block: Bytes, _: Bytes) -> Iterator[Unit]:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    runs = (range(32), 5), (range(32, 48), 5), (range(48, 52), 4)
    places = [(byte, 3**digit) for run, digits in runs for digit in range(digits) for byte in run]

    def codes(quarter: int) -> Vec:
        which, powers = zip(*places[64 * quarter : 64 * quarter + 64], strict=True)
        words = [byte // 2 + 6 * (byte >= 32) for byte in which[::2]]  # two neighbours have the same power
        pairs = block.load(I16, 16).joined(block.load(I16, 16, 20), words)
        factors = list(powers[::2])
        fractions = (pairs * factors & 0xFF | (pairs & 0xFF00) * factors).view(I8)
        digit = fractions.filled(0)
        for third in (1, 2):
            limit = fractions.filled(256 * third // 3)
            is_over = fractions.made(block.builder.icmp_unsigned(">", fractions.value, limit.value))
            digit = is_over.choose(digit.filled(third), digit)
        return digit

    return quarters(codes, half_at(block, 52))


def _tq2_0(block: Bytes, _: Bytes) -> Iterator[Unit]:
    return quarters(partial(_pairs, block, 0), half_at(block, 64))


def _iq4_nl(first: Bytes, second: Bytes) -> Iterator[Unit]:
    yield Unit(looked_up(_IQ4, _nibble_codes(first, second, 2)), _halves(first, second, 0))


def four_blocks(type: str, first: Bytes) -> tuple[Vec, Vec, Vec]:
    """Of q4_0 or iq4_nl, with a block to four words: the early codes, the late ones, and the scales."""
    words = first.load(I32, 16, 2).joined(
        first.load(I32, 16, 8), [k + i for k in (0, 19, 9, 28) for i in range(4)]
    )
    early, late = words & _NIBBLES, words >> 4 & _NIBBLES
    if type == "iq4_nl":
        early, late = looked_up(_IQ4, early), looked_up(_IQ4, late)
    return early, late, first.load(I16, 32)[by_word(0, 9, 18, 27)].from_f16()


def _iq4_xs(block: Bytes, _: Bytes) -> Iterator[Unit]:
    scales = packed(block, 4, 4, 4) | packed(block, 2, 2, 2) << 4
    return quarters(
        lambda quarter: looked_up(_IQ4, _nibble_codes(block, block + 16, 8 + 32 * quarter)),
        times(half_at(block, 0), scales - 32),
    )


def _mxfp4(first: Bytes, second: Bytes) -> Iterator[Unit]:
    """The scale is 2 to the power of a byte less 128. The two smallest are below f32's normal numbers."""
    exponents = first.load(I8, 16).joined(second.load(I8, 16), by_word(0, 16)).cast("zext", I32)
    is_normal = exponents.made(first.builder.icmp_unsigned(">", exponents.value, exponents.filled(1).value))
    scales = is_normal.choose(exponents - 1 << 23, exponents + 1 << 21).view(F32)
    yield Unit(looked_up(_FP4, _nibble_codes(first, second, 1)), scales)


def _nvfp4(block: Bytes, _: Bytes) -> Iterator[Unit]:
    """A scale is f8 with no sign, which shifts into an f16 that is 256 times smaller. 127 stands for 0."""
    scales = block.load(I8, 4)[by_word(0, 1, 2, 3)].cast("zext", I16)
    is_zero = scales.made(block.builder.icmp_unsigned("==", scales.value, scales.filled(127).value))
    halves = is_zero.choose(scales.filled(0), (scales & 127) << 7)
    words = block.load(I32, 8, 4)[[word // 4 * 2 + word % 2 for word in range(16)]]
    yield Unit(looked_up(_FP4, words >> [0, 0, 4, 4] * 4 & _NIBBLES), halves.from_f16() * 128)


FORMATS = {
    "q8_0": Format(_q8_0, 128, zero=128),
    "q4_0": Format(partial(_nibbles, has_offsets=False, has_fifth=False), 8, zero=8),
    "q5_0": Format(partial(_nibbles, has_offsets=False, has_fifth=True), 16, zero=16),
    "q4_1": Format(partial(_nibbles, has_offsets=True, has_fifth=False), 15, has_offsets=True),
    "q5_1": Format(partial(_nibbles, has_offsets=True, has_fifth=True), 31, has_offsets=True),
    "q4_K": Format(partial(_k_nibbles, has_fifth=False), 15, has_offsets=True),
    "q5_K": Format(partial(_k_nibbles, has_fifth=True), 31, has_offsets=True),
    "q6_K": Format(_q6_K, 32, zero=32, group=16),
    "q2_K": Format(_q2_K, 3, has_offsets=True, group=16),
    "q3_K": Format(_q3_K, 4, zero=4, group=16),
    "q1_0": Format(_q1_0, 1, zero=1),
    "q2_0": Format(_q2_0, 2, zero=1),
    "tq1_0": Format(_tq1_0, 1, zero=1),
    "tq2_0": Format(_tq2_0, 2, zero=1),
    "iq4_nl": Format(_iq4_nl, 128, zero=128),
    "iq4_xs": Format(_iq4_xs, 128, zero=128),
    "mxfp4": Format(_mxfp4, 12, zero=12),
    "nvfp4": Format(_nvfp4, 12, zero=12, group=16),
    "iq1_s": Format(codebooks.iq1_s, 9, zero=codebooks.ZERO),
    "iq1_m": Format(codebooks.iq1_m, 9, zero=codebooks.ZERO, group=16),
    "iq2_xxs": Format(codebooks.iq2_xxs, 43, zero=codebooks.ZERO),
    "iq2_xs": Format(codebooks.iq2_xs, 43, zero=codebooks.ZERO, group=16),
    "iq2_s": Format(codebooks.iq2_s, 43, zero=codebooks.ZERO, group=16),
    "iq3_xxs": Format(codebooks.iq3_xxs, 62, zero=codebooks.ZERO),
    "iq3_s": Format(codebooks.iq3_s, 15, zero=codebooks.ZERO),
}


def step_sizes(type: str) -> tuple[int, int]:
    """The elements and the bytes that `Format.units` decodes."""
    blocks = max(UNIT // TYPES[type].block, 1)
    return blocks * TYPES[type].block, blocks * TYPES[type].size


def has_signed_dots(type: str) -> bool:
    """Whether the type's codes are too large for this CPU's `byte_dots`."""
    return FORMATS[type].zero == 128 and (SATURATES or IS_SIGNED)
