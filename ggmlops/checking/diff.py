"""The first wrong node. Two devices run a graph a node at a time, on equal inputs and on their own."""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..core.descriptors import require
from ..core.errors import DeviceError, GraphError, spelt
from ..core.graph import Graph, as_graph, in_order
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from ..planning.placement import place
from ..planning.plan import Inputs, Plan
from ..quants import encode
from ..runtime.backend import DeviceInfo
from ..runtime.discovery import DEFAULT_DEVICE, open_device, targets
from .check import most_elements
from .diff_report import Diff, NodeDiff, OutputDiff, Status
from .expected import Expected, expected, is_another_program
from .isolation import Bytes, alone, drawn_inputs, given_inputs, graph_on, values, whole_root
from .judge import compare, judge, tolerance
from .reference import evaluate, nmse

REFERENCE = "reference"
_MOST_TO_JUDGE = 2**26  # elements in a tensor: the reference makes several f64 copies of it
_DRIFT_MARGIN = 100  # in NMSE: a plan rounds elsewhere than its nodes alone do, so it drifts differently


class _Crash(Exception):
    def __init__(self, side: "_Side", error: Exception) -> None:
        is_reported = isinstance(error, DeviceError)
        words = (
            str(error).removeprefix(f"{side.name}: ") if is_reported else f"{type(error).__name__}: {error}"
        )
        super().__init__(words)
        self.side = side
        self.error = error


class _Side:
    """A device with the CPU behind it, as in a plan; or NumPy's references."""

    def __init__(self, name: str | DeviceInfo, rewrite: bool) -> None:
        self._rewrite = rewrite
        self._targets = (
            [] if spelt(name, [REFERENCE]) else [open_device(each).target for each in targets(name)]
        )
        self.name = self._targets[0].name if self._targets else REFERENCE

    def place(self, node: Tensor) -> tuple[str, str]:
        """Where the node runs, and why not on the first device."""
        if not self._targets:
            return REFERENCE, ""
        placement = place(in_order([node]), self._targets, self._rewrite)
        return placement.devices[node].name, placement.reason(node)

    def is_ggml(self, device: str) -> bool:
        """A node that ggml refuses runs on one of our devices, which gets none of ggml's excuses."""
        return any(each.name == device and each.backend.is_real_ggml for each in self._targets)

    def run(self, outputs: Sequence[Tensor], effects: Sequence[Tensor] = ()) -> list[Array]:
        try:
            if not self._targets:
                return evaluate([*effects, *outputs])[len(effects) :]
            names = [each.name for each in self._targets]
            return list(Plan(list(outputs), names, "allow", list(effects), rewrite=self._rewrite).run())
        except Exception as error:  # a backend under development can fail in any way
            raise _Crash(self, error) from error

    def step(self, node: Tensor, memory: Bytes) -> Array:
        """The new bytes of the node's root."""
        return self.run([whole_root(alone(node, memory))])[0].reshape(-1).view(np.uint8)

    def updates(self, node: Tensor, memory: Bytes) -> dict[Tensor, Array]:
        """The new bytes of the other roots that the node writes."""
        single = alone(node, memory)
        results = self.run([whole_root(each) for each in single.updated], [single]) if node.updated else []
        return {
            each.root: raw.view(np.uint8).ravel() for each, raw in zip(node.updated, results, strict=True)
        }


