"""One of ggml's devices, in its worker."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggmlops.core.errors import DeviceError
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import Array
from ggmlops.runtime.backend import Backend, Call, Copy, Device, DeviceInfo, Region, Replay

from .library import Library
from .nodes import node_spec
from .process import Handle

_CHUNK = 2**24  # bytes in one request, which both processes hold a copy of


@dataclass(frozen=True)
class _Program:
    handle: Handle
    device: "GgmlDevice"
    nodes: Sequence[Tensor]

    def __call__(self) -> None:
        self.seconds()

    def seconds(self) -> float:
        self.handle.worker.require_alive()
        try:
            return float(self.handle.worker.ask("run", self.handle.number))
        except DeviceError as error:
            if len(self.nodes) > 1 and self.handle.worker.has_died and (node := self._culprit()):
                raise DeviceError(f"{error}; so it does on {node!r} alone") from None
            raise

    def _culprit(self) -> Tensor | None:
        """ggml's message names no node. So each distinct one runs alone, on zeros, in a new worker."""
        distinct: dict[object, Tensor] = {}
        for node in self.nodes:
            distinct.setdefault((node.op, node.op_params, *(each.layout for each in node.parents)), node)
        for node in distinct.values():
            try:
                self.device.bind([self._on_zeros(node)])()
            except DeviceError:
                return node
        return None

    def _on_zeros(self, node: Tensor) -> Call:
        buffers = {each.root: self.device.allocate(each.root.layout.nbytes) for each in (node, *node.parents)}
        for root, buffer in buffers.items():
            self.device.write(buffer, 0, np.zeros(root.layout.nbytes, np.uint8))
        regions = {each: Region(buffers[each.root], each.view_offs) for each in (node, *node.parents)}
        return Call(node, regions[node], [regions.get(each) for each in node.src])


class GgmlDevice(Device):
    """Buffers die with their worker. The next allocation starts another."""

    def __init__(self, backend: Backend, info: DeviceInfo, library: Library) -> None:
        super().__init__(backend, info)
        self.library = library
        self.first_worker = library.worker(info.which)

    def allocate(self, nbytes: int) -> Handle:
        return self.library.worker(self.info.which).create("allocate", nbytes)

    def write(self, buffer: Handle, offset: int, data: Array) -> None:
        for start in range(0, data.size, _CHUNK):
            chunk = pickle.PickleBuffer(np.ascontiguousarray(data[start : start + _CHUNK]).data)
            buffer.worker.ask("write", buffer.number, offset + start, chunk)

    def read(self, buffer: Handle, offset: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, _CHUNK):
            chunk = buffer.worker.ask("read", buffer.number, offset + start, min(_CHUNK, nbytes - start))
            data[start : start + _CHUNK] = np.frombuffer(chunk, np.uint8)
        return data

    def bind(self, steps: Sequence[Call | Copy]) -> Replay:
        specs: list[tuple[str, Any]] = []
        for step in steps:
            regions = (step.src, step.dst) if isinstance(step, Copy) else (step.dst, *step.src)
            for region in filter(None, regions):
                region.buffer.worker.require_alive()
            if isinstance(step, Call):
                specs.append(("node", node_spec(step.node, self.library.numbering, step)))
            elif step.nbytes:
                src, dst = ((region.buffer.number, region.offset) for region in (step.src, step.dst))
                specs.append(("copy", (src, dst, step.nbytes)))
        handle = self.library.worker(self.info.which).create("bind", specs, needs=steps)
        return _Program(handle, self, [step.node for step in steps if isinstance(step, Call)])

    def wait(self) -> None:
        """A replay returns when it has finished."""

    def time(self, replay: Replay) -> float:
        """By the worker's clock, and leaving the cores free. A whole plan's time includes its requests."""
        seconds = replay.seconds() if isinstance(replay, _Program) else super().time(replay)
        self.library.worker(self.info.which).ask("rest")
        return seconds
