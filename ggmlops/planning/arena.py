"""One range of memory a device, reused by lifetime. It comes in pieces if no buffer may be that large."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from ..core.arrays import ALIGNMENT, aligned
from ..core.integers import round_up
from ..core.tensor import Tensor
from ..runtime.backend import Target

_MOST_HOPS = 64  # in the search for one gap. Only a great many sizes that are alive together need more.


@dataclass(eq=False)
class Block:
    """Memory on one device, needed from step `first` to step `last`."""

    device: Target
    nbytes: int
    stored: Tensor | None = None  # a tensor with data brings its own memory
    pinned: bool = False  # keeps its bytes between runs
    first: int = 0
    last: int = 0
    offset: int = 0

    def pin(self) -> "Block":
        self.pinned = True
        return self


class Arena(NamedTuple):
    nbytes: int
    peak: int  # the largest set of blocks alive at once: no layout can be smaller
    piece: int  # bytes in each buffer but the last

    @property
    def sizes(self) -> list[int]:
        """Of its buffers."""
        return [min(self.piece, self.nbytes - start) for start in range(0, self.nbytes, self.piece)] or [0]


def _in_one_piece(offset: int, size: int, piece: int) -> int:
    """The offset, or the start of the next piece if these bytes would reach into that."""
    return round_up(offset, piece) if offset % piece + size > piece else offset


class _Spans(list[int]):
    """Bytes that are taken, as the sorted starts and stops of ranges that do not touch."""

    def take(self, start: int, stop: int) -> bool:
        """Whether any of it was free."""
        after = bisect_right(self, start)
        if after % 2 and stop <= self[after]:
            return False
        low = bisect_left(self, start)
        high = bisect_right(self, stop)
        self[low:high] = [start][low % 2 :] + [stop][high % 2 :]
        return True

    def past(self, offset: int, size: int) -> int:
        """The end of the first range that is in the way of these bytes, or `offset` if none is."""
        index = bisect_right(self, offset) // 2 * 2
        return self[index + 1] if index < len(self) and self[index] < offset + size else offset


def _gap(taken: Sequence[_Spans], size: int, floor: int, piece: int) -> int:
    """The lowest gap; or the top, where searching on would make planning grow with the graph's square."""
    offset = floor
    for _ in range(_MOST_HOPS):
        offset = tried = _in_one_piece(offset, size, piece)
        for spans in taken:
            offset = spans.past(offset, size)
        if offset == tried:
            return offset
    return _in_one_piece(max(spans[-1] for spans in taken), size, piece)


class _Timeline:
    """What is taken when. It is a binary tree of periods, so a search does not grow with the blocks alive."""

    def __init__(self, moments: int, floor: int, piece: int) -> None:
        self._floor = floor
        self._piece = piece
        self._first_leaf = 1 << moments.bit_length()
        self._throughout: defaultdict[int, _Spans] = defaultdict(_Spans)
        self._sometime: defaultdict[int, _Spans] = defaultdict(_Spans)

    def place(self, size: int, first: int, last: int) -> int:
        """Take the lowest gap that is free from moment `first` to moment `last`."""
        within, around = self._periods(self._first_leaf + first, self._first_leaf + last)
        taken = [self._sometime[each] for each in within if each in self._sometime]
        taken += [self._throughout[each] for each in around if each in self._throughout]
        offset = _gap(taken, size, self._floor, self._piece)
        for period in within:
            self._throughout[period].take(offset, offset + size)
            while period and self._sometime[period].take(offset, offset + size):
                period //= 2  # what a period has, the longer ones around it have too
        return offset

    @staticmethod
    @lru_cache(maxsize=2**14)
    def _periods(low: int, high: int) -> tuple[list[int], set[int]]:
        """The fewest periods that make up these leaves, and all those that hold either end."""
        around = {leaf >> level for leaf in (low, high) for level in range(leaf.bit_length())}
        within = []
        while low <= high:
            within += [low] * (low % 2) + [high] * (1 - high % 2)
            low, high = (low + 1) // 2, (high - 1) // 2
        return within, around


def lay_out(blocks: Sequence[Block], largest_buffer: int = 2**63) -> Arena:
    """Set each block's offset: largest first, into the lowest gap that is free for its whole life."""
    piece = largest_buffer // ALIGNMENT * ALIGNMENT
    floor = 0
    for block in blocks:
        if block.pinned:
            block.offset = _in_one_piece(floor, block.nbytes, piece) if block.nbytes else 0
            floor = max(floor, block.offset + aligned(block.nbytes))
    reused = [block for block in blocks if not block.pinned]
    moments = _fullest_moments(reused)
    timeline = _Timeline(len(moments), floor, piece)
    top = floor
    changes = [0] * (len(moments) + 1)
    for block in sorted(reused, key=lambda block: -block.nbytes):
        size = aligned(block.nbytes)
        first = bisect_left(moments, block.first)
        last = bisect_right(moments, block.last) - 1
        block.offset = timeline.place(size, first, last) if size else 0
        top = max(top, block.offset + size)
        changes[first] += size
        changes[last + 1] -= size
    return Arena(top, floor + max(accumulate(changes)), piece)


def _fullest_moments(blocks: Sequence[Block]) -> list[int]:
    """The last birth before each death. Blocks that are ever alive together are so at one of these steps."""
    births = sorted(block.first for block in blocks)
    return sorted({births[bisect_right(births, block.last) - 1] for block in blocks})