@dataclass
class _Walk:
    """Both sides' memory as the graph runs. Bytes that are equal on the two are one array."""

    tested: _Side
    trusted: _Side
    ours: dict[Tensor, Array]
    theirs: dict[Tensor, Array]
    max_nmse: float | None
    has_fault: bool = False

    def visit(self, index: int, node: Tensor) -> NodeDiff:
        single = alone(node, self.theirs)
        device, reason = self.tested.place(single)
        against, other_reason = self.trusted.place(single)
        status: Status = "passed" if (device, against) == (self.tested.name, self.trusted.name) else "refused"
        limit = tolerance(node, self.max_nmse)
        found = NodeDiff(index, node, device, against, limit, status, reason or other_reason)
        try:
            return self._compare(found)
        except _Crash as crash:
            if isinstance(crash.error, GraphError) and not self.has_fault and crash.side is self.trusted:
                raise crash.error from None  # the inputs are at fault, as with an index out of range
            return self._fault(found, "crashed", str(crash), crash.side.name, self.theirs)

    def _compare(self, found: NodeDiff) -> NodeDiff:
        node = found.node
        roots = [source.root for source in found.node.parents]
        right = self.trusted.step(node, self.theirs)
        own = right if found.device == found.against else _shared(self.tested.step(node, self.theirs), right)
        error = drift = 0.0 if own is right else nmse(values(node, own), values(node, right))
        found = self._judge(found, own, right)
        if any(self.ours[root] is not self.theirs[root] for root in roots):
            del own  # it may be very large
            own = _shared(self.tested.step(node, self.ours), right)
            drift = 0.0 if own is right else nmse(values(node, own), values(node, right))
        if words := _new_non_finite(node, values(node, own), self.ours):
            if found.is_fault:
                found = replace(found, status="not finite", detail=f"{words}; {found.detail}")
            else:
                both = (
                    f", as on {found.against}"
                    if _new_non_finite(node, values(node, right), self.theirs)
                    else ""
                )
                found = self._fault(found, "not finite", words + both, found.device, self.ours)
        self.ours |= self.tested.updates(node, self.ours) | {node.root: own}
        self.theirs |= self.trusted.updates(node, self.theirs) | {node.root: right}
        return replace(found, nmse=error, accumulated=drift)

    def _judge(self, found: NodeDiff, own: Array, right: Array) -> NodeDiff:
        """The reference judges each side, since the two may be wrong alike."""
        node = found.node
        is_large = most_elements(node) > _MOST_TO_JUDGE
        if is_large and not compare(values(node, own), values(node, right), found.limit).is_fault:
            return found
        if own is right and REFERENCE in (found.device, found.against) and not node.updated:
            return found
        sources = [
            each.layout.array(self.theirs[each.root], each.view_offs) if each and each is not node else None
            for each in node.src
        ]
        sides = {found.device: (self.tested, own), found.against: (self.trusted, right)}
        sides.pop(REFERENCE, None)
        for device, (side, memory) in sides.items():
            written = side.updates(node, self.theirs)
            updated = [values(each, written[each.root]) for each in node.updated]
            verdict = judge(
                node,
                sources,
                values(node, memory),
                updated,
                max_nmse=self.max_nmse,
                by_ggml=side.is_ggml(device),
            )
            if verdict.is_fault:
                return self._fault(found, "failed", verdict.detail, device, self.theirs)
            if verdict.status == "differs":
                found = replace(found, status="differs", detail=verdict.detail)
        return found

    def _fault(self, found: NodeDiff, status: Status, detail: str, culprit: str, memory: Bytes) -> NodeDiff:
        """Only the first keeps its inputs, which may be large."""
        case = None if self.has_fault else alone(found.node, memory)
        self.has_fault = True
        return replace(found, status=status, detail=detail, culprit=culprit, case=case)


@dataclass
class _BesideAnother:
    """`theirs` has the other program's values wherever it gives them, so that each error starts afresh."""

    tested: _Side
    expected: Expected
    ours: dict[Tensor, Array]
    theirs: dict[Tensor, Array]
    max_nmse: float | None
    limits: dict[Tensor, float] = field(default_factory=dict)  # of each root, since it was last compared
    has_fault: bool = False

    def visit(self, index: int, node: Tensor) -> NodeDiff | None:
        root = node.root
        device, reason = (
            self.tested.place(alone(node, self.theirs)) if node.computes else (self.tested.name, "")
        )
        limit = self.limits[root] = max(
            [self.expected.allowance(node), *(self.limits.get(x.root, 0) for x in node.parents)]
        )
        found = NodeDiff(index, node, device, self.expected.name, self.max_nmse or limit, "passed", reason)
        case = alone(node, self.theirs) if node.computes and not self.has_fault else None
        try:
            for memory in (self.ours, self.theirs) if node.computes else ():
                memory |= self.tested.updates(node, memory) | {root: self.tested.step(node, memory)}
        except _Crash as crash:
            self.has_fault = True
            return replace(found, status="crashed", detail=str(crash), culprit=device, case=case)
        if node not in self.expected.nodes:
            return None
        right = self.expected.take(node)
        error, drift = (nmse(values(node, memory[root]), right) for memory in (self.theirs, self.ours))
        self.theirs[root] = self.theirs[root].copy()
        node.layout.array(self.theirs[root], node.view_offs)[...] = encode(right, node.type)
        self.limits[root] = 0
        found = replace(found, nmse=error, accumulated=drift)
        if error <= found.limit:
            return found
        self.has_fault = True
        detail = f"NMSE {error:.2g} against {self.expected.name}, from its values at the nodes before"
        return replace(found, status="failed", detail=detail, culprit=device, case=case)


def _shared(memory: Array, other: Array) -> Array:
    return other if np.array_equal(memory, other) else memory


def _new_non_finite(node: Tensor, result: Array, memory: Bytes) -> str:
    """NaN or infinity that starts at this node, in words. An infinity in a leaf is taken for a mask."""
    if node.type not in FLOATS or np.isfinite(result).all():
        return ""

    def holders(test: Callable[[Array], Array]) -> list[Tensor]:
        read = [each for slot, each in enumerate(node.src) if each and slot != node.op.writes]
        return [each for each in read if each.type in FLOATS and test(values(each, memory[each.root])).any()]

    if count := np.count_nonzero(np.isnan(result)):
        sources = holders(np.isnan)
        if not any(each.root.computes or each.in_place for each in sources):
            origin = f", from {sources[0].root!r}" if sources else ""
            return f"{count:,} of {result.size:,} values are NaN{origin}"
    is_meant = node.op.name == "TOP_K_MASK" or any(
        each in (math.inf, -math.inf) for each in node.params.values()
    )
    if (count := np.count_nonzero(np.isinf(result))) and not is_meant and not holders(np.isinf):
        return f"{count:,} of {result.size:,} values are infinite"
    return ""


