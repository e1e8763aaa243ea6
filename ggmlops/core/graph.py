"""Whole graphs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from .errors import GraphError
from .tensor import Tensor


class Graph:
    """What `gg.plan` takes, as one object: the `effects` run first, and then whatever the `outputs` need."""

    def __init__(self, outputs: Tensor | Sequence[Tensor], effects: Tensor | Sequence[Tensor] = ()) -> None:
        self.outputs = as_tensors(outputs, "outputs")
        self.effects = as_tensors(effects, "effects")

    @cached_property
    def nodes(self) -> list[Tensor]:
        """Leaves and views too, in the order of running."""
        return in_order([*self.effects, *self.outputs])

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Every node that has a name. If several share one, it is the last."""
        return {node.name: node for node in self.nodes if node.name}

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The inputs that have a name."""
        return {node.name: node for node in self.nodes if node.name and node.is_input}

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} nodes with the outputs {self.outputs}>"


def as_tensors(given: Any, what: str) -> list[Tensor]:
    tensors = list(given) if isinstance(given, list | tuple) else [given]
    for each in tensors:
        if not isinstance(each, Tensor):
            raise GraphError(f"{what} must be a Tensor or a list of them, got {each!r:.60}")
    return tensors


def as_graph(outputs: Graph | Tensor | Sequence[Tensor], effects: Tensor | Sequence[Tensor] = ()) -> Graph:
    """A graph's own effects come before the further ones."""
    if isinstance(outputs, Graph):
        return Graph(outputs.outputs, [*outputs.effects, *as_tensors(effects, "effects")])
    return Graph(outputs, effects)


def joined(graphs: Sequence[Graph]) -> Graph:
    """One after another."""
    effects = [node for graph in graphs for node in (*graph.effects, *graph.outputs)]
    return Graph([node for graph in graphs for node in graph.outputs], effects)


def with_sources(node: Tensor, copies: Mapping[Tensor, Tensor]) -> Tensor:
    """The node on the copies of its sources. They must not change its result's layout."""
    if all(copies[each] is each for each in node.parents):
        return node
    sources = tuple(each and copies[each] for each in node._sources)
    if not node.view_src:
        return replace(node, _sources=sources)
    owner = node.src[0 if node.op.writes is None else node.op.writes]
    offset = node.view_offs - owner.view_offs + copies[owner].view_offs
    return replace(node, _sources=sources, view_src=copies[owner].root, view_offs=offset)


def with_leaves(graph: Graph, leaves: Mapping[Tensor, Tensor]) -> tuple[Graph, dict[Tensor, Tensor]]:
    """The graph with some other leaves, and the copy of each node."""
    copies: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        copies[node] = leaves.get(node) or with_sources(node, copies)
    return Graph(*([copies[each] for each in ends] for ends in (graph.outputs, graph.effects))), copies


def in_order(results: Iterable[Tensor], given: Iterable[Tensor] = ()) -> list[Tensor]:
    """The nodes from `given` to the results, in the order of running: depth first, sources left to right."""
    done = dict.fromkeys(given)
    skipped = len(done)
    stack = [(result, False) for result in reversed(list(results))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack += [(parent, False) for parent in reversed(node.parents) if parent not in done]
    return list(done)[skipped:]
