"""Is a device right, and does its gate tell the truth?"""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from ..core.errors import DeviceError, UnreachableError, size_text
from ..core.tensor import Tensor
from ..core.types import Array
from ..interop.upstream import FOLDER_VARIABLE, numbering
from ..runtime.backend import Device
from . import ops_format
from .cases import Case
from .fixture import Fixture
from .judge import compare, judge, tolerance
from .values import SOME_NAN, UNIFORM, Kind, kinds_for

# "differs" is no fault of the device: ggml's answer is not the reference's, and the detail says why.
Status = Literal["passed", "failed", "crashed", "refused", "skipped", "differs"]
LARGE_BYTES = 2**30  # a case with a tensor of this size takes a minute and much memory
MOST_BYTES = 2**36
EMULATED_ELEMENTS = 2**15  # beyond this an interpreter can take so long that it seems to hang
# Beyond these sizes a case gets one mixed draw in place of one of each kind; and beyond the last, none.
_MIXED_ELEMENTS = 2**21
_MIXED_EMULATED_ELEMENTS = 2**11
_UNIFORM_ELEMENTS = 2**26


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Status
    detail: str = ""
    nmse: float | None = None
    shrunk: "Outcome | None" = None  # of a small case with the same fault
    is_unreachable: bool = False  # skipped, because the device has gone away
    values: str = ""  # the kind that the detail speaks of, unless it is the uniform one

    @property
    def is_fault(self) -> bool:
        return self.status in ("failed", "crashed")

    @property
    def ggml_line(self) -> str | None:
        """The case for `test-backend-ops --test-file`, if a line can stand for it."""
        node = self.case.node
        numbers = numbering()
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


def most_elements(node: Tensor) -> int:
    return max(each.layout.count for each in (node, *node.parents))


def _any_emulated(devices: Sequence[Device]) -> bool:
    return any(each.info.kind == "emulated" for each in devices)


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
    if most_elements(node) > EMULATED_ELEMENTS and not large and _any_emulated(devices):
        return Outcome(
            case, "skipped", f"has over {EMULATED_ELEMENTS:,} elements to emulate; --large runs it"
        )
    return None


def check_case(
    case: Case,
    device: Device,
    against: Device | None = None,
    seed: int = 0,
    large: bool = False,
    only_uniform: bool = False,
) -> Outcome:
    """Run one case with no fallback, on each kind of values, against the reference and any second device."""
    try:
        devices = [device, against] if against else [device]
        if outcome := obstacle(case, devices, large):
            return outcome
        assert case.node is not None
        kinds = [UNIFORM] if only_uniform else _kinds(case.node, devices)
        outcome = _on_each_kind(case, Fixture(case.node, seed), kinds, device, against)
    except UnreachableError as error:
        return Outcome(case, "skipped", str(error), is_unreachable=True)
    except Exception as error:  # a backend under development can fail in any way, and the rest must still run
        outcome = _crash(case, error)
    if outcome.is_fault:
        device.backend.start_afresh(device)
    return outcome


def _crash(case: Case, error: Exception) -> Outcome:
    words = str(error) if isinstance(error, DeviceError) else f"{type(error).__name__}: {error}"
    return Outcome(case, "crashed", words)


def _kinds(node: Tensor, devices: Sequence[Device]) -> list[Kind]:
    if (count := most_elements(node)) > _UNIFORM_ELEMENTS:
        return [UNIFORM]
    is_costly = count > (_MIXED_EMULATED_ELEMENTS if _any_emulated(devices) else _MIXED_ELEMENTS)
    return [UNIFORM, *kinds_for(node, is_costly)]


def _on_each_kind(
    case: Case, fixture: Fixture, kinds: Sequence[Kind], device: Device, against: Device | None
) -> Outcome:
    """The first fault; or else the first difference; or else the outcome on uniform values."""
    outcomes = []
    for kind in kinds:
        if kind is not UNIFORM:
            fixture.draw(kind)
        outcome, got = _on_device(case, fixture, device, kind)
        if against and not outcome.is_fault:
            outcome = _beside(outcome, got, fixture, against, kind)
            if outcome.status == "differs" and against.backend.is_real_ggml:
                against = None  # it has no more to tell, and may have lost its memory
        if kind is not UNIFORM:
            outcome = replace(outcome, detail=f"with {kind.name}: {outcome.detail}", values=kind.name)
        if outcome.is_fault:
            return outcome
        outcomes.append(outcome)
    return next((each for each in outcomes if each.status == "differs"), outcomes[0])


def _on_device(case: Case, fixture: Fixture, device: Device, kind: Kind) -> tuple[Outcome, Array | None]:
    is_ggml = device.backend.is_real_ggml
    if is_ggml and kind is SOME_NAN:  # ggml promises nothing for it
        return Outcome(case, "passed"), None
    try:
        got, damage = fixture.run(device)
    except UnreachableError:
        raise
    except DeviceError as error:
        return _crash(case, error), None
    if damage:
        return Outcome(case, "failed", damage), None
    found = judge(
        fixture.node,
        fixture.sources,
        got,
        fixture.updated,
        max_nmse=case.max_nmse,
        as_whole=kind is UNIFORM,
        by_ggml=is_ggml,
    )
    return Outcome(case, found.status, found.detail, found.nmse), got


def _beside(ours: Outcome, got: Array | None, fixture: Fixture, other: Device, kind: Kind) -> Outcome:
    """The reference judges the second device too, so that neither is excused by the other's error."""
    case = ours.case
    theirs, result = _on_device(case, fixture, other, kind)
    if theirs.is_fault:
        other.backend.start_afresh(other)
        problem = theirs.detail.removeprefix(f"{other.name}: ")
        if not other.backend.is_real_ggml:
            return replace(theirs, detail=f"{other.name} is the one at fault: {problem}")
        theirs = replace(
            ours, status="differs", detail=f"meets the reference, and {other.name} does not: {problem}"
        )
    if ours.status == "differs" or theirs.status == "differs":
        return ours if ours.status == "differs" else theirs
    if kind is not UNIFORM or got is None or result is None:
        return ours
    found = compare(got, result, tolerance(fixture.node, case.max_nmse))
    if found.is_fault and other.backend.is_real_ggml:
        return ours
    return Outcome(case, found.status, found.detail, found.nmse)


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
        if any(each and each.backend.is_real_ggml for each in (self.device, self.against)):
            head["libggml"] = os.environ.get(FOLDER_VARIABLE, "")
        return {**head, "seed": self.seed, **self.counts, "cases": [each.to_json() for each in self.outcomes]}
