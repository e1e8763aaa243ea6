"""Ops from outside the package, and the device that runs those which have no kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..core.arrays import host_memory
from ..core.descriptors import Op, registry, require
from ..core.errors import DeviceError
from ..core.params import WORDS
from ..core.reference import stored_results
from ..core.tensor import Tensor
from ..core.types import Array
from ..lowering.table import shared_table
from ..runtime.backend import (
    YES,
    Backend,
    Call,
    Capabilities,
    Copy,
    Coverage,
    Device,
    DeviceInfo,
    Region,
    Replay,
    Verdict,
)
from ..runtime.discovery import LAST_RESORT, backends, register_backend
from ..runtime.task import Lowering


def register_op(op: Op, kernel: Lowering | None = None) -> Op:
    """Add an op to the registry. Calling the result builds a node.

    `kernel` turns a node into formulas, in each of the op's types and modes, and serves every backend.
    Without one, the op's reference runs on the host, as the device "numpy".
    """
    require(isinstance(op, Op), f"register_op: op must be an Op, got a {type(op).__name__}")
    name = op.name
    require(
        isinstance(name, str) and name.isidentifier() and name.isupper(),
        f"register_op: a name must be one word in capitals, such as MY_OP, got {name!r}",
    )
    require(callable(op.reference) and not op.is_view, f"register_op: {name} must compute, by a reference")
    require(kernel is None or callable(kernel), f"register_op: the kernel of {name} must be a function")
    _check_words(op)
    op = registry.add(replace(op, beyond_ggml=lambda node: "it is not one of ggml's ops"))
    if kernel:
        shared_table.add(name, op.types, kernel, **{p.name: p.modes for p in op.params if p.modes})
    else:
        if not isinstance(host := backends().get(LAST_RESORT), NumpyBackend):
            register_backend(host := NumpyBackend())
        host.ops.add(op)
    return op


def _check_words(op: Op) -> None:
    """Nodes with equal `op_params` share their launches, so no parameter may hide another."""
    owners: dict[int, str] = {}
    for param in op.params:
        for bit in param.bits or range(64 if param.kind == "size" else 32):
            place = 32 * param.word + bit
            require(0 <= place < 32 * WORDS, f"register_op: {param.name} must lie in words 0 to {WORDS - 1}")
            owner = owners.setdefault(place, param.name)
            require(owner == param.name, f"register_op: {owner} and {param.name} share word {place // 32}")


class NumpyBackend(Backend):
    """It exists once an op has been registered with no kernel, and accepts only such ops."""

    name = LAST_RESORT

    def __init__(self) -> None:
        super().__init__()
        self.ops: set[Op] = set()

    def supports_op(self, node: Tensor, which: str | None = None) -> Verdict:
        if not node.computes:
            return YES
        if node.op in self.ops:
            return Verdict(True, "its NumPy reference runs on the host")
        return Verdict(False, f"{node.op.name} on {self.name}: only ops that have no kernel run here")

    def coverage(self, op: Op) -> Coverage | None:
        return Coverage("yes") if op in self.ops else None

    def discover(self) -> Iterator[DeviceInfo]:
        yield DeviceInfo(self.name, self.name, "0", "the references of your own ops", "cpu", Capabilities())

    def connect(self, info: DeviceInfo) -> Device:
        return NumpyDevice(self, info)


class NumpyDevice(Device):
    uses_host_memory = True

    def allocate(self, nbytes: int) -> Array:
        return host_memory(nbytes)

    def write(self, buffer: Array, offset: int, data: Array) -> None:
        buffer[offset : offset + data.size] = data

    def read(self, buffer: Array, offset: int, nbytes: int) -> Array:
        return buffer[offset : offset + nbytes].copy()

    def bind(self, steps: Sequence[Call | Copy]) -> Replay:
        return partial(self._run, steps)

    def wait(self) -> None:
        """A replay returns when it has finished."""

    def _run(self, steps: Sequence[Call | Copy]) -> None:
        for step in steps:
            if isinstance(step, Copy):
                self.write(*step.dst, self.read(*step.src, step.nbytes))
            else:
                self._call(step)

    def _call(self, call: Call) -> None:
        def values(tensor: Tensor, region: Region | None) -> Array:
            assert region
            return tensor.layout.array(*region)

        node = call.node
        sources = [each and values(each, region) for each, region in zip(node.src, call.src, strict=True)]
        try:  # on copies, which the function is free to change
            results = stored_results(node, [None if each is None else each.copy() for each in sources])
        except Exception as error:
            raise DeviceError(f"{self.name}: the reference of {node.op.name} failed: {error!r}") from error
        regions = call.dst, *(call.src[index] for index in node.op.updates)
        for target, region, result in zip((node, *node.updated), regions, results, strict=True):
            values(target, region)[...] = result
