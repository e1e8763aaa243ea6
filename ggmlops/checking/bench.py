"""How fast is a node, beside a plain copy and its peers in the same run?"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from ..core.errors import DeviceError
from ..core.integers import ceil_div, round_up
from ..core.tensor import Tensor
from ..ops.leaves import new_tensor
from ..planning.plan import plan
from ..planning.profile import plain_copy, traffic
from ..runtime.backend import Call, Copy, Device
from .cases import Case
from .check import obstacle
from .fixture import Fixture

Timer = Callable[[], float]
# (node, "cpu" or "gpu", repeats) -> a timer for that many runs, or None if the peer has no such op
Peer = Callable[[Tensor, str, int], Timer | None]

_BATCH_SECONDS = 0.01  # runs are batched to this length, which hides the cost of starting and waiting
_MOST_REPEATS = 200
_LONGEST_WARM_UP = 1.0  # seconds


@dataclass(frozen=True)
class Timing:
    """Median seconds for one run. `others` has the copy's, and each peer's."""

    case: Case
    note: str = ""  # why a time is missing
    nbytes: int = 0
    seconds: float | None = None
    others: dict[str, float] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        head = {"op": self.case.op, "name": self.case.name, "note": self.note}
        return head | {"bytes": self.nbytes, "seconds": self.seconds, "others": self.others}


@cache
def peers() -> dict[str, Peer]:
    """The entry points of the group `ggmlops.peers` whose library is installed."""
    found = {}
    for entry in entry_points(group="ggmlops.peers"):
        try:
            found[entry.name] = entry.load()
        except ImportError:
            continue
    return found


def _timer(device: Device, step: Call | Copy, repeats: int) -> Timer:
    return partial(device.time, device.bind([step] * repeats))


def bench_case(case: Case, device: Device, against: Device | None = None, rounds: int = 9) -> Timing:
    """Time the node, a copy with the same traffic and the peers in turns, so that all meet the same noise."""
    try:
        if outcome := obstacle(case, [device]):
            return Timing(case, f"{outcome.status}: {outcome.detail}")
        node = case.node
        assert node is not None
        if node.layout.count == 0:
            return Timing(case, "skipped: an empty result needs no launch")
        idle_since = time.perf_counter()
        fixture = Fixture(node)
        note = ""
        call = fixture.upload(device)
        once = _timer(device, call, 1)
        repeats = int(np.clip(_BATCH_SECONDS / min(once(), once()), 1, _MOST_REPEATS))
        timers = {"": _timer(device, call, repeats)}
        copied = round_up(ceil_div(traffic(node), 2), 16)  # an odd size could slow it, and flatter the node
        timers["copy"] = _timer(device, plain_copy(device, copied), repeats)
        if against:
            rival = _rival(fixture, against, repeats)
            if isinstance(rival, str):
                note = f"no time for {rival}"
            else:
                timers[against.name] = rival
        for name, peer in peers().items() if device.info.kind != "remote" else ():
            if timer := peer(node, device.info.kind, repeats):
                timers[name] = timer
        if device.info.kind == "gpu":
            _warm_up(timers["copy"], time.perf_counter() - idle_since)
        # The first of each pair wakes that contestant's threads, and lets the last one's go to sleep.
        times = [{name: min(timer(), timer()) for name, timer in timers.items()} for _ in range(rounds)]
    except DeviceError as error:
        return Timing(case, f"crashed: {error}")
    medians = {name: statistics.median(each[name] for each in times) / repeats for name in timers}
    return Timing(case, note, traffic(node), medians.pop(""), medians)


def _warm_up(work: Timer, idle_seconds: float) -> None:
    """A GPU may lower its clocks while a case is prepared, and takes a while to raise them."""
    end = time.perf_counter() + min(idle_seconds, _LONGEST_WARM_UP)
    while time.perf_counter() < end:
        work()


def _rival(fixture: Fixture, device: Device, repeats: int) -> Timer | str:
    """The second device's timer, or why it has none. That costs the first device nothing."""
    try:
        if not (verdict := device.target.supports_op(fixture.node)):
            return verdict.reason
        timer = _timer(device, fixture.upload(device), repeats)
        timer()
    except DeviceError as error:
        return str(error)
    return timer


def replay_overhead(device: Device, nodes: int = 1000, rounds: int = 51) -> float:
    """Median seconds a node for launching, and waiting for, a chain of nodes on tiny tensors."""
    x = result = new_tensor("f32", [8], name="x")
    for index in range(nodes):
        result = result + x if index % 2 else result * 0.5
    ready = plan(result, device.name, fallback="error", fuse=False)
    ready.run(x=np.ones(8))
    return statistics.median(device.time(ready.launch) for _ in range(rounds)) / nodes
