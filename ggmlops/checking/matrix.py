"""Results from many machines as one table of ops and devices."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ..interop.records import Record
from .limits import Traits, observed_rules, rule_in
from .results import FAULTS, Run, merged, missing

# Worst first. "claimed" is a yes from the gate of a backend that was not run.
RANKED = ("crashed", "failed", "refused", "skipped", "differs", "claimed", "passed")
WORKING = ("differs", "claimed", "passed")


class Trial(NamedTuple):
    """One case on one device. `program` with `case` as its last argument runs it again."""

    op: str
    name: str
    status: str
    detail: str
    case: str  # empty if no node could be built
    program: str
    traits: Traits


@dataclass(frozen=True)
class Cell:
    trials: Sequence[Trial]

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(trial.status for trial in self.trials)

    @property
    def level(self) -> str:
        """A fault outweighs everything, and a case that was skipped says nothing."""
        for fault in ("crashed", "failed"):
            if self.counts[fault]:
                return fault
        if not any(self.counts[status] for status in WORKING):
            return "refused" if self.counts["refused"] else "skipped"
        if self.counts["refused"]:
            return "partly"
        return "claimed" if self.counts["claimed"] else "passed"

    @cached_property
    def words(self) -> str:
        if self.level in FAULTS:
            return f"{self.counts[self.level]} of {len(self.trials)}"
        differs = [f"{self.counts['differs']} with another answer"] if self.counts["differs"] else []
        return "; ".join([*(self._limits() if self.level == "partly" else ()), *differs])

    def _limits(self) -> list[str]:
        refused = [(rule_in(each.detail), each.traits) for each in self.trials if each.status == "refused"]
        accepted = [each.traits for each in self.trials if each.status in WORKING]
        stated = dict.fromkeys(rule for rule, _ in refused if rule)
        return [*stated, *observed_rules(accepted, [traits for rule, traits in refused if not rule])]

    def __str__(self) -> str:
        return f"{self.level}: {self.words}" if self.words else self.level


@dataclass
class Column:
    device: str
    kind: str  # a device's own, or "upstream" for a table of ggml's
    description: str
    trials: list[Trial] = field(default_factory=list)
    missing: int = 0  # cases in shards that were not given

    @cached_property
    def cells(self) -> dict[str, Cell]:
        by_op = defaultdict(list)
        for trial in self.trials:
            by_op[trial.op].append(trial)
        return {op: Cell(trials) for op, trials in by_op.items()}

    @property
    def title(self) -> str:
        """The same on every machine with such a device."""
        return f"{self.device} ({self.kind})"


def columns_of(runs: Iterable[Run]) -> list[Column]:
    """One for each device, with all its shards, seeds and files of cases."""
    columns: dict[tuple[str, str, str], Column] = {}
    for run in merged(runs):
        key = run["device"], run["kind"], run["description"]
        column = columns.setdefault(key, Column(*key))
        against = [] if run["against"] == "reference" else [f"--against={run['against']}"]
        build = [f"--libggml={run['libggml']}"] if run.get("libggml") else []
        words = ["ggmlops", "check", *build, f"--device={run['device']}", *against, f"--seed={run['seed']}"]
        program = shlex.join([*words, "--large", "--case"])
        column.trials += [_trial(case, program) for case in run["cases"]]
        column.missing += missing(run)
    return list(columns.values())


def _trial(case: dict[str, Any], program: str) -> Trial:
    record = case.get("case")
    line, traits = (json.dumps(record, separators=(",", ":")), _traits(record)) if record else ("", {})
    return Trial(case["op"], case["name"], case["status"], case["detail"], line, program, traits)


def _traits(record: Record) -> Traits:
    tensors = {"result": record} | {
        f"src{slot}": each for slot, each in enumerate(record.get("src") or ()) if each
    }
    types = {name: tensor["type"] for name, tensor in tensors.items()}
    strided = {f"{name} layout": "strided" for name, tensor in tensors.items() if "nb" in tensor}
    return types | strided


def labels_of(columns: Sequence[Column]) -> list[str]:
    """Titles, with the description where two are alike."""
    counted = Counter(column.title for column in columns)
    return [
        f"{each.title}, {each.description}" if counted[each.title] > 1 else each.title for each in columns
    ]


def ops_of(columns: Sequence[Column]) -> list[str]:
    return sorted({op for column in columns for op in column.cells})


def worst(statuses: Iterable[str]) -> str:
    return min(statuses, key=RANKED.index)
