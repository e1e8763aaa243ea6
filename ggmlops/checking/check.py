"""Is a device right, and does its gate tell the truth?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from ..backend import Device
from ..errors import DeviceError, size_text
from ..graph import Tensor
from ..types import Array
from .cases import Case, to_record
from .fixture import Fixture
from .reference import differences, expected, nmse

Status = Literal["passed", "failed", "crashed", "refused", "skipped"]
LARGE_BYTES = 2**30  # a case with a tensor of this size takes a minute and much memory


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Status
    detail: str = ""
    nmse: float | None = None

    def to_json(self) -> dict[str, Any]:
        finite = self.nmse if self.nmse is not None and np.isfinite(self.nmse) else None
        record = self.case.node and to_record(self.case.node)
        head = {"op": self.case.op, "name": self.case.name, "status": self.status}
        return head | {"detail": self.detail, "nmse": finite, "case": record}


def obstacle(case: Case, devices: Sequence[Device], large: bool = True) -> Outcome | None:
    """Why the case will not run on these devices, if it will not."""
    if (node := case.node) is None:
        return Outcome(case, "skipped", case.problem)
    if not node.computes:
        return Outcome(case, "skipped", "a view computes nothing")
    for device in devices:
        if not (verdict := device.target.supports_op(node)):
            return Outcome(case, "refused", verdict.reason)
    nbytes = max(tensor.root.layout.nbytes for tensor in (node, *node.parents))
    if nbytes >= LARGE_BYTES and not large:
        return Outcome(case, "skipped", f"has a tensor of {size_text(nbytes)}; --large runs it")
    return None


def check_case(
    case: Case, device: Device, against: Device | None = None, seed: int = 0, large: bool = False
) -> Outcome:
    """Run one case with no fallback, and compare it with the reference or with a second device."""
    if outcome := obstacle(case, [device, against] if against else [device], large):
        return outcome
    node = case.node
    assert node is not None
    fixture = Fixture(node, seed)
    try:
        got, damage = fixture.run(device)
        want = fixture.run(against)[0] if against else expected(node, fixture.sources)
    except DeviceError as error:
        return Outcome(case, "crashed", str(error))
    if damage:
        return Outcome(case, "failed", damage)
    return judge(case, got, want)


def tolerance(node: Tensor, max_nmse: float | None = None) -> float:
    """A case's own limit holds, except that what is exact stays exact."""
    return node.op.tolerance if max_nmse is None or not node.op.tolerance else max_nmse


def judge(case: Case, got: Array, want: Array) -> Outcome:
    assert case.node is not None
    wrong = differences(got, want)
    if not wrong.any():
        return Outcome(case, "passed", nmse=0.0)
    error, limit = nmse(got, want), tolerance(case.node, case.max_nmse)
    if limit and error <= limit and got.dtype.kind != "i":
        return Outcome(case, "passed", nmse=error)
    with np.errstate(all="ignore"):
        distance = np.abs(got[wrong].astype(np.float64) - want[wrong].astype(np.float64))
    worst = np.unravel_index(np.flatnonzero(wrong)[np.argmax(distance)], wrong.shape)
    at = ",".join(str(index) for index in worst[::-1])
    detail = f"NMSE {error:.2g} is over {limit:g}; at [{at}] got {got[worst]}, expected {want[worst]}"
    return Outcome(case, "failed", detail, error)


@dataclass(frozen=True)
class CheckRun:
    """All the outcomes on one device."""

    device: Device
    against: Device | None
    seed: int
    outcomes: Sequence[Outcome]

    @property
    def counts(self) -> dict[str, int]:
        counted = Counter(outcome.status for outcome in self.outcomes)
        return {status: counted[status] for status in get_args(Status)}

    @property
    def ok(self) -> bool:
        """A check that ran no case has not passed."""
        counts = self.counts
        return counts["passed"] > 0 and counts["failed"] == counts["crashed"] == 0

    def to_json(self) -> dict[str, Any]:
        info = self.device.info
        head = {"device": info.name, "description": info.description, "kind": info.kind}
        head |= {"against": self.against.name if self.against else "reference"}
        return {**head, "seed": self.seed, **self.counts, "cases": [each.to_json() for each in self.outcomes]}
