"""What a backend provides: a gate that needs no driver, and devices that run what it accepts."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..core.descriptors import Op
from ..core.errors import DeviceError, size_text, spelt, unknown
from ..core.tensor import Tensor
from ..core.types import QUANTISED, Array
from .threads import Lock


@dataclass(frozen=True)
class Verdict:
    """A gate's answer: true, or false with a reason. A yes may carry a caveat in `reason`."""

    supported: bool
    reason: str = ""

    def __bool__(self) -> bool:
        return self.supported


YES = Verdict(True)


class Coverage(NamedTuple):
    """How much of an op a backend accepts, with the limits in words and the reasons for them."""

    level: Literal["yes", "partly", "no"]
    limits: str = ""
    why: str = ""


@dataclass(frozen=True)
class Capabilities:
    """All that a gate may know about a device. The defaults describe one that has not been opened."""

    memory: int = 2**63
    largest_buffer: int = 2**63
    shared_memory: int = 2**63  # bytes for one work group
    has_tensor_cores: bool = True  # that its compiler uses
    most_buffers: int = 2**63  # in one launch
    most_loop_turns: int = 2**63  # of one work item, if its driver then ends the loops
    has_work_groups: bool = False  # whose items run side by side, on a backend that also has CPUs
    has_integer_dots: bool = False  # of four bytes at once, for the kernels of `codegen.gpu`


@dataclass(frozen=True)
class DeviceInfo:
    """A device that can be opened."""

    name: str  # what `device=` takes; a backend's first choice goes by the backend's name alone
    backend: str
    which: str
    description: str
    kind: Literal["cpu", "gpu", "emulated", "remote"]
    capabilities: Capabilities

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Target:
    """A device as placement sees it, whether or not this machine has it."""

    backend: Backend
    which: str | None = None
    capabilities: Capabilities = Capabilities()

    def __hash__(self) -> int:
        return id(self.backend)  # a planner asks for this at each turn, and has only a few targets

    @property
    def name(self) -> str:
        return f"{self.backend.name}:{self.which}" if self.which else self.backend.name

    def supports_op(self, node: Tensor) -> Verdict:
        if not node.computes:
            return YES
        nbytes = max([tensor.root.layout.nbytes for tensor in (node, *node.parents)])
        if nbytes > (limit := self.capabilities.largest_buffer):
            return Verdict(False, f"a tensor of {size_text(nbytes)} exceeds its {size_text(limit)} limit")
        verdict = self.backend.supports_op(node, self.which)
        if (
            verdict
            and limit < self.capabilities.memory
            and (nbytes := self.backend.scratch_bytes(node)) > limit
        ):
            return Verdict(False, f"its scratch of {size_text(nbytes)} exceeds the {size_text(limit)} limit")
        return verdict

    def takes_in_a_plan(self, node: Tensor) -> Verdict:
        """The gate's verdict, unless it is a yes that is known to be wrong."""
        verdict = self.supports_op(node)
        if verdict and node.computes and (fault := self.backend.known_fault(node, self.which)):
            return Verdict(False, f"{node.op.name} on {self.name}: {fault}")
        return verdict


class Region(NamedTuple):
    """A place in a buffer from `Device.allocate`."""

    buffer: Any
    offset: int = 0

    def moved(self, nbytes: int) -> Region:
        return Region(self.buffer, self.offset + nbytes) if nbytes else self


# A kernel that meets an index out of range writes two i32 words into its record: 1, and the index.
BAD_INDEX_BYTES = 16


@dataclass(frozen=True)
class Call:
    """One node with the memory of its result, of each source, and for the kernel's own use."""

    node: Tensor
    dst: Region
    src: Sequence[Region | None]
    scratch: Region | None = None
    fault: Region | None = None  # the record, if the op has a `fault`
    # For a backend that fuses: one launch, in place of the node's own. `src` has its slots.
    task: Any = None
    device: Device | None = None  # for a kernel that needs `Device.constant`


@dataclass(frozen=True)
class Copy:
    """Bytes copied within one device."""

    dst: Region
    src: Region
    nbytes: int


Replay = Callable[[], object]


