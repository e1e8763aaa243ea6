"""Graphs in a GGUF file: the weights as its tensors, and the nodes as JSON in its metadata.

A node is a case's record whose sources are the positions of earlier nodes. Loading builds each through its
descriptor, so a file can hold nothing that a builder would refuse.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.descriptors import require
from ..core.errors import GgufError, GraphError
from ..core.graph import Graph, joined
from ..core.tensor import Tensor
from ..core.types import TYPES
from ..ops.leaves import new_tensor, set_name
from .gguf_files import GgufFile, load_gguf
from .gguf_writing import save_gguf
from .records import Record, build_on, check_form, layout_of, layout_record, to_record

VERSION = 1
VERSION_KEY = "ggmlops.graph.version"
_NODES_KEY = "ggmlops.graph.nodes"
_GRAPHS_KEY = "ggmlops.graph.graphs"
MOST_NODES = 2**20
_LONGEST_NODE = 2**12  # characters
_LONGEST_NAME = 63  # bytes of a tensor's name in ggml


def save_graph(path: str | os.PathLike[str], graph: Graph, weights: bool = True) -> None:
    """Write one GGUF file. Without `weights`, each tensor with data is saved as an input of its name."""
    require(isinstance(graph, Graph), f"save_graph: needs a gg.Graph, got a {type(graph).__name__}")
    save_graphs(path, [graph], weights)


def save_graphs(path: str | os.PathLike[str], graphs: Sequence[Graph], weights: bool = True) -> None:
    positions = {node: k for k, node in enumerate(dict.fromkeys(each for x in graphs for each in x.nodes))}
    require(len(positions) <= MOST_NODES, f"a file may have {MOST_NODES:,} nodes, not {len(positions):,}")
    names = stored_names(list(positions)) if weights else {}
    lines = []
    for node in positions:
        record: Record
        if node.parents or node.computes:
            sources = [positions[each] if each and each is not node else None for each in node.src]
            record = to_record(node, data=False) | {"src": sources}
        else:
            record = {"op": "NONE", **layout_record(node.layout)}
        if node in names:
            record["data"] = names[node]
        lines.append(json.dumps(record | {"rank": node.rank, "name": node.name}, separators=(",", ":")))
        require(len(lines[-1]) <= _LONGEST_NODE, f"the name of {node!r:.80} is too long to save")
    ends = [
        json.dumps(
            {"outputs": [positions[x] for x in each.outputs], "effects": [positions[x] for x in each.effects]}
        )
        for each in graphs
    ]
    nodes = {_NODES_KEY: lines} if lines else {}  # GGUF's writer has no empty arrays
    tensors = {name: _memory_of(node) for node, name in names.items()}
    save_gguf(
        path, tensors, {"general.architecture": "ggmlops", VERSION_KEY: VERSION, **nodes, _GRAPHS_KEY: ends}
    )


def stored_names(nodes: Sequence[Tensor]) -> dict[Tensor, str]:
    """In a file, of the tensors with data. A long name keeps its end, which tells the more."""
    named: dict[str, Tensor] = {}
    for position, node in enumerate(nodes):
        if node.store:
            whole = (node.name or "").replace("\0", " ").encode(errors="replace")
            name = whole.decode()
            if not name or name in named or "#" in name or len(whole) > _LONGEST_NAME:
                name = f"{whole[8 - _LONGEST_NAME :].decode(errors='ignore')}#{position}"
            named[name] = node
    return {node: name for name, node in named.items()}


def _memory_of(leaf: Tensor) -> Tensor:
    """A program's leaf may have strides. Its memory is then saved, gaps and all, as one row."""
    if leaf.layout.is_contiguous:
        return leaf
    info = TYPES[leaf.type]
    return replace(new_tensor(leaf.type, [leaf.layout.nbytes // info.size * info.block]), store=leaf.store)


def load_graph(path: str | os.PathLike[str], number: int | None = None) -> Graph:
    """The graph in a file, with its weights mapped. No code from the file runs.

    A recording has several graphs. They come as one, in which they follow each other, unless `number` picks
    one, counted from 1.
    """
    return graph_in(load_gguf(path), os.fspath(path), number)


def graph_in(file: GgufFile, path: str, number: int | None = None) -> Graph:
    try:
        graphs = _graphs(file)
        if number is not None and not (isinstance(number, int) and 1 <= number <= len(graphs)):
            raise ValueError(f"its graphs are numbered 1 to {len(graphs)}, so there is no graph {number!r}")
    except GgufError:
        raise
    except (ValueError, RecursionError) as error:
        raise GgufError(f"{path}: {error}") from None
    return graphs[number - 1] if number else graphs[0] if len(graphs) == 1 else joined(graphs)


def _graphs(file: GgufFile) -> list[Graph]:
    if (version := file.metadata.get(VERSION_KEY)) is None:
        raise ValueError("it holds no graph; gg.load_gguf reads its tensors")
    if version != VERSION:
        raise ValueError(f"its graph is of version {version!r:.20}, and this ggmlops reads {VERSION}")
    nodes: list[Tensor] = []
    for position, line in enumerate(_lines(file, _NODES_KEY)):
        try:
            require(len(line) <= _LONGEST_NODE, f"it has more than {_LONGEST_NODE:,} characters")
            nodes.append(_node(json.loads(line), nodes, file.tensors))
        except ValueError as error:
            raise ValueError(f"node {position} is damaged: {error}") from None
    ends = [json.loads(line) for line in _lines(file, _GRAPHS_KEY)]
    require(ends and all(isinstance(each, dict) for each in ends), "its list of graphs is damaged")
    return [Graph(*(_picked(each.get(key), nodes) for key in ("outputs", "effects"))) for each in ends]


def _lines(file: GgufFile, key: str) -> Sequence[str]:
    lines = file.metadata.get(key, [])
    require(isinstance(lines, Sequence) and not isinstance(lines, str), f"{key} must be an array")
    require(len(lines) <= MOST_NODES, f"{key} has {len(lines):,} items, and the limit is {MOST_NODES:,}")
    require(all(isinstance(each, str) for each in lines), f"{key} must hold strings")
    return list(lines)


def _picked(positions: Any, nodes: Sequence[Tensor], may_lack: bool = False) -> list[Any]:
    require(isinstance(positions, list), "a list of nodes is missing")
    for each in positions:
        if not ((type(each) is int and 0 <= each < len(nodes)) or (may_lack and each is None)):
            raise GraphError(f"{each!r:.20} is the position of no earlier node")
    return [None if each is None else nodes[each] for each in positions]


def _node(record: Record, nodes: Sequence[Tensor], tensors: Mapping[str, Tensor]) -> Tensor:
    check_form(record | {"src": []} if isinstance(record, dict) else record)
    rank: Any = record.get("rank")
    require(
        type(rank) is int and 0 <= rank <= 4 and set(record["ne"][rank:]) <= {1}, '"rank" does not fit "ne"'
    )
    if record["op"] != "NONE":
        node = build_on(record, _picked(record.get("src"), nodes, may_lack=True))
    else:
        node = replace(new_tensor(record["type"], record["ne"]), layout=layout_of(record))
        if (name := record.get("data")) is not None:
            require(name in tensors, f"the file has no tensor {name!r:.80}")
            held = tensors[name].layout
            require((held.type, held.nbytes) == (node.type, node.layout.nbytes), f"its data is {held}")
            node = replace(node, store=tensors[name].store)
    return set_name(replace(node, rank=rank), record.get("name"))
