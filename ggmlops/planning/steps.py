"""What a schedule is made of."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..core.tensor import Tensor
from ..runtime.backend import Target
from ..runtime.task import Task
from .arena import Block


class Place(NamedTuple):
    block: Block
    offset: int = 0

    @classmethod
    def of(cls, block: Block, tensor: Tensor) -> "Place":
        """Where a tensor starts in its root's memory."""
        return cls(block, tensor.view_offs if tensor.layout.count else 0)


class Run(NamedTuple):
    """A node with the memory of each slot; or, with a `task`, one launch that works for one or more nodes."""

    device: Target
    nodes: tuple[Tensor, ...]
    places: Mapping[int, Place]
    stored: Collection[int]  # the slots that it writes
    task: Task | None = None

    @property
    def blocks(self) -> list[Block]:
        return list(dict.fromkeys(place.block for place in self.places.values()))

    @property
    def written(self) -> list[Block]:
        return list(dict.fromkeys(place.block for slot, place in self.places.items() if slot in self.stored))

    @property
    def index_reader(self) -> Tensor | None:
        """The node that reads indices from its data, of which a step has at most one."""
        return next((node for node in self.nodes if node.can_fault), None)


class Move(NamedTuple):
    dst: Block
    src: Block

    @property
    def device(self) -> Target | None:
        """None for a copy between devices."""
        return self.dst.device if self.src.device == self.dst.device else None

    @property
    def blocks(self) -> list[Block]:
        return [self.dst, self.src]

    @property
    def written(self) -> list[Block]:
        return [self.dst]


Step = Run | Move
