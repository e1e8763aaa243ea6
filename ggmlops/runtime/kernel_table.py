"""Backends whose gate and kernels are one table."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from ..core.descriptors import Op, registry, require
from ..core.errors import DeviceError, GraphError, UnsupportedOpError, unknown
from ..core.tensor import Tensor
from ..core.types import in_words, type_info
from .backend import YES, Backend, Call, Capabilities, Coverage, Device, DeviceInfo, Verdict
from .task import Lowering, Task, scratch_used

_REMEMBERED_NODES = 4096


@dataclass(frozen=True)
class Limit:
    """A named constraint. `breach` gives the offending value in words, or None if the node keeps the rule."""

    rule: str
    breach: Callable[[Tensor], str | None]


@dataclass(frozen=True)
class Refusal:
    """Nodes of an op that a backend does not take: all of them, unless a field narrows that."""

    why: str = ""
    modes: Mapping[str, Any] = field(default_factory=dict)
    types_other_than: Sequence[str] = ()
    when: Limit | None = None

    def of(self, node: Tensor) -> str | None:
        """What the backend lacks for this node, or None if the refusal does not cover it."""
        if self.types_other_than:
            other = [each.type for each in (*node.parents, node) if each.type not in self.types_other_than]
            return f"takes {self.in_words()}, not type={other[0]}" if other else None
        if self.when:
            breach = self.when.breach(node)
            return None if breach is None else f"has {self.when.rule}: {breach}"
        if any(node.params[name] != mode for name, mode in self.modes.items()):
            return None
        return f"has no kernel for {self._modes_in_words()}" if self.modes else "has no kernel"

    def in_words(self) -> str:
        """The limit on the op. It is empty if nothing is left."""
        if self.types_other_than:
            return f"{in_words(self.types_other_than)} only"
        if self.when:
            return self.when.rule
        return f"not {self._modes_in_words()}" if self.modes else ""

    def _modes_in_words(self) -> str:
        return " with ".join(f"{name}={mode}" for name, mode in self.modes.items())


@dataclass(frozen=True)
class Kernel:
    """A way to run an op. `gaps` are the types and modes that it does not list."""

    lower: Lowering
    types: Sequence[str]
    gaps: Sequence[Refusal]

    @classmethod
    def of(cls, op: Op, lower: Lowering, types: Sequence[str], modes: Mapping[str, Sequence[Any]]) -> Kernel:
        gaps = [Refusal(types_other_than=types)]
        for param in op.params:
            handled = modes.get(param.name, param.modes[:1])
            gaps += [Refusal(modes={param.name: mode}) for mode in param.modes if mode not in handled]
        return cls(lower, types, gaps)


class KernelTable:
    """A backend's kernels and refusals. The gate is derived from it, so the two cannot disagree.

    It has all that `base` has, except for the kernels that it replaces. Ops are named with spaces between.
    `excess` says how a node of any op is beyond a device's limits, or gives None.
    """

    def __init__(
        self, base: KernelTable | None = None, excess: Callable[[Tensor], str | None] = lambda node: None
    ) -> None:
        self._excess = excess
        self._base = base
        self._kernels: dict[str, Kernel] = {}
        self._refusals: dict[str, list[Refusal]] = {}

    def add(self, ops: str, types: Sequence[str], lower: Lowering, /, **modes: Sequence[Any]) -> None:
        """Run the ops by `lower`, in these types and modes.

        A flag or an enum that `modes` leaves out is accepted only in its plain value.
        """
        named = [registry[name] for name in ops.split()]
        modes = {name: _checked_modes(named, name, listed) for name, listed in modes.items()}
        for op in named:
            self._kernels[op.name] = Kernel.of(op, lower, _checked_types(types), modes)

    def relower(self, ops: str, lower: Lowering, /, **modes: Sequence[Any]) -> None:
        """Run the ops by another lowering, in the base's types. It lists its own modes, as for `add`."""
        named = [registry[name] for name in ops.split()]
        modes = {name: _checked_modes(named, name, listed) for name, listed in modes.items()}
        for op in named:
            if (shared := self.kernel(op)) is None:
                raise GraphError(f"{op.name} has no kernel to replace; use add")
            self._kernels[op.name] = Kernel.of(op, lower, shared.types, modes)

    def refuse(
        self,
        ops: str,
        /,
        *,
        why: str,
        when: Limit | None = None,
        types_other_than: Sequence[str] = (),
        **modes: Any,
    ) -> None:
        """Refuse the ops: wholly, or in these modes, or in other types, or `when` a limit is broken.

        `why` gives the reason and its source, which verdicts and `ggmlops ops` show.
        """
        require(why, f"the refusal of {ops} needs a reason")
        kinds = sum(map(bool, (when, types_other_than, modes)))
        require(kinds <= 1, f"a refusal of {ops} takes only one of when, types_other_than and modes")
        for op in (registry[name] for name in ops.split()):
            checked = {name: _checked_modes([op], name, [mode])[0] for name, mode in modes.items()}
            refusal = Refusal(why, checked, _checked_types(types_other_than), when)
            self._refusals.setdefault(op.name, []).append(refusal)

    def kernel(self, op: Op) -> Kernel | None:
        return self._kernels.get(op.name) or (self._base.kernel(op) if self._base else None)

    def stated(self, op: Op) -> list[Refusal]:
        return [*self._refusals.get(op.name, ()), *(self._base.stated(op) if self._base else ())]

    def refusals(self, op: Op) -> list[Refusal]:
        """The stated ones, and then whatever the kernel does not list."""
        kernel = self.kernel(op)
        return [*self.stated(op), *(kernel.gaps if kernel else [Refusal()])]

    def objection(self, node: Tensor) -> str | None:
        """Why the node is refused, or None if it is not."""
        for refusal in self.refusals(node.op):
            if lack := refusal.of(node):
                return f"{lack} ({refusal.why})" if refusal.why else lack
        return self._excess(node)

    def coverage(self, op: Op) -> Coverage:
        if op.is_view:
            return Coverage("yes")
        refusals = [
            each
            for each in self.refusals(op)
            if not (each.types_other_than and set(op.types) <= set(each.types_other_than))
        ]
        limits = dict.fromkeys(each.in_words() for each in refusals)
        why = "; ".join(dict.fromkeys(each.why for each in refusals if each.why))
        if "" in limits:
            return Coverage("no", "", why)
        return Coverage("partly", "; ".join(limits), why) if limits else Coverage("yes")


