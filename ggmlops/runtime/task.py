"""What a node is lowered to: tasks, and the memory that they work on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..core.arrays import aligned
from ..core.tensor import Tensor
from ..core.types import TYPES
from .backend import Call, Region

DST, SCRATCH, BAD_INDEX = -1, -2, -3  # slots; a source's slot is its position
CONSTANT = -(2**20)  # of an operand that brings its own memory; far off, since fusion shifts slots


@dataclass(frozen=True)
class Operand:
    """`size` elements of a type, `offset` bytes into a slot. A kernel gets a pointer for each."""

    slot: int
    type: str
    size: int
    offset: int = 0

    def region(self, call: Call) -> Region:
        base = (*call.src, call.fault, call.scratch, call.dst)[self.slot]
        assert base is not None
        return base.moved(self.offset)


class Task(Protocol):
    """One launch. A backend's hand-written kernels define their own kinds."""

    @property
    def operands(self) -> Sequence[Operand]: ...

    def __hash__(self) -> int: ...


Lowering = Callable[[Tensor], Sequence[Task]]


def scratch_used(tasks: Sequence[Task]) -> int:
    used = [each for task in tasks for each in task.operands if each.slot == SCRATCH]
    return max((each.offset + each.size * TYPES[each.type].size for each in used), default=0)


def scratch_end(tasks: Sequence[Task]) -> int:
    """The first aligned offset beyond all the scratch that the tasks use."""
    return aligned(scratch_used(tasks))
