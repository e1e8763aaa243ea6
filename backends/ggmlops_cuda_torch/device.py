"""A CUDA GPU as a device, and Triton's interpreter as a stand-in for one."""

import json
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton

from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.scan import Scan
from ggmlops.codegen.waves import Work, in_waves, works_of
from ggmlops.core.errors import DeviceError
from ggmlops.core.host import memory_bytes
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import QUANTISED, TYPES, Array
from ggmlops.runtime.backend import Call, Capabilities, Copy, Device, DeviceInfo, Region, Replay
from ggmlops.runtime.kernel_table import KernelBackend
from ggmlops.runtime.task import Task

from .attention_lowering import SplitAttention, TiledAttention
from .compiler import DTYPES, InTurn
from .graphs import capture_waves, time_on_gpu
from .hardware import OLDEST_ARCHITECTURE, OTHERS, gpu_of, obstacle
from .kernels import (
    attention,
    cumsum,
    map,
    matmul,
    mmq,
    mmvq,
    pack,
    periodic,
    scan,
    sort,
    split_attention,
)
from .kernels.map_tiles import Ored, Paired, Periodic, Transposing
from .lowering import BlockProduct, Pack, RunningSums
from .sort_lowering import Pieces
from .transfers import Transfers

_LAUNCHERS: dict[type, Callable[[Any, Call], Replay]] = {
    Map: map.launch,
    Transposing: map.launch,
    Paired: map.launch,
    Ored: map.launch,
    Periodic: periodic.launch,
    Scan: scan.launch,
    RunningSums: cumsum.launch,
    Pieces: sort.launch,
    MatMul: matmul.launch,
    Pack: pack.launch,
    BlockProduct: matmul.launch,  # where mmvq and mmq cannot run
    TiledAttention: attention.launch,
    SplitAttention: split_attention.launch,
}
_PINNED_BYTES = 2**20


def discover() -> Iterator[DeviceInfo]:
    cause = obstacle()
    is_first = True
    for index in range(0 if cause else torch.cuda.device_count()):
        found = torch.cuda.get_device_properties(index)
        gpu = gpu_of(torch.device("cuda", index))
        assert gpu
        if gpu.architecture < OLDEST_ARCHITECTURE:
            cause = f"{found.name} is sm_{gpu.architecture}, and sm_{OLDEST_ARCHITECTURE} is needed; {OTHERS}"
            continue
        name = "cuda-torch" if is_first else f"cuda-torch:{index}"
        is_first = False
        limits = Capabilities(found.total_memory, found.total_memory, gpu.shared_bytes, gpu.has_tensor_cores)
        yield DeviceInfo(name, "cuda-torch", str(index), found.name, "gpu", limits)
    description = f"Triton {triton.__version__} interpreter, no GPU"
    limits = Capabilities(memory_bytes(), memory_bytes())
    yield DeviceInfo("cuda-torch:interpreter", "cuda-torch", "interpreter", description, "emulated", limits)
    if cause:
        raise DeviceError(cause)


