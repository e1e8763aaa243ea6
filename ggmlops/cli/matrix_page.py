"""The matrix as one HTML page. The table is static; a script filters it, and lists a cell's cases."""

import json
import shlex
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from ..checking.matrix import RANKED, Cell, Column, labels_of, ops_of
from .markup import asset, document, table, tag
from .output import Table


class _Cases:
    """Every cell's cases, as numbers of texts: the columns mostly repeat each other's."""

    def __init__(self) -> None:
        self._texts: dict[str, int] = {}
        self._cells: list[list[list[int]]] = []

    def add(self, cell: Cell) -> int:
        rows = [
            (each.status, each.name, each.detail, each.program, each.case and shlex.quote(each.case))
            for each in sorted(cell.trials, key=lambda trial: RANKED.index(trial.status))
        ]
        self._cells.append([[self._texts.setdefault(text, len(self._texts)) for text in row] for row in rows])
        return len(self._cells) - 1

    def script(self) -> Element:
        data = json.dumps({"texts": list(self._texts), "cells": self._cells}, separators=(",", ":"))
        return tag("script", "", data.replace("<", "\\u003c"), type="application/json", id="cases")


def matrix_page(columns: Sequence[Column], changes: Table, notes: Sequence[str]) -> str:
    cases = _Cases()
    labels = labels_of(columns)

    def shown(cell: Cell | None, title: str) -> Element:
        if cell is None:
            return tag("td")
        words = tag("b", "", cell.level), tag("small", "", cell.words)
        return tag("td", cell.level, tag("button", "", *words, data_cell=cases.add(cell), title=title))

    head = [
        tag("th", column.kind, label, title=column.description)
        for label, column in zip(labels, columns, strict=True)
    ]
    rows = [
        tag(
            "tr",
            "",
            tag("th", "", op),
            *(
                shown(each.cells.get(op), f"{op} on {label}")
                for label, each in zip(labels, columns, strict=True)
            ),
        )
        for op in ops_of(columns)
    ]
    grid = tag(
        "table",
        "",
        tag("thead", "", tag("tr", "", tag("th", "", "op"), *head)),
        tag("tbody", "", *rows),
        id="matrix",
    )
    since = [
        tag("h2", "", "Since the baseline"),
        table(changes.columns, [list(map(str, row)) for row in changes.rows]),
    ]
    close = tag("form", "", tag("button", "", "Close"), method="dialog")
    return document(
        "Ops by device",
        "matrix_page.css",
        *(tag("p", "note", note) for note in notes),
        *(since if changes.rows else ()),
        tag(
            "label", "", "Filter by op ", tag("input", type="search", id="filter"), tag("output", id="count")
        ),
        grid,
        tag("dialog", "", close, tag("h2"), tag("ol"), tag("button", "", "Show more", id="more")),
        cases.script(),
        tag("script", "", asset("matrix_page.js")),
    )
