"""A schedule on real devices: memory allocated, kernels bound."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..backend import Call, Copy, Device, Region, Replay, Target
from ..errors import DeviceError, size_text
from ..graph import Tensor
from ..kernels.tasks import DST, SCRATCH
from ..store import Store
from .arena import Block
from .faults import FaultRecords
from .schedule import Schedule
from .steps import Move, Place, Step


class Executable:
    def __init__(self, schedule: Schedule, devices: Mapping[Target, Device]) -> None:
        self._schedule, self._devices = schedule, devices
        for target in devices:
            self._check_fit(target)
        self._arenas = {
            target: devices[target].allocate(each.nbytes) for target, each in schedule.arenas.items()
        }
        self._data: dict[tuple[Tensor, Target], Any] = {}
        self._replays: list[Replay] | None = None
        self._seen_changes = -1
        self._results = [
            (root.store, [devices[target] for target in schedule.current[root]])
            for root in schedule.written
            if root.store and root in schedule.current
        ]
        self._faults = {
            target: FaultRecords(device, nodes)
            for target, device in devices.items()
            if (nodes := schedule.may_fault(target))
        }
        self._is_checked = True
        self._prepare()

    def device(self, block: Block) -> Device:
        return self._devices[block.device]

    def region(self, block: Block, tensor: Tensor | None = None) -> Region:
        """Where the block starts, or where `tensor`, a view of it, does."""
        offset = Place.of(block, tensor).offset if tensor else 0
        if block.stored:
            return Region(self._data[block.stored, block.device], offset)
        return Region(self._arenas[block.device], block.offset + offset)

    def launch(self) -> None:
        self._begin()
        for replay in self._replays or ():
            replay()
        self._end()

    def time_each(self, repeats: Sequence[int], runs: int) -> list[list[float]]:
        """The seconds of each step in each of some runs, in which it is repeated that often."""
        self._begin()
        timers = []
        for step, count in zip(self._schedule.steps, repeats, strict=True):
            device = self.device(step.written[0])
            if isinstance(step, Move) and not step.device:
                timers.append((device, self._transfer(step), 1))
            else:
                timers.append((device, device.bind([self._resolve(step)] * count), count))
        times = []
        for _ in range(runs):
            self._begin()
            times.append([device.time(replay) / count for device, replay, count in timers])
            self._end()
        return times

    def _begin(self) -> None:
        if self._seen_changes != Store.changes:
            self._prepare()
        self._is_checked = False

    def _end(self) -> None:
        for store, devices in self._results:
            store.written(devices)

    def wait(self) -> None:
        """Raise, once, if a launch since the last call met an index out of range."""
        reads = {} if self._is_checked else {each: each.start_read() for each in self._faults.values()}
        self._is_checked = True
        for device in self._devices.values():
            device.wait()
        for error in filter(None, [records.take(read) for records, read in reads.items()]):
            raise error

    def raise_faults(self) -> None:
        """As `wait`, but a plan that cannot fault is not waited for."""
        if self._faults and not self._is_checked:
            self.wait()

    def _check_fit(self, target: Target) -> None:
        sizes = [self._schedule.arenas[target].nbytes]
        sizes += [tensor.layout.nbytes for tensor in self._schedule.stored(target)]
        limits = target.capabilities
        for needed, limit, what in (
            (sum(sizes), limits.memory, "memory"),
            (max(sizes), limits.largest_buffer, "largest buffer"),
        ):
            if needed > limit:
                raise DeviceError(
                    f"the plan needs {size_text(needed)} on {target.name}, whose {what} is {size_text(limit)}"
                )

    def _prepare(self) -> None:
        """Bring the tensors with data up to date, and bind again if one has moved."""
        with Store.lock:
            data = {
                (tensor, target): tensor.store.buffer(device, write=tensor in self._schedule.written)
                for target, device in self._devices.items()
                for tensor in self._schedule.stored(target)
                if tensor.store
            }
            for block in self._schedule.uploads:
                assert block.stored and block.stored.store
                block.stored.store.refresh(self.device(block))
            seen = Store.changes
        if self._replays is None or any(buffer is not self._data[key] for key, buffer in data.items()):
            self._data, self._replays = data, None
            self._replays = self._bind()
        self._seen_changes = seen

    def _bind(self) -> list[Replay]:
        replays: list[Replay] = []
        for split in self._schedule.splits:
            if split.device:
                replays.append(
                    self._devices[split.device].bind([self._resolve(step) for step in split.steps])
                )
            else:
                replays += [self._transfer(step) for step in split.steps if isinstance(step, Move)]
        return replays

    def _resolve(self, step: Step) -> Call | Copy:
        if isinstance(step, Move):
            return Copy(self.region(step.dst), self.region(step.src), step.dst.nbytes)
        regions = {slot: self.region(block).moved(offset) for slot, (block, offset) in step.places.items()}
        src = [regions.get(slot) for slot in range(max(len(step.nodes[-1].src), max(regions) + 1))]
        fault = self._faults[step.device].regions[step.faulting] if step.faulting else None
        dst, scratch = regions.get(DST, Region(None)), regions.get(SCRATCH)
        return Call(step.nodes[-1], dst, src, scratch, fault, step.task, self._devices[step.device])

    def _transfer(self, move: Move) -> Replay:
        ends = self.device(move.src), self.region(move.src), self.device(move.dst), self.region(move.dst)
        return partial(_transfer, *ends, move.dst.nbytes)


def _transfer(source: Device, src: Region, target: Device, dst: Region, nbytes: int) -> None:
    if source.uses_host_memory:
        target.write(*dst, src.buffer[src.offset : src.offset + nbytes])
    else:
        target.write(*dst, source.read(*src, nbytes))
