"""Equivalents in other ops, for a device that refuses a node.

The graph stays as it is. The equivalent runs in the node's turn, and its result's memory becomes the node's,
so that views of the node and writes into it need no change.
"""

from dataclasses import dataclass

from ..core.descriptors import require
from ..core.graph import in_order
from ..core.tensor import Tensor
from ..ops.copy import cont
from ..runtime.backend import Target


@dataclass(frozen=True)
class Rewrite:
    nodes: list[Tensor]  # in running order, without the sources

    @property
    def result(self) -> Tensor:
        return self.nodes[-1]

    def runs_on(self, target: Target) -> bool:
        return all(map(target.takes_in_a_plan, self.nodes))

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(node.op.name for node in self.nodes if node.computes))


def rewrite_of(node: Tensor) -> Rewrite | None:
    """What the node's descriptor offers, ending in memory of its own that is laid out as the node's is."""
    result = None if node.in_place else node.op.rewrite(node)
    if result is None:
        return None
    fits = (result.type, result.ne) == (node.type, node.ne)
    require(fits, f"{node.op.name}: its rewrite gives {result.layout}, not {node.layout}")
    root = result.root
    is_new = root.computes and all(root is not source.root for source in node.parents)
    if not (is_new and result.layout.is_contiguous and root.layout.nbytes == node.layout.nbytes):
        result = cont(result)
    return Rewrite(in_order([result], node.parents)) if node.layout.is_contiguous else None
