"""The matrix command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ..checking.baseline import Loss, baseline_of, losses, read_baseline, write_baseline
from ..checking.matrix import Column, columns_of, labels_of, ops_of
from ..checking.results import FAULTS, parsed, runs_in
from ..checking.upstream_tables import read_table
from ..core.files import read_text
from .matrix_page import matrix_page
from .options import require_own_files
from .output import Format, PageFormat, Table, show


def matrix(
    results: Annotated[
        list[Path], typer.Argument(help="What `check` wrote as JSON, or llama.cpp's docs/ops/*.csv.")
    ],
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Name what is worse than in this baseline or result.")
    ] = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="A case or device with no result is no loss.")
    ] = False,
    save_baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write these results as a baseline.")
    ] = None,
    format: Annotated[
        PageFormat, typer.Option(case_sensitive=False, help="html is one page with every case.")
    ] = PageFormat.table,
) -> None:
    """One table from many machines' results. Exit status 1 means a loss, or with no baseline, a fault."""
    require_own_files(results, [save_baseline])
    columns = _read(results)
    lost = losses(read_baseline(baseline), columns, partial) if baseline else []
    notes = [_note(label, column) for label, column in zip(labels_of(columns), columns, strict=True)]
    if baseline and not lost:
        notes.append(f"nothing is worse than in {baseline.name}")
    lost_table = Table(("device", "op", "since the baseline", "cases", "for example"), lost)
    if format == PageFormat.html:
        print(matrix_page(columns, lost_table, notes))
    else:
        data = _as_json(columns, lost) if format == PageFormat.json else {}
        show(Format(format), data, _table(columns), lost_table, *notes)
    if save_baseline:
        write_baseline(save_baseline, baseline_of(columns))
    has_fault = any(trial.status in FAULTS for column in columns for trial in column.trials)
    raise typer.Exit(1 if (lost if baseline else has_fault) or not ops_of(columns) else 0)


def _read(paths: Sequence[Path]) -> list[Column]:
    runs, upstream = [], []
    for path in dict.fromkeys(paths):
        text = read_text(path)
        if text.lstrip().startswith("{"):
            runs += runs_in(path, parsed(path, text))
        else:
            upstream += read_table(path, text)
    return columns_of(runs) + upstream


def _note(label: str, column: Column) -> str:
    words = [column.description, f"{len(column.trials):,} cases"]
    if column.missing:
        words.append(f"{column.missing:,} more are in other shards")
    if any(trial.status == "claimed" for trial in column.trials):
        words.append("its gate's answers, not tested")
    return f"{label}: {'; '.join(words)}"


def _table(columns: Sequence[Column]) -> Table:
    rows = [[op, *(str(column.cells.get(op, "")) for column in columns)] for op in ops_of(columns)]
    return Table(("op", *labels_of(columns)), rows)


def _as_json(columns: Sequence[Column], lost: Sequence[Loss]) -> dict[str, Any]:
    def described(label: str, column: Column) -> dict[str, Any]:
        cells = {
            op: {"level": cell.level, "words": cell.words, "counts": dict(cell.counts)}
            for op, cell in column.cells.items()
        }
        head = {"label": label, "device": column.device, "kind": column.kind}
        return head | {"description": column.description, "missing": column.missing, "cells": cells}

    described_columns = list(map(described, labels_of(columns), columns))
    return {"ops": ops_of(columns), "columns": described_columns, "losses": [each._asdict() for each in lost]}
