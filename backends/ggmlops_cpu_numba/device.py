"""The CPU as a device."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ggmlops.codegen.attention import Attention
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.scan import OneStep
from ggmlops.core.arrays import host_memory
from ggmlops.core.errors import DeviceError, size_text
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import Array
from ggmlops.runtime.backend import Call, Capabilities, Copy, Device, DeviceInfo, Region, Replay, as_stored
from ggmlops.runtime.kernel_table import KernelBackend
from ggmlops.runtime.threads import thread_count

from .compiler import CPU_NAME, Launch, address_of
from .kernels import attention, map, matmul, scan, sort
from .lowering import BandedScan, Sort
from .threadpool import Pool

_LAUNCHERS: dict[type, Callable[[Any, Call], Launch]] = {
    Map: map.launch,
    OneStep: map.launch,
    BandedScan: scan.launch,
    Sort: sort.launch,
    MatMul: matmul.launch,
    Attention: attention.launch,
}


def discover() -> Iterator[DeviceInfo]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    description = f"{CPU_NAME}, {thread_count()} threads"
    yield DeviceInfo("cpu-numba", "cpu-numba", "0", description, "cpu", Capabilities(memory, memory))


class CpuDevice(Device):
    uses_host_memory = True

    def __init__(self, backend: KernelBackend, info: DeviceInfo) -> None:
        super().__init__(backend, info)
        self._tasks = backend.launches
        self._pool = Pool(thread_count())

    def allocate(self, nbytes: int) -> Array:
        try:
            return host_memory(nbytes)
        except MemoryError as error:
            raise DeviceError(f"{self.name} cannot allocate {size_text(nbytes)}") from error

    def write(self, buffer: Array, offset: int, data: Array) -> None:
        buffer[offset : offset + data.size] = data

    def read(self, buffer: Array, offset: int, nbytes: int) -> Array:
        return buffer[offset : offset + nbytes].copy()

    def view(self, region: Region, tensor: Tensor) -> Array:
        array = as_stored(tensor, *region)
        array.flags.writeable = False  # it may be an input or a weight
        return array

    def bind(self, steps: Sequence[Call | Copy]) -> Replay:
        launches = []
        for step in steps:
            if isinstance(step, Copy):
                launches.append(self._pool.copy(address_of(step.dst), address_of(step.src), step.nbytes))
            else:
                launches += [_LAUNCHERS[type(task)](task, step) for task in self._tasks(step)]
        return self._pool.bind(launches, keep_alive=steps)

    def wait(self) -> None:
        """A replay returns when it has finished."""


connect = CpuDevice
