"""The explain command."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ..checking.cases import Case, read_cases
from ..checking.matrix import WORKING, labels_of
from ..checking.recall import UNSEEN, Claims, Recall
from ..checking.upstream_tables import read_columns
from ..core.descriptors import require
from ..core.graph import Graph, in_order
from ..planning.placement import place
from ..planning.plan import schedule
from ..planning.report import COLUMNS, FALLBACK_COLUMNS, fallback_rows, rows, summary, totals
from ..runtime.discovery import DEFAULT_DEVICE, DeviceChoice, targets
from .graph_page import cases_page, graph_page, table_page
from .graphs import cases_of, distinct, file_of, is_graph, read_graph
from .options import RewriteOption, require_own_files, write_chosen
from .output import Format, PageFormat, Table, show

_RESULT_ENDINGS = (".json", ".json.gz", ".csv", ".csv.gz")


def explain(
    graph: Annotated[
        str, typer.Argument(metavar="GRAPH", help="file.py:function, file.gguf[:NUMBER], or a file of cases.")
    ],
    device: Annotated[
        list[str] | None,
        typer.Option(
            "--device",
            "-d",
            metavar="BACKEND[:WHICH]",
            help="Or a saved result, FILE.json, or ggml's FILE.csv. Repeat it for several.",
        ),
    ] = None,
    rewrite: RewriteOption = False,
    save_cases: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each distinct node, without its data, for `check`."),
    ] = None,
    format: Annotated[
        PageFormat, typer.Option(case_sensitive=False, help="html draws the graph.")
    ] = PageFormat.table,
) -> None:
    """Where would each node run? Devices go by priority. Exit status 1 means that some node falls back."""
    results = [Path(name) for name in device or () if name.lower().endswith(_RESULT_ENDINGS)]
    require(len(results) in (0, len(device or ())), "--device takes devices or saved results, but not both")
    require(not (results and rewrite), "--rewrite needs a gate, and a saved result has none")
    require_own_files([file_of(graph), *results], [save_cases])
    # The graph comes before the devices, since its file may register ops and backends.
    whole = read_graph(graph) if is_graph(graph) else None
    cases = read_cases(Path(graph)) if whole is None else cases_of(whole) if results or save_cases else []
    write_chosen(save_cases, distinct(cases) if save_cases else ())
    if results:
        runs_there = _explain_by_results(graph, cases, results, format)
    elif whole is None:
        runs_there = _explain_cases(graph, cases, device or DEFAULT_DEVICE, rewrite, format)
    else:
        runs_there = _explain_graph(graph, whole, device or DEFAULT_DEVICE, rewrite, format)
    raise typer.Exit(0 if runs_there else 1)


def _explain_graph(graph: str, whole: Graph, choice: DeviceChoice, rewrite: bool, format: str) -> bool:
    devices = targets(choice)
    planned = schedule(whole.outputs, devices, whole.effects, rewrite=rewrite)
    if format == PageFormat.html:
        print(graph_page(f"{graph} on {devices[0].name}", planned))
    else:
        data = summary(planned)
        tables = Table(COLUMNS, rows(data)), Table(FALLBACK_COLUMNS, fallback_rows(data))
        show(Format(format), {"device": devices[0].name, **data}, *tables, *totals(data))
    return not planned.placement.refusals


def _explain_cases(file: str, cases: list[Case], choice: DeviceChoice, rewrite: bool, format: str) -> bool:
    nodes = []
    devices = targets(choice)
    for case in cases:
        device = None
        reason = case.problem
        if case.node:
            placement = place(in_order([case.node]), devices, rewrite)
            device = placement.devices[case.node].name
            reason = placement.reason(case.node)
        nodes.append({"op": case.op, "name": case.name, "device": device, "reason": reason})
    first = sum(node["device"] == devices[0].name for node in nodes)
    unanswered = sum(node["device"] is None for node in nodes)
    table = Table(
        ("op", "case", "device", "reason"), [[each or "" for each in node.values()] for node in nodes]
    )
    line = (
        f"{first} run on {devices[0].name}, {len(nodes) - first - unanswered} fall back, {unanswered} unknown"
    )
    if format == PageFormat.html:
        print(cases_page(f"{file} on {devices[0].name}", [each.name for each in devices], nodes, line))
    else:
        show(Format(format), {"device": devices[0].name, "nodes": nodes}, table, line)
    return 0 < first == len(nodes)


def _explain_by_results(graph: str, cases: list[Case], files: Sequence[Path], format: str) -> bool:
    columns = read_columns(files)
    nodes, lines = [], []
    computing = [case for case in cases if case.node is None or case.node.computes]
    for label, column in zip(labels_of(columns), columns, strict=True):
        recall = Claims(column) if column.kind == "upstream" else Recall(column)
        counted = Counter[str]()
        for case in computing:
            status, reason = recall.answer(case.node) if case.node else (UNSEEN, case.problem)
            nodes.append(
                {"op": case.op, "name": case.name, "device": label, "status": status, "reason": reason}
            )
            counted[status] += 1
        lines.append(f"{label}: {', '.join(f'{n} {status}' for status, n in counted.items()) or 'no nodes'}")
    table = Table(("op", "case", "device", "status", "reason"), [list(node.values()) for node in nodes])
    results = ", ".join(map(str, files))
    if format == PageFormat.html:
        print(table_page(f"{graph} by {results}", table, lines))
    else:
        show(Format(format), {"device": results, "nodes": nodes}, table, *lines)
    return bool(nodes) and all(node["status"] in WORKING for node in nodes)
