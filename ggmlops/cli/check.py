"""The check command."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..checking.cases import Case, CaseFileError, samples, to_record, write_cases
from ..checking.check import CheckRun, Outcome, check_case
from ..checking.ops_format import omissions
from ..checking.shrink import Shrinker
from ..discovery import DEFAULT_DEVICE, open_device
from ..upstream import RealGgml, numbering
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
    shrink: Annotated[bool, typer.Option(help="Find a small case for each fault.")] = True,
    save_cases: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the cases: ggml's lines if FILE ends in .txt.")
    ] = None,
    save_faults: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Likewise, the smallest case of each fault.")
    ] = None,
    format: FormatOption = Format.table,
) -> None:
    """Is the device right, and does its gate tell the truth? Fallback is off."""
    chosen, other = select_cases(cases, op, samples), open_device(against) if against else None
    devices, runs = [open_device(name) for name in device or [DEFAULT_DEVICE]], []
    _require_own_files([cases, save_cases, save_faults])
    _save(save_cases, chosen)
    for opened in devices:
        run_one = partial(check_case, device=opened, against=other, seed=seed, large=large)
        shrinker, outcomes = Shrinker(run_one), []
        for outcome in map(run_one, progress(chosen, opened.name)):
            outcomes.append(
                replace(outcome, shrunk=shrinker.shrink(outcome)) if shrink and outcome.is_fault else outcome
            )
        runs.append(CheckRun(opened, other, seed, outcomes))
    data = {"runs": [run.to_json() for run in runs]} if format == Format.json else {}
    reports = [line for run in runs for line in _reports(run)]
    show(
        format,
        data,
        _by_op(runs),
        _reasons(runs),
        _differences(runs),
        _faults(runs),
        *reports,
        *map(_verdict, runs),
    )
    faults = [each.shrunk or each for run in runs for each in run.outcomes if each.is_fault]
    _save(save_faults, {id(each): each.case for each in faults}.values())
    raise typer.Exit(0 if all(run.ok for run in runs) else 1)


def _require_own_files(paths: list[Path | None]) -> None:
    """Before the run, since afterwards its time would be lost."""
    _, *outputs = paths
    for path in filter(None, outputs):
        if sum(path.resolve() == each.resolve() for each in paths if each) > 1:
            raise CaseFileError(f"cannot write {path}: another option names the same file")
        if path.is_dir() or not path.parent.is_dir():
            raise CaseFileError(f"cannot write {path}: name a file in a folder that exists")


def _save(path: Path | None, cases: Iterable[Case]) -> None:
    for reason, count in write_cases(path, cases).items() if path else ():
        print(f"ggmlops: {count} left out of {path}: {reason!r:.200}", file=sys.stderr)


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


def _differences(runs: list[CheckRun]) -> Table:
    rows = [
        (run.device.name, f"{outcome.case.op} {outcome.case.name}", outcome.detail)
        for run in runs
        for outcome in run.outcomes
        if outcome.status == "differs"
    ]
    return Table(("device", "differs", "why"), rows)


def _reports(run: CheckRun) -> Iterator[str]:
    """Each small case once, in the lines that a bug report needs."""
    found: dict[int, list[Outcome]] = {}
    for outcome in run.outcomes:
        if outcome.shrunk:
            found.setdefault(id(outcome.shrunk), []).append(outcome.shrunk)
    for small, *more in found.values():
        node = small.case.node
        assert node is not None
        shared = f" (shrunk from {len(more) + 1} cases)" if more else ""
        yield f"{small.case.op} {small.case.name} {small.status}{shared}: {small.detail}"
        yield f"  case: {json.dumps(to_record(node))}"
        if isinstance(run.device.backend, RealGgml) and (line := small.ggml_line):
            lacks = f" (without {' and '.join(omissions(node))})" if omissions(node) else ""
            yield f"  test-backend-ops --test-file, for ggml {numbering().version}{lacks}: {line}"


def _faults(runs: list[CheckRun]) -> Table:
    rows = [
        (run.device.name, outcome.status, f"{outcome.case.op} {outcome.case.name}", outcome.detail)
        for run in runs
        for outcome in run.outcomes
        if outcome.is_fault
    ]
    return Table(("device", "fault", "case", "what happened"), rows)


def _verdict(run: CheckRun) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in run.counts.items())
    ran_none = not any(run.counts[status] for status in ("passed", "failed", "crashed", "differs"))
    return f"{run.device.name} ({run.device.info.description}): {counts}{'; no case ran' if ran_none else ''}"
