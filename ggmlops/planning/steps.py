"""What a schedule is made of."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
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


@dataclass(slots=True, eq=False)
class Run:
    """A node with the memory of each slot; or, with a `task`, one launch that works for one or more nodes."""

    device: Target
    nodes: tuple[Tensor, ...]
    places: Mapping[int, Place]
    stored: Collection[int]  # the slots that it writes
    task: Task | None = None
    blocks: list[Block] = field(init=False)
    written: list[Block] = field(init=False)

    def __post_init__(self) -> None:
        self.blocks, self.written = [], []
        for slot, (block, _) in self.places.items():
            if block not in self.blocks:
                self.blocks.append(block)
            if slot in self.stored and block not in self.written:
                self.written.append(block)

    @property
    def index_reader(self) -> Tensor | None:
        """The node that reads indices from its data, of which a step has at most one."""
        for node in self.nodes:
            if node.can_fault:
                return node
        return None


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
