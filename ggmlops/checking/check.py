"""Is a device right, and does its gate tell the truth?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from ..backend import Device
from ..errors import DeviceError, UnreachableError, size_text
from ..graph import Tensor
from ..types import Array
from ..upstream import RealGgml, numbering
from . import ops_format
from .cases import Case
from .fixture import Fixture
from .known import excused
from .reference import differences, expected, expected_writes, nmse

# "differs" is no fault of the device: ggml's answer is not the reference's, and the detail says why.
Status = Literal["passed", "failed", "crashed", "refused", "skipped", "differs"]
LARGE_BYTES = 2**30  # a case with a tensor of this size takes a minute and much memory
MOST_BYTES = 2**36
EMULATED_ELEMENTS = 2**15  # beyond this an interpreter can take so long that it seems to hang


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Status
    detail: str = ""
    nmse: float | None = None
    shrunk: "Outcome | None" = None  # of a small case with the same fault
    is_unreachable: bool = False  # skipped, because the device has gone away

    @property
    def is_fault(self) -> bool:
        return self.status in ("failed", "crashed")

    @property
    def ggml_line(self) -> str | None:
        """The case for `test-backend-ops --test-file`, if a line can stand for it."""
        node, numbers = self.case.node, numbering()
        return ops_format.to_line(node, numbers) if node and not ops_format.obstacle(node, numbers) else None

    def to_json(self) -> dict[str, Any]:
        finite = self.nmse if self.nmse is not None and np.isfinite(self.nmse) else None
        head = {"op": self.case.op, "name": self.case.name, "status": self.status}
        small = (
            {"shrunk": self.shrunk.to_json() | {"ggml_line": self.shrunk.ggml_line}} if self.shrunk else {}
        )
        lost = {"unreachable": True} if self.is_unreachable else {}
        return head | {"detail": self.detail, "nmse": finite, "case": self.case.record} | small | lost


def largest_bytes(node: Tensor) -> int:
    """A view with strides of 0 counts as the reference would hold it."""
    return max(max(each.root.layout.nbytes, each.layout.packed_bytes) for each in (node, *node.parents))


def obstacle(case: Case, devices: Sequence[Device], large: bool = True) -> Outcome | None:
    """Why the case will not run on these devices, if it will not."""
    if (node := case.node) is None:
        return Outcome(case, "skipped", case.problem)
    if not node.computes:
        return Outcome(case, "skipped", "a view computes nothing")
    for device in devices:
        if not (verdict := device.target.supports_op(node)):
            return Outcome(case, "refused", verdict.reason)
    if (nbytes := largest_bytes(node)) >= MOST_BYTES:
        return Outcome(
            case, "skipped", f"has a tensor of {size_text(nbytes)}; the limit is {size_text(MOST_BYTES)}"
        )
    if nbytes >= LARGE_BYTES and not large:
        return Outcome(case, "skipped", f"has a tensor of {size_text(nbytes)}; --large runs it")
    count = max(each.layout.count for each in (node, *node.parents))
    if count > EMULATED_ELEMENTS and not large and any(each.info.kind == "emulated" for each in devices):
        return Outcome(
            case, "skipped", f"has over {EMULATED_ELEMENTS:,} elements to emulate; --large runs it"
        )
    return None


def check_case(
    case: Case, device: Device, against: Device | None = None, seed: int = 0, large: bool = False
) -> Outcome:
    """Run one case with no fallback, and compare it with the reference or with a second device."""
    try:
        if outcome := obstacle(case, [device, against] if against else [device], large):
            return outcome
        assert case.node is not None
        outcome = _compare(case, Fixture(case.node, seed), device, against)
    except UnreachableError as error:
        return Outcome(case, "skipped", str(error), is_unreachable=True)
    except DeviceError as error:
        outcome = Outcome(case, "crashed", str(error))
    except Exception as error:  # a backend under development can fail in any way, and the rest must still run
        outcome = Outcome(case, "crashed", f"{type(error).__name__}: {error}")
    if outcome.is_fault:
        _start_afresh(device)
    return outcome


def _start_afresh(device: Device) -> None:
    if isinstance(device.backend, RealGgml):
        device.backend.start_afresh(device)


def _compare(case: Case, fixture: Fixture, device: Device, against: Device | None) -> Outcome:
    got, damage = fixture.run(device)
    if damage := damage or _wrong_update(case, fixture):
        return Outcome(case, "failed", damage)
    if against is None:
        return _by_reference(case, fixture, device, got, expected(fixture.node, fixture.sources, got))
    if isinstance(against.backend, RealGgml):
        return _against_ggml(case, fixture, device, got, against)
    return _by_reference(case, fixture, device, got, fixture.run(against)[0])


def _wrong_update(case: Case, fixture: Fixture) -> str | None:
    """The sources that a node updates are always judged by the reference."""
    op = fixture.node.op
    wanted = (
        expected_writes(fixture.node, fixture.sources, [None, *fixture.updated])[1:] if op.updates else []
    )
    for index, got, want in zip(op.updates, fixture.updated, wanted, strict=True):
        if (outcome := judge(case, got, want)).is_fault:
            return f"in the source {op.sources[index]}: {outcome.detail}"
    return None


def _by_reference(case: Case, fixture: Fixture, device: Device, got: Array, want: Array) -> Outcome:
    outcome = judge(case, got, want)
    if outcome.is_fault and isinstance(device.backend, RealGgml):
        rest, difference = excused(fixture.node, fixture.sources, got, want)
        if not (outcome := judge(case, rest, want)).is_fault:
            return Outcome(case, "differs", difference)
    return outcome


def _against_ggml(case: Case, fixture: Fixture, device: Device, got: Array, ggml: Device) -> Outcome:
    """Where ggml disagrees or breaks down, the reference decides."""
    theirs = None
    try:
        theirs, fault = fixture.run(ggml)
        fault = fault or _wrong_update(case, fixture)
    except UnreachableError:
        raise
    except DeviceError as error:
        fault = str(error).removeprefix(f"{ggml.name}: ")
    if theirs is not None and not fault and not (outcome := judge(case, got, theirs)).is_fault:
        return outcome
    _start_afresh(ggml)
    want = expected(fixture.node, fixture.sources, got)
    if (ours := _by_reference(case, fixture, device, got, want)).status != "passed":
        return ours
    if theirs is not None and not fault:
        if not (verdict := _by_reference(case, fixture, ggml, theirs, want)).is_fault:
            return verdict if verdict.status == "differs" else ours
        fault = verdict.detail
    return replace(ours, status="differs", detail=f"meets the reference, and {ggml.name} does not: {fault}")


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
        """A check that ran no case has not passed, nor has one that lost its device."""
        has_run = any(outcome.status in ("passed", "differs") for outcome in self.outcomes)
        return has_run and not any(outcome.is_fault or outcome.is_unreachable for outcome in self.outcomes)

    def to_json(self) -> dict[str, Any]:
        info = self.device.info
        head = {"device": info.name, "description": info.description, "kind": info.kind}
        head |= {"against": self.against.name if self.against else "reference"}
        return {**head, "seed": self.seed, **self.counts, "cases": [each.to_json() for each in self.outcomes]}
