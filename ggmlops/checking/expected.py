"""What another program computes for some of a graph's nodes: PyTorch, or whatever filled a file of arrays."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.arrays import as_array
from ..core.descriptors import require
from ..core.errors import GraphError, spelt, unknown
from ..core.graph import Graph
from ..core.tensor import Tensor
from ..core.types import QUANTISED, TYPES, Array
from .isolation import Bytes, values

_IN_F32 = 1e-6
_IN_16_BITS = 5e-4


@dataclass
class Expected:
    name: str
    nodes: set[Tensor]
    coming: Iterator[tuple[Tensor, Array]]
    rounded: set[Tensor] = field(default_factory=set)  # which it has in 16 bits
    early: dict[Tensor, Array] = field(default_factory=dict)

    def take(self, node: Tensor) -> Array:
        while node not in self.early:
            self.early.update([next(self.coming)])
        return self.early.pop(node).reshape(node.ne[::-1])

    def allowance(self, node: Tensor) -> float:
        """The NMSE that the node's types explain: the other program may have all of its values in f32."""
        found = _IN_16_BITS if node in self.rounded else _IN_F32
        for type in {each.type for each in node.parents[:3]}:  # not attention's mask
            if type in QUANTISED:
                bits = 8 * TYPES[type].size / TYPES[type].block
                found = max(found, _IN_16_BITS + min(16 * 4**-bits, 0.5))
            elif type in ("f16", "bf16"):
                found = max(found, _IN_16_BITS)
        return found


def is_another_program(against: object) -> bool:
    is_file = isinstance(against, os.PathLike) or (
        isinstance(against, str) and against.lower().endswith(".npz")
    )
    return is_file or isinstance(against, Mapping) or bool(spelt(against, ["torch"]))


def expected(graph: Graph, against: Any, leaves: Bytes) -> Expected:
    if spelt(against, ["torch"]):
        imported: Any = graph
        require(
            hasattr(graph, "in_torch"), "only the very graph that from_torch gave can be compared with torch"
        )
        inputs = {leaf: values(leaf, memory) for leaf, memory in leaves.items() if leaf.is_input}
        return Expected("torch", imported.compared, imported.in_torch(inputs), imported.rounded)
    arrays = against if isinstance(against, Mapping) else _read(against)
    named = graph.tensors
    found = {}
    for name, data in arrays.items():
        require(name in named, unknown("node", name, named))
        node, array = named[name], as_array(data, name)
        fits = [n for n in array.shape if n != 1] == [n for n in node.shape if n != 1]
        require(fits, f"{name} has the shape {array.shape}, and its node {node.shape}")
        found[node] = array
    return Expected(
        "the arrays" if arrays is against else os.fspath(against), set(found), iter(found.items())
    )


def _read(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            return dict(np.lib.npyio.NpzFile(file))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise GraphError(f"cannot read {path} as .npz: {getattr(error, 'strerror', None) or error}") from None
