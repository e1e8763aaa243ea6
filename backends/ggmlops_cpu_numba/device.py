"""The CPU as a device."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from ggmlops.codegen.attention import Attention
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.scan import OneStep
from ggmlops.core.arrays import host_memory
from ggmlops.core.errors import DeviceError, size_text
from ggmlops.core.host import memory_bytes, thread_count
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import Array
from ggmlops.runtime.backend import Call, Capabilities, Copy, Device, DeviceInfo, Region, Replay, as_stored
from ggmlops.runtime.kernel_table import KernelBackend
from ggmlops.runtime.task import Operand, Task

from .compiler import CPU_NAME, Launch
from .kernels import amx, amx_matmul, attention, map, matmul, pack, scan, sort
from .lowering import AmxProduct, BandedScan, Pack, Sort
from .threadpool import Pool

_LAUNCHERS: dict[type, Callable[[Any], Launch]] = {
    Map: map.launch,
    OneStep: map.launch,
    BandedScan: scan.launch,
    Sort: sort.launch,
    MatMul: matmul.launch,
    Pack: pack.launch,
    AmxProduct: amx_matmul.launch,
    Attention: attention.launch,
}


@lru_cache(maxsize=4096)
def _launch(task: Task) -> Launch:
    return _LAUNCHERS[type(task)](task)


def discover() -> Iterator[DeviceInfo]:
    memory = memory_bytes()
    description = f"{CPU_NAME}, {thread_count()} threads"
    limits = Capabilities(memory, memory, has_tensor_cores=amx.is_usable())
    yield DeviceInfo("cpu-numba", "cpu-numba", "0", description, "cpu", limits)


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

    def start_read_into(self, buffer: Array, offset: int, into: Array) -> None:
        into[:] = buffer[offset : offset + into.size]

    def view(self, region: Region, tensor: Tensor) -> Array:
        array = as_stored(tensor, *region)
        array.flags.writeable = False  # it may be an input or a weight
        return array

    def bind(self, steps: Sequence[Call | Copy]) -> Replay:
        starts: dict[int, int] = {}

        def address(region: Region) -> int:
            if id(region.buffer) not in starts:  # NumPy is slow to tell
                starts[id(region.buffer)] = region.buffer.ctypes.data
            return starts[id(region.buffer)] + region.offset

        launches = []
        for step in steps:
            if isinstance(step, Copy):
                launches.append(self._pool.copy(address(step.dst), address(step.src), step.nbytes))
                continue
            for task in self._tasks(step):
                function, args, items, work = _launch(task)
                bound = [address(each.region(step)) if isinstance(each, Operand) else each for each in args]
                launches.append(Launch(function, bound, items, work))
        return self._pool.bind(launches, keep_alive=steps)

    def wait(self) -> None:
        """A replay returns when it has finished."""


connect = CpuDevice
