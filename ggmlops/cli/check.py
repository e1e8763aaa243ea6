"""The check command."""

from collections import Counter
from typing import Annotated

import typer

from ..checking.cases import samples
from ..checking.check import CheckRun, check_case
from ..discovery import DEFAULT_DEVICE, open_device
from .options import Against, CasesFile, Devices, FormatOption, Ops, select_cases
from .output import Format, Table, progress, show

_MOST_REASONS = 12


def check(
    device: Devices = None,
    op: Ops = None,
    cases: CasesFile = None,
    against: Against = None,
    seed: Annotated[int, typer.Option(min=0, help="For the inputs.")] = 0,
    large: Annotated[
        bool, typer.Option("--large", help="Also run cases with tensors of 1 GiB or more.")
    ] = False,
    format: FormatOption = Format.table,
) -> None:
    """Is the device right, and does its gate tell the truth? Fallback is off."""
    chosen, other = select_cases(cases, op, samples), open_device(against) if against else None
    runs = []
    for opened in [open_device(name) for name in device or [DEFAULT_DEVICE]]:
        outcomes = [check_case(case, opened, other, seed, large) for case in progress(chosen, opened.name)]
        runs.append(CheckRun(opened, other, seed, outcomes))
    data = {"runs": [run.to_json() for run in runs]} if format == Format.json else {}
    show(format, data, _by_op(runs), _reasons(runs), _faults(runs), *map(_verdict, runs))
    raise typer.Exit(0 if all(run.ok for run in runs) else 1)


def _by_op(runs: list[CheckRun]) -> Table:
    statuses, rows = list(runs[0].counts), []
    for run in runs:
        counted = Counter((outcome.case.op, outcome.status) for outcome in run.outcomes)
        for name in sorted({name for name, _ in counted}):
            rows.append([run.device.name, name, *(counted[name, status] for status in statuses)])  # type: ignore[index]
    return Table(("device", "op", *statuses), rows)


def _reasons(runs: list[CheckRun]) -> Table:
    left_out = Counter(
        (run.device.name, outcome.status, outcome.detail)
        for run in runs
        for outcome in run.outcomes
        if outcome.status in ("refused", "skipped")
    )
    rows = [(device, f"{count} {status}", why) for (device, status, why), count in left_out.most_common()]
    if len(rows) > _MOST_REASONS:
        rows[_MOST_REASONS:] = [
            ("", "", f"and {len(rows) - _MOST_REASONS} more reasons; --format json has all")
        ]
    return Table(("device", "not run", "why"), rows)


def _faults(runs: list[CheckRun]) -> Table:
    rows = [
        (run.device.name, outcome.status, f"{outcome.case.op} {outcome.case.name}", outcome.detail)
        for run in runs
        for outcome in run.outcomes
        if outcome.status in ("failed", "crashed")
    ]
    return Table(("device", "fault", "case", "what happened"), rows)


def _verdict(run: CheckRun) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in run.counts.items())
    ran_none = not any(run.counts[status] for status in ("passed", "failed", "crashed"))
    return f"{run.device.name} ({run.device.info.description}): {counts}{'; no case ran' if ran_none else ''}"
