"""Backends whose gate and kernels are one table."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from .backend import YES, Backend, Call, Coverage, Device, DeviceInfo, Verdict
from .descriptors import Op, registry
from .errors import DeviceError, UnsupportedOpError
from .graph import Tensor
from .kernels import LOWERINGS
from .kernels.tasks import SCRATCH, Lowering, Task
from .types import TYPES, in_words

_REMEMBERED_NODES = 4096


@dataclass(frozen=True)
class Limit:
    """A named constraint. `breach` gives the offending value in words, or None if the node keeps the rule."""

    rule: str
    breach: Callable[[Tensor], str | None]


@dataclass(frozen=True)
class Kernel:
    """A way to run an op, and the nodes that it accepts."""

    lower: Lowering
    types: Sequence[str]
    modes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    limits: Sequence[Limit] = ()

    def handled_modes(self, op: Op) -> dict[str, Sequence[Any]]:
        return {param.name: self.modes.get(param.name, param.modes[:1]) for param in op.params if param.modes}

    def refusal(self, node: Tensor) -> str | None:
        for tensor in (*node.parents, node):
            if tensor.type not in self.types:
                return f"takes {in_words(self.types)} only, not type={tensor.type}"
        for name, handled in self.handled_modes(node.op).items():
            if node.params[name] not in handled:
                return f"has no kernel for {name}={node.params[name]}"
        for limit in self.limits:
            if (breach := limit.breach(node)) is not None:
                return f"has {limit.rule}: {breach}"
        return None

    def limits_in_words(self, op: Op) -> list[str]:
        words = [] if set(op.types) <= set(self.types) else [f"{in_words(self.types)} only"]
        handled = self.handled_modes(op)
        for param in op.params:
            words += [f"not {param.name}={mode}" for mode in param.modes if mode not in handled[param.name]]
        return words + [limit.rule for limit in self.limits]


class KernelTable:
    """A backend's kernels. The gate is derived from it, so the two cannot disagree.

    An op that this table says nothing about is looked up in `base`.
    """

    def __init__(self, base: KernelTable | None = None) -> None:
        self._base = base
        self._kernels: dict[str, list[Kernel]] = {}

    def add(
        self,
        ops: str,
        types: Sequence[str],
        lower: Lowering | None = None,
        limits: Sequence[Limit] = (),
        **modes: Sequence[Any],
    ) -> None:
        """Accept the ops, separated by spaces, in these types and modes. The first entry to say yes runs.

        Without `lower` the op goes through its shared family. A flag or an enum that `modes` leaves out is
        accepted only in its plain value.
        """
        for name in ops.split():
            kernel = Kernel(lower or LOWERINGS[name], types, modes, limits)
            self._kernels.setdefault(registry[name].name, []).append(kernel)

    def relower(self, ops: str, lower: Lowering) -> None:
        """Accept what the base does of these ops, and run them by another lowering."""
        for op in (registry[name] for name in ops.split()):
            self._kernels[op.name] = [replace(each, lower=lower) for each in self.entries(op)]

    def refuse(self, ops: str) -> None:
        """Take none of the base's kernels for these ops."""
        self._kernels |= {registry[name].name: [] for name in ops.split()}

    def entries(self, op: Op) -> Sequence[Kernel]:
        if op.name in self._kernels or self._base is None:
            return self._kernels.get(op.name, ())
        return self._base.entries(op)

    def choose(self, node: Tensor) -> Kernel | str:
        """The kernel that accepts the node, or why the last and most general one does not."""
        refusal: str | None = "has no kernel"
        for kernel in self.entries(node.op):
            if (refusal := kernel.refusal(node)) is None:
                return kernel
        return str(refusal)

    def coverage(self, op: Op) -> Coverage:
        if op.is_view:
            return Coverage("yes")
        limits = [kernel.limits_in_words(op) for kernel in self.entries(op)]
        if not limits:
            return Coverage("no")
        if not all(limits):
            return Coverage("yes")
        return Coverage("partly", "; or ".join("; ".join(words) for words in limits))


class KernelBackend(Backend):
    """A backend from a kernel table and a driver module, which is imported only when a device is needed.

    The module has `discover()` and `connect(backend, info)`. `fuses` names the kinds of task that may take
    over their readers' work; a backend that names any must launch what `launches` gives. Few drivers
    are `fork_safe`: the others' devices call `require_own_process` before each use.
    """

    def __init__(
        self,
        name: str,
        kernels: KernelTable,
        driver: str,
        cure: str,
        aliases: tuple[str, ...] = (),
        priority: int = 0,
        fuses: tuple[type[Task], ...] = (),
        fork_safe: bool = False,
    ) -> None:
        super().__init__()
        self._fork_safe, self._process = fork_safe, 0  # that loaded the driver
        self.name, self.kernels, self.aliases, self.priority = name, kernels, aliases, priority
        self.fuses, self._driver, self._cure = fuses, driver, cure
        self._lowered: dict[object, Sequence[Task]] = {}

    def supports_op(self, node: Tensor, which: str | None = None) -> Verdict:
        if not node.computes or isinstance(chosen := self.kernels.choose(node), Kernel):
            return YES
        return Verdict(False, f"{node.op.name} on {self.name} {chosen}")

    def coverage(self, op: Op) -> Coverage:
        return self.kernels.coverage(op)

    def tasks(self, node: Tensor) -> Sequence[Task]:
        """The launches for an accepted node. Equal nodes share them, so a model's layers are lowered once."""
        key = (
            node.op,
            node.op_params,
            node.in_place,
            *(each and (each.layout, each.view_offs % 16) for each in (node, *node.src)),
        )
        if (tasks := self._lowered.get(key)) is None:
            if not isinstance(kernel := self.kernels.choose(node), Kernel):
                raise UnsupportedOpError(self.supports_op(node).reason)
            if len(self._lowered) >= _REMEMBERED_NODES:
                self._lowered.clear()
            tasks = self._lowered[key] = kernel.lower(node) if node.layout.count else ()
        return tasks

    def launches(self, call: Call) -> Sequence[Task]:
        return [call.task] if call.task else self.tasks(call.node)

    def scratch_bytes(self, node: Tensor) -> int:
        used = [each for task in self.tasks(node) for each in task.operands if each.slot == SCRATCH]
        return max((each.offset + each.size * TYPES[each.type].size for each in used), default=0)

    def require_own_process(self) -> None:
        """A forked child has none of the driver's threads, and would wait for them for ever."""
        if self._process not in (0, os.getpid()) and not self._fork_safe:
            raise DeviceError(
                f"{self.name} was loaded before this process was forked, which its driver does not survive; "
                'start processes with multiprocessing.get_context("spawn")'
            )

    def discover(self) -> Iterator[DeviceInfo]:
        self.require_own_process()
        try:
            driver = import_module(self._driver)
        except (ImportError, OSError) as error:
            raise DeviceError(f"{self.name} cannot load its driver ({error}); {self._cure}") from error
        self._process = os.getpid()
        yield from driver.discover()

    def connect(self, info: DeviceInfo) -> Device:
        device: Device = import_module(self._driver).connect(self, info)
        return device
