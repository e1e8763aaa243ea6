"""Copies of nodes that stand on given bytes, so that running them changes nothing of the user's."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.arrays import checked_bytes
from ..core.descriptors import require
from ..core.errors import unknown
from ..core.layout import Layout
from ..core.params import Params
from ..core.tensor import Tensor
from ..core.types import INTEGERS, Array
from ..ops.leaves import new_tensor
from ..ops.view import VIEW
from ..quants import decode, encode
from ..runtime.store import Store
from .fixture import noise

Bytes = Mapping[Tensor, Array]  # the memory of each root


def values(tensor: Tensor, memory: Array) -> Array:
    """A tensor's elements in its root's memory."""
    stored = tensor.layout.array(memory, tensor.view_offs)
    return decode(stored, tensor.type)


def _leaf(root: Tensor, memory: Array) -> Tensor:
    borrowed = memory.view()
    borrowed.flags.writeable = False  # so the store shares it, and copies it before any write
    return replace(new_tensor(root.type, root.ne, root.name), layout=root.layout, store=Store(borrowed))


def _view(parent: Tensor, layout: Layout, offset: int) -> Tensor:
    return Tensor(VIEW, Params(VIEW.params, {"offset": offset}), (parent,), layout, 4, parent.root, offset)


def whole_root(node: Tensor) -> Tensor:
    """All of the node's root, as bytes, once the node has run."""
    return _view(node, Layout.of("i8", [node.root.layout.nbytes]), 0)


def _on(node: Tensor, sources: Mapping[Tensor, Tensor], root: Tensor | None) -> Tensor:
    return replace(node, _sources=tuple(each and sources[each] for each in node._sources), view_src=root)


def alone(node: Tensor, memory: Bytes) -> Tensor:
    """The node on tensors with data. Sources that share memory still do."""
    roots = {source.root: _leaf(source.root, memory[source.root]) for source in node.parents}
    sources = {
        source: replace(_view(roots[source.root], source.layout, source.view_offs), rank=source.rank)
        for source in node.parents
    }
    return _on(node, sources, roots[node.root] if node.in_place else None)


def graph_on(nodes: Sequence[Tensor], leaves: Bytes) -> dict[Tensor, Tensor]:
    """A copy of each node of a graph, given in running order, with data in every leaf."""
    copies: dict[Tensor, Tensor] = {}
    for node in nodes:
        if node in leaves:
            copies[node] = replace(_leaf(node, leaves[node]), rank=node.rank)
        else:
            copies[node] = _on(node, copies, node.view_src and copies[node.view_src])
    return copies


def given_inputs(nodes: Sequence[Tensor], inputs: Mapping[Any, Any]) -> dict[Tensor, Array]:
    """The bytes of the arrays that a user gave, by tensor or by name."""
    require(isinstance(inputs, Mapping), f"inputs must map tensors or names to arrays, got {inputs!r:.60}")
    known = [node for node in nodes if node.is_input]
    given: dict[Tensor, Array] = {}
    for key, data in inputs.items():
        found = [node for node in known if node is key or (key and node.name == key)]
        require(found, unknown("input", key, [node.name for node in known if node.name]))
        require(len(found) == 1, f"{len(found)} inputs are named {key!r}")
        require(found[0] not in given, "an input was given twice, by name and as a tensor")
        given[found[0]] = checked_bytes(data, found[0].type, found[0].shape, f"input {found[0]!r}")
    return given


def drawn_inputs(
    nodes: Sequence[Tensor], missing: Sequence[Tensor], seed: int, booleans: Container[Tensor]
) -> dict[Tensor, Array]:
    """Noise, or zeros for integers; but where an op reads an input directly, values that it finds valid."""
    random = np.random.default_rng(seed)
    memory = {leaf: np.zeros(leaf.layout.nbytes, np.uint8) for leaf in missing}

    def fill(tensor: Tensor, array: Array) -> None:
        tensor.layout.array(memory[tensor.root], tensor.view_offs)[...] = encode(
            np.asarray(array), tensor.type
        )

    for leaf in missing:
        if leaf.type not in INTEGERS:
            drawn = noise(leaf, random)
            fill(leaf, (drawn > 0).astype(drawn.dtype) if leaf in booleans else drawn)
    for node in nodes:
        if node.op.draw and any(source.root in memory for source in node.parents):
            for index, array in node.op.draw(node, random).items():
                if node.src[index].root in memory:
                    fill(node.src[index], array)
    return memory
