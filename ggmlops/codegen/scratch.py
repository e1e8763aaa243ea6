"""For lowerings of several steps, which hand their results on through scratch memory."""

from collections.abc import Sequence

from ..core.arrays import aligned
from ..core.types import TYPES
from ..runtime.task import Task
from .elementwise import copy
from .strided import Strided


class Steps(list[Task]):
    """A node's tasks, and the scratch memory that they have taken."""

    taken = 0

    def scratch(self, type: str, sizes: Sequence[int], order: Sequence[int] = ()) -> Strided:
        """A new tensor whose axes lie in memory in this order, fastest first."""
        order = order or range(len(sizes))
        packed = Strided.scratch(type, [sizes[axis] for axis in order], self.taken)
        self.taken += aligned(packed.operand.size * TYPES[type].size)
        return packed.with_axes([packed.axes[order.index(axis)] for axis in range(len(sizes))])

    def copied(self, tensor: Strided, type: str, order: Sequence[int] = ()) -> Strided:
        self.append(copy(made := self.scratch(type, tensor.sizes, order), tensor))
        return made

    def joined(self, tensor: Strided, *groups: Sequence[int]) -> Strided:
        """Each group of axes as one, filled up to four. The tensor is copied if its strides forbid that."""
        axes = [_as_one([tensor.axes[axis] for axis in group]) for group in groups]
        if all(axes):
            return tensor.with_axes([*filter(None, axes), (1, 0), (1, 0)][:4])
        order = [axis for group in groups for axis in group]
        return self.joined(self.copied(tensor, tensor.operand.type, order), *groups)


def _as_one(axes: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    (count, step), *slower = [axis for axis in axes if axis[0] > 1] or [(1, 1)]
    for n, stride in slower:
        if stride != count * step:
            return None
        count *= n
    return count, step
