"""Graphs, as the command line names them: `file.py:function`, `file.gguf[:NUMBER]` or `file.pt2`."""

import json
import re
import runpy
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from ..checking.cases import Case, from_record
from ..checking.recall import identity
from ..core.descriptors import require
from ..core.errors import GraphError, unknown
from ..core.files import read_text
from ..core.graph import Graph, as_tensors, joined
from ..interop.gguf_files import load_gguf
from ..interop.graph_files import VERSION_KEY, graph_in
from ..interop.pytorch import load_program
from ..interop.records import to_record

_GRAPH = re.compile(r"(.*\.py)(?::([^:]*))?|(.*\.(?:gguf|pt2))(?::([0-9]{1,9}))?", re.IGNORECASE | re.DOTALL)
GRAPH_HELP = "file.py:function, file.gguf[:NUMBER] or file.pt2."


def is_graph(text: str) -> bool:
    return bool(_GRAPH.fullmatch(text))


def file_of(text: str) -> Path:
    found = _GRAPH.fullmatch(text)
    return Path(found[1] or found[3] if found else text)


def read_graph(text: str, with_data: bool = False) -> Graph:
    """A llama.cpp model is loaded and run only if its graphs are wanted `with_data`."""
    if not (found := _GRAPH.fullmatch(text)):
        raise GraphError(
            "GRAPH must be file.py:function, file.gguf or file.pt2; `check --against` compares cases"
        )
    script, function, path, number = found.groups()
    if script:
        require(function, f"name the function that builds the graph: {script}:FUNCTION")
        return _from_python(script, function)
    if path.lower().endswith(".pt2"):
        require(not number, f"{path} has one graph, which takes no number")
        return load_program(Path(path))
    file = load_gguf(path)
    if VERSION_KEY in file.metadata:
        return graph_in(file, path, int(number) if number else None)
    from ..plugin.models import record_model  # slow to load

    graphs = record_model(Path(path), "tokenizer.ggml.tokens" in file.metadata, with_data)
    require(
        not number or 1 <= int(number) <= len(graphs),
        f"{path}: its graphs are numbered 1 to {len(graphs)}, so there is no graph {number}",
    )
    return graphs[int(number) - 1] if number else joined(graphs)


def _from_python(file: str, name: str) -> Graph:
    require(Path(file).is_file(), f"there is no file {file}")
    sys.path.insert(0, str(Path(file).parent))  # as when Python runs it, so that it finds its neighbours
    try:
        defined = runpy.run_path(file)
        functions = [key for key, value in defined.items() if callable(value) and not key.startswith("_")]
        require(name in functions, unknown(f"function in {file}:", name, functions))
        made = defined[name]()
        return made if isinstance(made, Graph) else Graph(as_tensors(made, f"what {name}() returns"))
    except Exception as error:  # the user's own code
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        cause = error if isinstance(error, GraphError) else f"{type(error).__name__}: {error}"
        raise GraphError(f"{file}:{lines[-1]}: {cause}" if lines else str(cause)) from error


def cases_of(graph: Graph) -> list[Case]:
    return [Case.of(node) for node in graph.nodes if node.computes]


def distinct(cases: Iterable[Case]) -> list[Case]:
    """Each node once, without its data."""
    records = [to_record(case.node, data=False) | {"name": case.name} for case in cases if case.node]
    return [from_record(record) for record in {identity(each): each for each in records}.values()]


def cases_text(path: Path) -> str:
    """A file of cases, or a graph's distinct nodes as such a file would have them."""
    if not is_graph(str(path)) or path.suffix == ".py":
        return read_text(path)
    cases = distinct(cases_of(read_graph(str(path))))
    return "\n".join(json.dumps({"name": case.name, **(case.record or {})}) for case in cases)
