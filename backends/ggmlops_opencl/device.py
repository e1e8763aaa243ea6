"""An OpenCL device."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import pyopencl as cl

from ggmlops.codegen.gpu.words import SLACK
from ggmlops.core.errors import DeviceError
from ggmlops.core.parallel import on_a_large_stack
from ggmlops.core.types import Array
from ggmlops.runtime.backend import Call, Capabilities, Copy, Device, DeviceInfo, Replay
from ggmlops.runtime.kernel_table import KernelBackend
from ggmlops.runtime.task import Task
from ggmlops_clc.dispatch import launches_on, program_for
from ggmlops_clc.kernels.program import ENTRY, Tuning, tuning_for

from .enqueue import Launch
from .pocl import name_unknown_cpu

_BUILDING = threading.Lock()  # the warning filters belong to the whole process


def _kind(device: Any) -> Literal["cpu", "gpu", "emulated"]:
    if not device.type & cl.device_type.CPU:
        return "gpu"
    return "emulated" if device.type & cl.device_type.GPU else "cpu"  # Oclgrind claims to be both


@cache
def _devices() -> list[Any]:
    """GPUs first. Intel's CPU runtime appears only once sycl-dpctl has been used, so it goes last."""
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:  # the loader's way to say that there is no platform
        return []
    return sorted(found, key=lambda device: (_kind(device) != "gpu", "Intel" in device.platform.name))


def discover() -> Iterator[DeviceInfo]:
    if not _devices():
        raise DeviceError(
            "no OpenCL device was found; install a vendor's driver, or 'pyopencl[pocl]'. "
            "PoCL has none if it cannot write its cache: POCL_CACHE_DIR moves that"
        )
    for index, device in enumerate(_devices()):
        yield DeviceInfo(
            f"opencl:{index}" if index else "opencl",
            "opencl",
            str(index),
            f"{device.name.strip()} ({device.platform.name})",
            _kind(device),
            Capabilities(
                device.global_mem_size,
                device.max_mem_alloc_size - SLACK,
                device.local_mem_size,
                has_work_groups=_kind(device) != "cpu",
            ),
        )


class OpenClDevice(Device):
    def __init__(self, backend: KernelBackend, info: DeviceInfo) -> None:
        super().__init__(backend, info)
        self._require_own_process = backend.require_own_process
        self._tasks = backend.launches
        self._device = _devices()[int(info.which)]
        self._tuning_for = partial(tuning_for, info.kind == "cpu", self._device.platform.name)
        self._tuning = self._tuning_for(
            min(self._device.max_work_group_size, self._device.max_work_item_sizes[0])
        )
        name_unknown_cpu(self._device)
        self._programs: dict[str, Any] = {}
        with self._failures():
            self._context = cl.Context([self._device])
            self._queue = cl.CommandQueue(self._context)

    def allocate(self, nbytes: int) -> Any:
        # NVIDIA's driver grants any size, and looks for the memory only when the buffer is first used.
        if nbytes > (limit := self.info.capabilities.largest_buffer):
            raise DeviceError(f"{self.name}: {nbytes:,} bytes are more than its largest buffer, {limit:,}")
        with self._failures():
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes + SLACK)
            cl.enqueue_copy(self._queue, buffer, np.zeros(1, np.uint8), is_blocking=True)
        return buffer

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        if data.size:
            with self._failures():
                cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset, is_blocking=True)

    def read(self, buffer: Any, offset: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            with self._failures():
                cl.enqueue_copy(self._queue, data, buffer, src_offset=offset, is_blocking=True)
        return data

    def bind(self, steps: Sequence[Call | Copy]) -> Replay:
        launches: list[Replay] = []
        with self._failures():
            for step in launches_on(self.info.capabilities, steps, self._tasks):
                if isinstance(step, Copy):
                    launches.append(self._copy(step))
                else:
                    launches.append(self._launch(*step, self._tuning))

        def replay(_pointed_to: object = steps) -> None:
            with self._failures():
                for launch in launches:
                    launch()
                self._queue.flush()

        return replay

    def wait(self) -> None:
        with self._failures():
            self._queue.finish()

    def _copy(self, copy: Copy) -> Replay:
        where = {"src_offset": copy.src.offset, "dst_offset": copy.dst.offset, "byte_count": copy.nbytes}
        return partial(cl.enqueue_copy, self._queue, copy.dst.buffer, copy.src.buffer, **where)

    def _launch(self, task: Task, call: Call, tuning: Tuning) -> Replay:
        program = program_for(task, tuning)
        built = self._built(program.source)
        try:
            kernel = cl.Kernel(built, ENTRY)  # its own: a kernel object holds its arguments
        except cl.LogicError as error:  # every program has the entry, unless it was loaded damaged
            cure = "delete the driver's cache, which for PoCL is ~/.cache/pocl or POCL_CACHE_DIR"
            raise DeviceError(f"{self.name}: {error}; {cure}") from error
        largest = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if tuning.is_gpu and largest < program.local_size:  # it takes too many registers for a whole group
            return self._launch(task, call, self._tuning_for(largest))
        regions = [operand.region(call) for operand in program.operands]
        places = [arg for buffer, offset in regions for arg in (buffer, np.int64(offset))]
        for position, arg in enumerate([*places, *program.numbers]):
            kernel.set_arg(position, arg)
        return Launch(self._queue, kernel, program.groups, program.local_size)

    def _built(self, source: str) -> Any:
        """PoCL and NVIDIA's driver cache binaries on disk, and pyopencl does so for the others."""
        if source not in self._programs:
            with _BUILDING, warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA's log is never empty
                # Without -w, a loop that cannot be unrolled puts a line on standard error.
                self._programs[source] = on_a_large_stack(
                    partial(cl.Program(self._context, source).build, ["-w"])
                )
        return self._programs[source]

    @contextmanager
    def _failures(self) -> Iterator[None]:
        self._require_own_process()
        try:
            yield
        except cl.Error as error:
            raise DeviceError(f"{self.name}: {error}") from error


connect = OpenClDevice
