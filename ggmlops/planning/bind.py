"""A schedule's steps as a device's launches, given where its memory lies. That may be someone else's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..core.tensor import Tensor
from ..runtime.backend import Call, Copy, Device, Region, Replay, Target
from ..runtime.task import DST, SCRATCH
from .arena import Arena, Block
from .schedule import Split
from .steps import Move, Place, Step


class Buffers(NamedTuple):
    """An arena's memory."""

    pieces: Sequence[Any]
    arena: Arena

    @classmethod
    def on(cls, device: Device, arena: Arena) -> "Buffers":
        return cls([device.allocate(nbytes) for nbytes in arena.sizes], arena)


@dataclass(frozen=True)
class Binder:
    devices: Mapping[Target, Device]
    arenas: Mapping[Target, Buffers]
    data: Mapping[tuple[Tensor, Target], Region]  # of the roots that bring their own memory
    records: Mapping[Tensor, Region]  # for the nodes that may meet a bad index

    def region(self, block: Block, tensor: Tensor | None = None) -> Region:
        """Where the block starts, or where `tensor`, a view of it, does."""
        return self._at(*Place.of(block, tensor)) if tensor else self._at(block, 0)

    def _at(self, block: Block, offset: int) -> Region:
        if block.stored:
            return self.data[block.stored, block.device].moved(offset)
        pieces, arena = self.arenas[block.device]
        number, start = divmod(block.offset, arena.piece)
        return Region(pieces[number], start + offset)

    def bind(self, split: Split) -> list[Replay]:
        if split.device:
            return [self.devices[split.device].bind([self.resolve(step) for step in split.steps])]
        return [self.transfer(step) for step in split.steps if isinstance(step, Move)]

    def resolve(self, step: Step) -> Call | Copy:
        if isinstance(step, Move):
            return Copy(self.region(step.dst), self.region(step.src), step.dst.nbytes)
        regions = {slot: self._at(*place) for slot, place in step.places.items()}
        src = [regions.get(slot) for slot in range(max(len(step.nodes[-1].src), max(regions) + 1))]
        record = self.records[reader] if (reader := step.index_reader) else None
        dst = regions.get(DST) or Region(None)
        return Call(
            step.nodes[-1], dst, src, regions.get(SCRATCH), record, step.task, self.devices[step.device]
        )

    def transfer(self, move: Move) -> Replay:
        source, target = (self.devices[block.device] for block in (move.src, move.dst))
        return partial(
            _transfer, source, self.region(move.src), target, self.region(move.dst), move.dst.nbytes
        )


def _transfer(source: Device, src: Region, target: Device, dst: Region, nbytes: int) -> None:
    if source.uses_host_memory:
        target.write(*dst, src.buffer[src.offset : src.offset + nbytes])
    else:
        target.write(*dst, source.read(*src, nbytes))
