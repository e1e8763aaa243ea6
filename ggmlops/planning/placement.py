"""Which device runs each node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..backend import Target, Verdict
from ..errors import DeviceError
from ..graph import Tensor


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

    @property
    def fallbacks(self) -> list[Fallback]:
        return [Fallback(node, verdicts[0]) for node, verdicts in self.refusals.items()]

    def reason(self, node: Tensor) -> str:
        reasons = [verdict.reason for verdict in self.refusals.get(node, ())]
        return "; ".join(filter(None, [*reasons, self.caveats.get(node)]))


def place(nodes: Sequence[Tensor], targets: Sequence[Target]) -> Placement:
    """Give each node to the first device that accepts it. A leaf goes to its first reader."""
    devices: dict[Tensor, Target] = {}
    refusals: dict[Tensor, list[Verdict]] = {}
    caveats: dict[Tensor, str] = {}
    for node in nodes:
        if not node.computes:
            continue
        for target in targets:
            if verdict := target.supports_op(node):
                break
            refusals.setdefault(node, []).append(verdict)
        else:
            raise DeviceError(f"no device can run {node!r}: on {target.name}, {verdict.reason}")
        devices[node], caveats[node] = target, verdict.reason
        for source in node.parents:
            devices.setdefault(source.root, target)
    for node in nodes:
        if node.op.is_view:
            devices[node] = devices[node.src[0]]
        devices.setdefault(node, targets[0])
    return Placement(targets, {node: devices[node] for node in nodes}, refusals, caveats)
