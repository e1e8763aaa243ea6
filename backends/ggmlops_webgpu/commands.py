"""Launches as wgpu's command buffers, each of which serves only once.

Through wgpu's own methods a launch takes longer to record than to run. So this calls its C interface,
which is why the package's version is pinned. Only calls through `libf` raise errors.
"""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ggmlops.core.integers import round_up

_ALIGNMENT = 64  # words, of a binding's start


class Launch(NamedTuple):
    pipeline: Any
    layout: Any
    numbers: Sequence[int]  # if they are all 0, it does nothing
    buffers: Sequence[Any]
    groups: tuple[int, int]


def new_encoder(device: Any) -> Any:
    encoder = lib.wgpuDeviceCreateCommandEncoder(device._internal, ffi.NULL)
    return ffi.gc(encoder, lib.wgpuCommandEncoderRelease)


def finished(encoder: Any) -> Any:
    """It raises the errors of the commands, and the loss of the device."""
    return ffi.gc(libf.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)


def submit(device: Any, commands: Any) -> None:
    """wgpu ends the process if this finds an error, so a call that would raise it must come just before."""
    libf.wgpuQueueSubmit(device.queue._internal, 1, [commands])


def write(device: Any, buffer: Any, offset: int, data: Any) -> None:
    raw = ffi.from_buffer(data)
    libf.wgpuQueueWriteBuffer(device.queue._internal, buffer._internal, offset, raw, len(raw))


class Unused:
    """Commands that were recorded for a run that never came.

    wgpu frees finished commands, and their buffers, only after they have run. So they run empty.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._process = os.getpid()
        self._commands: dict[Any, Any] = {}  # by the buffer of their numbers
        self.device_is_idle = False

    def add(self, numbers: Any, commands: Any) -> None:
        """In any thread. A finalizer would swallow an interrupt, so it must not wait for other work."""
        self._commands[numbers] = commands
        if self.device_is_idle and self._process == os.getpid():
            with suppress(wgpu.GPUError):  # the device is lost
                self.free()

    def free(self) -> None:
        for numbers in list(self._commands):
            write(self._device, numbers, 0, bytes(numbers.size))
            if commands := self._commands.pop(numbers, None):  # unless another thread was quicker
                submit(self._device, commands)
                libf.wgpuDevicePoll(self._device._internal, True, ffi.NULL)


class Commands:
    """Launches that run again and again. One buffer has the numbers of them all."""

    def __init__(self, device: Any, launches: Sequence[Launch]) -> None:
        self._device = device
        sizes = [round_up(len(launch.numbers), _ALIGNMENT) for launch in launches]
        *starts, total = accumulate(sizes, initial=0)
        numbers = np.zeros(max(total, 1), np.int64)
        for start, launch in zip(starts, launches, strict=True):
            numbers[start : start + len(launch.numbers)] = launch.numbers
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self._numbers = device.create_buffer_with_data(data=numbers.astype(np.int32), usage=usage)
        self._bound = [
            (launch.pipeline, self._bindings(launch, start, size), launch.groups)
            for launch, start, size in zip(launches, starts, sizes, strict=True)
        ]
        self._runs = 0
        self._ahead: weakref.finalize[Any, Any] | None = None

    def _bindings(self, launch: Launch, start: int, size: int) -> Any:
        numbers = {"buffer": self._numbers, "offset": 4 * start, "size": 4 * size}
        entries = [{"binding": k, "resource": each} for k, each in enumerate([numbers, *launch.buffers])]
        return self._device.create_bind_group(layout=launch.layout, entries=entries)

    def run(self) -> None:
        self._runs += 1
        if self._ahead and self._ahead.alive:
            write(self._device, self._numbers, 0, b"")  # which raises if the device was lost meanwhile
            self._ahead.detach()
            submit(self._device, self._next)
        else:
            submit(self._device, self._recorded())

    def record_ahead(self, unused: Unused) -> None:
        """Unless they have run only once, as many do."""
        if self._runs > 1 and not (self._ahead and self._ahead.alive):
            self._next = self._recorded()
            self._ahead = weakref.finalize(self, unused.add, self._numbers, self._next)
            self._ahead.atexit = False

    def _recorded(self) -> Any:
        encoder = new_encoder(self._device)
        commands = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
        for pipeline, bindings, (across, down) in self._bound:
            lib.wgpuComputePassEncoderSetPipeline(commands, pipeline._internal)
            lib.wgpuComputePassEncoderSetBindGroup(commands, 0, bindings._internal, 0, ffi.NULL)
            lib.wgpuComputePassEncoderDispatchWorkgroups(commands, across, down, 1)
        lib.wgpuComputePassEncoderEnd(commands)
        lib.wgpuComputePassEncoderRelease(commands)
        return finished(encoder)
