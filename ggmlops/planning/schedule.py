"""The steps of a plan, with the copies that splits and in-place ops need. No driver is involved."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ..core.tensor import Tensor
from ..runtime.backend import Target
from ..runtime.task import DST, SCRATCH
from .arena import Block, lay_out
from .fusion import fused, with_rows_folded_in
from .placement import Placement
from .siblings import with_siblings_together
from .steps import Move, Place, Run, Step


class Memory(NamedTuple):
    """What a plan needs on one device, in bytes."""

    arena: int
    alive: int  # the largest set of tensors alive at once: no arena can be smaller
    data: int  # of the tensors with data


@dataclass(frozen=True)
class Split:
    """Consecutive steps on one device, or with no device, copies between devices."""

    device: Target | None
    steps: Sequence[Step]


class Schedule:
    """Follows which devices hold each tensor's memory up to date, and copies it to those that do not.

    The `given` roots have memory of someone else's on the first device. A leaf's value is there before a run,
    and whatever is written is there after it. With any `given`, inputs and outputs are on that device too.
    """

    def __init__(
        self,
        placement: Placement,
        outputs: Sequence[Tensor],
        fuse: bool = True,
        given: Collection[Tensor] | None = None,
    ) -> None:
        self.placement = placement
        self.steps: list[Step] = []
        self.inputs: dict[Tensor, Block] = {}  # only those whose value is read
        self.uploads: list[Block] = []  # of tensors with data: these copies must be current at the start
        self.written = {node.root for node in placement.devices if node.in_place}
        self.written |= {node.src[slot].root for node in placement.devices for slot in node.op.updates}
        self.current: dict[Tensor, dict[Target, Block]] = {}
        self._blocks: list[Block] = []
        self._changed: set[Tensor] = set()
        self._home = None if given is None else placement.targets[0]
        self._given = {
            root: self._new(placement.targets[0], root.layout.nbytes, root) for root in given or ()
        }

        for node, device in placement.devices.items():
            if rewrite := placement.rewrites.get(node):
                self.current[node] = self.current.pop(rewrite.result.root)
            elif node.computes:
                self._run(node, device)
        for root in filter(self._changed.__contains__, self._given):
            self._fetch(root, placement.targets[0])
        self.outputs = {output: self._keep(output) for output in outputs}
        if fuse:
            kept = set(self.outputs.values())
            self.steps = with_rows_folded_in(with_siblings_together(fused(self.steps, kept)), kept)
        self.transient = self._by_lifetime()
        self.arenas = {
            device: lay_out(
                [block for block in self.transient if block.device == device],
                device.capabilities.largest_buffer,
            )
            for device in placement.targets
        }

    @property
    def splits(self) -> list[Split]:
        return [Split(device, list(steps)) for device, steps in groupby(self.steps, lambda step: step.device)]

    @property
    def copied_bytes(self) -> int:
        """Between devices, in each run."""
        return sum(step.dst.nbytes for step in self.steps if isinstance(step, Move) and not step.device)

    @property
    def memory(self) -> dict[str, Memory]:
        return {
            device.name: Memory(
                arena.nbytes, arena.peak, sum(tensor.layout.nbytes for tensor in self.stored(device))
            )
            for device, arena in self.arenas.items()
        }

    def stored(self, device: Target) -> list[Tensor]:
        """The tensors with data that the device holds."""
        return list({block.stored: None for block in self._blocks if block.stored and block.device == device})

    def index_readers(self, device: Target) -> list[Tensor]:
        """The device's nodes that read indices from their data."""
        runs = [step for step in self.steps if isinstance(step, Run) and step.device == device]
        return list({run.index_reader: None for run in runs if run.index_reader})

    def _by_lifetime(self) -> list[Block]:
        """The blocks that need room in an arena, each with its first and last step."""
        used: dict[Block, None] = {}
        for now, blocks in enumerate([*(step.blocks for step in self.steps), self.outputs.values()]):
            for block in blocks:
                block.first = block.first if block in used else now
                block.last = now
                used[block] = None
        return [block for block in self._blocks if not block.stored and (block in used or block.pinned)]

    def _new(self, device: Target, nbytes: int, stored: Tensor | None = None) -> Block:
        self._blocks.append(Block(device, nbytes, stored))
        return self._blocks[-1]

    def _memory_for(self, root: Tensor, device: Target) -> Block:
        if device == self._home and root in self._given:
            return self._given[root]
        return self._new(device, root.layout.nbytes, root if root.store else None)

    def _move(self, src: Block, dst: Block) -> Block:
        if src.nbytes:
            self.steps.append(Move(dst, src))
        return dst

    def _fetch(self, root: Tensor, device: Target) -> Block:
        """The root's current value on the device."""
        copies = self.current.setdefault(root, {})
        if found := copies.get(device):
            return found
        if not copies and self._home and device != self._home:
            self._fetch(root, self._home)
        if device not in copies:
            block = self._memory_for(root, device)
            if root.store and root not in self._changed:
                self.uploads.append(block)
            elif copies:
                self._move(next(iter(copies.values())), block)
            elif root not in self._given:
                self.inputs[root] = block.pin()
                if root in self.written:  # work on a copy: an input keeps the value that it was given
                    block = self._move(block, self._memory_for(root, device))
            copies[device] = block
        return copies[device]

    def _run(self, node: Tensor, device: Target) -> None:
        root = node.root
        if node.layout.count == 0:
            if not node.in_place:
                self.current[root] = {device: self._new(device, 0)}
            return
        unread = (node.op.writes or 0) if node.op.fills else node.op.writes
        sources = node.src
        src = [
            self._fetch(each.root, device) if each and slot != unread else None
            for slot, each in enumerate(sources)
        ]
        for index, block in enumerate(src if node.in_place else ()):
            if block and _is_overwritten_while_read(node, index):
                src[index] = self._move(block, self._new(device, block.nbytes))

        # A tensor with data needs its value in any case, since the run may be cut short before this node.
        keeps_nothing = node.op.fills and _covers_root(node) and not root.store
        if node.in_place and (not keeps_nothing or device in self.current.get(root, ())):
            dst = self._fetch(root, device)
        else:
            dst = self._memory_for(root, device)
        if unread is not None:  # it is the result, or else it lends only a shape and any memory will do
            lender = sources[unread].root
            src[unread] = dst if lender is root else self._new(device, lender.layout.nbytes)
        places = {slot: Place.of(block, sources[slot]) for slot, block in enumerate(src) if block}
        places[DST] = Place.of(dst, node)
        if scratch_bytes := device.backend.scratch_bytes(node):
            places[SCRATCH] = Place(self._new(device, scratch_bytes))
        self.steps.append(Run(device, (node,), places, (DST, SCRATCH, *node.op.updates)))
        for slot in (DST, *node.op.updates):
            changed = root if slot == DST else sources[slot].root
            self.current[changed] = {device: places[slot].block}
            self._changed.add(changed)

    def _keep(self, output: Tensor) -> Block:
        copies = self.current.get(output.root)
        device = self.placement.devices[output]
        nearest = device if not copies or device in copies else next(iter(copies))
        block = self._fetch(output.root, self._home or nearest)
        if block.pinned:  # an output may be fed back, so setting an input must not change it
            block = self._move(block, self._memory_for(output.root, block.device))
            self.current[output.root][block.device] = block
        return block


def _covers_root(node: Tensor) -> bool:
    return node.layout.packed_bytes == node.root.layout.nbytes


def _is_overwritten_while_read(node: Tensor, slot: int) -> bool:
    """Whether the node writes some of a source's bytes, other than by working on that source in place.

    Equal layouts are not enough: a scatter writes one row while it reads another.
    """
    if slot in (node.op.writes or 0, *node.op.updates):
        return False
    return any(node.src[slot].overlaps(target) for target in (node, *node.updated))
