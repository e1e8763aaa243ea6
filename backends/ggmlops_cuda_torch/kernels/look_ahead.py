"""What a quantised product can start on before its turn, given all the launches of its replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from ggmlops.core.types import TYPES
from ggmlops.runtime.backend import Call, Copy

from ..lowering import BlockProduct
from ..waves import Work, stored
from .weights import MOST_AHEAD, address

IDLE_BYTES = 6 * 2**20  # that memory could deliver while one small launch runs
_MOST_BYTES = 24 * 2**20  # that the L2 cache keeps until they are due


def look_ahead(waves: Sequence[Sequence[Work]]) -> list[list[Work]]:
    """The same, with the products' `is_constant` and `ahead` set.

    Weights that nothing writes can be read while the launches before still run. A product whose own weights
    would not keep memory busy for that long also fetches the first of the next product's into the L2 cache.
    """
    written = {id(buffer) for wave in waves for work in wave for buffer in _written(work)}
    marked = [[_marked(work, written) for work in wave] for wave in waves]
    reading = [(turn, found) for turn, wave in enumerate(marked) if (found := _constant_weights(wave))]
    before = -1
    for (turn, own), (_, later) in pairwise(reading):
        spare = min(IDLE_BYTES * (turn - before) - sum(nbytes for _, nbytes in own), _MOST_BYTES)
        before = turn
        later = later[:MOST_AHEAD]
        share = min(spare / sum(nbytes for _, nbytes in later), 1)
        ahead = [(start + 15 & ~15, int(share * nbytes) - 16 & ~15) for start, nbytes in later]
        place = next(k for k, work in enumerate(marked[turn]) if _constant_weights([work]))
        task = marked[turn][place].task
        assert isinstance(task, BlockProduct)
        task = replace(task, ahead=tuple(each for each in ahead if each[1] > 0))
        marked[turn][place] = marked[turn][place]._replace(task=task)
    return marked


def _written(work: Work) -> Iterator[object]:
    if isinstance(work.step, Copy):
        yield work.step.dst.buffer
    elif work.task:
        yield from (operand.region(work.step).buffer for operand in stored(work.task))


def _marked(work: Work, written: set[int]) -> Work:
    task, call = work.task, work.step
    if not isinstance(task, BlockProduct) or not isinstance(call, Call) or task.routes:
        return work
    is_constant = not any(id(each.region(call).buffer) in written for each in task.weights)
    return work._replace(task=replace(task, is_constant=is_constant))


def _constant_weights(wave: Sequence[Work]) -> list[tuple[int, int]]:
    """The address and the bytes of each matrix."""
    return [
        (address(each, call), each.size * TYPES[each.type].size)
        for task, call, _ in wave
        if isinstance(task, BlockProduct) and isinstance(call, Call) and task.is_constant
        for each in task.weights
    ]
