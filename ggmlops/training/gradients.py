"""Reverse-mode differentiation: the ops' rules, applied from the output back."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import overload

from .. import ops
from ..core.descriptors import require
from ..core.errors import GraphError
from ..core.graph import as_tensors, in_order
from ..core.tensor import Tensor
from ..core.types import INTEGERS
from ..ops.common.gradients import wide, zeros
from ..ops.leaves import tensor


@overload
def grad(output: Tensor, wrt: Tensor, seed: Tensor | None = None) -> Tensor: ...
@overload
def grad(output: Tensor, wrt: Sequence[Tensor], seed: Tensor | None = None) -> list[Tensor]: ...
def grad(output: Tensor, wrt: Tensor | Sequence[Tensor], seed: Tensor | None = None) -> Tensor | list[Tensor]:
    """Nodes for the gradient of `output` with respect to a tensor, or to each of a list. They are f32.

    `seed` is the gradient of the output itself, and is needed unless that has one element. `wrt` may be
    any nodes that the output depends on. Integers carry no gradient.
    """
    require(isinstance(output, Tensor), f"grad: output must be a Tensor, got a {type(output).__name__}")
    wanted = as_tensors(wrt, "grad: wrt")
    nodes = in_order([output])
    history = _History(nodes)
    reached = {output}
    for node in reversed(nodes):
        reached.update(node.parents if node in reached and node.type not in INTEGERS else ())
    for each in (output, *wanted):
        require(each.type not in INTEGERS, f"grad: {each!r} holds integers, which have no gradient")
        require(each in history.places, f"grad: the output does not depend on {each!r}")
        require(each in reached, f"grad: the output depends on {each!r} only through integers")
    varying = set(wanted)
    for node in nodes:
        if node.type not in INTEGERS and not varying.isdisjoint(node.parents):
            varying.add(node)
    for node in filter(lambda each: each.computes, nodes):
        history.require_plain_order(node, varying)
    sums = {output: _seed(output, seed)}
    owners: dict[Tensor, Tensor] = {}
    for node in reversed(nodes):
        if node in sums and node.layout.count and not varying.isdisjoint(node.parents):
            for source, part in _parts(node, sums[node], varying):
                sums[source] = sums[source] + part if source in sums else part
                owners[part] = node
    # Copies, so that each may be changed in place.
    results = [ops.cont(sums[each]) if each in sums else zeros(each.ne) for each in wanted]
    history.require_intact(in_order(results, nodes), owners)
    if history.has_writes:  # the order matters, so all of the output's graph must run first
        nothing = ops.fill(ops.sum(wide(output)), 0)
        results = [ops.repeat(nothing, each.ne) + each for each in results]
    results = [replace(each, rank=like.rank) for each, like in zip(results, wanted, strict=True)]
    return results[0] if isinstance(wrt, Tensor) else results


def _seed(output: Tensor, seed: Tensor | None) -> Tensor:
    if seed is None:
        require(output.layout.count == 1, f"grad: {output!r} has several elements, so it needs a seed")
        return tensor(1.0)
    fits = isinstance(seed, Tensor) and seed.ne == output.ne
    require(fits, f"grad: seed must be a Tensor with the sizes of {output!r}, got {seed!r:.60}")
    return wide(seed)


def _parts(node: Tensor, dy: Tensor, varying: set[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """What the node adds to the gradient of each source that varies."""
    found = []
    try:
        require(node.op.gradient, "its op has no rule")
        assert node.op.gradient
        needed = {k: x for k, x in enumerate(node._sources) if x and x in varying and x.layout.count}
        parts = dict(enumerate(node.op.gradient(node, dy))) if needed else {}
        for slot, source in needed.items():
            part = parts.get(slot)
            require(part is not None, f"its op has no rule for {node.op.sources[slot].rstrip('?')}")
            made = part() if callable(part) else part
            if made != 0:
                require(
                    isinstance(made, Tensor) and made.ne == source.ne,
                    f"its rule gave {made!r} for {source!r}",
                )
                assert isinstance(made, Tensor)
                found.append((source, wide(made)))
    except GraphError as error:
        raise GraphError(f"grad: no gradient goes through {node!r}: {error}") from None
    return found


class _History:
    """When the graph writes in place. A gradient is of values, so each must be what its node says."""

    def __init__(self, nodes: Sequence[Tensor]) -> None:
        self.places = {node: place for place, node in enumerate(nodes)}
        self._writes: defaultdict[Tensor, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for node in nodes:
            for target in (*[node] * node.in_place, *node.updated):
                self._writes[target.root].append((node, target))
        self.has_writes = bool(self._writes)

    def _overwriter(self, read: Tensor, before: int) -> Tensor | None:
        made = read
        while made.op.is_view:
            made = made.src[0]
        start = read.view_offs - made.view_offs  # a view may reach beyond what its source wrote
        since = self.places.get(
            made if 0 <= start <= made.layout.nbytes - read.layout.nbytes else made.root, before
        )
        writes = [(x, target) for x, target in self._writes.get(read.root, ()) if x is not made]
        return next(
            (x for x, target in writes if since < self.places[x] < before and target.overlaps(read)), None
        )

    def require_plain_order(self, node: Tensor, varying: set[Tensor]) -> None:
        for slot, source in enumerate(node._sources):
            is_read = source and not (node.op.fills and slot == (node.op.writes or 0))
            writer = self._overwriter(source, self.places[node]) if source and is_read else None
            if writer and {writer, source} & varying:
                raise GraphError(
                    f"grad: {node!r} reads {source!r} after {writer!r} overwrote it; give it that result"
                )

    def require_intact(self, new: Sequence[Tensor], owners: dict[Tensor, Tensor]) -> None:
        """The gradient's nodes run after the graph's."""
        for position, node in enumerate(new):
            for source in node.parents if node.computes else ():
                if writer := self._overwriter(source, len(self.places)):
                    owner = next((owners[each] for each in new[position:] if each in owners), writer)
                    raise GraphError(
                        f"grad: the gradient of {owner!r} needs {source!r}, which {writer!r} has overwritten"
                    )
