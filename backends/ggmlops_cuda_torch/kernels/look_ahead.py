"""What a quantised product can start on before its turn, given all the launches of its replay."""

from collections.abc import Sequence
from dataclasses import replace

from ggmlops.core.types import TYPES
from ggmlops.runtime.backend import Call, Copy
from ggmlops.runtime.task import Task

from ..lowering import BlockProduct
from ..waves import stored
from .weights import address

AHEAD_BYTES = 16 * 2**20  # of the L2 cache, for weights that are not yet due
_MOST_RANGES = 4


def look_ahead(launches: Sequence[tuple[Task, Call]], copies: Sequence[Copy]) -> list[Task]:
    """The tasks, with `is_constant` and `ahead` set.

    Weights that nothing writes can be read while the launch before still runs. And as a product ends, it
    fetches those that follow into the L2 cache.
    """
    written = {id(copy.dst.buffer) for copy in copies}
    written |= {id(each.region(call).buffer) for task, call in launches for each in stored(task)}
    tasks = [task for task, _ in launches]
    stream: list[tuple[int, int, int]] = []  # a launch, and the address and the bytes of its weights
    for index, (task, call) in enumerate(launches):
        if isinstance(task, BlockProduct) and not task.routes:
            matrices = [each for each in (task.a.operand, task.second_a) if each]
            if not any(id(each.region(call).buffer) in written for each in matrices):
                tasks[index] = replace(task, is_constant=True)
                stream += [
                    (index, address(each, call), each.size * TYPES[each.type].size) for each in matrices
                ]

    position = fetched = 0  # in bytes of the stream
    for place, (index, _, nbytes) in enumerate(stream):
        position += nbytes
        if stream[place + 1 : place + 2] and stream[place + 1][0] == index:
            continue
        ranges = []
        start = position
        for _, first, size in stream[place + 1 : place + 1 + _MOST_RANGES]:
            low = max(fetched - start, 0)
            high = min(position + AHEAD_BYTES - start, size)
            if high - low >= 32:
                ranges.append((first + low + 15 & ~15, high - low - 16 & ~15))
                fetched = start + high
            start += size
        product = tasks[index]
        assert isinstance(product, BlockProduct)
        tasks[index] = replace(product, ahead=tuple(ranges))
    return tasks
