"""Which launches may run side by side: those that write nothing which another of them touches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core.types import TYPES
from ..runtime.backend import Call, Copy, Region
from ..runtime.task import Operand, Task
from .fusion import formulas

_LOOK_BACK = 4  # waves that a launch may move ahead of
WIDEST_WAVE = 4


class Touch(NamedTuple):
    buffer: object
    start: int
    stop: int
    writes: bool

    @classmethod
    def of(cls, region: Region, nbytes: int, writes: bool) -> "Touch":
        return cls(region.buffer, region.offset, region.offset + nbytes, writes)

    def clashes(self, other: "Touch") -> bool:
        overlaps = self.buffer is other.buffer and self.start < other.stop and other.start < self.stop
        return overlaps and (self.writes or other.writes)


class Work(NamedTuple):
    task: Task | None  # None for a copy
    step: Call | Copy
    touches: Sequence[Touch]

    def clashes(self, other: "Work") -> bool:
        return any(mine.clashes(theirs) for mine in self.touches for theirs in other.touches)


def _stored(task: Task) -> set[Operand]:
    """A hand-written kernel may write whatever is not a source."""
    if made := formulas(task):
        return {store.detail.operand for store in made.stores}
    return {operand for operand in task.operands if operand.slot < 0}


def _task_touches(task: Task, call: Call) -> list[Touch]:
    written = _stored(task)
    return [Touch.of(x.region(call), x.size * TYPES[x.type].size, x in written) for x in task.operands]


def _copy_touches(copy: Copy) -> list[Touch]:
    return [Touch.of(copy.dst, copy.nbytes, True), Touch.of(copy.src, copy.nbytes, False)]


def works_of(steps: Sequence[Call | Copy], tasks: Callable[[Call], Sequence[Task]]) -> list[Work]:
    works: list[Work] = []
    for step in steps:
        if isinstance(step, Copy):
            works.append(Work(None, step, _copy_touches(step)))
        else:
            works += [Work(task, step, _task_touches(task, step)) for task in tasks(step)]
    return works


def in_waves(works: Sequence[Work]) -> list[list[Work]]:
    """Each launch goes into the earliest wave after those that it must follow."""
    waves: list[list[Work]] = []
    for work in works:
        chosen = len(waves)
        for number in range(len(waves) - 1, max(len(waves) - _LOOK_BACK, 0) - 1, -1):
            if any(map(work.clashes, waves[number])):
                break
            chosen = number if len(waves[number]) < WIDEST_WAVE else chosen
        if chosen == len(waves):
            waves.append([])
        waves[chosen].append(work)
    return waves
