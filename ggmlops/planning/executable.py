"""A schedule on real devices: memory allocated, kernels bound."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..core.errors import DeviceError, GraphError, size_text
from ..core.tensor import Tensor
from ..runtime.backend import Device, Region, Replay, Target
from ..runtime.mapped_files import MappedFile
from ..runtime.store import Store, Writes
from ..runtime.threads import in_turn
from .arena import Block
from .bad_indices import BadIndices, raise_bad_indices_behind
from .bind import Binder, Buffers
from .schedule import Schedule
from .steps import Move, Run, Step

_Result = TypeVar("_Result")


class Executable:
    def __init__(self, schedule: Schedule, devices: Mapping[Target, Device]) -> None:
        self._schedule = schedule
        self._devices = devices
        for target in devices:
            self._check_fit(target)
        self._arenas = {target: Buffers.on(devices[target], each) for target, each in schedule.arenas.items()}
        self._data: dict[tuple[Tensor, Target], Any] = {}
        self._replays: list[Replay] | None = None
        self._seen_changes = -1
        self._stores = [each.store for target in devices for each in schedule.stored(target) if each.store]
        self._files: set[MappedFile] = set()
        self._reads_files = any(each.uses_host_memory and schedule.stored(x) for x, each in devices.items())
        written = [root.store for root in schedule.written if root.store]
        self._claims = frozenset(map(id, [*self._stores, *written])), frozenset(map(id, written))
        self._bad_indices = BadIndices(
            {device: schedule.index_readers(target) for target, device in devices.items()}, written
        )
        self.in_turn(self._prepare)

    def in_turn(self, work: Callable[[], _Result]) -> _Result:
        """While no other thread writes the plan's tensors with data, or reads those that the plan writes."""
        return in_turn(work, *self._claims)

    def device(self, block: Block) -> Device:
        return self._devices[block.device]

    def region(self, block: Block, tensor: Tensor | None = None) -> Region:
        return self._binder.region(block, tensor)

    def launch(self) -> None:
        self._begin()
        for replay in self._replays or ():
            replay()
        if self._reads_files:  # which may have changed meanwhile
            self.check_files()

    def time_each(self, repeats: Sequence[int], runs: int) -> list[list[float]]:
        """The seconds of each step in each of some runs, in which it is repeated that often."""
        self._begin()
        timers = []
        for step, count in zip(self._schedule.steps, repeats, strict=True):
            device = self.device(step.written[0])
            if isinstance(step, Move) and not step.device:
                timers.append((device, self._binder.transfer(step), 1))
            else:
                timers.append((device, device.bind([self._binder.resolve(step)] * count), count))
        marks = [self._marks([step]) for step in self._schedule.steps]
        times: list[list[float]] = []
        for _ in range(runs):
            self._begin()
            times.append([])
            for own_marks, (device, replay, count) in zip(marks, timers, strict=True):
                for mark in own_marks:
                    mark()
                times[-1].append(device.time(replay) / count)
        self.check_files()
        return times

    def _begin(self) -> None:
        if self._seen_changes != Store.changes:
            self._prepare()
        self.check_files()
        self._bad_indices.expect()

    def check_files(self) -> None:
        for file in self._files:
            file.check()

    def settle(self) -> None:
        """Before a run: raise an earlier bad index whose results it would read, and take for its own."""
        raise_bad_indices_behind(self._stores)
        if self._bad_indices.is_unchecked:
            self._bad_indices.wait()  # it spoilt only outputs, which the run replaces

    def wait(self) -> None:
        """Raise, once, if a launch since the last call met an index out of range, or read what one spoilt."""
        if words := self._bad_indices.wait():
            raise GraphError(words)
        raise_bad_indices_behind(self._stores)

    def raise_bad_indices(self) -> None:
        """As `wait`, but a plan that reads no indices is not waited for."""
        if self._bad_indices.is_unchecked:
            self.wait()
        raise_bad_indices_behind(self._stores)

    def _check_fit(self, target: Target) -> None:
        stored = [tensor.layout.nbytes for tensor in self._schedule.stored(target)]
        transient = [block.nbytes for block in self._schedule.transient if block.device == target]
        limits = target.capabilities
        for needed, limit, what in (
            (self._schedule.arenas[target].nbytes + sum(stored), limits.memory, "memory"),
            (max([0, *stored, *transient]), limits.largest_buffer, "largest buffer"),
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
            self._files = {store.file for store in self._stores if store.file}
            seen = Store.changes
        if self._replays is None or any(buffer is not self._data[key] for key, buffer in data.items()):
            self._data = data
            regions = {key: Region(buffer) for key, buffer in data.items()}
            self._binder = Binder(self._devices, self._arenas, regions, self._bad_indices.regions)
            self._replays = None
            self._replays = self._bind()
        self._seen_changes = seen

    def _bind(self) -> list[Replay]:
        replays: list[Replay] = []
        for split in self._schedule.splits:
            replays += [*self._marks(split.steps), *self._binder.bind(split)]
        return replays

    def _marks(self, steps: Sequence[Step]) -> list[Replay]:
        """For steps on one device. They come before the steps, so that a run may be cut short anywhere."""
        blocks = {block: None for step in steps if isinstance(step, Run) for block in step.written}
        stores = [block.stored.store for block in blocks if block.stored and block.stored.store]
        return [Writes(stores, self.device(next(iter(blocks))))] if stores else []
