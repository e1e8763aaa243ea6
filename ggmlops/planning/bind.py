"""A schedule's steps as a device's launches, given where its memory lies. That may be someone else's."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core.tensor import Tensor
from ..runtime.backend import Call, Copy, Device, Region, Replay, Target
from ..runtime.task import DST, SCRATCH
from .arena import Block
from .schedule import Split
from .steps import Move, Place, Step


@dataclass(frozen=True)
class Binder:
    devices: Mapping[Target, Device]
    arenas: Mapping[Target, Any]
    data: Mapping[tuple[Tensor, Target], Region]  # of the roots that bring their own memory
    records: Mapping[Tensor, Region]  # for the nodes that may meet a bad index

    def region(self, block: Block, tensor: Tensor | None = None) -> Region:
        """Where the block starts, or where `tensor`, a view of it, does."""
        offset = Place.of(block, tensor).offset if tensor else 0
        if block.stored:
            return self.data[block.stored, block.device].moved(offset)
        return Region(self.arenas[block.device], block.offset + offset)

    def bind(self, split: Split) -> list[Replay]:
        if split.device:
            return [self.devices[split.device].bind([self.resolve(step) for step in split.steps])]
        return [self.transfer(step) for step in split.steps if isinstance(step, Move)]

    def resolve(self, step: Step) -> Call | Copy:
        if isinstance(step, Move):
            return Copy(self.region(step.dst), self.region(step.src), step.dst.nbytes)
        regions = {slot: self.region(block).moved(offset) for slot, (block, offset) in step.places.items()}
        src = [regions.get(slot) for slot in range(max(len(step.nodes[-1].src), max(regions) + 1))]
        record = self.records[step.index_reader] if step.index_reader else None
        dst = regions.get(DST, Region(None))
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
