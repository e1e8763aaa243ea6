"""The explain command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..checking.cases import read_cases
from ..discovery import DEFAULT_DEVICE, DeviceChoice, targets
from ..graph import in_order
from ..planning.placement import place
from ..planning.plan import schedule
from ..planning.report import COLUMNS, rows, summary, totals
from .nodes import graph_from_python, is_python_graph
from .options import Devices, RewriteOption
from .output import Format, Table, show
from .page import cases_page, graph_page


class ExplainFormat(StrEnum):
    table = "table"
    json = "json"
    md = "md"
    csv = "csv"
    html = "html"


def explain(
    graph: Annotated[str, typer.Argument(metavar="GRAPH", help="file.py:function, or a file of cases.")],
    device: Devices = None,
    rewrite: RewriteOption = False,
    format: Annotated[ExplainFormat, typer.Option(help="html draws the graph.")] = ExplainFormat.table,
) -> None:
    """Where would each node run? Devices go by priority. Exit status 1 means that some node falls back."""
    explain_some = _explain_graph if is_python_graph(graph) else _explain_cases
    raise typer.Exit(0 if explain_some(graph, device or DEFAULT_DEVICE, rewrite, format) else 1)


def _explain_graph(graph: str, choice: DeviceChoice, rewrite: bool, format: str) -> bool:
    outputs = graph_from_python(graph)  # first, since its file may register ops and backends
    devices = targets(choice)
    planned = schedule(outputs, devices, rewrite=rewrite)
    if format == ExplainFormat.html:
        print(graph_page(f"{graph} on {devices[0].name}", planned))
    else:
        data = summary(planned)
        show(Format(format), {"device": devices[0].name, **data}, Table(COLUMNS, rows(data)), *totals(data))
    return not planned.placement.refusals


def _explain_cases(file: str, choice: DeviceChoice, rewrite: bool, format: str) -> bool:
    nodes, devices = [], targets(choice)
    for case in read_cases(Path(file)):
        device, reason = None, case.problem
        if case.node:
            placement = place(in_order([case.node]), devices, rewrite)
            device, reason = placement.devices[case.node].name, placement.reason(case.node)
        nodes.append({"op": case.op, "name": case.name, "device": device, "reason": reason})
    first = sum(node["device"] == devices[0].name for node in nodes)
    unanswered = sum(node["device"] is None for node in nodes)
    table = Table(
        ("op", "case", "device", "reason"), [[each or "" for each in node.values()] for node in nodes]
    )
    line = (
        f"{first} run on {devices[0].name}, {len(nodes) - first - unanswered} fall back, {unanswered} unknown"
    )
    if format == ExplainFormat.html:
        print(cases_page(f"{file} on {devices[0].name}", [each.name for each in devices], nodes, line))
    else:
        show(Format(format), {"device": devices[0].name, "nodes": nodes}, table, line)
    return 0 < first == len(nodes)
