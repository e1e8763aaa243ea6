"""A result's faults by their cause, the gravest first."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from .results import FAULTS, Run

_KINDS = ("wrong", "crash", "assert")


class Cause(NamedTuple):
    device: str
    kind: str
    op: str
    cases: int
    example: str
    detail: str


def causes(runs: Iterable[Run]) -> list[Cause]:
    alike = defaultdict(list)
    for run in runs:
        for case in run["cases"]:
            if case["status"] in FAULTS:
                alike[run["device"], _kind(case), case["op"], _sign(case)].append(case)
    found = [
        Cause(device, kind, op, len(cases), cases[0]["name"], cases[0]["detail"])
        for (device, kind, op, _), cases in alike.items()
    ]
    return sorted(found, key=lambda each: _KINDS.index(each.kind))


def _kind(case: dict[str, Any]) -> str:
    if case["status"] == "failed":
        return "wrong"
    return "assert" if re.search(r"ggml aborted: \S+:\d+: ", case["detail"]) else "crash"


def _sign(case: dict[str, Any]) -> object:
    """Crashes with one message have one cause, and so have wrong results that shrink to one case."""
    if case["status"] == "crashed":
        return case["detail"]
    if small := case.get("shrunk"):
        return small["name"]
    return re.sub(r"-?(\d[\d.]*(e[+-]?\d+)?|\bnan\b|\binf\b)", "", case["detail"])
