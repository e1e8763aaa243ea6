"""Quantised blocks as vectors of bytes, for integer products. They are read where they lie."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ggmlops.core.types import TYPES
from ggmlops.quants.formats import IQ4_LEVELS

from . import codebooks
from .dots import TAKES_ANY_BYTE
from .simd import F32, I16, I32, LANES
from .units import (
    BY_16,
    BY_32,
    BY_64,
    GROUP,
    RUN,
    STEP,
    UNIT,
    Along,
    Field,
    Runs,
    Unit,
    Words,
    by_word,
    times,
)
from .vectors import I8, Bytes, Vec, concatenated, looked_up

_NIBBLES = 0x0F0F0F0F
_IQ4 = [int(level) for level in IQ4_LEVELS]
_FP4 = [sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]  # doubled


class Format(NamedTuple):
    stored: Callable[[Words], Vec]
    scales: Callable[[Runs], Vec]
    largest: int  # distance of a code from the zero
    zero: int = 0
    offsets: Callable[[Runs], Vec] | None = None
    group: int = GROUP  # elements that share a scale
    order: tuple[int, ...] = BY_32  # of the runs, across
    levels: Sequence[int] = ()  # which the stored codes pick

    def codes(self, words: Words, is_signed: bool = False) -> Vec:
        """Around the zero, or if signed around 0."""
        zero = 0 if is_signed else self.zero
        if self.levels:
            return looked_up([level + zero for level in self.levels], self.stored(words))
        return (self.stored(words).view(I8) + (zero - self.zero)).view(I32)


def _half(at: int) -> Callable[[Runs], Vec]:
    return partial(Runs.half, at=at)


def _q8_0(words: Words) -> Vec:
    return (words.words(lambda run: 2 + 16 * run).view(I8) + 128).view(I32)


def _nibbles(at: int) -> Field:
    """Byte j of a group has element j in its low half, and element j + 16 in its high one."""
    return Field(lambda run: at + 16 * (run // 2), lambda run: run % 2 * 4, 4)


def _with_fifth(at: int, words: Words) -> Vec:
    """Bit j of the word before the nibbles is for element j."""
    return _nibbles(at)(words) | (words.bits(words.heads(I32, at - 4)).cast("sext", I8) & 16).view(I32)


def _k_numbers(which: int, runs: Runs) -> Vec:
    """The groups' scales (0) or offsets (1). They lie in twelve bytes, with six bits each."""
    head = runs.block.load(I32, 4)
    low = head[[1, 3, 2, 3]] >> [0, 0, 0, 4] & [0x3F3F3F3F, _NIBBLES] * 2
    high = head[[1, 1, 2, 2]] >> 2 & [0, 0x30303030] * 2
    numbers = runs.spread((low | high).view(I8)[range(8 * which, 8 * which + 8)]).cast("zext", I32)
    factors = head.view(I16)[[0, 1]].from_f16() * [1, -1]
    return times(factors[[which] * len(runs.numbers)], numbers)


