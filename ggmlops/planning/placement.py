"""Which device runs each node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.errors import DeviceError
from ..core.tensor import Tensor
from ..runtime.backend import Target, Verdict
from .rewrites import Rewrite, rewrite_of


class Fallback(NamedTuple):
    """A node that the first device refused, and that device's verdict."""

    node: Tensor
    verdict: Verdict


@dataclass(frozen=True)
class Placement:
    targets: Sequence[Target]
    devices: dict[Tensor, Target]  # in running order
    refusals: dict[Tensor, list[Verdict]]  # from each device that was asked before the one that accepted
    caveats: dict[Tensor, str]  # from the device that accepted
    rewrites: dict[Tensor, Rewrite]  # these nodes have no kernel: their equivalents are among `devices`
    remarks: dict[Tensor, str]  # on the rewrite that was used, or that would help

    @property
    def fallbacks(self) -> list[Fallback]:
        return [Fallback(node, verdicts[0]) for node, verdicts in self.refusals.items()]

    def reason(self, node: Tensor) -> str:
        reasons = [verdict.reason for verdict in self.refusals.get(node, ())]
        return "; ".join(filter(None, [*reasons, self.remarks.get(node), self.caveats.get(node)]))


def place(nodes: Sequence[Tensor], targets: Sequence[Target], rewrite: bool = False) -> Placement:
    """Give each node to the first device that accepts it, or if allowed, the whole of its equivalent.

    A leaf goes to its first reader.
    """
    placement = Placement(targets, {}, {}, {}, {}, {})
    devices: dict[Tensor, Target] = {}
    order: list[Tensor] = []
    for node in nodes:
        target = _choose(node, placement, rewrite) if node.computes else None
        for each in [*placement.rewrites[node].nodes, node] if node in placement.rewrites else [node]:
            order.append(each)
            if target and each.computes:
                devices[each] = target
                for source in each.parents:
                    devices.setdefault(source.root, target)
    for node in order:
        if node.op.is_view:
            devices[node] = devices[node.src[0]]
        placement.devices[node] = devices.setdefault(node, targets[0])
    return placement


def _choose(node: Tensor, placement: Placement, rewrite: bool) -> Target:
    for target in placement.targets:
        if verdict := target.takes_in_a_plan(node):
            placement.caveats[node] = verdict.reason
            return target
        if (offer := rewrite_of(node)) and offer.runs_on(target):
            if rewrite:
                placement.rewrites[node] = offer
                placement.remarks[node] = f"{verdict.reason}; rewritten as {offer}"
                return target
            hint = f"rewrite=True (--rewrite) would run it on {target.name} as {offer}"
            placement.remarks.setdefault(node, hint)
        placement.refusals.setdefault(node, []).append(verdict)
    raise DeviceError(f"no device can run {node!r}: {placement.reason(node)}")
