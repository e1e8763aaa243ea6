"""A node as the worker takes it. Nothing here depends on the op."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ggmlops.core.tensor import Tensor
from ggmlops.core.types import TYPES
from ggmlops.interop.upstream import Numbering
from ggmlops.runtime.backend import Call, Region

if TYPE_CHECKING:
    from .worker.graphs import NodeSpec, TensorSpec


class Specs:
    """Tensors as leaves, or views of leaves, as in ggml's own tests. With no region they have no memory."""

    def __init__(self) -> None:
        self.tensors: list[TensorSpec] = []
        self._positions: dict[tuple[Tensor, Region | None], int] = {}

    def add(self, tensor: Tensor, region: Region | None = None) -> int:
        """The tensor's position."""
        if (tensor, region) not in self._positions:
            head = TYPES[tensor.type].number, tensor.ne, tensor.nb
            if tensor.view_src and tensor.layout.count:
                root = self.add(tensor.view_src, region and region.moved(-tensor.view_offs))
                self.tensors.append((*head, root, tensor.view_offs, None))
            else:
                self.tensors.append((*head, None, 0, region and (region.buffer.number, region.offset)))
            self._positions[tensor, region] = len(self.tensors) - 1
        return self._positions[tensor, region]


def node_spec(node: Tensor, numbering: Numbering, call: Call | None = None) -> NodeSpec:
    specs = Specs()
    regions = call.src if call else [None] * len(node.src)
    sources = [source and specs.add(source, region) for source, region in zip(node.src, regions, strict=True)]
    result = specs.add(node, call.dst if call else None)
    return (*numbering.encode(node), specs.tensors, result, sources)
