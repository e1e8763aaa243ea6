"""A program's graph as ours. Its structure is kept apart from its addresses, so it is planned only once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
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

    def name(self, row: int) -> str | None:
        return str(self.tensors["name"][row].partition(b"\0")[0].decode(errors="replace")) or None

    @property
    def is_probe(self) -> bool:
        return bool((self.tensors["usage"] == Usage.PROBE).any())

    def last_node(self) -> Tensor | None:
        """On stand-ins for its sources; None if it computes nothing. A GraphError says why we lack it."""
        table = self.structure.tolist()
        return (
            None if RELEASED.decode(table[-1][_OP.start], ())[0] in _VIEWS else _like(table, len(table) - 1)
        )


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


@lru_cache(maxsize=2**16)
def _layout(numbers: tuple[int, ...]) -> Layout:
    require(numbers[0] in TYPE_NAMES, f"ggmlops has no type with the number {numbers[0]}")
    return Layout.of(TYPE_NAMES[numbers[0]], numbers[1:5], numbers[5:])


def _like(table: Sequence[Sequence[int]], index: int) -> Tensor:
    row = table[index]
    sources = (None if each in (-1, index) else tuple(table[each][_LAYOUT]) for each in row[_SOURCES])
    return _checked(tuple(row[_OP]), tuple(row[_LAYOUT]), tuple(sources), row[_ROOT] >= 0)


@lru_cache(maxsize=2**14)
def _checked(
    op: tuple[int, ...], result: tuple[int, ...], sources: tuple[tuple[int, ...] | None, ...], in_place: bool
) -> Tensor:
    """A model's layers are alike, so its descriptor sees each kind of node only once."""
    name, words = RELEASED.decode(op[0], op[1:])
    require(name in registry, f"ggmlops has no op {name or f'with the number {op[0]}'}")
    src = [each and layout_record(_layout(each)) for each in sources]
    while src and src[-1] is None:
        src.pop()
    node = build(
        {"op": name, **layout_record(_layout(result)), "op_params": words, "src": src, "in_place": in_place}
    )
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
    roots: Mapping[Tensor, Root]


def new_leaf(sent: Sent, row: int, layout: Layout) -> Tensor:
    return Tensor(NONE, _NO_PARAMS, (), layout, 4, name=sent.name(row))


def import_graph(sent: Sent, leaf: Callable[[Sent, int, Layout], Tensor] = new_leaf) -> Imported:
    """A result that only this graph reads gets no `Root`: the plan is free to fuse it away."""
    table = sent.structure.tolist()
    made: dict[int, Tensor] = {}
    roots: dict[Tensor, Root] = {}

    def tensor(index: int) -> Tensor:
        """Views are made as they are needed, since a split also lists those of other devices' tensors."""
        if index not in made:
            row = table[index]
            layout = _layout(tuple(row[_LAYOUT]))
            if row[_ROOT] < 0:
                made[index] = leaf(sent, index, layout)
                roots[made[index]] = Root(index, True, -1)
            else:
                made[index] = view(index, layout)
        return made[index]

    def view(index: int, layout: Layout) -> Tensor:
        row = table[index]
        root = tensor(row[_ROOT])
        first = row[_SOURCES.start]
        is_through_first = (
            first >= 0 and table[first][_ROOT] == row[_ROOT] and table[first][_OFFSET] <= row[_OFFSET]
        )
        parent = tensor(first) if is_through_first and first < index else root
        if layout.count and row[_OFFSET] + layout.nbytes > root.layout.nbytes:
            raise GraphError(f"the view {sent.name(index)!r}, {layout}, reaches beyond {root!r}")
        params = _view_params(row[_OFFSET] - parent.view_offs)
        return Tensor(VIEW, params, (parent,), layout, 4, root, row[_OFFSET], name=sent.name(index))

    effects = []
    last_writes: dict[Tensor, int] = {}
    for index, row in enumerate(table):
        if not row[_RUNS]:
            continue
        try:
            like = _like(table, index)
        except GraphError as error:
            raise GraphError(f"the node {sent.name(index)!r}: {error}") from None
        sources = [None if each in (-1, index) else tensor(each) for each in row[_SOURCES]]
        while sources and sources[-1] is None:
            sources.pop()
        root = tensor(row[_ROOT]) if like.in_place else None
        node = Tensor(
            like.op, like.params, tuple(sources), like.layout, 4, root, row[_OFFSET], name=sent.name(index)
        )
        made[index] = node
        effects.append(node)
        last_writes |= {each.root: index for each in (node, *node.updated)}
    wanted = {index if row[_ROOT] < 0 else row[_ROOT] for index, row in enumerate(table) if row[_IS_WANTED]}
    results = {made[index]: Root(index, False, -1) for index in sorted(wanted) if table[index][_RUNS]}
    roots = {
        each: root._replace(written_at=last_writes.get(each, -1)) for each, root in (roots | results).items()
    }
    return Imported(
        Graph(list(results), effects), {each: root for each, root in roots.items() if each.layout.count}
    )


@lru_cache(maxsize=2**12)
def _view_params(offset: int) -> Params:
    return Params(VIEW.params, {"offset": offset})