class CudaDevice(Device):
    """Work goes to torch's current stream, so that it is ordered with the caller's own torch code."""

    def __init__(self, backend: KernelBackend, info: DeviceInfo) -> None:
        super().__init__(backend, info)
        self._require_own_process = backend.require_own_process
        self._tasks = backend.launches
        self._is_gpu = info.kind == "gpu"
        self._device = torch.device(f"cuda:{info.which}" if self._is_gpu else "cpu")
        self._transfers = Transfers(self._device.index) if self._is_gpu else None

    def allocate(self, nbytes: int) -> torch.Tensor:
        with self._failures():
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def write(self, buffer: torch.Tensor, offset: int, data: Array) -> None:
        with self._failures():
            if not self._transfers:
                buffer.numpy()[offset : offset + data.size] = data
            elif data.size:
                self._transfers.write(buffer.data_ptr() + offset, data)

    def read(self, buffer: torch.Tensor, offset: int, nbytes: int) -> Array:
        data = self.start_read(buffer, offset, nbytes)
        self.wait()
        return data

    def start_read(self, buffer: torch.Tensor, offset: int, nbytes: int) -> Array:
        with self._failures():
            if not self._is_gpu or nbytes > _PINNED_BYTES:
                return buffer[offset : offset + nbytes].to("cpu", copy=True).numpy()
            # torch recycles pinned memory, so this saves both the driver's staging and the page faults.
            pinned = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
            return pinned.copy_(buffer[offset : offset + nbytes], non_blocking=True).numpy()

    def start_read_into(self, buffer: torch.Tensor, offset: int, into: Array) -> None:
        with self._failures():
            if not self._transfers:
                into[:] = buffer.numpy()[offset : offset + into.size]
            elif into.size:
                self._transfers.start_read(buffer.data_ptr() + offset, into)

    def pin(self, pages: Array) -> Callable[[], object]:
        return self._transfers.pin(pages) if self._transfers else super().pin(pages)

    def view(self, region: Region, tensor: Tensor) -> torch.Tensor:
        raw: torch.Tensor = region.buffer[region.offset : region.offset + tensor.layout.nbytes]
        if tensor.type in QUANTISED:
            blocks, steps = (each[: tensor.rank][::-1] for each in (tensor.layout.blocks, tensor.nb))
            return raw.as_strided((*blocks, TYPES[tensor.type].size), (*steps, 1))
        strides = tensor.layout.strides[: tensor.rank][::-1]
        return raw.view(DTYPES[tensor.type]).as_strided(tensor.shape, strides)

    def adopt(self, region: Region, tensor: Tensor, data: Any) -> Callable[[], object] | None:
        wanted = (self._device, DTYPES.get(tensor.type), tensor.shape)
        if not isinstance(data, torch.Tensor) or (data.device, data.dtype, data.shape) != wanted:
            return None
        return partial(self.view(region, tensor).copy_, data.detach())

    def bind(self, steps: Sequence[Call | Copy]) -> Replay:
        works = works_of(steps, self._tasks)
        waves = [self._launches(wave) for wave in in_waves(_with_constants_marked(works))]
        if not (self._is_gpu and works):
            return partial(self._guarded, InTurn([launch for wave in waves for launch in wave]))
        with self._failures():
            return partial(self._guarded, capture_waves(waves, self._device))

    def _launches(self, wave: Sequence[Work]) -> list[Replay]:
        gpu = gpu_of(self._device)
        launches: list[Replay] = []
        alike = defaultdict(list)
        for task, step, _ in wave:
            if isinstance(step, Copy):
                launches.append(_copy(step))
            elif not (gpu and isinstance(task, BlockProduct)):
                launches.append(_LAUNCHERS[type(task)](task, step))
            elif task.is_mmq:
                launches.append(mmq.launch(task, step, gpu))
            else:
                alike[task.b.sizes[:2]].append((task, step))
        return [*(mmvq.launch(products, gpu) for products in alike.values() if gpu), *launches]

    def wait(self) -> None:
        if self._transfers:
            with self._failures():
                self._transfers.wait()

    def time(self, replay: Replay) -> float:
        return time_on_gpu(replay, self._device) if self._is_gpu else super().time(replay)

    def _guarded(self, replay: Replay) -> None:
        with self._failures():
            replay()

    @contextmanager
    def _failures(self) -> Iterator[None]:
        self._require_own_process()
        try:
            yield
        except (RuntimeError, triton.TritonError) as error:
            raise DeviceError(f"{self.name}: {error}") from error
        except subprocess.CalledProcessError as error:
            cure = "it needs a C compiler that works, and Python's headers"
            raise DeviceError(f"{self.name}: Triton could not run {error.cmd[0]}; {cure}") from error
        except (OSError, json.JSONDecodeError, ImportError) as error:  # from the files that Triton builds
            cure = "delete Triton's cache, ~/.triton/cache, or move it with TRITON_CACHE_DIR"
            raise DeviceError(f"{self.name}: {error!r}; {cure}") from error


def _with_constants_marked(works: Sequence[Work]) -> list[Work]:
    written = {id(touch.buffer) for work in works for touch in work.touches if touch.writes}

    def marked(task: Task | None, step: Call | Copy) -> Task | None:
        if not (isinstance(task, BlockProduct) and isinstance(step, Call)) or task.routes:
            return task
        is_written = any(id(each.region(step).buffer) in written for each in task.weights)
        return replace(task, is_constant=not is_written)

    return [work._replace(task=marked(work.task, work.step)) for work in works]


def _copy(copy: Copy) -> Replay:
    dst, src = (buffer[start : start + copy.nbytes] for buffer, start in (copy.dst, copy.src))
    if any(count % 4 for count in (copy.nbytes, copy.dst.offset, copy.src.offset)):
        return partial(dst.copy_, src)
    # In a graph `copy_` becomes a memcpy node, which reaches only four fifths of a kernel's bandwidth.
    return partial(torch.bitwise_or, src.view(torch.int32), 0, out=dst.view(torch.int32))


connect = CudaDevice
