"""Which launches may run side by side: those that write nothing which another of them touches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ggmlops.codegen.fusion import formulas
from ggmlops.core.types import TYPES
from ggmlops.runtime.backend import Call, Copy, Region
from ggmlops.runtime.task import Operand, Task

from .lowering import BlockProduct

_LOOK_BACK = 4  # waves that a launch may move ahead of
WIDEST_WAVE = 4


class Touch(NamedTuple):
    buffer: object
    start: int
    stop: int
    writes: bool

    @classmethod
    def of(cls, region: Region, nbytes: int, writes: bool) -> "Touch":
        start = region.buffer.data_ptr() + region.offset
        return cls(region.buffer, start, start + nbytes, writes)

    def clashes(self, other: "Touch") -> bool:
        return (self.writes or other.writes) and self.start < other.stop and other.start < self.stop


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


def task_touches(task: Task, call: Call) -> list[Touch]:
    written = _stored(task)
    return [Touch.of(x.region(call), x.size * TYPES[x.type].size, x in written) for x in task.operands]


def copy_touches(copy: Copy) -> list[Touch]:
    return [Touch.of(copy.dst, copy.nbytes, True), Touch.of(copy.src, copy.nbytes, False)]


def with_constants_marked(works: Sequence[Work]) -> list[Work]:
    written = {id(touch.buffer) for work in works for touch in work.touches if touch.writes}

    def marked(task: Task | None, step: Call | Copy) -> Task | None:
        if not (isinstance(task, BlockProduct) and isinstance(step, Call)) or task.routes:
            return task
        is_written = any(id(each.region(step).buffer) in written for each in task.weights)
        return replace(task, is_constant=not is_written)

    return [work._replace(task=marked(work.task, work.step)) for work in works]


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
