"""What worked once, and whether it still does."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..core.files import DataFileError, read_text, write_text
from ..runtime.cache import fingerprint
from .matrix import RANKED, WORKING, Column, Trial, columns_of, worst
from .results import FAULTS, SCHEMA, parsed, runs_in
from .upstream_tables import is_json, read_table

Baseline = dict[str, dict[str, dict[str, str]]]  # a column's title, then an op, then a case's key: its status


class Change(NamedTuple):
    device: str
    op: str
    change: str
    cases: int
    example: str


def _key(trial: Trial) -> str:
    return fingerprint(trial.case or trial.name)[:8]


def baseline_of(columns: Sequence[Column]) -> Baseline:
    """Refusals are left out: they cannot be lost."""
    baseline: Baseline = {}
    for column in columns:
        for op, cell in column.cells.items():
            statuses = baseline.setdefault(column.title, {}).setdefault(op, {})
            for trial in cell.trials:
                key = _key(trial)
                statuses[key] = worst([trial.status, statuses.get(key, trial.status)])
    return {
        title: {
            op: {key: status for key, status in cases.items() if status in WORKING + FAULTS}
            for op, cases in ops.items()
        }
        for title, ops in baseline.items()
    }


def updated(before: Baseline, now: Baseline) -> Baseline:
    """A device or an op that is not in `now` stays as it was."""
    return {title: before.get(title, {}) | now.get(title, {}) for title in before | now}


def write_baseline(path: Path, baseline: Baseline) -> None:
    """A line for each op and status, so that a change shows in a diff."""

    def by_status(cases: dict[str, str]) -> dict[str, str]:
        keys = {status: sorted(key for key in cases if cases[key] == status) for status in RANKED}
        return {status: " ".join(each) for status, each in keys.items() if each}

    devices = {
        title: {op: by_status(cases) for op, cases in ops.items() if cases} for title, ops in baseline.items()
    }
    write_text(path, json.dumps({"schema": SCHEMA, "baseline": devices}, indent=1, sort_keys=True) + "\n")


def read_baseline(path: Path) -> Baseline:
    """A saved baseline, or that of a saved result or of a table of ggml's."""
    if not is_json(text := read_text(path)):
        return baseline_of(read_table(path, text))
    saved: Any = parsed(path, text)
    if "baseline" not in saved:
        return baseline_of(columns_of(runs_in(path, saved)))
    try:
        return {
            title: {
                op: {key: worst([status]) for status, keys in by_status.items() for key in keys.split()}
                for op, by_status in ops.items()
            }
            for title, ops in saved["baseline"].items()
        }
    except (AttributeError, ValueError):
        raise DataFileError(f"{path} is not what `ggmlops matrix --save-baseline` writes") from None


def losses(baseline: Baseline, columns: Sequence[Column], partial: bool = False) -> list[Change]:
    """Unless the results are `partial`, what is absent counts too, or a job that never ran would pass."""
    titles = {column.title for column in columns}
    absent = [
        Change(title, "", "has no result", sum(map(len, ops.values())), "")
        for title, ops in baseline.items()
        if title not in titles and not partial
    ]
    return [
        *absent,
        *(loss for column in columns for loss in _losses(baseline.get(column.title, {}), column, partial)),
    ]


def _losses(before: dict[str, dict[str, str]], column: Column, partial: bool) -> Iterator[Change]:
    for op in sorted({*before, *column.cells}):
        known = before.get(op, {})
        changed = defaultdict(list)
        trials = column.cells[op].trials if op in column.cells else ()
        for trial in trials:
            if change := _change(known.get(_key(trial)), trial.status):
                changed[change].append(": ".join(filter(None, [trial.name, trial.detail])))
        unchecked = {key for key, status in known.items() if status in WORKING} - set(map(_key, trials))
        if unchecked and not partial:
            changed["was not checked"] += [""] * len(unchecked)
        for change, examples in changed.items():
            yield Change(column.title, op, change, len(examples), examples[0])


def _change(before: str | None, now: str) -> str | None:
    if now in FAULTS and before not in FAULTS:
        return "began to fail"
    if before in WORKING and now not in WORKING:
        return "lost support" if now == "refused" else "was not checked"
    return None


def gains(baseline: Baseline, columns: Sequence[Column]) -> list[Change]:
    """On the baseline's devices. It holds no refusals, so a new case looks like new support."""
    changed = defaultdict(list)
    for column in columns:
        for trial in column.trials if column.title in baseline else ():
            before = baseline[column.title].get(trial.op, {}).get(_key(trial))
            if trial.status in WORKING and before not in WORKING:
                change = "was fixed" if before else "gained support, or is new"
                changed[column.title, trial.op, change].append(trial.name)
    return [Change(*key, len(names), names[0]) for key, names in sorted(changed.items())]
