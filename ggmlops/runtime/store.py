"""The one value of a tensor with data, wherever its copies live."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.arrays import host_memory
from ..core.types import Array
from .mapped_files import can_borrow, file_behind
from .threads import Lock, in_turn

if TYPE_CHECKING:
    from ..planning.bad_indices import BadIndices
    from .backend import Device


class Store:
    """Bytes on the host and on each device that uses them, and which of those copies are current.

    A device that computes in host memory uses the host's copy itself. A read-only array stays where it is
    until the first write. Each change is ordered so that an interrupt at any point leaves one whole value.
    """

    # Counts the changes that can outdate a copy, so that a replay checks one number and not every weight.
    changes: ClassVar[int] = 0
    copies: ClassVar[int] = 0  # counts those that were brought up to date, likewise
    lock: ClassVar[Lock] = Lock()

    def __init__(self, data: Array) -> None:
        self._host = data
        self._buffers: dict[Device, Any] = {}
        self._current: set[Device | None] = {None}  # None is the host
        self.file = file_behind(data)  # while the value is the file's
        self.unchecked: set[BadIndices] = set()  # of the launches that wrote it, and may have met a bad index
        if data.flags.writeable:  # the caller could change it behind our back
            self._own()

    @classmethod
    def of(cls, data: Array) -> Store:
        """For a user's array, which may be read-only and still change."""
        store = cls(data)
        if not (data.flags.writeable or can_borrow(data)):
            store._own()
        return store

    def buffer(self, device: Device, write: bool = False) -> Any:
        """The device's memory for this value. Host memory moves once, when it is first to be written."""
        with self.lock:
            if device.uses_host_memory:
                if not self._host.flags.writeable and (write or None not in self._current):
                    self._own()
                return self._host
            if device not in self._buffers:
                self._buffers[device] = device.allocate(self._host.size)
            return self._buffers[device]

    def refresh(self, device: Device) -> None:
        """Make the device's copy current."""
        with self.lock:
            if _home(device) not in self._current:
                data = self._on_host()
                if not device.uses_host_memory:
                    device.write(self.buffer(device), 0, data)
                    self._check_file()
                    self._add(device)

    def will_write(self, device: Device) -> None:
        """Make the device's copy the only current one. It is then the value, however far the writing gets."""
        if len(self._current) > 1 or _home(device) not in self._current:
            self._leave_only(_home(device))

    def read(self) -> Array:
        """The current bytes, on the host. They change with the tensor."""
        return self.copy_out(lambda data: data)

    def copy_out(self, copy: Callable[[Array], Array]) -> Array:
        """What `copy` takes from the current bytes, while nothing writes them."""

        def work() -> Array:
            self.raise_bad_indices()
            taken = copy(self._on_host())
            self._check_file()
            return taken

        return in_turn(work, {id(self)}, set())

    def raise_bad_indices(self) -> None:
        for launch in list(self.unchecked):
            launch.raise_earlier()

    def assign(self, data: Array) -> None:
        def work() -> None:
            with self.lock:
                if None in self._current:
                    self._leave_only(None)
                self._overwrite(data)
                self._leave_only(None)
                self.unchecked.clear()

        in_turn(work, {id(self)}, {id(self)})

    def _on_host(self) -> Array:
        with self.lock:
            if None not in self._current:
                holder = next(device for device in self._current if device)
                self._overwrite(holder.read(self._buffers[holder], 0, self._host.size))
                self._add(None)
            return self._host

    def _check_file(self) -> None:
        if self.file:
            self.file.check()

    def _overwrite(self, data: Array) -> None:
        if self._host.flags.writeable:
            self._host[:] = data
        else:
            self._move_to(_copy_of(data))

    def _own(self) -> None:
        owned = _copy_of(self._host)
        self._check_file()
        self._move_to(owned)

    def _move_to(self, memory: Array) -> None:
        with self.lock:
            Store.changes += 1
            self._host = memory
            self.file = None

    def _add(self, home: Device | None) -> None:
        Store.copies += 1
        self._current.add(home)

    def _leave_only(self, home: Device | None) -> None:
        with self.lock:
            if self._current != {home}:
                Store.changes += 1
                self._current = {home}
            if home is not None:
                self.file = None


class Writes:
    """`will_write` for several stores, which is skipped while no store has changed."""

    def __init__(self, stores: Sequence[Store], device: Device) -> None:
        self._stores = stores
        self._device = device
        self._seen: tuple[int, int] | None = None

    def __call__(self) -> None:
        if self._seen != (Store.changes, Store.copies):
            for store in self._stores:
                store.will_write(self._device)
            self._seen = Store.changes, Store.copies


def _copy_of(data: Array) -> Array:
    copy = host_memory(data.size)
    copy[:] = data
    return copy


def _home(device: Device) -> Device | None:
    return None if device.uses_host_memory else device