def _as_one_plan(
    walk: _Walk | _BesideAnother,
    outputs: Sequence[Tensor],
    effects: Sequence[Tensor],
    leaves: Bytes,
    loosest: float,
) -> list[OutputDiff]:
    """Fusion, and memory that a kernel overruns, show only when the nodes run together."""
    nodes = in_order([*effects, *outputs])
    copies = graph_on(nodes, leaves)
    results: Sequence[Array | None]
    try:
        results = walk.tested.run([copies[each] for each in outputs], [copies[each] for each in effects])
        detail = ""
    except _Crash as crash:
        results = [None] * len(outputs)
        detail = str(crash)
    found = []
    for output, result in zip(outputs, results, strict=True):
        ours, theirs = (values(output, memory[output.root]) for memory in (walk.ours, walk.theirs))
        drift = nmse(ours, theirs)
        error = math.inf if result is None else nmse(result, theirs)
        limit = max(loosest, _DRIFT_MARGIN * drift)
        found.append(OutputDiff(nodes.index(output), output, drift, error, limit, detail))
    return found


def diff(
    outputs: Graph | Tensor | Sequence[Tensor],
    inputs: Inputs | None = None,
    *,
    device: str | DeviceInfo = DEFAULT_DEVICE,
    against: str | DeviceInfo | os.PathLike[str] | Mapping[str, Any] | None = None,
    effects: Tensor | Sequence[Tensor] = (),
    rewrite: bool = False,
    max_nmse: float | None = None,
    seed: int = 0,
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> Diff:
    """Run a graph on two devices, and find the first node that is out of tolerance or not finite.

    `against` is a device or "reference"; by default the CPU, or for the CPU itself the reference. It may also
    be "torch" for an imported graph, or arrays by node name: a mapping or an .npz file. Inputs that
    are left out are drawn from `seed`. `max_nmse` replaces the tolerance of every op that is not exact.
    `progress` may wrap the nodes as they run, as `tqdm` does. No tensor with data is changed.
    """
    graph = as_graph(outputs, effects)
    wanted, first = graph.outputs, graph.effects
    is_limit = max_nmse is None or (isinstance(max_nmse, numbers.Real) and 0 < max_nmse < math.inf)
    require(is_limit, f"max_nmse must be a number above 0, got {max_nmse!r}")
    require(isinstance(seed, numbers.Integral) and seed >= 0, f"seed must be 0 or more, got {seed!r}")
    require(isinstance(rewrite, bool), f"rewrite must be True or False, got {rewrite!r}")
    tested = _Side(device, rewrite)
    if against is None:
        against = REFERENCE if tested.name == DEFAULT_DEVICE else DEFAULT_DEVICE

    nodes = graph.nodes
    leaves = given_inputs(nodes, {} if inputs is None else inputs)
    missing = [node for node in nodes if node.is_input and node not in leaves]
    leaves |= drawn_inputs(nodes, missing, seed, getattr(outputs, "booleans", ()))  # as an imported graph has
    leaves |= {node: node.store.read() for node in nodes if node.store}
    walk: _Walk | _BesideAnother
    if is_another_program(against):
        other = expected(outputs if isinstance(outputs, Graph) else graph, against, leaves)
        walk, name, compared = (
            _BesideAnother(tested, other, dict(leaves), dict(leaves), max_nmse),
            other.name,
            other.nodes,
        )
    else:
        trusted = _Side(str(against), rewrite)
        require(
            tested.name != trusted.name, f"{tested.name} would be compared with itself; name another device"
        )
        walk, name, compared = (
            _Walk(tested, trusted, dict(leaves), dict(leaves), max_nmse),
            trusted.name,
            set(),
        )
    steps = [(index, node) for index, node in enumerate(nodes) if node.computes or node in compared]
    last_use = {each.root: node for _, node in steps for each in (node, *node.parents)}
    kept = {output.root for output in wanted}

    rows: list[NodeDiff] = []
    for index, node in progress(steps):
        rows += filter(None, [walk.visit(index, node)])
        if rows and rows[-1].status == "crashed":
            break
        for root in {each.root for each in (node, *node.parents)} - kept:
            if last_use[root] is node:
                del walk.ours[root], walk.theirs[root]
    loosest = max([1e-7, *(row.limit for row in rows)])
    ends = [] if walk.has_fault else _as_one_plan(walk, wanted, first, leaves, loosest)
    return Diff(tested.name, name, rows, ends, missing)
