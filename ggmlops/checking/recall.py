"""What a saved result knows of a node. Only the very same node counts, so nothing is guessed."""

import json
from collections import defaultdict

from ..core.tensor import Tensor
from .cases import Record, to_record
from .matrix import RANKED, Column, Trial

UNSEEN = "unseen"


def identity(record: Record) -> str:
    """All of a case but its values, its name and its tolerance."""

    def layout(tensor: Record) -> list[object]:
        return [tensor.get(key) or None for key in ("type", "ne", "nb", "offset")]

    sources = [source and layout(source) for source in record.get("src") or ()]
    return json.dumps(
        [record["op"], record.get("op_params"), record.get("in_place"), layout(record), sources]
    )


class Recall:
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
