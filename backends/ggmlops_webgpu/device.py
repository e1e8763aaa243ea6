"""A WebGPU adapter as a device."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from operator import methodcaller
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ggmlops.codegen.elementwise import copy
from ggmlops.codegen.gpu.together import launches as in_launches
from ggmlops.codegen.gpu.words import SLACK
from ggmlops.codegen.map import Map
from ggmlops.codegen.strided import Strided
from ggmlops.core.errors import DeviceError
from ggmlops.core.integers import ceil_div, round_up
from ggmlops.core.parallel import on_a_large_stack
from ggmlops.core.types import TYPES, Array
from ggmlops.ops.copy import cast
from ggmlops.ops.leaves import new_tensor
from ggmlops.runtime.backend import Call, Capabilities, Copy, Device, DeviceInfo, Region, Replay
from ggmlops.runtime.kernel_table import KernelBackend
from ggmlops.runtime.task import DST, Operand, Task
from ggmlops.runtime.threads import Lock

from .commands import Commands, Launch
from .kernels.dispatch import program_for
from .kernels.printer import GROUPS_ACROSS, Features, Program
from .kernels.tiles import is_streamed
from .queue import Queue
from .shaders import shader_module

_KINDS = ("DiscreteGPU", "IntegratedGPU")  # the best first; any other may be software
_LARGEST_BUFFER = 2**31 - 2**20  # a kernel counts its bytes in an i32
_LLVMPIPE_TURNS = 65535  # its guard against endless loops
# A buffer that could be a uniform is better aligned. Without that it may start within a line of the cache,
# where some kernels run at half their speed.
_USAGE = "STORAGE|UNIFORM|COPY_SRC|COPY_DST"
# For f16: ties that go down and up, among normal and subnormal numbers, and one that overflows.
_TIES = (1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 2**-14 - 2**-25, 65520.0)
_HARD_TO_ROUND = (*(x * (1 + ulps * 2**-23) for x in _TIES for ulps in (-1, 0, 1)), 0.0, 1e38, np.inf, np.nan)


@cache
def _adapters() -> list[Any]:
    if "XDG_RUNTIME_DIR" not in os.environ:  # Mesa's layer would print an error for want of a desktop
        os.environ.setdefault("NODEVICE_SELECT", "1")
    # Not OpenGL: Mesa loads its LLVM for the whole process, and a later import of Triton then crashes.
    with suppress(RuntimeError):  # the program has started wgpu itself
        set_instance_extras(backends=["Primary"])
    found = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] != "OpenGL"]
    return sorted(
        found, key=lambda each: [*_KINDS, each.info["adapter_type"]].index(each.info["adapter_type"])
    )


def _largest_binding(adapter: Any) -> int:
    return int(min(adapter.limits["max-storage-buffer-binding-size"], adapter.limits["max-buffer-size"]))


def discover() -> Iterator[DeviceInfo]:
    if not _adapters():
        raise DeviceError("wgpu finds no adapter; install a Vulkan driver, or Mesa's llvmpipe to test with")
    for index, adapter in enumerate(_adapters()):
        info, limits = adapter.info, adapter.limits
        capabilities = Capabilities(  # WebGPU does not tell how much memory there is
            largest_buffer=min(_largest_binding(adapter), _LARGEST_BUFFER),
            shared_memory=limits["max-compute-workgroup-storage-size"],
            most_buffers=limits["max-storage-buffers-per-shader-stage"],
            most_loop_turns=_LLVMPIPE_TURNS if "llvmpipe" in info["device"] else 2**63,
            has_integer_dots=info["backend_type"] != "Metal",  # where wgpu would multiply byte by byte
        )
        yield DeviceInfo(
            f"webgpu:{index}" if index else "webgpu",
            "webgpu",
            str(index),
            f"{info['device']} ({info['backend_type']})",
            "gpu" if info["adapter_type"] in _KINDS else "cpu",
            capabilities,
        )


class WebGpuDevice(Device):
    def __init__(self, backend: KernelBackend, info: DeviceInfo) -> None:
        super().__init__(backend, info)
        self._require_own_process = backend.require_own_process
        self._tasks = backend.launches
        self._lock = Lock()  # wgpu's errors belong to the device, and not to a thread
        self._pipelines: dict[str, tuple[Any, Any]] = {}
        adapter = _adapters()[int(info.which)]
        self._largest_binding = _largest_binding(adapter)
        self.features = Features(
            subgroups="subgroup" in adapter.features,
            f16="shader-f16" in adapter.features,
            rounds_to_f16=True,  # for the trial below
            stores_in_vectors=adapter.info["backend_type"] != "Metal",
        )
        with self._failures():
            self._device = adapter.request_device_sync(
                required_features=["subgroup"] * self.features.subgroups
            )
            self._queue = Queue(self._device, spins=info.kind == "gpu")
        self.features = self.features._replace(rounds_to_f16=self._rounds_to_f16())

    def allocate(self, nbytes: int) -> Any:
        if nbytes > (limit := self.info.capabilities.largest_buffer):
            raise DeviceError(f"{self.name}: {nbytes:,} bytes are more than its largest buffer, {limit:,}")
        with self._failures():
            # A buffer at the driver's own limit has no slack, and the driver keeps loads within it.
            size = min(round_up(nbytes + SLACK, 16), max(limit, self._largest_binding))
            return self._device.create_buffer(size=size, usage=_USAGE)

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        if offset % 4 or data.size % 4:  # the queue takes whole words only
            staged = self.allocate(data.size)
            self.write(staged, 0, np.pad(data, (0, -data.size % 4)))
            self.bind([Copy(Region(buffer, offset), Region(staged), data.size)])()
        elif data.size:
            with self._failures():
                self._queue.write(buffer, offset, data)

    def read(self, buffer: Any, offset: int, nbytes: int) -> Array:
        data = self.start_read(buffer, offset, nbytes)
        self.wait()
        return data

    def start_read(self, buffer: Any, offset: int, nbytes: int) -> Array:
        self.start_read_into(buffer, offset, data := np.empty(nbytes, np.uint8))
        return data

    def start_read_into(self, buffer: Any, offset: int, into: Array) -> None:
        if into.size:
            with self._failures():
                self._queue.start_read(buffer, offset, into)

    def bind(self, steps: Sequence[Call | Copy]) -> Replay:
        launches: list[Launch] = []
        with self._failures():
            for step in in_launches(steps, self._tasks, self.info.capabilities.most_buffers):
                if isinstance(step, Copy):
                    launches += [self._copy(step)] if step.nbytes else []
                else:
                    task, call = step
                    launches.append(self._launch(task, methodcaller("region", call)))
            commands = Commands(self._device, launches)

        def replay(_pointed_to: object = steps) -> None:
            with self._failures():
                self._queue.submit(commands)

        return replay

    def wait(self) -> None:
        with self._failures():
            self._queue.wait()

    def _program_for(self, task: Task, starts_on_words: bool) -> Program:
        return program_for(task, self.info.capabilities.shared_memory, starts_on_words)

    def _rounds_to_f16(self) -> bool:
        """Whether it does so rightly. WGSL lets it round either way, flush, and give anything on overflow."""
        values = np.array([*_HARD_TO_ROUND, *(-x for x in _HARD_TO_ROUND)], np.float32)
        dst, src = (Region(self.allocate(values.nbytes)) for _ in range(2))
        self.write(*src, values.view(np.uint8))
        self.bind([Call(cast(new_tensor("f32", [values.size]), "f16"), dst, [src])])()
        got = self.read(*dst, 2 * values.size).view(np.float16)
        with np.errstate(over="ignore"):
            is_same = got.view(np.int16) == values.astype(np.float16).view(np.int16)
        return bool(np.where(np.isnan(values), np.isnan(got), is_same).all())

    def _copy(self, step: Copy) -> Launch:
        """As a kernel, since WebGPU copies neither within a buffer nor parts of words."""
        type = "i8" if any(n % 4 for n in (step.dst.offset, step.src.offset, step.nbytes)) else "i32"
        count = step.nbytes // TYPES[type].size
        task = copy(*(Strided(Operand(slot, type, count), (count,), (1,)) for slot in (DST, 0)))
        return self._launch(task, lambda operand: step.dst if operand.slot == DST else step.src)

    def _launch(self, task: Task, region_of: Callable[[Operand], Region]) -> Launch:
        is_large = isinstance(task, Map) and is_streamed(task)  # any other has the program that the gate made
        program = self._program_for(
            task, is_large and all(region_of(x).offset % 4 == 0 for x in task.operands)
        )
        regions = [region_of(each) for each in program.operands]
        buffers = list(dict.fromkeys(region.buffer for region in regions))
        bindings = [buffers.index(region.buffer) for region in regions]
        offsets = [
            at.offset // TYPES[each.type].size for at, each in zip(regions, program.operands, strict=True)
        ]
        source = program.source(bindings, offsets, self.features)
        if source not in self._pipelines:
            written = {
                binding
                for binding, each in zip(bindings, program.operands, strict=True)
                if each in program.written
            }
            kinds = ["storage" if k in written else "read-only-storage" for k in range(len(buffers))]
            self._pipelines[source] = on_a_large_stack(lambda: self._pipeline(source, ["uniform", *kinds]))
        groups = min(program.groups, GROUPS_ACROSS), ceil_div(program.groups, GROUPS_ACROSS)
        return Launch(*self._pipelines[source], [*program.numbers, *offsets], buffers, groups)

    def _pipeline(self, source: str, kinds: Sequence[str]) -> tuple[Any, Any]:
        device = self._device
        stage = wgpu.ShaderStage.COMPUTE
        entries = [
            {"binding": k, "visibility": stage, "buffer": {"type": kind}} for k, kind in enumerate(kinds)
        ]
        layout = device.create_bind_group_layout(entries=entries)
        compute = {"module": shader_module(device, source), "entry_point": "run"}
        return device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]), compute=compute
        ), layout

    @contextmanager
    def _failures(self) -> Iterator[None]:
        self._require_own_process()
        try:
            with self._lock:
                yield
        except DeviceError:
            raise
        except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
            raise DeviceError(f"{self.name}: {error}") from error


connect = WebGpuDevice