class Device(ABC):
    """Memory and an in-order queue. Failures are DeviceErrors."""

    # Whether buffers are NumPy arrays of bytes, so that any such array can serve as one.
    uses_host_memory = False

    def __init__(self, backend: Backend, info: DeviceInfo) -> None:
        self.backend = backend
        self.info = info
        self.name = info.name
        self.target = Target(backend, info.name.partition(":")[2] or None, info.capabilities)
        self._constants: dict[bytes, Region] = {}

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A buffer aligned to 64 bytes or more, freed with its last reference. `nbytes` may be 0."""

    @abstractmethod
    def write(self, buffer: Any, offset: int, data: Array) -> None:
        """Copy bytes from the host, after earlier work. `data` is free again on return."""

    @abstractmethod
    def read(self, buffer: Any, offset: int, nbytes: int) -> Array:
        """A new array of bytes, once earlier work has finished."""

    @abstractmethod
    def bind(self, steps: Sequence[Call | Copy]) -> Replay:
        """Compile and fix the arguments, but run nothing. The replay queues the steps in order."""

    @abstractmethod
    def wait(self) -> None:
        """Return when all queued work has finished."""

    def start_read(self, buffer: Any, offset: int, nbytes: int) -> Array:
        """As `read`, but the array need not be filled until `wait` has returned."""
        return self.read(buffer, offset, nbytes)

    def start_read_into(self, buffer: Any, offset: int, into: Array) -> None:
        """As `start_read`, into the caller's bytes."""
        into[:] = self.read(buffer, offset, into.size)

    def pin(self, pages: Array) -> Callable[[], object]:
        """Make copies to and from this memory faster, until what is returned has been called."""
        return lambda: None

    def constant(self, data: bytes) -> Region:
        """Bytes that kernels only read, such as a codebook. They are uploaded once, and stay."""
        if data not in self._constants:
            region = Region(self.allocate(len(data)))
            self.write(*region, np.frombuffer(data, np.uint8))
            self._constants.setdefault(data, region)  # another thread's may be in use already
        return self._constants[data]

    def view(self, region: Region, tensor: Tensor) -> Any:
        """The tensor's values as this device's own kind of array, without a copy where it has one."""
        return as_stored(tensor, self.read(*region, tensor.layout.nbytes))

    def adopt(self, region: Region, tensor: Tensor, data: Any) -> Callable[[], object] | None:
        """The copy that sets an input straight from `data`, if that is an array on this device that fits."""
        return None

    def time(self, replay: Replay) -> float:
        """Seconds for one replay."""
        self.wait()
        start = time.perf_counter()
        replay()
        self.wait()
        return time.perf_counter() - start


def as_stored(tensor: Tensor, memory: Array, offset: int = 0) -> Array:
    """A view of a tensor in `memory`. Each quantised block is its bytes, on one more axis."""
    items = tensor.layout.array(memory, offset).reshape(tensor.layout.blocks[: tensor.rank][::-1])
    return items[..., None].view(np.uint8) if tensor.type in QUANTISED else items


class Backend(ABC):
    """The object that an entry point of the group `ggmlops.backends` names. Loading it imports no driver."""

    name: str
    aliases: tuple[str, ...] = ()
    priority = 0  # among GPUs, "auto" takes the highest
    is_real_ggml = False  # only such a backend's results are allowed ggml's known differences

    def __init__(self) -> None:
        self._devices: dict[str | None, Device] = {}
        self._opening = Lock()

    @abstractmethod
    def supports_op(self, node: Tensor, which: str | None = None) -> Verdict:
        """The gate."""

    @abstractmethod
    def discover(self) -> Iterator[DeviceInfo]:
        """Yield the devices; raise a DeviceError with the cause and the cure if the usual one is missing."""

    @abstractmethod
    def connect(self, info: DeviceInfo) -> Device:
        """Open a device that `discover` gave."""

    def coverage(self, op: Op) -> Coverage | None:
        """None if only a device can tell."""
        return None

    def known_fault(self, node: Tensor, which: str | None = None) -> str | None:
        """For a gate that is someone else's: how a node that it accepts goes wrong. Plans avoid the node."""
        return None

    def scratch_bytes(self, node: Tensor) -> int:
        return 0

    def start_afresh(self, device: Device) -> None:  # noqa: B027
        """Leave behind whatever a faulty kernel may have damaged, if the backend can."""

    def open(self, which: str | None = None) -> Device:
        """The one Device object for `BACKEND[:WHICH]`."""
        with self._opening:
            if which not in self._devices:
                try:
                    info = self.find(which)
                    if info.which not in self._devices:
                        self._devices[info.which] = self.connect(info)
                except DeviceError:
                    raise
                except Exception as error:  # a driver or a plug-in can fail in any way
                    raise DeviceError(f"{Target(self, which).name} failed to open: {error!r}") from error
                self._devices[which] = self._devices[info.which]
            return self._devices[which]

    def find(self, which: str | None) -> DeviceInfo:
        seen = []
        for info in self.discover():
            if info.name == self.name if which is None else spelt(which, (info.which, info.kind)):
                return info
            seen.append(info.name)
        raise DeviceError(unknown("device", Target(self, which).name, seen))
