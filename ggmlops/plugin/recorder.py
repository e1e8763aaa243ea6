"""A program's distinct graphs, as each first runs."""

from collections import Counter
from dataclasses import replace

from ..core.graph import Graph
from ..core.layout import Layout
from ..core.tensor import Tensor
from ..interop.graph_files import MOST_NODES
from ..runtime.store import Store
from .graphs import Sent, import_graph, new_leaf
from .memory import Memory
from .wire import Usage

_MOST_GRAPHS = 256
_MOST_BYTES = 2**33  # of inputs and caches, which each graph holds anew


class Recorder:
    """The graphs share their weights. With data, each has its own inputs and caches, as it found them."""

    def __init__(self, with_data: bool) -> None:
        self.graphs: list[Graph] = []
        self.is_cut_short = False
        self._with_data = with_data
        self._nodes = 0
        self._nbytes = 0
        self._structures: set[bytes] = set()
        self._weights: dict[tuple[Memory, int, Layout], Tensor] = {}
        self._names = Counter[str]()

    def see(self, sent: Sent, memory: Memory) -> None:
        if self.is_cut_short or (structure := sent.structure.tobytes()) in self._structures:
            return
        self._nodes += len(sent.tensors)
        if len(self.graphs) == _MOST_GRAPHS or self._nodes > MOST_NODES or self._nbytes > _MOST_BYTES:
            self.is_cut_short = True
            return
        self._structures.add(structure)
        graph = import_graph(sent, lambda sent, row, layout: self._leaf(sent, row, layout, memory)).graph
        self.graphs += [graph] if graph.effects else []

    def _leaf(self, sent: Sent, row: int, layout: Layout, memory: Memory) -> Tensor:
        address = int(sent.tensors["data"][row])
        if found := self._weights.get((memory, address, layout)):
            return found
        name = sent.names[row] or "leaf"
        self._names[name] += 1
        leaf = replace(
            new_leaf(sent, row, layout), name=f"{name} ({n})" if (n := self._names[name]) > 1 else name
        )
        if self._with_data and layout.count:
            leaf = replace(leaf, store=Store(memory.read(address, layout.nbytes)))
        if sent.tensors["usage"][row] == Usage.WEIGHTS:
            self._weights[memory, address, layout] = leaf
        elif leaf.store:
            self._nbytes += layout.nbytes
        return leaf
