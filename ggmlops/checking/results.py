"""Saved results of `check`, and the merging of their shards."""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

from ..cache import fingerprint
from .cases import Case, CaseFileError, to_record
from .check import Status

Run = dict[str, Any]  # one entry of "runs"

STATUSES: tuple[str, ...] = get_args(Status)
FAULTS = ("failed", "crashed")
_SAME_RUN = ("device", "description", "against", "seed", "selection", "total")
_RUN_FIELDS = {**dict.fromkeys(_SAME_RUN, str), "seed": int, "total": int, "cases": list}
_CASE_FIELDS = {"index": int, "op": str, "name": str, "status": str, "detail": str}


def selection_of(cases: Sequence[Case]) -> dict[str, Any]:
    """What says that shards are of the same cases."""
    lines = [(case.op, case.node and to_record(case.node), case.max_nmse) for case in cases]
    return {"selection": fingerprint(json.dumps(lines)), "total": len(cases)}


def read_runs(path: Path) -> list[Run]:
    """The runs in a file that `check --format json` wrote, gzipped or not."""
    try:
        data = path.read_bytes()
        saved = json.loads(
            gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data, parse_constant=int
        )
    except (OSError, EOFError, zlib.error) as error:
        raise CaseFileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except (ValueError, RecursionError) as error:
        raise CaseFileError(f"{path} is not JSON, or is cut short: {error}") from None
    if not (_has(saved, {"runs": list}) and saved.get("schema") == 1 and all(map(_is_run, saved["runs"]))):
        raise CaseFileError(f"{path} is not what `ggmlops check --format json` writes, with schema 1")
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
                raise CaseFileError(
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
