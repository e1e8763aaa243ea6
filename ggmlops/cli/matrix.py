"""The matrix command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ..checking.baseline import Change, baseline_of, gains, losses, read_baseline, updated, write_baseline
from ..checking.matrix import Column, labels_of, ops_of
from ..checking.results import FAULTS
from ..checking.upstream_tables import read_columns
from .matrix_page import matrix_page
from .options import require_own_files
from .output import Format, PageFormat, Table, show


def matrix(
    results: Annotated[
        list[Path], typer.Argument(help="What `check` wrote as JSON, or llama.cpp's docs/ops/*.csv.")
    ],
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Name what has changed since this baseline, result or CSV."),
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
    columns = read_columns(results)
    before = read_baseline(baseline) if baseline else {}
    lost = losses(before, columns, partial) if baseline else []
    gained = gains(before, columns)
    notes = [_note(label, column) for label, column in zip(labels_of(columns), columns, strict=True)]
    if baseline and not lost:
        notes.append(f"nothing is worse than in {baseline.name}")
    changes = Table(("device", "op", "since the baseline", "cases", "for example"), [*lost, *gained])
    if format == PageFormat.html:
        print(matrix_page(columns, changes, notes))
    else:
        data = _as_json(columns, lost, gained) if format == PageFormat.json else {}
        show(Format(format), data, _table(columns), changes, *notes)
    if save_baseline:
        write_baseline(save_baseline, updated(before if partial else {}, baseline_of(columns)))
    has_fault = any(trial.status in FAULTS for column in columns for trial in column.trials)
    raise typer.Exit(1 if (lost if baseline else has_fault) or not ops_of(columns) else 0)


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


def _as_json(columns: Sequence[Column], lost: Sequence[Change], gained: Sequence[Change]) -> dict[str, Any]:
    def described(label: str, column: Column) -> dict[str, Any]:
        cells = {
            op: {"level": cell.level, "words": cell.words, "counts": dict(cell.counts)}
            for op, cell in column.cells.items()
        }
        head = {"label": label, "device": column.device, "kind": column.kind}
        return head | {"description": column.description, "missing": column.missing, "cells": cells}

    described_columns = list(map(described, labels_of(columns), columns))
    changes = {"losses": [each._asdict() for each in lost], "gains": [each._asdict() for each in gained]}
    return {"ops": ops_of(columns), "columns": described_columns, **changes}
