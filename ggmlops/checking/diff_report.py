"""What `gg.diff` finds."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..core.errors import GraphError
from ..core.tensor import Tensor
from ..planning.report import aligned_text
from .cases import Case, write_cases

# "refused" ran on the CPU in place of one of the two; "differs" is a known difference of ggml's.
Status = Literal["passed", "refused", "differs", "failed", "not finite", "crashed"]
COLUMNS = ("#", "node", "result", "status", "NMSE alone", "limit", "accumulated", "detail")
_WORST = 5  # right nodes in a report, beside the wrong ones


def _finite(error: float | None) -> float | None:
    return error if error is not None and math.isfinite(error) else None


def _label(node: Tensor) -> str:
    """With its name, or else with a source's, which often tells the layer."""
    if node.name:
        return f"{node.op.name} {node.name!r}"
    names = [name for source in node.parents if (name := source.name or source.root.name)]
    return f"{node.op.name} of {names[0]!r}" if names else node.op.name


@dataclass(frozen=True)
class NodeDiff:
    """One node. `index` is its number in a printed plan."""

    index: int
    node: Tensor
    device: str  # where each side ran it
    against: str
    limit: float
    status: Status
    detail: str = ""
    nmse: float | None = None  # on identical inputs
    accumulated: float | None = None  # with each side on its own earlier results
    culprit: str | None = None  # of a fault: the device to replay it on
    case: Tensor | None = field(default=None, repr=False)  # of the first fault: the node on its inputs

    @property
    def is_fault(self) -> bool:
        return self.status in ("failed", "not finite", "crashed")

    def cells(self) -> tuple[str, ...]:
        errors = ("" if each is None else f"{each:.2g}" for each in (self.nmse, self.limit, self.accumulated))
        return str(self.index), _label(self.node), str(self.node.layout), self.status, *errors, self.detail

    def to_json(self) -> dict[str, Any]:
        node = self.node
        return {
            "index": self.index,
            "op": node.op.name,
            "name": node.name,
            "type": node.type,
            "ne": node.ne,
            "device": self.device,
            "against": self.against,
            "status": self.status,
            "detail": self.detail,
            "nmse": _finite(self.nmse),
            "limit": self.limit,
            "accumulated": _finite(self.accumulated),
            "culprit": self.culprit,
        }


@dataclass(frozen=True)
class OutputDiff:
    """An output's error when the nodes run one by one, and when they run as one plan."""

    index: int
    node: Tensor
    accumulated: float
    nmse: float
    limit: float
    detail: str = ""  # why the plan crashed

    @property
    def is_fault(self) -> bool:
        return bool(self.detail) or self.nmse > self.limit

    def __str__(self) -> str:
        together = f"crashed ({self.detail})" if self.detail else f"{self.nmse:.2g}"
        return f"output {self.index}: NMSE {self.accumulated:.2g} node by node, and {together} as one plan"

    def to_json(self) -> dict[str, Any]:
        errors = {"accumulated": self.accumulated, "nmse": self.nmse, "limit": self.limit}
        head = {"index": self.index, "status": "failed" if self.is_fault else "passed", "detail": self.detail}
        return head | {key: _finite(error) for key, error in errors.items()}


@dataclass(frozen=True)
class Diff:
    """Every node that computes, in running order, up to a crash. `outputs` is empty if a node is wrong."""

    device: str
    against: str
    nodes: Sequence[NodeDiff]
    outputs: Sequence[OutputDiff]
    drawn: Sequence[Tensor]  # the inputs that were not given

    @property
    def first(self) -> NodeDiff | None:
        """The first node that is out of tolerance, is not finite or crashed."""
        return next((each for each in self.nodes if each.is_fault), None)

    @property
    def compared(self) -> int:
        return sum(each.status != "refused" for each in self.nodes)

    @property
    def ok(self) -> bool:
        """A diff that compared no node has not passed."""
        return self.compared > 0 and not self.first and not any(each.is_fault for each in self.outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the first wrong node, with its inputs, for `ggmlops check --cases`."""
        if not (first := self.first):
            raise GraphError("save: no node is wrong")
        if not first.case:
            raise GraphError(f"save: {first.node!r} computes nothing, so there is nothing to replay")
        if Path(path).name.lower().removesuffix(".gz").endswith(".txt"):
            raise GraphError(f"save: {path} would be in ggml's format, which holds no data; use .jsonl")
        name = f"node {first.index}: {_label(first.node)}"
        write_cases(Path(path), [Case(first.node.op.name, name, first.case, max_nmse=first.limit)])

    @property
    def notable(self) -> list[NodeDiff]:
        """The wrong nodes, and the few others whose error comes nearest to its limit, in running order."""
        others = [each for each in self.nodes if not each.is_fault]
        others.sort(key=lambda each: (each.nmse or 0) / (each.limit or 1), reverse=True)
        worst = {each.index for each in others[:_WORST]}
        return [each for each in self.nodes if each.is_fault or each.index in worst]

    def findings(self) -> list[str]:
        lines = [f"drawn at random: {', '.join(map(repr, self.drawn))}"] if self.drawn else []
        lines += map(str, self.outputs)
        if first := self.first:
            where = f"node {first.index}, {_label(first.node)}"
            return [*lines, f"first wrong: {where}, {first.status} on {first.culprit}: {first.detail}"]
        counted = f"{self.compared} of {len(self.nodes)} nodes ran on both {self.device} and {self.against}"
        if any(each.is_fault for each in self.outputs):
            return [*lines, f"{counted}, and each is right alone; the whole plan on {self.device} is wrong"]
        return [*lines, f"{counted}{', and none is wrong' if self.compared else ''}"]

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "against": self.against,
            "ok": self.ok,
            "first": self.first.index if self.first else None,
            "drawn": [leaf.name for leaf in self.drawn],
            "nodes": [each.to_json() for each in self.nodes],
            "outputs": [each.to_json() for each in self.outputs],
        }

    def left_out(self) -> list[str]:
        """A line on the nodes that are not notable, if there are any."""
        shown = {each.index for each in self.notable}
        counts = Counter(each.status for each in self.nodes if each.index not in shown)
        return [f"not shown: {', '.join(f'{n} {status}' for status, n in counts.items())}"] if counts else []

    def report(self, all: bool = False) -> str:
        """A table of the notable nodes, or of all, and the findings. `print` gives the first."""
        table = [COLUMNS, *(each.cells() for each in (self.nodes if all else self.notable))]
        return "\n".join([aligned_text(table), *([] if all else self.left_out()), *self.findings()])

    def __str__(self) -> str:
        return self.report()
