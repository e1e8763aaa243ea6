"""Copies between the host and a GPU, straight through the driver, with no torch tensor made for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cuda.bindings import driver

from ggmlops.core.types import Array

from .kernels.nvrtc import ok

_SMALL_BYTES = 2**16


class Transfers:
    """They go to torch's current stream."""

    def __init__(self, index: int) -> None:
        self._index = index
        ok(driver.cuInit(0))
        self._context = ok(driver.cuDevicePrimaryCtxRetain(ok(driver.cuDeviceGet(index))))

    def write(self, address: int, data: Array) -> None:
        # CUDA has taken pageable memory when the call returns, so a small copy of ours needs no waiting.
        if data.size <= _SMALL_BYTES:
            self._call(driver.cuMemcpyHtoDAsync, address, data.tobytes(), data.size, self._stream())
        else:
            self._call(driver.cuMemcpyHtoDAsync, address, data.ctypes.data, data.size, self._stream())
            self.wait()

    def start_read(self, address: int, into: Array) -> None:
        self._call(driver.cuMemcpyDtoHAsync, into.ctypes.data, address, into.size, self._stream())

    def wait(self) -> None:
        self._call(driver.cuStreamSynchronize, self._stream())

    def pin(self, pages: Array) -> Callable[[], object]:
        try:
            self._call(driver.cuMemHostRegister, pages.ctypes.data, pages.size, 0)
        except RuntimeError:  # the system limits pinned memory, and copies work without
            return lambda: None
        return partial(self._call, driver.cuMemHostUnregister, pages.ctypes.data)

    def _stream(self) -> int:
        return int(torch._C._cuda_getCurrentRawStream(self._index))

    def _call(self, function: Callable[..., Any], *arguments: object) -> None:
        """The thread may have no context yet, or another GPU's."""
        driver.cuCtxPushCurrent(self._context)
        try:
            ok(function(*arguments))
        finally:
            driver.cuCtxPopCurrent()
