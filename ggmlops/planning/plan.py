"""Plans: a graph made ready to run, again and again."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from ..core.arrays import checked_bytes, ready_bytes
from ..core.descriptors import require
from ..core.errors import FallbackWarning, GraphError, UnsupportedOpError, one_of, unknown
from ..core.graph import Graph, as_graph, in_order
from ..core.tensor import Tensor
from ..core.types import Array, dtype_of, plain_dtype
from ..runtime.backend import Target
from ..runtime.discovery import DEFAULT_DEVICE, DeviceChoice, open_device, targets
from ..runtime.threads import Lock
from .executable import Executable
from .placement import Fallback, place
from .profile import Profile, profile
from .report import describe, fallback_message
from .schedule import Memory, Schedule

FallbackPolicy = Literal["warn", "allow", "error"]
Inputs = Mapping[Any, Any]  # from tensors or their names to arrays


def schedule(
    outputs: Sequence[Tensor],
    devices: Sequence[Target],
    effects: Sequence[Tensor] = (),
    rewrite: bool = False,
    fuse: bool = True,
) -> Schedule:
    """Everything about a plan that can be known without a driver."""
    return Schedule(place(in_order([*effects, *outputs]), devices, rewrite), outputs, fuse)


class Plan:
    """A graph that is placed, allocated and compiled. Make one with `gg.plan`."""

    def __init__(
        self,
        outputs: Graph | Tensor | Sequence[Tensor],
        device: DeviceChoice = DEFAULT_DEVICE,
        fallback: FallbackPolicy = "warn",
        effects: Tensor | Sequence[Tensor] = (),
        rewrite: bool = False,
        fuse: bool = True,
    ) -> None:
        policy = one_of("fallback", fallback, ("warn", "allow", "error"))
        for name, flag in (("rewrite", rewrite), ("fuse", fuse)):
            require(isinstance(flag, bool), f"{name} must be True or False, got {flag!r}")
        self._is_single = isinstance(outputs, Tensor)
        graph = as_graph(outputs, effects)
        self._outputs = graph.outputs
        for output in self._outputs:
            dtype_of(output.type)
        devices = {device.target: device for device in map(open_device, targets(device))}
        self._schedule = schedule(self._outputs, list(devices), graph.effects, rewrite, fuse)
        self._named = _inputs_by_name(list(self._schedule.placement.devices))
        if self.fallbacks and policy == "error":
            raise UnsupportedOpError(fallback_message(self._schedule))
        self._executable = Executable(self._schedule, devices)
        self._unset = {tensor for tensor in self._schedule.inputs if tensor.layout.count}
        self._returns_data = any(output.root.store for output in self._outputs)
        self._launched = False
        self._lock = Lock()
        if self.fallbacks and policy == "warn":
            warnings.warn(fallback_message(self._schedule), FallbackWarning, stacklevel=3)

    @property
    def fallbacks(self) -> list[Fallback]:
        """The nodes that the first device refused, each with its verdict."""
        return self._schedule.placement.fallbacks

    @property
    def rewritten(self) -> list[Tensor]:
        """The nodes that run as an equivalent in other ops."""
        return list(self._schedule.placement.rewrites)

    @property
    def memory(self) -> dict[str, Memory]:
        """For each device, by priority: the bytes of its `arena`, the most `alive` at once, and of `data`."""
        return self._schedule.memory

    def device_of(self, tensor: Tensor) -> str:
        """The name of the backend that runs the node."""
        devices = self._schedule.placement.devices
        require(isinstance(tensor, Tensor) and tensor in devices, f"{tensor!r} is not in this plan")
        return devices[tensor].backend.name

    def run(self, inputs: Inputs | None = None, /, **named: Any) -> Any:
        """Run, and return a new NumPy array for each output. An input left out keeps its last value."""
        with self._lock:
            reads = self._executable.in_turn(partial(self._run, inputs, named))
        arrays = [
            np.ascontiguousarray(output.layout.values(raw)).reshape(output.shape)
            for output, raw in zip(self._outputs, reads, strict=True)
        ]
        return arrays[0] if self._is_single else arrays

    def launch(self, inputs: Inputs | None = None, /, **named: Any) -> None:
        """Start a run, and return without waiting for the device."""
        with self._lock:
            self._executable.in_turn(partial(self._launch, inputs, named))

    def wait(self) -> None:
        """Return when the last launch has finished. Raise a GraphError if an index was out of range."""
        with self._lock:
            self._executable.in_turn(self._executable.wait)

    def output(self, tensor: Tensor | str) -> Any:
        """An output, or the one of that name, where it lies: NumPy on the CPU, torch on CUDA.

        It is valid until the next launch. A quantised output is not decoded: each block is its bytes, on one
        more axis.
        """
        outputs = self._schedule.outputs
        tensor = self._output_named(tensor) if isinstance(tensor, str) else tensor
        require(isinstance(tensor, Tensor) and tensor in outputs, f"{tensor!r} is not an output of this plan")
        require(self._launched, "the plan has not been launched yet")
        self._executable.in_turn(self._executable.raise_bad_indices)
        block = outputs[tensor]
        return self._executable.device(block).view(self._executable.region(block, tensor), tensor)

    def profile(self, runs: int = 5) -> Profile:
        """Time each launch, over `runs` runs with the last inputs. Tensors with data keep their values."""
        require(isinstance(runs, int) and runs >= 1, f"runs must be a positive integer, got {runs!r}")
        with self._lock:
            self._require_inputs(set())
            return self._executable.in_turn(partial(self._profile, runs))

    def __str__(self) -> str:
        return describe(self._schedule)

    def _run(self, inputs: Inputs | None, named: Inputs) -> list[Array]:
        self._executable.settle()
        self._launch(inputs, named)
        reads = [self._start_read(output) for output in self._outputs]  # while the device works
        self._executable.wait()
        if self._returns_data:
            self._executable.check_files()
        return reads

    def _launch(self, inputs: Inputs | None, named: Inputs) -> None:
        if inputs is not None and not isinstance(inputs, Mapping):
            raise GraphError(f"inputs must map tensors or names to arrays, got a {type(inputs).__name__}")
        given = [(self._input(key), data) for key, data in (*(inputs or {}).items(), *named.items())]
        tensors = {tensor for tensor, _ in given}
        require(len(tensors) == len(given), "an input was given twice, by name and as a tensor")
        self._require_inputs(tensors)
        for upload in [self._upload(tensor, data) for tensor, data in given]:
            upload()
        self._unset.clear()
        self._executable.launch()
        self._launched = True

    def _profile(self, runs: int) -> Profile:
        self._executable.settle()
        before = {root.store: root.store.copy_out(np.copy) for root in self._schedule.written if root.store}
        try:
            found = profile(self._executable, self._schedule.steps, runs)
            self._executable.wait()
        finally:
            for store, value in before.items():
                store.assign(value)
        return found

    def _require_inputs(self, given: set[Tensor]) -> None:
        if missing := self._unset - given:
            raise GraphError(f"these inputs were never set: {', '.join(sorted(map(repr, missing)))}")

    def _input(self, key: Any) -> Tensor:
        if not isinstance(key, Tensor):
            if key not in self._named:
                raise GraphError(unknown("input", key, self._named))
            return self._named[key]
        if not (key.is_input and key in self._schedule.placement.devices):
            hint = "; a tensor with data changes with .assign" if key.store else ""
            raise GraphError(f"{key!r} is not an input of this plan{hint}")
        return key

    def _output_named(self, name: str) -> Tensor:
        if not (found := {each for each in self._outputs if each.name == name}):
            raise GraphError(unknown("output", name, [each.name for each in self._outputs if each.name]))
        require(len(found) == 1, f"{len(found)} outputs are named {name!r}; give the tensor itself")
        return found.pop()

    def _upload(self, tensor: Tensor, data: Any) -> Callable[[], object]:
        """Check an input but write nothing yet, so that a refused launch changes none."""
        block = self._schedule.inputs.get(tensor)  # none if the plan never reads the value
        place = block and (self._executable.device(block), self._executable.region(block))
        if (raw := ready_bytes(data, plain_dtype(tensor.type), tensor.shape)) is None:
            if place and (direct := place[0].adopt(place[1], tensor, data)):
                return direct
            raw = checked_bytes(data, tensor.type, tensor.shape, f"input {tensor!r}")
        return partial(place[0].write, *place[1], raw) if place else lambda: None

    def _start_read(self, output: Tensor) -> Array:
        block = self._schedule.outputs[output]
        region = self._executable.region(block, output)
        return self._executable.device(block).start_read(*region, output.layout.nbytes)


def _inputs_by_name(nodes: Sequence[Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for node in nodes:
        if node.is_input and node.name and named.setdefault(node.name, node) is not node:
            raise GraphError(
                f"two inputs are named {node.name!r}: {named[node.name].layout} and {node.layout}"
            )
    return named


def plan(
    outputs: Graph | Tensor | Sequence[Tensor],
    device: DeviceChoice = DEFAULT_DEVICE,
    fallback: FallbackPolicy = "warn",
    effects: Tensor | Sequence[Tensor] = (),
    rewrite: bool = False,
    fuse: bool = True,
) -> Plan:
    """Place, allocate and compile a graph.

    `device` is a name, "auto" or a list by priority; the CPU is always last. `fallback` says what happens
    when the first device refuses a node. `effects` are nodes that run first and return nothing. With
    `rewrite`, a device that refuses a node runs an equivalent in other ops, if it accepts all of one.
    Without `fuse`, each node keeps its own launches.
    """
    return Plan(outputs, device, fallback, effects, rewrite, fuse)


def compute(
    outputs: Graph | Tensor | Sequence[Tensor], inputs: Inputs | None = None, **plan_options: Any
) -> Any:
    """Plan and run once. Repeating it recompiles no kernel."""
    return Plan(outputs, **plan_options).run(inputs)
