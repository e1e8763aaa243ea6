"""The host buffers of ggmlops0: pages that the program shares with us, and that a GPU reaches directly."""

import mmap
from collections.abc import Callable

import numpy as np

from ..core.integers import round_up
from ..runtime.backend import Device
from .wire import FAILED, REQUESTS_BYTES


class HostBuffers:
    """Each is known by its start in the window."""

    def __init__(self, device: Device, window: mmap.mmap) -> None:
        self._device = device
        self._window = window
        self._taken: dict[int, tuple[int, Callable[[], object]]] = {}

    def allocate(self, nbytes: int) -> int:
        """The first gap that is large enough."""
        nbytes = round_up(max(nbytes, 1), mmap.PAGESIZE)
        start = REQUESTS_BYTES
        for other, (size, _) in sorted(self._taken.items()):
            if start + nbytes > other:
                start = other + size
        if start + nbytes > len(self._window):
            return FAILED
        self._taken[start] = nbytes, self._device.pin(np.frombuffer(self._window, np.uint8, nbytes, start))
        return start

    def free(self, start: int) -> None:
        nbytes, unpin = self._taken.pop(start)
        unpin()
        self._window.madvise(mmap.MADV_REMOVE, start, nbytes)

    def close(self) -> None:
        for start in list(self._taken):
            self.free(start)