def _k_nibbles(at: int) -> Field:
    return Field(lambda run: at + 32 * (run // 4) + run % 2 * 16, lambda run: run // 2 % 2 * 4, 4)


def _top_bit(at: int) -> Field:
    """Byte j of 32 has a bit for element j of each group."""
    return Field(lambda run: at + run % 2 * 16, lambda run: run // 2, 1)


def _pairs(at: int) -> Field:
    """Two bits for each element. Byte j of 32 has the elements j, j + 32, j + 64 and j + 96."""
    return Field(lambda run: at + 32 * (run // 8) + run % 2 * 16, lambda run: run // 2 % 4 * 2, 2)


def _q2_K_numbers(which: int, runs: Runs) -> Vec:
    both = runs.spread(runs.block.load(I8, 16)).cast("zext", I32)
    return times(runs.half(82) * -1, both >> 4) if which else times(runs.half(80), both & 15)


def _q3_K(words: Words) -> Vec:
    return _pairs(32)(words) | _top_bit(0)(words, to=2)


def _q3_K_scales(runs: Runs) -> Vec:
    words = runs.block.load(I32, 4, 92)
    low = words[[1, 2, 1, 2]] >> [0, 0, 4, 4] & _NIBBLES
    high = words[[3] * 4] >> [0, 2, 4, 6] & 0x03030303
    return times(runs.half(108), runs.spread((low | high << 4).view(I8) - 32))


def _q5_K(words: Words) -> Vec:
    return _k_nibbles(48)(words) | _top_bit(16)(words, to=4)


def _q6_K(words: Words) -> Vec:
    low = Field(lambda run: 64 * (run // 8) + run % 4 * 16, lambda run: run // 4 % 2 * 4, 4)
    return low(words) | _pairs(128)(words, to=4)


def _q6_K_scales(runs: Runs) -> Vec:
    return times(runs.half(208), runs.spread(runs.block.load(I8, 16, 192)))


def _q1_0(words: Words) -> Vec:
    signs = concatenated([block.load(I32, 4, 2) for block in words.blocks])
    return (words.bits(signs).cast("sext", I8) & 2).view(I32)


def _q2_0(block: Bytes, _: int) -> Vec:
    """A byte holds four neighbours."""
    fours = block.load(I8, 16, 2).cast("zext", I32)
    twos = fours | fours << 12
    return (twos | twos << 6) & 0x03030303


def _tq1_0(block: Bytes, quarter: int) -> Vec:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    runs = (range(32), 5), (range(32, 48), 5), (range(48, 52), 4)
    places = [(byte, 3**digit) for run, digits in runs for digit in range(digits) for byte in run]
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


def _iq4_xs_scales(runs: Runs) -> Vec:
    low, high = runs.packed(4, 4, lambda run: run // 2 * 4), runs.packed(2, 2, lambda run: run // 2 * 2)
    return times(runs.half(0), (low | high << 4) - 32)


def _mxfp4_scales(runs: Runs) -> Vec:
    """2 to the power of a byte less 128. The two smallest are below f32's normal numbers."""
    exponents = runs.spread(runs.heads(I8, 0)).cast("zext", I32)
    is_normal = exponents.made(
        exponents.builder.icmp_unsigned(">", exponents.value, exponents.filled(1).value)
    )
    return is_normal.choose(exponents - 1 << 23, exponents + 1 << 21).view(F32)


def _nvfp4(block: Bytes, _: int) -> Vec:
    words = block.load(I32, 8, 4)[[word // 4 * 2 + word % 2 for word in range(16)]]
    return words >> [0, 0, 4, 4] * 4 & _NIBBLES


def _nvfp4_scales(runs: Runs) -> Vec:
    """An f8 with no sign, which shifts into an f16 that is 256 times smaller. 127 stands for 0."""
    scales = runs.spread(runs.heads(I32, 0).view(I8)).cast("zext", I16)
    is_zero = scales.made(scales.builder.icmp_unsigned("==", scales.value, scales.filled(127).value))
    return is_zero.choose(scales.filled(0), (scales & 127) << 7).from_f16() * 128


def _by_units(codes: Callable[[Bytes, int], Vec]) -> Callable[[Words], Vec]:
    return lambda words: words.of_units(codes)


def _codebook(
    codes: Callable[[Words, int], Vec], scales: Callable[[Runs], Vec], largest: int, group: int = GROUP
) -> Format:
    return Format(lambda words: codes(words, largest), scales, largest, zero=largest, group=group)


_K_SCALES, _K_OFFSETS = partial(_k_numbers, 0), partial(_k_numbers, 1)
FORMATS = {
    "q8_0": Format(_q8_0, _half(0), 128, zero=128),
    "q4_0": Format(_nibbles(2), _half(0), 8, zero=8, order=BY_16),
    "q5_0": Format(partial(_with_fifth, 6), _half(0), 16, zero=16, order=BY_16),
    "q4_1": Format(_nibbles(4), _half(0), 15, offsets=_half(2), order=BY_16),
    "q5_1": Format(partial(_with_fifth, 8), _half(0), 31, offsets=_half(2), order=BY_16),
    "q4_K": Format(_k_nibbles(16), _K_SCALES, 15, offsets=_K_OFFSETS),
    "q5_K": Format(_q5_K, _K_SCALES, 31, offsets=_K_OFFSETS),
    "q6_K": Format(_q6_K, _q6_K_scales, 32, zero=32, group=RUN, order=BY_64),
    "q2_K": Format(_pairs(16), partial(_q2_K_numbers, 0), 3, offsets=partial(_q2_K_numbers, 1), group=RUN),
    "q3_K": Format(_q3_K, _q3_K_scales, 4, zero=4, group=RUN),
    "q1_0": Format(_q1_0, _half(0), 1, zero=1),
    "q2_0": Format(_by_units(_q2_0), _half(0), 2, zero=1),
    "tq1_0": Format(_by_units(_tq1_0), _half(52), 1, zero=1),
    "tq2_0": Format(_pairs(0), _half(64), 2, zero=1),
    "iq4_nl": Format(_nibbles(2), _half(0), 128, zero=128, order=BY_16, levels=_IQ4),
    "iq4_xs": Format(_nibbles(8), _iq4_xs_scales, 128, zero=128, order=BY_16, levels=_IQ4),
    "mxfp4": Format(_nibbles(1), _mxfp4_scales, 12, zero=12, order=BY_16, levels=_FP4),
    "nvfp4": Format(_by_units(_nvfp4), _nvfp4_scales, 12, zero=12, group=RUN, levels=_FP4),
    "iq1_s": _codebook(codebooks.iq1_s, codebooks.iq1_s_scales, 9),
    "iq1_m": _codebook(codebooks.iq1_m, codebooks.iq1_m_scales, 9, RUN),
    "iq2_xxs": _codebook(codebooks.iq2_xxs, codebooks.iq2_xxs_scales, 43),
    "iq2_xs": _codebook(codebooks.iq2_xs, partial(codebooks.iq2_scales, 66), 43, RUN),
    "iq2_s": _codebook(codebooks.iq2_s, partial(codebooks.iq2_scales, 74), 43, RUN),
    "iq3_xxs": _codebook(codebooks.iq3_xxs, codebooks.iq3_xxs_scales, 62),
    "iq3_s": _codebook(codebooks.iq3_s, codebooks.iq3_s_scales, 15),
}


def units(type: str, first: Bytes, second: Bytes, is_signed: bool = False) -> Iterator[Unit]:
    """One block in order, or two if they have 32 elements."""
    format, size = FORMATS[type], TYPES[type].block
    blocks = [first, second] if size < UNIT else [first]

    def floats(of: Callable[[Runs], Vec], words: Words) -> Vec:
        """Those of a large block are worked out together."""
        return of(Runs(type, blocks, range(LANES)))[words.numbers] if size == STEP else of(words)

    for start in range(0, max(size, UNIT) // RUN, 4):
        words = Along(type, blocks, by_word(*range(start, start + 4)))
        codes = format.codes(words, is_signed)
        yield Unit(codes, floats(format.scales, words), format.offsets and floats(format.offsets, words))


def decoded_sizes(type: str) -> tuple[int, int]:
    """The elements and the bytes that `units` decodes."""
    blocks = max(UNIT // TYPES[type].block, 1)
    return blocks * TYPES[type].block, blocks * TYPES[type].size


def has_signed_dots(type: str) -> bool:
    """Whether the type's codes are too large for this CPU's `byte_dots`."""
    return FORMATS[type].zero == 128 and not TAKES_ANY_BYTE
