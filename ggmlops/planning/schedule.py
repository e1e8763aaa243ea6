"""The steps of a plan, with the copies that splits and in-place ops need. No driver is involved."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ..backend import Target
from ..graph import Tensor
from .arena import Block, lay_out
from .placement import Placement


class Run(NamedTuple):
    node: Tensor
    dst: Block
    src: Sequence[Block | None]
    scratch: Block | None


class Move(NamedTuple):
    dst: Block
    src: Block


@dataclass(frozen=True)
class Split:
    """Consecutive steps on one device, or with no device, copies between devices."""

    device: Target | None
    steps: Sequence[Run | Move]


class Schedule:
    """Follows which devices hold each tensor's memory up to date, and copies it to those that do not."""

    def __init__(self, placement: Placement, outputs: Sequence[Tensor]) -> None:
        self.placement = placement
        self.steps: list[Run | Move] = []
        self.inputs: dict[Tensor, Block] = {}  # only those whose value is read
        self.uploads: list[Block] = []  # of tensors with data: these copies must be current at the start
        self.written = {node.root for node in placement.devices if node.in_place}
        self.current: dict[Tensor, dict[Target, Block]] = {}
        self._blocks: list[Block] = []
        self._changed: set[Tensor] = set()

        for node, device in placement.devices.items():
            if rewrite := placement.rewrites.get(node):
                self.current[node] = self.current.pop(rewrite.result.root)
            elif node.computes:
                self._run(node, device)
        self.outputs = {output: self._keep(output) for output in outputs}
        self.arenas = {device: lay_out(self._transient(device)) for device in placement.targets}

    @property
    def splits(self) -> list[Split]:
        def device(step: Run | Move) -> Target | None:
            crosses = isinstance(step, Move) and step.src.device != step.dst.device
            return None if crosses else step.dst.device

        return [Split(key, list(steps)) for key, steps in groupby(self.steps, device)]

    @property
    def copied_bytes(self) -> int:
        """Between devices, in each run."""
        return sum(step.dst.nbytes for split in self.splits if not split.device for step in split.steps)

    def stored(self, device: Target) -> list[Tensor]:
        """The tensors with data that the device holds."""
        return list({block.stored: None for block in self._blocks if block.stored and block.device == device})

    def may_fault(self, device: Target) -> list[Tensor]:
        """The device's nodes that read indices from their data."""
        runs = [step for step in self.steps if isinstance(step, Run) and step.dst.device == device]
        return [run.node for run in runs if run.node.op.fault]

    def _transient(self, device: Target) -> list[Block]:
        return [block for block in self._blocks if block.device == device and not block.stored]

    def _new(self, device: Target, nbytes: int, stored: Tensor | None = None) -> Block:
        self._blocks.append(Block(device, nbytes, len(self.steps), len(self.steps), stored))
        return self._blocks[-1]

    def _memory_for(self, root: Tensor, device: Target) -> Block:
        return self._new(device, root.layout.nbytes, root if root.store else None)

    def _move(self, src: Block, dst: Block) -> Block:
        src.use(len(self.steps))
        if src.nbytes:
            self.steps.append(Move(dst, src))
        return dst

    def _fetch(self, root: Tensor, device: Target) -> Block:
        """The root's current value on the device."""
        copies = self.current.setdefault(root, {})
        if device not in copies:
            block = self._memory_for(root, device)
            if root.store and root not in self._changed:
                self.uploads.append(block)
            elif copies:
                self._move(next(iter(copies.values())), block)
            else:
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
        reads = [None if index == node.op.writes else source for index, source in enumerate(node.src)]
        src = [source and self._fetch(source.root, device) for source in reads]
        for index, (source, block) in enumerate(zip(reads, src, strict=True)):
            if source and block and _is_overwritten_while_read(source, node):
                src[index] = self._move(block, self._new(device, block.nbytes))

        keeps_nothing = node.op.fills and _covers_root(node)
        if node.in_place and (not keeps_nothing or device in self.current.get(root, ())):
            dst = self._fetch(root, device)
        else:
            dst = self._memory_for(root, device)
        if node.op.writes is not None:
            src[node.op.writes] = dst
        scratch_bytes = device.backend.scratch_bytes(node)
        scratch = self._new(device, scratch_bytes) if scratch_bytes else None
        for block in (dst, *src):
            if block:
                block.use(len(self.steps))
        self.steps.append(Run(node, dst, src, scratch))
        self.current[root] = {device: dst}
        self._changed.add(root)

    def _keep(self, output: Tensor) -> Block:
        copies, device = self.current.get(output.root), self.placement.devices[output]
        block = self._fetch(output.root, device if not copies or device in copies else next(iter(copies)))
        if block.pinned:  # an output may be fed back, so setting an input must not change it
            block = self._move(block, self._memory_for(output.root, block.device))
            self.current[output.root][block.device] = block
        block.use(len(self.steps) + len(self.placement.devices))
        return block


def _covers_root(node: Tensor) -> bool:
    return node.layout.packed_bytes == node.root.layout.nbytes


def _is_overwritten_while_read(source: Tensor, node: Tensor) -> bool:
    """Whether an in-place node could read, at one position, what it has already written at another."""
    if source.root is not node.root:
        return False
    start, written = source.view_offs, node.view_offs
    if start >= written + node.layout.nbytes or written >= start + source.layout.nbytes:
        return False
    return not (start == written and source.layout.same_places(node.layout))
