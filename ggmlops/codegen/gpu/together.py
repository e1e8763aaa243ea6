"""Short launches that do not depend on each other, as one. Each has its own range of the groups."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...runtime.backend import Call, Copy
from ...runtime.task import BAD_INDEX, Operand, Task
from ..expr import INDEX
from ..map import Map
from ..waves import Work, in_waves, works_of
from .mmq import product
from .printer import GroupPrinter, in_part
from .products import GroupProduct, is_thin

_FEW_ELEMENTS = 2**15
_FEW_SUMS = 2**20  # of a product that leaves a large GPU partly idle


@dataclass(frozen=True)
class Together:
    """Each task has `slots` of the launch's: its sources, and at the end its own three."""

    tasks: tuple[Task, ...]

    @cached_property
    def slots(self) -> int:
        return max(0, *(operand.slot + 1 for task in self.tasks for operand in task.operands)) - BAD_INDEX

    @property
    def operands(self) -> list[Operand]:
        return [in_part(x, k, self.slots) for k, task in enumerate(self.tasks) for x in task.operands]


def _is_short(task: Task | None) -> bool:
    if isinstance(task, GroupProduct):
        return is_thin(task) and not task.routes
    if type(task) is not Map or task.has_loops or task.only_if is not None:
        return False
    wide = [each for each in task.operands if each.type == "i64"]
    reads_indices = any(each.slot == BAD_INDEX for each in task.operands)  # which fit 32 bits, or are bad
    return task.elements <= _FEW_ELEMENTS and len(wide) <= reads_indices


def _is_small_mmq(task: Task | None) -> bool:
    """It joins only its like, whose shared memory is laid out as its own."""
    if not isinstance(task, GroupProduct) or not task.packed or task.routes:
        return False
    return math.prod(task.dst.sizes) <= _FEW_SUMS


def launches(
    steps: Sequence[Call | Copy], tasks: Callable[[Call], Sequence[Task]], most_buffers: int
) -> Iterator[tuple[Task, Call] | Copy]:
    for wave in in_waves(works_of(steps, tasks)):
        for may_join in (_is_short, _is_small_mmq):
            works = [work for work in wave if may_join(work.task)]
            buffers = {id(touch.buffer) for work in works for touch in work.touches}
            if len(works) > 1 and len(buffers) <= most_buffers:
                yield _joined(works)
                wave = [work for work in wave if not may_join(work.task)]
        for task, step, _ in wave:
            if isinstance(step, Copy):
                yield step
            elif task:
                yield task, step


def _joined(works: Sequence[Work]) -> tuple[Together, Call]:
    task = Together(tuple(work.task for work in works if work.task))
    calls = [work.step for work in works if isinstance(work.step, Call)]
    sources = task.slots + BAD_INDEX
    regions = [
        region
        for call in calls
        for region in (*[*call.src, *[None] * sources][:sources], call.fault, call.scratch, call.dst)
    ]
    return task, replace(calls[0], src=regions)


def together(joined: Together, kernel: GroupPrinter) -> None:
    for number, task in enumerate(joined.tasks):
        with kernel.part(number, joined.slots):
            if isinstance(task, Map):
                with kernel.item_for_each(task.sizes) as place:
                    kernel.finish(task.stores, dict(zip(INDEX, place, strict=False)))
            else:
                assert isinstance(task, GroupProduct)
                product(task, kernel)
