"""What a saved result knows of a node, and what a table of ggml's claims for it."""

import json
from collections import defaultdict

from ..core.tensor import Tensor
from ..core.types import INTEGERS, TYPES
from ..interop.records import Record, to_record
from .matrix import RANKED, WORKING, Column, Trial

UNSEEN = "unseen"
_VIEWS = ("v", "k_v", "perm1", "src_overlap")  # the settings by which a case of ggml's has strided sources


def identity(record: Record) -> str:
    """All of a case but its values, its name and its tolerance."""

    def layout(tensor: Record) -> list[object]:
        return [tensor.get(key) or None for key in ("type", "ne", "nb", "offset")]

    sources = [source and layout(source) for source in record.get("src") or ()]
    return json.dumps(
        [record["op"], record.get("op_params"), record.get("in_place"), layout(record), sources]
    )


class Recall:
    """Only the very same node counts, so nothing is guessed."""

    def __init__(self, column: Column) -> None:
        self._trials: defaultdict[str, list[Trial]] = defaultdict(list)
        for trial in column.trials:
            if trial.case and trial.status != "skipped":
                self._trials[identity(json.loads(trial.case))].append(trial)

    def answer(self, node: Tensor) -> tuple[str, str]:
        """The worst status that the node had, and its detail."""
        if not (trials := self._trials.get(identity(to_record(node, data=False)))):
            return UNSEEN, "the result has no run of this very node"
        trial = min(trials, key=lambda each: RANKED.index(each.status))
        return trial.status, trial.detail


class Claims:
    """ggml's tables hold its own test cases, never a model's nodes. So the most similar ones answer."""

    def __init__(self, column: Column) -> None:
        self._cells = column.cells

    def answer(self, node: Tensor) -> tuple[str, str]:
        types = {each.type for each in (node, *node.parents)}
        cell = self._cells.get(node.op.name)
        trials = [each for each in (cell.trials if cell else ()) if _has_types(each, types)]
        shared = sorted(types)
        if all(each.layout.is_contiguous for each in node.parents):
            trials = [
                each for each in trials if {each.traits.get(key, "0") for key in _VIEWS} == {"0"}
            ] or trials
        for name, value in node.params.items():
            words = {str(value), str(int(value))} if isinstance(value, bool) else {str(value)}
            if alike := [each for each in trials if each.traits.get(name) in words]:
                trials = alike
                shared.append(f"{name}={value}")
        if not trials:
            return UNSEEN, f"the table has no case of this op with {', '.join(shared)}"
        accepted = sum(each.status in WORKING for each in trials)
        status = "claimed" if accepted == len(trials) else "partly" if accepted else "refused"
        return status, f"the table claims {accepted} of its {len(trials)} cases with {', '.join(shared)}"


def _has_types(trial: Trial, types: set[str]) -> bool:
    """A case need not name f32 or the type of its indices."""
    named = {value for key, value in trial.traits.items() if "type" in key and value in TYPES}
    return types - {"f32", *INTEGERS} <= named <= types
