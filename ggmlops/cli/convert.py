"""The convert command."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import size_text
from ..core.files import write_text
from ..interop.c_source import c_source
from ..interop.ggml_forms import for_ggml
from ..interop.graph_files import save_graph, stored_names
from ..interop.weight_types import wanted_types, weight_type, with_weights_as
from .graphs import GRAPH_HELP, file_of, read_graph
from .options import FormatOption, require_own_files
from .output import Format, Table, show


def convert(
    graph: Annotated[str, typer.Argument(metavar="GRAPH", help=GRAPH_HELP)],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE.gguf", help="For the graph and its weights.")
    ],
    type: Annotated[
        str | None, typer.Option("--type", metavar="TYPE", help="For the weights of products.")
    ] = None,
    c: Annotated[
        Path | None, typer.Option("--c", metavar="FILE.c", help="For a program on real ggml.")
    ] = None,
    format: FormatOption = Format.table,
) -> None:
    """Save a graph as GGUF, and write C that runs it with real ggml."""
    require_own_files([file_of(graph)], [out, c])
    wanted = weight_type(type) if type else None
    made = read_graph(graph, with_data=True)
    types = wanted_types(made, wanted) if wanted else {}
    wider = [{"name": x.name, "ne": x.ne, "type": each} for x, each in types.items() if each != wanted]
    made = with_weights_as(made, types)
    if c:  # which may refuse the graph, so before anything is written
        made = for_ggml(made)
        source = c_source(made, stored_names(made.nodes))
    save_graph(out, made)
    lines = (
        [f"{len(wider)} of {len(types)} weights cannot be {wanted}, and took a wider type"] if wider else []
    )
    lines.append(
        f"wrote {out}: {sum(x.computes for x in made.nodes):,} nodes, {size_text(out.stat().st_size)}"
    )
    if c:
        write_text(c, source)
        lines.append(f"wrote {c}; its first lines say how to compile and run it")
    table = Table(
        ("weight", "ne", "type"), [(x["name"], "x".join(map(str, x["ne"] or ())), x["type"]) for x in wider]
    )
    show(format, {"gguf": str(out), "c": c and str(c), "wider": wider}, table, *lines)
