"""A SYCL device."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from .runtime import sycl_devices, takes_spirv

# isort: split
import dpctl
import dpctl.memory
import dpctl.program

from ggmlops.codegen.gpu.words import SLACK
from ggmlops.core.arrays import ALIGNMENT
from ggmlops.core.errors import DeviceError
from ggmlops.core.types import Array
from ggmlops.runtime.backend import Call, Capabilities, Copy, Device, DeviceInfo, Replay
from ggmlops.runtime.kernel_table import KernelBackend
from ggmlops.runtime.task import Task
from ggmlops_clc.dispatch import launches_on, program_for
from ggmlops_clc.kernels.program import Tuning, tuning_for

from .compiler import Compiler, SpirvCompiler

_C_TYPES: dict[str, Any] = {"int32": ctypes.c_int32, "int64": ctypes.c_int64, "float32": ctypes.c_float}
_ERRORS = (
    dpctl.SyclKernelSubmitError,
    dpctl.SyclKernelInvalidRangeError,
    dpctl.SyclContextCreationError,
    dpctl.SyclQueueCreationError,
    dpctl.memory.USMAllocationError,
    dpctl.program.SyclProgramCompilationError,
    RuntimeError,
)


def discover() -> Iterator[DeviceInfo]:
    if not sycl_devices():
        raise DeviceError(
            "dpctl lists no device with USM; install intel-opencl-rt, and use ggmlops before dpctl"
        )
    for index, device in enumerate(sycl_devices()):
        yield DeviceInfo(
            f"sycl-dpctl:{index}" if index else "sycl-dpctl",
            "sycl-dpctl",
            str(index),
            f"{device.name.strip()} ({device.sycl_platform.name})",
            "cpu" if device.is_cpu else "gpu",
            Capabilities(
                device.global_mem_size,
                device.max_mem_alloc_size - SLACK,
                device.local_mem_size,
                has_work_groups=not device.is_cpu,
            ),
        )


def _part(buffer: Any, offset: int, nbytes: int) -> Any:
    """Some bytes of a USM allocation, which the result keeps alive."""
    interface = dict(buffer.__sycl_usm_array_interface__)
    interface |= {"data": (interface["data"][0] + offset, True), "shape": (nbytes,)}
    return dpctl.memory.as_usm_memory(SimpleNamespace(__sycl_usm_array_interface__=interface, owner=buffer))


class SyclDevice(Device):
    def __init__(self, backend: KernelBackend, info: DeviceInfo) -> None:
        super().__init__(backend, info)
        self._require_own_process = backend.require_own_process
        self._tasks = backend.launches
        device = sycl_devices()[int(info.which)]
        self._tuning_for = partial(tuning_for, device.is_cpu, device.sycl_platform.name)
        self._tuning = self._tuning_for(device.max_work_group_size)
        self._in_flight: dict[int, object] = {}  # USM is freed at once, even under a running kernel
        with self._failures():
            context = dpctl.SyclContext([device])
            self._queue = dpctl.SyclQueue(context, device, property="in_order")
        self._compiler = (
            SpirvCompiler(self._queue) if takes_spirv(device) else Compiler(context, int(info.which))
        )

    def allocate(self, nbytes: int) -> Any:
        with self._failures():
            return dpctl.memory.MemoryUSMDevice(nbytes + SLACK, alignment=ALIGNMENT // 2, queue=self._queue)

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        if data.size:
            with self._failures():
                self._queue.memcpy(_part(buffer, offset, data.size), data, data.size)

    def read(self, buffer: Any, offset: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            with self._failures():
                self._queue.memcpy(data, _part(buffer, offset, nbytes), nbytes)
        return data

    def bind(self, steps: Sequence[Call | Copy]) -> Replay:
        launches: list[Replay] = []
        with self._failures():
            for step in launches_on(self.info.capabilities, steps, self._tasks):
                if isinstance(step, Copy):
                    ends = (_part(*region, step.nbytes) for region in (step.dst, step.src))
                    launches.append(partial(self._queue.memcpy_async, *ends, step.nbytes))
                else:
                    launches.append(self._launch(*step, self._tuning))

        def replay() -> None:
            try:
                with self._failures():
                    for launch in launches:
                        launch()
            finally:  # an interrupt leaves some of them queued
                self._in_flight[id(launches)] = launches

        return replay

    def wait(self) -> None:
        with self._failures():
            finishing = self._in_flight
            self._in_flight = {}
            self._queue.wait()
        finishing.clear()

    def _launch(self, task: Task, call: Call, tuning: Tuning) -> Replay:
        program = program_for(task, tuning)
        kernel = self._compiler.kernel(program.source)
        if tuning.is_gpu and kernel.work_group_size < program.local_size:  # it takes too many registers
            return self._launch(task, call, self._tuning_for(kernel.work_group_size))
        regions = [operand.region(call) for operand in program.operands]
        args = [arg for buffer, offset in regions for arg in (buffer, ctypes.c_int64(offset))]
        args += [_C_TYPES[number.dtype.name](number) for number in program.numbers]
        sizes = [program.groups * program.local_size], [program.local_size]
        return partial(self._queue.submit_async, kernel, args, *sizes)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        self._require_own_process()
        try:
            yield
        except _ERRORS as error:
            raise DeviceError(f"{self.name}: {error!r}") from error


connect = SyclDevice