def _checked_types(types: Sequence[str]) -> tuple[str, ...]:
    return tuple(type_info(name).name for name in types)


def _checked_modes(ops: Sequence[Op], name: str, modes: Sequence[Any]) -> list[Any]:
    """Values of a flag or an enum that at least one of the ops has."""
    params = {param.name: param for op in ops for param in op.params if param.modes}
    require(name in params, f"{' '.join(op.name for op in ops)}: {unknown('mode', name, params)}")
    return [params[name].checked(mode) for mode in modes]


class Fusion(NamedTuple):
    """How a backend's launches may be joined. The planner knows no more of a backend than this."""

    producers: tuple[type[Task], ...] = ()  # the kinds of task that may take over their readers' work
    can_pair: Callable[[Any], bool] = lambda product: False  # whether this MatMul could take a `second_a`
    side_by_side: int = 1  # independent launches that a device runs at once
    most_operands: int = 2**63  # that a launch can bind


UNFUSED = Fusion()


def fusion_of(backend: Backend) -> Fusion:
    return backend.fusion if isinstance(backend, KernelBackend) else UNFUSED


class KernelBackend(Backend):
    """A backend from a kernel table and a driver module, which is imported only when a device is needed.

    The module has `discover()` and `connect(backend, info)`. With any `fusion`, a device must launch what
    `launches` gives. Few drivers are `fork_safe`: the others' devices call `require_own_process`
    before each use. `table_for` gives the table of an open device, if its limits change a gate or a lowering.
    """

    def __init__(
        self,
        name: str,
        kernels: KernelTable,
        driver: str,
        cure: str,
        aliases: tuple[str, ...] = (),
        priority: int = 0,
        fusion: Fusion = UNFUSED,
        fork_safe: bool = False,
        table_for: Callable[[Capabilities], KernelTable] | None = None,
    ) -> None:
        super().__init__()
        self._table_for = table_for
        self._fork_safe = fork_safe
        self._process = 0  # that loaded the driver
        self.name = name
        self.kernels = kernels
        self.aliases = aliases
        self.priority = priority
        self.fusion = fusion
        self._driver = driver
        self._cure = cure
        self._lowered: dict[object, tuple[Sequence[Task], int]] = {}

    def supports_op(self, node: Tensor, which: str | None = None) -> Verdict:
        if not node.computes or (objection := self.kernels.objection(node)) is None:
            return YES
        return Verdict(False, f"{node.op.name} on {self.name} {objection}")

    def coverage(self, op: Op) -> Coverage:
        return self.kernels.coverage(op)

    def tasks(self, node: Tensor) -> Sequence[Task]:
        """The launches for an accepted node."""
        return self._lower(node)[0]

    def _lower(self, node: Tensor) -> tuple[Sequence[Task], int]:
        """With the bytes of their scratch. Equal nodes share them, so a model's layers are lowered once."""
        places = [
            each and (each.layout.type, each.layout.ne, each.layout.nb, each.view_offs % 16)
            for each in (node, *node.src)
        ]
        key = node.op, node.op_params, node.in_place, *places
        if (lowered := self._lowered.get(key)) is None:
            if (kernel := self.kernels.kernel(node.op)) is None or self.kernels.objection(node):
                raise UnsupportedOpError(self.supports_op(node).reason)
            if len(self._lowered) >= _REMEMBERED_NODES:
                self._lowered.clear()
            tasks = kernel.lower(node) if node.layout.count else ()
            lowered = self._lowered[key] = tasks, scratch_used(tasks)
        return lowered

    def launches(self, call: Call) -> Sequence[Task]:
        return [call.task] if call.task else self.tasks(call.node)

    def scratch_bytes(self, node: Tensor) -> int:
        return self._lower(node)[1]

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
        device: Device = import_module(self._driver).connect(self.within(info.capabilities), info)
        return device

    def within(self, limits: Capabilities) -> KernelBackend:
        """The backend as a device with these limits has it."""
        if not self._table_for:
            return self
        fitted = copy.copy(self)
        fitted.kernels = self._table_for(limits)
        fitted.fusion = self.fusion._replace(most_operands=limits.most_buffers)
        fitted._lowered = {}
        return fitted
