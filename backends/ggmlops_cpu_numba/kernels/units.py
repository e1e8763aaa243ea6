"""What quantised blocks are decoded into: units of sixteen words, with four codes in each word.

A run is sixteen neighbouring elements, which in every format share their scale. `Along` gives a unit four
whole runs. `Across` gives each of four units one word of every run, so a run's products add up in a lane.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ggmlops.core.types import TYPES

from ..compiler import has
from .simd import F32, I16, I32, LANES, llvm_call
from .vectors import I8, Bytes, Vec, bits_of, concatenated, crossed, has_bits

UNIT, GROUP = 64, 32  # elements in a vector of bytes, and under one scale of the activations
RUN, STEP = 16, 256
ByRun = Callable[[int], int]  # from the number of a run in its block

# The run that each lane has, across. No shuffle then leaves its sixteen bytes, and the second half of the
# lanes can take the high nibbles of the first: they lie 32, 16 or 64 elements on.
BY_32 = (0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)
BY_16 = (0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15)
BY_64 = (0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15)


def by_word(*values: int) -> list[int]:
    """The values, spread evenly over sixteen words."""
    return [values[word * len(values) // 16] for word in range(16)]


class Unit(NamedTuple):
    """64 elements, each `scale * (code - zero) + offset`. The floats come for each word of four codes."""

    codes: Vec
    scales: Vec
    offsets: Vec | None = None


@dataclass(frozen=True)
class Runs:
    """Some blocks, and which of their runs each lane stands for."""

    type: str
    blocks: Sequence[Bytes]
    numbers: Sequence[int]

    @property
    def block(self) -> Bytes:
        [block] = self.blocks
        return block

    @property
    def in_block(self) -> int:
        return TYPES[self.type].block // RUN

    def each(self, number: ByRun) -> list[int]:
        return [number(run % self.in_block) for run in self.numbers]

    def spread(self, numbers: Vec) -> Vec:
        """Each lane's, of numbers that share the blocks evenly."""
        runs = len(self.blocks) * self.in_block
        return numbers[[run * numbers.value.type.count // runs for run in self.numbers]]

    def heads(self, element: Any, at: int) -> Vec:
        """A number of each block."""
        return concatenated([block.load(element, 1, at) for block in self.blocks])

    def half(self, at: int) -> Vec:
        """An f16 of each lane's block."""
        return self.spread(self.heads(I16, at)).from_f16()

    def packed(self, at: int, bits: int, first_bit: ByRun) -> Vec:
        """Each lane's number, within the eight bytes at `at`."""
        firsts = self.each(first_bit)
        if max(firsts) < 16:
            words = self.block.load(I16, 1, at).cast("zext", I32)
        else:
            words = self.block.load(I32, max(firsts) // 32 + 1, at)
        return words[[bit // 32 for bit in firsts]] >> [bit % 32 for bit in firsts] & (1 << bits) - 1


class Words(Runs, ABC):
    """One unit's codes."""

    @abstractmethod
    def words(self, at: ByRun) -> Vec:
        """From the sixteen bytes of each run, in which byte j is for element j."""

    @abstractmethod
    def bits(self, words: Vec) -> Vec:
        """A bit for each code, from a word for each group of the blocks. Its bit j is for element j."""

    @abstractmethod
    def entries(self, gather: Callable[[Sequence[int]], Vec], size: int) -> Vec:
        """Of one block with an entry for each four codes or eight. `gather` gives 64 bytes of them."""

    @abstractmethod
    def of_units(self, codes: Callable[[Bytes, int], Vec]) -> Vec:
        """For other layouts, from what decodes a block's n-th 64 elements."""


@dataclass(frozen=True)
class Field:
    """So many bits of each of a run's sixteen bytes."""

    at: ByRun
    first_bit: ByRun
    bits: int

    def __call__(self, words: Words, to: int = 0) -> Vec:
        """Moved to bit `to`."""
        return _moved(words.words(self.at), words.each(self.first_bit), to) & self._mask(to)

    def unmoved(self, words: Words) -> Vec:
        return words.words(self.at) & [*map(self._mask, words.each(self.first_bit))]

    def _mask(self, first_bit: int) -> int:
        return 0x01010101 * ((1 << self.bits) - 1 << first_bit)


class Along(Words):
    def words(self, at: ByRun) -> Vec:
        offsets = self.each(at)[::4]
        share = 4 // len(self.blocks)
        parts = [_runs_at(block, offsets[k * share :][:share]) for k, block in enumerate(self.blocks)]
        return concatenated(parts)

    def bits(self, words: Vec) -> Vec:
        return bits_of(self.spread(words)[[0, 8]])

    def entries(self, gather: Callable[[Sequence[int]], Vec], size: int) -> Vec:
        return gather(range(self.numbers[0] * RUN // size, (self.numbers[0] * RUN + UNIT) // size))

    def of_units(self, codes: Callable[[Bytes, int], Vec]) -> Vec:
        return codes(self.block, self.numbers[0] // 4).view(I32)


@dataclass(frozen=True)
class Across(Words):
    """The blocks follow each other."""

    word: int = 0  # of each run

    def heads(self, element: Any, at: int) -> Vec:
        size, width = TYPES[self.type].size, element.width // 8
        places = range(at, len(self.blocks) * size, size)
        if has("avx512bw") and width > 1 and places[-1] < 128 <= len(self.blocks) * size and len(places) > 1:
            early, late = (self.blocks[0].load(element, 64 // width, first) for first in (0, 64))
            return early.joined(late, [place // width for place in places])
        return self.blocks[0].singly(element, places)

    def words(self, at: ByRun) -> Vec:
        size = TYPES[self.type].size
        pairs = zip(self.numbers, self.each(at), strict=True)
        offsets = [run // self.in_block * size + offset for run, offset in pairs]
        distinct = sorted(set(offsets))
        if has("avx512f") and len(distinct) <= 8:  # one permute picks among two registers
            return _runs_at(self.blocks[0], distinct)[[4 * distinct.index(x) + self.word for x in offsets]]
        if has("avx512f"):
            return crossed([_runs_at(self.blocks[0], offsets[k::4]) for k in range(4)], self.word)
        low, high = (
            crossed([_runs_at(self.blocks[0], half[k::4]) for k in range(4)], self.word)
            for half in (offsets[:8], offsets[8:])
        )
        return low.joined(high)

    def bits(self, words: Vec) -> Vec:
        picks = [4 * lane + run % 2 * 2 + self.word // 2 for lane, run in enumerate(self.numbers)]
        spread = self.spread(words).view(I8)[[byte for byte in picks for _ in range(4)]]
        return has_bits(spread, [1 << self.word % 2 * 4 + k for k in range(4)] * LANES)

    def entries(self, gather: Callable[[Sequence[int]], Vec], size: int) -> Vec:
        numbers = self.each(lambda run: (run * RUN + 4 * self.word) // size)
        if size == 4:
            return gather(numbers)
        # Two units share an entry of two words. In this order one shuffle parts them.
        lanes = sorted(range(LANES), key=lambda lane: lane & 2)
        early, late = (gather([numbers[lane] for lane in half]) for half in (lanes[:8], lanes[8:]))
        return early.joined(late, [2 * lanes.index(lane) + self.word % 2 for lane in range(LANES)])

    def of_units(self, codes: Callable[[Bytes, int], Vec]) -> Vec:
        assert self.numbers == BY_32
        units = range(4 // len(self.blocks))
        return crossed([codes(block, k).view(I32) for block in self.blocks for k in units], self.word)


def _moved(words: Vec, first_bits: list[int], to: int) -> Vec:
    """In few shifts. The bits that come in are of no meaning."""
    if min(first_bits) >= to:
        return words >> [bit - to for bit in first_bits]
    if has("avx512f"):
        turns = words.value.type([(bit - to) % 32 for bit in first_bits])
        rotated = llvm_call(words.builder, "llvm.fshr.v16i32", turns.type, words.value, words.value, turns)
        return words.made(rotated)
    early, late = first_bits[:8], first_bits[8:]
    if max(early) <= to <= min(late):
        raised = words[range(8)] << [to - bit for bit in early]
        return raised.joined(words[range(8, 16)] >> [bit - to for bit in late])
    if late == [bit + 1 for bit in early]:  # then the halves may share their first shift
        return words >> early * 2 << by_word(to, to - 1)
    return words >> first_bits << to


def _runs_at(start: Bytes, offsets: Sequence[int]) -> Vec:
    """Sixteen bytes from each offset, as words, in few loads."""
    first, count = min(offsets), len(offsets)
    distinct = sorted(set(offsets))
    if distinct == list(range(first, first + RUN * len(distinct), RUN)):
        whole = start.load(I32, 4 * len(distinct), first)
        return whole[[(offset - first) // 4 + word for offset in offsets for word in range(4)]]
    late = max(offsets) - 48
    if has("avx512f") and count == 4 and first < late:  # two loads, if each run is whole words of one
        places = [
            x - first if (x - first) % 4 == 0 and x - first <= 48 else x - late + 64 if x >= late else -1
            for x in offsets
        ]
        if all(place % 4 == 0 for place in places):
            both = start.load(I32, 16, first).joined(start.load(I32, 16, late))
            return both[[place // 4 + word for place in places for word in range(4)]].sealed()
    return _runs_at(start, offsets[: count // 2]).joined(_runs_at(start, offsets[count // 2 :])).sealed()


def times(factor: Vec, numbers: Vec) -> Vec:
    return numbers.cast("sitofp", F32) * factor
