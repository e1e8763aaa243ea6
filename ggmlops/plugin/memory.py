"""A program's buffers on our device. It knows each by a range of addresses, which point to nothing."""

from bisect import bisect_right, insort
from typing import Any

import numpy as np

from ..core.arrays import aligned
from ..core.errors import DeviceError, size_text
from ..core.types import Array
from ..runtime.backend import Device, Region

_FIRST_ADDRESS = 2**56  # beyond any real pointer, so that a tensor of ggml's CPU is not taken for ours
_FILL_BYTES = 2**24
_DRY_BYTES = 2**50


class Memory:
    def __init__(self, device: Device, is_dry: bool = False) -> None:
        self._device = device
        self._is_dry = is_dry  # it gives out addresses only
        self._starts: list[int] = []
        self._buffers: dict[int, tuple[Any, int]] = {}
        self._next = _FIRST_ADDRESS  # none is used twice, so a stale address is an error
        self.total = _DRY_BYTES if is_dry else min(device.info.capabilities.memory, _DRY_BYTES)
        self.largest = _DRY_BYTES if is_dry else device.info.capabilities.largest_buffer

    @property
    def free(self) -> int:
        return self.total - sum(nbytes for _, nbytes in self._buffers.values())

    def allocate(self, nbytes: int) -> int:
        if nbytes > self.free:
            raise DeviceError(f"{self._device.name} has {size_text(self.free)} left, not {size_text(nbytes)}")
        start = self._next
        self._buffers[start] = None if self._is_dry else self._device.allocate(nbytes), nbytes
        insort(self._starts, start)
        self._next += aligned(nbytes + 1)
        return start

    def release(self, start: int) -> range:
        self._starts.remove(start)
        return range(start, start + self._buffers.pop(start)[1])

    def region(self, address: int, nbytes: int) -> Region:
        if place := bisect_right(self._starts, address):
            start = self._starts[place - 1]
            buffer, size = self._buffers[start]
            if address + nbytes <= start + size:
                return Region(buffer, address - start)
        raise DeviceError(f"the {nbytes} bytes at {address:#x} are in no buffer of ggmlops0")

    def write(self, address: int, data: Array) -> None:
        self._device.write(*self.region(address, data.size), data)

    def start_read(self, address: int, into: Array) -> None:
        self._device.start_read_into(*self.region(address, into.size), into)

    def read(self, address: int, nbytes: int) -> Array:
        return self._device.read(*self.region(address, nbytes), nbytes)

    def fill(self, address: int, nbytes: int, value: int) -> None:
        piece = np.full(min(nbytes, _FILL_BYTES), value, np.uint8)
        for done in range(0, nbytes, _FILL_BYTES):
            self.write(address + done, piece[: nbytes - done])
