"""The activations that a 16-bit `type` rounds too.

Attention's keys and values always are, as in llama.cpp's cache. A large product with f16 weights may round
its columns in any case, but must first find their range. Where the weights prove that they cannot overflow,
a cast spares it that pass.
"""

import math
from dataclasses import replace
from functools import cache

import torch

from ... import ops
from ...core.graph import Graph, with_sources
from ...core.tensor import Tensor
from ...ops.leaves import set_name
from ...ops.view import by_strides

_MANY_COLUMNS = 256
_LEAST_BOUND, _LARGEST_F16 = 1, 65000  # under a smaller bound, usual values could be subnormal
# Ops whose results are no larger than one source, with its slot.
_WITHIN = {
    **dict.fromkeys(("CONT", "CPY", "PAD", "REPEAT", "ROLL"), 0),
    **dict.fromkeys(("RELU", "GELU", "GELU_ERF", "GELU_QUICK", "SILU"), 0),
    "FLASH_ATTN_EXT": 2,
}


def _sizes(leaf: Tensor) -> torch.Tensor:
    assert leaf.store
    return torch.tensor(leaf.layout.values(leaf.store.read())).abs_()


def _bounds(graph: Graph) -> dict[Tensor, float]:
    """Of the size of each node's elements, for any finite inputs."""
    bounds: dict[Tensor, float] = {}

    def of(source: Tensor) -> float:
        root = source.root
        return float(_sizes(root).max()) if root.store and root.layout.count else bounds.get(root, math.inf)

    for node in graph.nodes:
        name = node.op.name
        if name in ("NORM", "RMS_NORM"):
            bounds[node] = math.sqrt(node.ne[0])
        elif not any(source.root in bounds for source in node.parents):
            continue
        elif name in _WITHIN:
            bounds[node] = of(node.src[_WITHIN[name]])
        elif name in ("ADD", "SUB", "MUL"):
            bounds[node] = (math.prod if name == "MUL" else sum)(map(of, node.src))
        elif name == "MUL_MAT" and node.src[0].store and node.layout.count:
            bounds[node] = of(node.src[1]) * float(_sizes(node.src[0]).sum(-1, dtype=torch.float32).max())
    return bounds


def _copied(x: Tensor) -> Tensor:
    return _copied(x.src[0].root) if x.op.name == "CONT" else x


def _is_large_product(node: Tensor) -> bool:
    is_in_f16 = node.op.name == "MUL_MAT" and node.src[0].type == "f16"
    return is_in_f16 and math.prod(node.ne[1:]) >= _MANY_COLUMNS


def _is_of_products(x: Tensor) -> bool:
    """Scores have such a mask's rounding anyway. A large constant would swamp their differences in f16."""
    if x.root.op.name in ("ADD", "CONT", "REPEAT"):
        return all(map(_is_of_products, x.root.parents))
    return x.root.op.name == "MUL_MAT"


def with_activations_in(graph: Graph, type: str) -> tuple[Graph, dict[Tensor, Tensor]]:
    """And the copy of each node that is still there."""
    bounds = _bounds(graph) if any(map(_is_large_product, graph.nodes)) else {}

    def fits(source: Tensor) -> bool:
        return _LEAST_BOUND <= bounds.get(source.root, math.inf) <= _LARGEST_F16

    @cache
    def narrow(x: Tensor) -> Tensor:
        """A cast comes before views and copies, where it can join the launch that makes the values."""
        if x.root is not x and x.root.layout.is_contiguous and bounds:
            view = by_strides(narrow(x.root), x.ne, x.layout.strides, x.view_offs // 4)
            if view:
                return view
        if x.op.name == "CONT" and bounds and _copied(x).op.name != "PAD":  # which fuses with its copy
            return set_name(ops.reshape(ops.cont(narrow(x.src[0])), x.ne), x.name)
        return set_name(ops.cast(x, type), x.root.name)

    copies: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        made = with_sources(node, copies)
        slots = [1] if _is_large_product(node) and fits(node.src[1]) else []
        if is_attention := node.op.name == "FLASH_ATTN_EXT":
            q, mask = node.src[0], (*node.src, None)[3]
            slots = [1, 2] + [0] * fits(q) + [3] * bool(mask and fits(mask) and _is_of_products(mask))
        if slots := [slot for slot in slots if made.src[slot].type == "f32"]:
            sources = [narrow(x) if slot in slots else x for slot, x in enumerate(made._sources)]
            if is_attention and 0 in slots:  # ggml's queries are f32
                sources[0] = set_name(ops.cast(narrow(made.src[0]), "f32"), node.name)
            made = replace(made, _sources=tuple(sources))
        copies[node] = made
    narrowed = Graph([copies[x] for x in graph.outputs], [copies[x] for x in graph.effects])
    kept = set(narrowed.nodes)
    return narrowed, {node: copy for node, copy in copies.items() if copy in kept}
