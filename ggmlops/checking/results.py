"""Saved results of `check`, and the merging of their shards."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

from ..core.files import DataFileError, read_text
from ..interop.records import check_form, to_record
from ..runtime.cache import fingerprint
from .cases import Case
from .check import Status

Run = dict[str, Any]  # one entry of "runs"

SCHEMA = 1  # of every command's JSON
STATUSES: tuple[str, ...] = get_args(Status)
FAULTS = ("failed", "crashed")
_SAME_RUN = ("device", "kind", "description", "against", "seed", "selection", "total")
_RUN_FIELDS = {**dict.fromkeys(_SAME_RUN, str), "seed": int, "total": int, "cases": list}
_CASE_FIELDS = {"index": int, "op": str, "name": str, "status": str, "detail": str}


def selection_of(cases: Sequence[Case]) -> dict[str, Any]:
    """What says that shards are of the same cases."""
    lines = [(case.op, case.node and to_record(case.node), case.max_nmse) for case in cases]
    return {"selection": fingerprint(json.dumps(lines)), "total": len(cases)}


def read_runs(path: Path) -> list[Run]:
    """The runs in a file that `check` wrote as JSON."""
    return runs_in(path, parsed(path, read_text(path)))


def parsed(path: Path, text: str) -> dict[str, Any]:
    """Any JSON that a command wrote."""
    try:
        saved = json.loads(text, parse_constant=int)
    except (ValueError, RecursionError) as error:
        raise DataFileError(f"{path} is not JSON, or is cut short: {error}") from None
    if not _has(saved, {"schema": int}):
        raise DataFileError(f"{path} is not what `ggmlops check --format json` writes")
    if saved["schema"] != SCHEMA:
        raise DataFileError(f"{path} has schema {saved['schema']}, and this ggmlops reads {SCHEMA}")
    return dict(saved)


def runs_in(path: Path, saved: dict[str, Any]) -> list[Run]:
    try:
        if not (_has(saved, {"runs": list}) and all(map(_is_run, saved["runs"]))):
            raise ValueError("a run or a case lacks a field")
        for case in (case for run in saved["runs"] for case in run["cases"] if case.get("case") is not None):
            check_form(case["case"])
    except ValueError as error:
        raise DataFileError(f"{path} is not what `ggmlops check --format json` writes: {error}") from None
    return list(saved["runs"])


def _has(record: Any, fields: dict[str, Any]) -> bool:
    return isinstance(record, dict) and all(isinstance(record.get(key), kind) for key, kind in fields.items())


def _is_run(run: Any) -> bool:
    return _has(run, _RUN_FIELDS) and all(
        _has(case, _CASE_FIELDS) and case["status"] in STATUSES and 0 <= case["index"] < run["total"]
        for case in run["cases"]
    )


def merged(runs: Iterable[Run]) -> list[Run]:
    """One run for each device, peer, seed and set of cases. A case may come twice only with one status."""
    found: dict[tuple[Any, ...], tuple[Run, dict[int, dict[str, Any]]]] = {}
    for run in runs:
        _, cases = found.setdefault(tuple(run[key] for key in _SAME_RUN), (run, {}))
        for case in run["cases"]:
            if (earlier := cases.setdefault(case["index"], case))["status"] != case["status"]:
                raise DataFileError(
                    f"{case['op']} {case['name']!r} on {run['device']!r} is {earlier['status']} "
                    f"in one result and {case['status']} in another; leave the stale one out"
                )
    return [_with_cases(run, [cases[index] for index in sorted(cases)]) for run, cases in found.values()]


def _with_cases(run: Run, cases: list[dict[str, Any]]) -> Run:
    counted = Counter(case["status"] for case in cases)
    return run | {status: counted[status] for status in STATUSES} | {"cases": cases}


def missing(run: Run) -> int:
    return int(run["total"] - len(run["cases"]))


def has_passed(run: Run) -> bool:
    """As `CheckRun.ok`, and with no shard missing."""
    is_flawed = any(case["status"] in FAULTS or case.get("unreachable") for case in run["cases"])
    return bool(run["passed"] + run["differs"]) and not is_flawed and not missing(run)
