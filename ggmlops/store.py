"""The one value of a tensor with data, wherever its copies live."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from .arrays import host_memory
from .threads import Lock
from .types import Array

if TYPE_CHECKING:
    from .backend import Device


class Store:
    """Bytes on the host and on each device that uses them, and which of those copies are current.

    A device that computes in host memory uses the host's copy itself. A read-only array, such as a mapped
    file, stays where it is until the first write.
    """

    # Counts the changes that can outdate a copy, so that a replay checks one number and not every weight.
    changes: ClassVar[int] = 0
    lock: ClassVar[Lock] = Lock()

    def __init__(self, data: Array) -> None:
        self._host = data
        if data.flags.writeable:  # the caller could change it behind our back
            self._own()
        self._buffers: dict[Device, Any] = {}
        self._current: set[Device | None] = {None}  # None is the host

    def buffer(self, device: Device, write: bool = False) -> Any:
        """The device's memory for this value. Host memory moves once, when it is first to be written."""
        with self.lock:
            if device.uses_host_memory:
                if write and not self._host.flags.writeable:
                    self._own()
                return self._host
            if device not in self._buffers:
                self._buffers[device] = device.allocate(self._host.size)
            return self._buffers[device]

    def refresh(self, device: Device) -> None:
        """Make the device's copy current."""
        with self.lock:
            if _home(device) not in self._current:
                data = self.read()
                if not device.uses_host_memory:
                    device.write(self.buffer(device), 0, data)
                    self._current.add(device)

    def written(self, devices: Iterable[Device]) -> None:
        """Record that a plan leaves the newest value on these devices alone."""
        with self.lock:
            self._set_current({_home(device) for device in devices})

    def read(self) -> Array:
        """The current bytes, on the host."""
        with self.lock:
            if None not in self._current:
                holder = next(device for device in self._current if device)
                self._overwrite(holder.read(self._buffers[holder], 0, self._host.size))
                self._current.add(None)
            return self._host

    def assign(self, data: Array) -> None:
        with self.lock:
            self._overwrite(data)
            self._set_current({None})

    def _overwrite(self, data: Array) -> None:
        if not self._host.flags.writeable:
            self._own()
        self._host[:] = data

    def _own(self) -> None:
        borrowed, self._host = self._host, host_memory(self._host.size)
        self._host[:] = borrowed
        Store.changes += 1

    def _set_current(self, homes: set[Device | None]) -> None:
        if homes != self._current:
            self._current = homes
            Store.changes += 1


def _home(device: Device) -> Device | None:
    return None if device.uses_host_memory else device
