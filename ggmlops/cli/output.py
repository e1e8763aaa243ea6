"""Results to standard output in each format, and progress to standard error."""

import csv
import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

import typer

from ..checking.results import SCHEMA
from .terminal import table_lines

_Item = TypeVar("_Item")


class Format(StrEnum):
    table = "table"
    json = "json"
    md = "md"
    csv = "csv"


class PageFormat(StrEnum):
    """For a command that also makes a page."""

    table = "table"
    json = "json"
    md = "md"
    csv = "csv"
    html = "html"


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def show(format: Format, data: dict[str, Any], *parts: Table | str) -> None:
    """Print `data` as JSON, or else the tables and lines. CSV is the first table alone."""
    if format == Format.json:
        print(as_json(data))
    elif format == Format.csv:
        table = next(part for part in parts if isinstance(part, Table))
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([_spreadsheet_text(cell) for cell in row] for row in (table.columns, *table.rows))
    elif shown := [part for part in parts if (part.rows if isinstance(part, Table) else part)]:
        if format == Format.md:
            print("\n\n".join(markdown(part) if isinstance(part, Table) else escaped(part) for part in shown))
        else:
            _to_terminal(shown)


def as_json(data: dict[str, Any]) -> str:
    return json.dumps({"schema": SCHEMA, **data}, allow_nan=False)


def markdown(table: Table) -> str:
    head, *rows = ("| " + " | ".join(map(escaped, row)) + " |" for row in (table.columns, *table.rows))
    return "\n".join([head, "|" + "---|" * len(table.columns), *rows])


def printable(cell: object) -> str:
    """Names come from users' files: a control character must not reach a terminal or break a row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", str(cell))


def escaped(cell: object) -> str:
    return re.sub(r"[\\|<&`*~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(cell))


def _spreadsheet_text(cell: object) -> object:
    text = printable(cell)
    return f"'{text}" if isinstance(cell, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text


def _to_terminal(parts: Sequence[Table | str]) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None  # a pipe gets whole lines
    for part in parts:
        if isinstance(part, str):
            print(printable(part))
        else:
            rows = [[printable(cell) for cell in row] for row in (part.columns, *part.rows)]
            typer.echo("\n".join(table_lines(rows, width)))  # which makes colours work on Windows too


def progress(items: Sequence[_Item], label: str) -> Iterable[_Item]:
    if not sys.stderr.isatty():
        return items
    from rich.console import Console  # here, since most commands have no use for it and it is slow to load
    from rich.progress import track

    # No refresh thread: it would take time from whatever is being measured.
    return track(items, label, console=Console(stderr=True), transient=True, auto_refresh=False)
