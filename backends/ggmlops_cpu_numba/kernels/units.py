"""What a quantised block is decoded into, and the fields that several formats share."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .simd import F32, I16, I32
from .vectors import I8, Bytes, Vec

UNIT, GROUP = 64, 32  # elements in a vector of bytes, and under one scale of the activations


def by_word(*values: int) -> list[int]:
    """The values, spread evenly over sixteen words."""
    return [values[word * len(values) // 16] for word in range(16)]


class Unit(NamedTuple):
    """64 elements, each `scale * (code - zero) + offset`. The floats come for each word of four codes."""

    codes: Vec
    scales: Vec
    offsets: Vec | None = None


def half_at(block: Bytes, at: int) -> Vec:
    """An f16, in every word."""
    return block.load(I16, 1, at).from_f16()


def packed(block: Bytes, at: int, count: int, bits: int, run: int = 1) -> Vec:
    """The numbers in `count` bytes. Each `run` of bytes gives their lowest `bits`, then the next."""
    places = [
        (byte, shift)
        for start in range(0, count, run)
        for shift in range(0, 8, bits)
        for byte in range(start, start + run)
    ]
    spread = block.load(I8, count, at)[[byte for byte, _ in places]].cast("zext", I32)
    return spread >> [shift for _, shift in places] & (1 << bits) - 1


def times(factor: Vec, numbers: Vec) -> Vec:
    """The integers, spread evenly over sixteen words, times a factor."""
    return numbers[by_word(*range(numbers.value.type.count))].cast("sitofp", F32) * factor


def quarters(codes: Callable[[int], Vec], scales: Vec, offsets: Vec | None = None) -> Iterator[Unit]:
    """A block of 256, from the codes of each quarter, and the floats for each 16 elements."""
    for quarter in range(4):
        groups = by_word(*range(4 * quarter, 4 * quarter + 4))
        yield Unit(codes(quarter).view(I32), scales[groups], offsets and offsets[groups])
