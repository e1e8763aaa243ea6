"""The tables of a check, and the merge command."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ..checking.faults import causes
from ..checking.results import FAULTS, STATUSES, Run, has_passed, merged, missing, read_runs
from .options import FormatOption
from .output import Format, Table, show

_MOST_REASONS = 12


def merge(
    results: Annotated[list[Path], typer.Argument(help="Files that `check --format json` wrote.")],
    format: FormatOption = Format.table,
) -> None:
    """The shards of a check as one result."""
    runs = merged(run for path in results for run in read_runs(path))
    show_runs(format, runs)
    raise typer.Exit(0 if runs and all(map(has_passed, runs)) else 1)


def show_runs(format: Format, runs: list[Run], *reports: str) -> None:
    tables = _by_op(runs), _reasons(runs), _differences(runs), _faults(runs)
    show(format, {"runs": runs}, *tables, *reports, *map(_verdict, runs))


def _having(runs: list[Run], *statuses: str) -> list[tuple[str, str, str, str]]:
    return [
        (run["device"], case["status"], f"{case['op']} {case['name']}", case["detail"])
        for run in runs
        for case in run["cases"]
        if case["status"] in statuses
    ]


def _by_op(runs: list[Run]) -> Table:
    rows = []
    for run in runs:
        counted = Counter((case["op"], case["status"]) for case in run["cases"])
        for name in sorted({name for name, _ in counted}):
            rows.append([run["device"], name, *(counted[name, status] for status in STATUSES)])
    return Table(("device", "op", *STATUSES), rows)


def _reasons(runs: list[Run]) -> Table:
    left_out = Counter(
        (device, status, why) for device, status, _, why in _having(runs, "refused", "skipped")
    )
    rows = [(device, f"{count} {status}", why) for (device, status, why), count in left_out.most_common()]
    if len(rows) > _MOST_REASONS:
        rows[_MOST_REASONS:] = [
            ("", "", f"and {len(rows) - _MOST_REASONS} more reasons; --format json has all")
        ]
    return Table(("device", "not run", "why"), rows)


def _differences(runs: list[Run]) -> Table:
    rows = [(device, case, why) for device, _, case, why in _having(runs, "differs")]
    return Table(("device", "differs", "why"), rows)


def _faults(runs: list[Run]) -> Table:
    return Table(("device", "fault", "op", "cases", "for example", "what happened"), causes(runs))


def _verdict(run: Run) -> str:
    words = [", ".join(f"{run[status]} {status}" for status in STATUSES)]
    if not any(run[status] for status in ("passed", "differs", *FAULTS)):
        words.append("no case ran")
    if missing(run):
        words.append(f"{missing(run)} of the {run['total']} cases are in other shards")
    return f"{run['device']} ({run['description']}): {'; '.join(words)}"
