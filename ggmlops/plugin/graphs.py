"""A program's graph as ours. Its structure is kept apart from its addresses, so it is planned only once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ..core.descriptors import registry, require
from ..core.errors import GraphError
from ..core.graph import Graph
from ..core.layout import Layout
from ..core.params import Params
from ..core.tensor import Tensor
from ..core.types import TYPE_NAMES, TYPES, Array
from ..interop.records import build, layout_record
from ..interop.upstream import RELEASED
from ..ops.leaves import NONE
from ..ops.view import VIEW
from .wire import IS_COMPUTED, IS_OUTPUT, Usage

_VIEWS = ("NONE", "RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE")
_IS_VIEW = np.isin(RELEASED.names[""], _VIEWS)
_NO_PARAMS = Params((), {})
_BLOCKS = np.ones((max(TYPE_NAMES) + 1, 2), np.int64)  # by a type's number: its elements and its bytes
_BLOCKS[list(TYPE_NAMES)] = [(TYPES[name].block, TYPES[name].size) for name in TYPE_NAMES.values()]
_LEAVES_AT_ONCE = 256
_ABSENT = -1  # in place of a source's layout

# The columns of a structure, which has a row for each tensor. Tensors are named by their rows, or -1.
_LAYOUT = slice(0, 9)
_OP = slice(9, 26)
_SOURCES = slice(26, 36)
_ROOT, _OFFSET, _RUNS, _IS_WANTED = range(36, 40)


class Sent:
    """The tensors of a message, each once: those that are no nodes, and then the nodes in their order."""

    def __init__(self, records: Array) -> None:
        nodes = records[records["is_node"] != 0]
        _, firsts = np.unique(records["address"], return_index=True)
        firsts = np.sort(firsts[~np.isin(records["address"][firsts], nodes["address"])])
        self.tensors = tensors = np.concatenate([records[firsts], nodes])
        order = np.argsort(tensors["address"])

        def rows(addresses: Array) -> Array:
            places = np.searchsorted(tensors["address"][order], addresses).clip(max=len(order) - 1)
            return np.where(tensors["address"][order[places]] == addresses, order[places], -1)

        is_node = np.arange(len(tensors)) >= len(firsts)
        self.structure = table = np.zeros((len(tensors), _IS_WANTED + 1), np.int64)
        table[:, _LAYOUT] = np.column_stack([tensors["type"], tensors["ne"], tensors["nb"]])
        table[is_node, _OP] = np.column_stack([nodes["op"], nodes["op_params"]])
        table[:, _SOURCES] = np.where(is_node[:, None], rows(tensors["src"]), -1)
        table[:, _ROOT] = rows(tensors["view_src"])
        table[:, _OFFSET] = np.where(table[:, _ROOT] < 0, 0, tensors["view_offs"])
        is_view = _IS_VIEW[tensors["op"].clip(0, len(_IS_VIEW) - 1)]
        table[:, _RUNS] = is_node & ~is_view & (tensors["flags"] & IS_COMPUTED != 0)
        table[:, _IS_WANTED] = is_node & self._is_wanted()

    def _is_wanted(self) -> Array:
        """Whether anything but this graph's own nodes may read each tensor."""
        tensors, table = self.tensors, self.structure
        sources = table[:, _SOURCES]
        uses_here = np.bincount(sources[sources >= 0], minlength=len(table))
        starts = tensors["data"][(table[:, _RUNS] != 0) & (table[:, _ROOT] < 0) & tensors["ne"].all(1)]
        # An RPC server does not learn a buffer's usage, but results that share an address show it.
        is_kept = (tensors["usage"] != Usage.COMPUTE) & (len(np.unique(starts)) == len(starts))
        is_wanted = (
            is_kept | (tensors["flags"] & IS_OUTPUT != 0) | (tensors["uses"] != uses_here) | (uses_here == 0)
        )
        # A callback may have cut the graph off here, to read the last node and its sources.
        is_wanted[[-1, *sources[-1][sources[-1] >= 0]]] = True
        return np.asarray(is_wanted)

    def reads_by_address(self) -> bool:
        """Whether a leaf is read after a node has written its memory through another tensor."""
        table = self.structure
        roots = np.where(table[:, _ROOT] < 0, np.arange(len(table)), table[:, _ROOT])
        runs = np.flatnonzero(table[:, _RUNS])
        sources = table[runs, _SOURCES]
        last_read = np.full(len(table), -1)
        np.maximum.at(last_read, roots[sources[sources >= 0]], runs[np.nonzero(sources >= 0)[0]])
        leaves = np.flatnonzero(
            (last_read >= 0) & (table[:, _RUNS] == 0) & (self.tensors["usage"] != Usage.WEIGHTS)
        )
        starts = self.tensors["data"]
        ends = starts + _nbytes(self.tensors)
        written = roots[runs]
        for some in np.array_split(leaves[:, None], len(leaves) // _LEAVES_AT_ONCE + 1):
            overlaps = (starts[some] < ends[written]) & (starts[written] < ends[some]) & (some != written)
            if (overlaps & (runs < last_read[some])).any():
                return True
        return False

    @cached_property
    def names(self) -> list[str | None]:
        return [
            each.partition(b"\0")[0].decode(errors="replace") or None
            for each in self.tensors["name"].tolist()
        ]

    def kinds(self, rows: Array) -> list[bytes]:
        """For each of these nodes, all that its descriptor looks at. A model's layers have the same kinds."""
        table = self.structure
        sources = table[rows, _SOURCES]
        layouts = np.vstack([table[:, _LAYOUT], np.full(_LAYOUT.stop, _ABSENT)])
        around = layouts[np.column_stack([rows, np.where(sources == rows[:, None], -1, sources)])]
        parts = table[rows, _ROOT] >= 0, table[rows, _OP], around.reshape(len(rows), 11 * _LAYOUT.stop)
        return _as_keys(np.column_stack(parts))

    @property
    def is_probe(self) -> bool:
        return bool((self.tensors["usage"] == Usage.PROBE).any())

    def last_node(self) -> Tensor | None:
        """On stand-ins for its sources; None if it computes nothing. A GraphError says why we lack it."""
        if RELEASED.decode(int(self.structure[-1, _OP.start]), ())[0] in _VIEWS:
            return None
        return _node_of(*self.kinds(np.array([len(self.structure) - 1])))


def pieces(records: Array) -> list[Sent]:
    """The whole graph; or each node alone, if its sources do not show all that it depends on."""
    whole = Sent(records)
    if not whole.reads_by_address():
        return [whole]
    return [Sent(each) for each in np.split(records, np.flatnonzero(records["is_node"])[1:])]


def _nbytes(tensors: Array) -> Array:
    block, size = _BLOCKS[tensors["type"].clip(0, len(_BLOCKS) - 1)].T
    steps = tensors["ne"] - 1
    steps[:, 0] //= block
    return np.asarray(np.where(tensors["ne"].all(1), (steps * tensors["nb"]).sum(1) + size, 0))


def _as_keys(rows: Array) -> list[bytes]:
    return list(np.ascontiguousarray(rows).view(f"V{8 * rows.shape[1]}").ravel().tolist())


@lru_cache(maxsize=2**16)
def _layout(key: bytes) -> Layout:
    type, *numbers = np.frombuffer(key, np.int64).tolist()
    require(type in TYPE_NAMES, f"ggmlops has no type with the number {type}")
    return Layout.of(TYPE_NAMES[type], numbers[:4], numbers[4:])


@lru_cache(maxsize=2**14)
def _node_of(kind: bytes) -> Tensor:
    """On stand-ins for its sources."""
    numbers = np.frombuffer(kind, np.int64)
    start = 1 + _OP.stop - _OP.start
    in_place, op, *params = numbers[:start].tolist()
    name, words = RELEASED.decode(op, params)
    require(name in registry, f"ggmlops has no op {name or f'with the number {op}'}")
    result, *src = (
        None if each[0] == _ABSENT else layout_record(_layout(each.tobytes()))
        for each in numbers[start:].reshape(-1, _LAYOUT.stop)
    )
    assert result
    while src and src[-1] is None:
        src.pop()
    node = build({"op": name, **result, "op_params": words, "src": src, "in_place": bool(in_place)})
    require(node.in_place == in_place, f"{name}: has no form that is {'' if in_place else 'not '}in place")
    return node


class Root(NamedTuple):
    """Memory of the program's that a graph needs."""

    row: int
    is_read: bool  # it holds a value before the graph runs
    written_at: int  # the row of the last node that writes it, or -1


@dataclass(frozen=True)
class Imported:
    """The graph's `effects` are all the nodes that compute, in the program's order."""

    graph: Graph
    nodes: list[Tensor]  # leaves and views too, each before its readers
    roots: Mapping[Tensor, Root]


def new_leaf(sent: Sent, row: int, layout: Layout) -> Tensor:
    return Tensor(NONE, _NO_PARAMS, (), layout, 4, name=sent.names[row])


def import_graph(sent: Sent, leaf: Callable[[Sent, int, Layout], Tensor] = new_leaf) -> Imported:
    """A result that only this graph reads gets no `Root`: the plan is free to fuse it away."""
    table, names = sent.structure, sent.names
    layouts = _as_keys(table[:, _LAYOUT])
    firsts, owners, offsets = table[:, [_SOURCES.start, _ROOT, _OFFSET]].T.tolist()
    made: dict[int, Tensor] = {}
    read: dict[Tensor, int] = {}

    def tensor(row: int) -> Tensor:
        """Views are made as they are needed, since a split also lists those of other devices' tensors."""
        if row not in made:
            if owners[row] < 0:
                made[row] = leaf(sent, row, _layout(layouts[row]))
                read[made[row]] = row
            else:
                made[row] = view(row, _layout(layouts[row]))
        return made[row]

    def view(row: int, layout: Layout) -> Tensor:
        root, first, offset = tensor(owners[row]), firsts[row], offsets[row]
        is_through_first = 0 <= first < row and owners[first] == owners[row] and offsets[first] <= offset
        parent = tensor(first) if is_through_first else root
        if layout.count and offset + layout.nbytes > root.layout.nbytes:
            raise GraphError(f"the view {names[row]!r}, {layout}, reaches beyond {root!r}")
        params = _view_params(offset - parent.view_offs)
        return Tensor(VIEW, params, (parent,), layout, 4, root, offset, None, names[row])

    effects = []
    last_writes: dict[Tensor, int] = {}
    runs = np.flatnonzero(table[:, _RUNS])
    for row, kind, listed in zip(
        runs.tolist(), sent.kinds(runs), table[runs, _SOURCES].tolist(), strict=True
    ):
        try:
            like = _node_of(kind)
        except GraphError as error:
            raise GraphError(f"the node {names[row]!r}: {error}") from None
        sources = [source and tensor(each) for source, each in zip(like._sources, listed, strict=False)]
        root = tensor(owners[row]) if like.in_place else None
        node = Tensor(
            like.op, like.params, tuple(sources), like.layout, 4, root, offsets[row], None, names[row]
        )
        made[row] = node
        effects.append(node)
        for each in (node, *node.updated):
            last_writes[each.root] = row
    wanted = {
        row if owners[row] < 0 else owners[row] for row in np.flatnonzero(table[:, _IS_WANTED]).tolist()
    }
    results = {made[row]: row for row in sorted(wanted) if table[row, _RUNS]}
    roots = {
        each: Root(row, each in read, last_writes.get(each, -1))
        for each, row in (read | results).items()
        if each.layout.count
    }
    return Imported(Graph(list(results), effects), list(made.values()), roots)


@lru_cache(maxsize=2**12)
def _view_params(offset: int) -> Params:
    return Params(VIEW.params, {"offset": offset})
