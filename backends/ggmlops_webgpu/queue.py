"""A device's queue: launches, and copies to and from the host.

wgpu's own wait goes round a thread that sleeps, so this one calls its C interface.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ggmlops.core.host import at_fork
from ggmlops.core.integers import power_of_two, round_up
from ggmlops.core.types import Array

from .commands import Commands, Unused, finished, new_encoder, submit, write

_STAGING = wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ
_KEPT_STAGING = 2**21  # bytes; a buffer of up to that size serves a later read too
_SPIN_SECONDS = 0.03


_devices: WeakSet[Any] = WeakSet()


def _keep_for_ever() -> None:
    """A forked child lacks the driver's threads, and closing a device at its exit would wait for them."""
    for device in _devices:
        lib.wgpuDeviceAddRef(device._internal)
        lib.wgpuQueueAddRef(device.queue._internal)


at_fork(after_in_child=_keep_for_ever)


class _Read(NamedTuple):
    staged: Any
    early: int  # bytes before the wanted ones
    into: Array


class Queue:
    """For one thread at a time. If it `spins`, a short wait does not sleep."""

    def __init__(self, device: Any, spins: bool) -> None:
        self._device = device
        _devices.add(device)
        self._spin_seconds = _SPIN_SECONDS * spins
        self._fence = device.create_buffer(size=4, usage=wgpu.BufferUsage.COPY_SRC)
        self._is_ahead = False  # whether any work was queued after the last read
        self._reads: list[_Read] = []
        self._copies: Any = None  # the encoder of the reads that are not yet submitted
        self._submitted: WeakSet[Commands] = WeakSet()  # since the last wait
        self._unused = Unused(device)
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)  # staging buffers, by size
        self._waits = 0
        self._statuses: list[int] = []
        self._interrupt: BaseException | None = None
        self._on_mapped = ffi.callback("WGPUBufferMapCallback", self._note, onerror=self._keep)
        fields = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": self._on_mapped}
        self._mapping = ffi.new("WGPUBufferMapCallbackInfo *", fields)

    def submit(self, commands: Commands) -> None:
        self._start_work()
        commands.run()
        self._submitted.add(commands)

    def write(self, buffer: Any, offset: int, words: Array) -> None:
        self._start_work()
        write(self._device, buffer, offset, np.ascontiguousarray(words))

    def _start_work(self) -> None:
        self._submit_reads()
        self._is_ahead, self._unused.device_is_idle = True, False

    def start_read(self, buffer: Any, offset: int, into: Array) -> None:
        early = offset % 4
        nbytes = round_up(early + into.size, 4)
        size = power_of_two(nbytes, 256) if nbytes <= _KEPT_STAGING else nbytes
        spare = self._spare.get(size)
        staged = spare.pop() if spare else self._device.create_buffer(size=size, usage=_STAGING)
        self._copies = self._copies or new_encoder(self._device)
        libf.wgpuCommandEncoderCopyBufferToBuffer(
            self._copies, buffer._internal, offset - early, staged._internal, 0, nbytes
        )
        self._reads.append(_Read(staged, early, into))
        self._is_ahead = False

    def _submit_reads(self) -> None:
        copies, self._copies = self._copies, None
        if copies:
            submit(self._device, finished(copies))

    def wait(self) -> None:
        if self._is_ahead:
            self.start_read(self._fence, 0, np.empty(4, np.uint8))
        reads, self._reads = self._reads, []
        self._submit_reads()
        self._prepare(reads)
        self._map([read.staged for read in reads])
        for staged, early, into in reads:
            mapped = libf.wgpuBufferGetConstMappedRange(staged._internal, 0, staged.size)
            into[:] = np.frombuffer(ffi.buffer(mapped, staged.size), np.uint8, into.size, early)
            libf.wgpuBufferUnmap(staged._internal)
            if staged.size <= _KEPT_STAGING:
                self._spare[staged.size].append(staged)
        self._unused.device_is_idle = True
        self._unused.free()

    def _prepare(self, reads: Sequence[_Read]) -> None:
        """While the device works: the next run's commands, and the pages that the results go to."""
        while self._submitted:
            self._submitted.pop().record_ahead(self._unused)
        for read in reads:
            read.into.fill(0)

    def _map(self, buffers: Sequence[Any]) -> None:
        self._waits += 1
        self._statuses = []
        self._interrupt = None
        self._mapping.userdata1 = ffi.cast("void *", self._waits)
        for buffer in buffers:
            libf.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, buffer.size, self._mapping[0])
        end = time.perf_counter() + self._spin_seconds
        while len(self._statuses) < len(buffers):
            libf.wgpuDevicePoll(self._device._internal, time.perf_counter() > end, ffi.NULL)
            if self._interrupt:
                raise self._interrupt
        if any(status != lib.WGPUMapAsyncStatus_Success for status in self._statuses):
            raise RuntimeError("a result could not be read; the device may be lost")

    def _keep(self, _kind: object, error: BaseException, _traceback: object) -> None:
        """A signal's handler may raise within the callback, where cffi would drop the exception."""
        self._interrupt = error

    def _note(self, status: int, _message: Any, wait: Any, _: Any) -> None:
        if int(ffi.cast("intptr_t", wait)) == self._waits:  # and not one that was interrupted
            self._statuses.append(status)
