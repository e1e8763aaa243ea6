"""Quantised blocks as vectors of bytes, for integer products. They are read where they lie."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from .simd import BIT, F32, I16, I32
from .vectors import I8, SATURATES, Bytes, Vec

UNIT, GROUP = 64, 32  # elements in a vector of bytes, and under one scale of the activations
_NIBBLES = 0x0F0F0F0F


def by_word(*values: int) -> list[int]:
    """The values, spread evenly over sixteen words."""
    return [values[word * len(values) // 16] for word in range(16)]


class Unit(NamedTuple):
    """64 elements, each `scale * (code - zero) + offset`. The floats come for each word of four codes."""

    codes: Vec
    scales: Vec
    offsets: Vec | None = None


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


def _nibbles(first: Bytes, second: Bytes, has_offsets: bool, has_fifth: bool) -> Iterator[Unit]:
    """Byte j has element j in its low half, and element j + 16 in its high one."""
    head = 4 if has_offsets else 2
    early, late = (block.load(I32, 4, head + 4 * has_fifth) for block in (first, second))
    codes = early.joined(late, [0, 1, 2, 3] * 2 + [4, 5, 6, 7] * 2) >> by_word(0, 4, 0, 4) & _NIBBLES
    if has_fifth:
        is_set = first.load(I32, 1, head).joined(second.load(I32, 1, head)).view(BIT)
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
    twice = [*range(8)] * 2
    for pair in range(4):
        codes = block.load(I32, 8, 16 + 32 * (has_fifth + pair))[twice] >> by_word(0, 4) & _NIBBLES
        groups = by_word(2 * pair, 2 * pair + 1)
        if has_fifth:
            codes |= (block.load(I32, 8, 16)[twice] >> groups & 0x01010101) << 4
        yield Unit(codes, factors[groups], factors[[8 + group for group in groups]])


def _q6_K(block: Bytes, _: Bytes) -> Iterator[Unit]:
    scales = block.load(I8, 16, 192).cast("sitofp", F32) * block.load(I16, 1, 208).from_f16()
    for quarter in range(4):
        half = quarter // 2
        shift = quarter % 2 * 4
        low = block.load(I32, 16, 64 * half) >> shift & _NIBBLES
        high = block.load(I32, 8, 128 + 32 * half)[[*range(8)] * 2] >> by_word(shift, shift + 2)
        yield Unit(low | high << 4 & 0x30303030, scales[by_word(*range(4 * quarter, 4 * quarter + 4))])


FORMATS = {
    "q8_0": Format(_q8_0, 128, zero=128),
    "q4_0": Format(partial(_nibbles, has_offsets=False, has_fifth=False), 8, zero=8),
    "q5_0": Format(partial(_nibbles, has_offsets=False, has_fifth=True), 16, zero=16),
    "q4_1": Format(partial(_nibbles, has_offsets=True, has_fifth=False), 15, has_offsets=True),
    "q5_1": Format(partial(_nibbles, has_offsets=True, has_fifth=True), 31, has_offsets=True),
    "q4_K": Format(partial(_k_nibbles, has_fifth=False), 15, has_offsets=True),
    "q5_K": Format(partial(_k_nibbles, has_fifth=True), 31, has_offsets=True),
    "q6_K": Format(_q6_K, 32, zero=32, group=16),
}


def has_signed_dots(type: str) -> bool:
    """Whether the type's codes are too large for this CPU's `byte_dots`."""
    return FORMATS[type].zero == 128 and SATURATES
