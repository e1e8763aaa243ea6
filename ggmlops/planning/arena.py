"""One buffer a device, reused by lifetime."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

from ..arrays import aligned
from ..backend import Target
from ..graph import Tensor

_STEPS_PER_BUCKET = 32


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


def lay_out(blocks: Sequence[Block]) -> Arena:
    """Set each block's offset: largest first, into the lowest gap that is free for its whole life."""
    floor = 0
    for block in blocks:
        if block.pinned:
            block.offset, floor = floor, floor + aligned(block.nbytes)
    reused = [block for block in blocks if not block.pinned]
    end = max((block.first for block in reused), default=0)  # nothing is born later, so nothing can collide

    # Blocks are indexed by time, so that planning grows with the graph and not with its square.
    alive: defaultdict[int, list[Block]] = defaultdict(list)
    born: defaultdict[int, list[Block]] = defaultdict(list)
    top, changes = floor, [0] * (end + 2)
    for block in sorted(reused, key=lambda block: -block.nbytes):
        size, last = aligned(block.nbytes), min(block.last, end)
        buckets = range(block.first // _STEPS_PER_BUCKET, last // _STEPS_PER_BUCKET + 1)
        taken = {
            (other.offset, other.offset + aligned(other.nbytes))
            for other in chain(alive[buckets[0]], *(born[bucket] for bucket in buckets[1:]))
            if other.first <= block.last and block.first <= other.last
        }
        block.offset = floor
        for start, stop in sorted(taken):
            if block.offset + size <= start:
                break
            block.offset = max(block.offset, stop)
        born[buckets[0]].append(block)
        for bucket in buckets:
            alive[bucket].append(block)
        top = max(top, block.offset + size)
        changes[block.first] += size
        changes[last + 1] -= size
    return Arena(top, floor + max(accumulate(changes)))
