"""From a case that shows a fault to a small one that shows the same fault. Nothing here depends on the op."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from ..core.descriptors import rebuilt
from ..core.errors import GraphError
from ..core.layout import Layout
from ..core.tensor import Tensor
from ..core.types import TYPES
from ..interop.records import to_record
from ..ops.view import strided
from .cases import Case, from_record
from .check import Outcome

SHRINK_SECONDS = 20  # for one fault; what has been reached by then stands
_PLAINLY_WRONG = 1e-2  # an NMSE that rounding does not explain
_STEPS: Sequence[Callable[[int], int]] = (
    lambda n: 1,
    lambda n: 2,
    lambda n: n // 2,
    lambda n: (n + 1) // 2,
    lambda n: n - max(n // 4, 1),
)


class Shrinker:
    """Many faults shrink along the same path, so each outcome is remembered."""

    def __init__(self, check: Callable[[Case], Outcome]) -> None:
        self._check = check
        self._outcomes: dict[str, Outcome] = {}

    def shrink(self, fault: Outcome) -> Outcome | None:
        """None if the fault does not come back when its case is written down and read again."""
        end = time.monotonic() + SHRINK_SECONDS
        best = self._first_like(fault, [fault.case.node], math.inf)
        while best and (smaller := self._first_like(fault, _smaller(best.case.node), end)):
            best = smaller
        return best

    def _first_like(self, fault: Outcome, nodes: Any, end: float) -> Outcome | None:
        for node in nodes:
            if time.monotonic() > end:
                break
            record = to_record(node) | ({"max_nmse": limit} if (limit := fault.case.max_nmse) else {})
            if (key := json.dumps(record)) not in self._outcomes:
                self._outcomes[key] = self._check(from_record(record))
            if _is_alike(self._outcomes[key], fault):
                return self._outcomes[key]
        return None


def _is_alike(outcome: Outcome, fault: Outcome) -> bool:
    if (outcome.status, outcome.values) != (fault.status, fault.values):
        return False
    if fault.status == "crashed":
        return outcome.detail == fault.detail
    if outcome.nmse is None or fault.nmse is None:  # it wrote where it should not
        return outcome.nmse is fault.nmse
    # A few elements can miss a tolerance by chance, which would be another fault than this one.
    return outcome.nmse >= min(fault.nmse / 2, _PLAINLY_WRONG)


def _smaller(node: Any) -> Iterator[Tensor]:
    """Valid nodes that are simpler than this one, the boldest steps first."""
    weight = _weight(node)
    for change in _changes(node):
        with suppress(GraphError):
            changed = change()
            # A stride on an axis of 1 can trip an assert too, but nobody would see it in a report.
            is_subtle = any(_has_idle_stride(source.layout) for source in changed.parents)
            if _weight(changed) < weight and changed.layout.count and not is_subtle:
                yield changed


def _has_idle_stride(layout: Layout) -> bool:
    return layout.is_contiguous and layout != Layout.of(layout.type, layout.ne)


def _weight(node: Tensor) -> tuple[float, ...]:
    quirks = node.in_place + sum(
        bool(source.root.store) + bool(source.view_offs) + (not source.layout.is_contiguous)
        for source in node.parents
    )
    sizes = sum(tensor.layout.count for tensor in (node, *node.parents))
    return quirks, sizes, sum(abs(word) for word in node.op_params)


def _changes(node: Tensor) -> Iterator[Callable[[], Tensor]]:
    slots = [(tensor, axis) for tensor in (node, *node.parents) for axis in range(4) if tensor.ne[axis] > 1]
    defaults = {param.name: param.default for param in node.op.params if param.default is not None}
    yield partial(rebuilt, node, in_place=False)
    for source in node.parents:
        for plainer in (Layout.of(source.type, source.ne), source.layout):
            yield partial(rebuilt, node, {source: strided(plainer)})
    yield partial(rebuilt, node, **defaults)
    yield from (partial(rebuilt, node, **{name: value}) for name, value in defaults.items())
    # Sizes that must agree have the same axis or the same value, so those shrink together.
    keys: Sequence[Callable[[Tensor, int], object]] = (
        lambda tensor, axis: None,
        lambda tensor, axis: axis,
        lambda tensor, axis: tensor.ne[axis],
        lambda tensor, axis: (axis, tensor.ne[axis]),
        lambda tensor, axis: (tensor, axis),
    )
    for key, step in product(keys, _STEPS):
        for group in dict.fromkeys(key(*slot) for slot in slots):
            yield partial(_resized, node, [slot for slot in slots if key(*slot) == group], step)
    for param, step in product(node.op.params, _STEPS):
        if param.kind == "int" and (value := node.params[param.name]):
            yield partial(rebuilt, node, **{param.name: step(value) if value > 0 else -step(-value)})


def _resized(node: Tensor, slots: Sequence[tuple[Tensor, int]], step: Callable[[int], int]) -> Tensor:
    sizes = {tensor: list(tensor.ne) for tensor, _ in slots}
    for tensor, axis in slots:
        sizes[tensor][axis] = min(tensor.ne[axis], step(tensor.ne[axis]))
    ne = sizes.pop(node, node.ne)
    sources = {each: strided(_laid_like(each.layout, sizes[each]), each.view_offs) for each in sizes}
    return rebuilt(node, sources, ne=ne)


def _laid_like(layout: Layout, ne: Sequence[int]) -> Layout:
    """Other sizes, with the axes in the same order in memory and gaps between the same ones."""
    if layout.is_contiguous:
        return Layout.of(layout.type, ne)
    size = TYPES[layout.type].size
    blocks = Layout.of(layout.type, ne).blocks
    nb = [0] * 4
    stride = gapless = size
    for axis in sorted(range(4), key=lambda axis: (layout.nb[axis], layout.ne[axis] > 1)):
        nb[axis] = stride + (size if layout.nb[axis] > gapless else 0)
        stride, gapless = nb[axis] * blocks[axis], layout.nb[axis] * layout.blocks[axis]
    return Layout.of(layout.type, ne, nb)
