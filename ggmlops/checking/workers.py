"""A check in parts: shards for several machines, and worker processes on one."""

import json
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ..core.errors import DeviceError
from ..core.host import thread_count
from ..runtime.discovery import load_installed_ops, open_device, target
from .cases import Case, from_record
from .check import Outcome, check_case
from .gradients import check_gradient
from .process import WatchedProcess
from .shrink import SHRINK_SECONDS, Shrinker

TIMEOUT = 300.0  # seconds for one case, compiling included
_LONGEST_BATCH = 128
_BATCHES_EACH = 4  # at least, so that all finish at about the same time
_THREAD_VARIABLES = ("GGMLOPS_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def batches(cases: Sequence[Case], indices: Sequence[int], takers: int) -> list[list[int]]:
    """The indices in runs of one op and the same types, which mostly share their kernels."""
    alike = defaultdict(list)
    for index in indices:
        node = cases[index].node
        alike[cases[index].op, node and tuple(each.type for each in (node, *node.parents))].append(index)
    size = min(math.ceil(len(indices) / (takers * _BATCHES_EACH)), _LONGEST_BATCH)
    return [group[start : start + size] for group in alike.values() for start in range(0, len(group), size)]


def shard(cases: Sequence[Case], number: int, count: int) -> list[int]:
    """The indices in shard `number` of `count`, from 1 on. They depend on the cases alone."""
    dealt = batches(cases, range(len(cases)), count)[number - 1 :: count]
    return sorted(index for batch in dealt for index in batch)


@dataclass(frozen=True)
class Checker:
    """All that a process needs to check cases by their indices."""

    load: Callable[[], Sequence[Case]]
    device: str
    against: str | None
    seed: int
    large: bool
    shrinks: bool
    of_gradients: bool = False
    only_uniform: bool = False

    @cached_property
    def cases(self) -> Sequence[Case]:
        return self.load()

    @cached_property
    def check(self) -> Callable[[Case], Outcome]:
        device = open_device(self.device)
        if self.of_gradients:
            return partial(check_gradient, device=device, seed=self.seed)
        other = open_device(self.against) if self.against else None
        return partial(
            check_case,
            device=device,
            against=other,
            seed=self.seed,
            large=self.large,
            only_uniform=self.only_uniform,
        )

    @cached_property
    def shrinker(self) -> Shrinker:
        return Shrinker(self.check)

    def here(self, cases: Sequence[Case], indices: Iterable[int]) -> Iterator[tuple[int, Outcome]]:
        for index in indices:
            outcome = self.check(cases[index])
            wants_small = self.shrinks and outcome.is_fault
            yield index, _with_small(outcome, self.shrinker.shrink(outcome)) if wants_small else outcome

    def in_workers(
        self, cases: Sequence[Case], indices: Sequence[int], jobs: int, timeout: float = TIMEOUT
    ) -> Iterator[tuple[int, Outcome]]:
        """As `here`, in the order of finishing. A worker that dies or hangs costs the case that it was on."""
        waiting = deque(batches(cases, indices, jobs))
        small = dict[str, Outcome]()
        with _threads_each(max(thread_count() // jobs, 1)):
            workers = [_Worker(self, cases, waiting, small, timeout) for _ in range(min(jobs, len(waiting)))]
            try:
                yield from _interleaved([worker.run() for worker in workers])
            finally:
                for worker in workers:
                    worker.stop()


def _with_small(fault: Outcome, small: Outcome | None) -> Outcome:
    return replace(fault, shrunk=small, detail=fault.detail + ("" if small else "; it did not repeat"))


@contextmanager
def _threads_each(count: int) -> Iterator[None]:
    """Workers share the cores, unless the user says otherwise. Libraries read this on import."""
    unset = [name for name in _THREAD_VARIABLES if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, str(count)))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


_Event = Future[Any] | tuple[int, Outcome]  # something to wait for, or a finished case


def _interleaved(ready: list[Iterator[_Event]]) -> Iterator[tuple[int, Outcome]]:
    blocked: dict[Future[Any], Iterator[_Event]] = {}
    while ready:
        for events in ready:
            for event in events:
                if isinstance(event, Future):
                    blocked[event] = events
                    break
                yield event
        ready = [blocked.pop(future) for future in wait(blocked, return_when=FIRST_COMPLETED).done]


class _Worker:
    """The parent's side of one process at a time. Nodes do not travel: it builds the cases itself."""

    def __init__(
        self,
        checker: Checker,
        cases: Sequence[Case],
        waiting: deque[list[int]],
        small: dict[str, Outcome],
        timeout: float,
    ) -> None:
        self._checker = replace(checker)
        self._cases = cases
        self._waiting = waiting
        self._small = small
        self._timeout = timeout
        self._process: WatchedProcess | None = None

    def run(self) -> Iterator[_Event]:
        while self._waiting:
            for index in self._waiting.popleft():
                yield from self._one(index)

    def stop(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None

    def _one(self, index: int) -> Iterator[_Event]:
        if self._process is None:
            self._process = WatchedProcess()
            yield (started := self._process.call(max(self._timeout, TIMEOUT), _start, self._checker))
            if isinstance(started.exception(), BrokenProcessPool):
                raise DeviceError(f"a worker died or hung as it opened {self._checker.device}")
            if started.result() != len(self._cases):
                raise DeviceError("a worker found other cases; ops registered in this process need --jobs 0")
        outcome = None
        try:
            yield (checked := self._process.call(self._timeout, _check, index))
            outcome = Outcome(self._cases[index], **checked.result())
            if self._checker.shrinks and outcome.is_fault:
                seconds = 2 * self._timeout + SHRINK_SECONDS
                yield (shrunk := self._process.call(seconds, _shrink, index, checked.result()))
                small = None
                if found := shrunk.result():
                    line, fields = found
                    small = self._small.setdefault(line, Outcome(from_record(json.loads(line)), **fields))
                outcome = _with_small(outcome, small)
        except BrokenProcessPool:
            how = (
                f"hung: no answer in {self._timeout:g} s, which --timeout sets"
                if self._process.has_hung
                else "died"
            )
            outcome = outcome or Outcome(self._cases[index], "crashed", f"the worker process {how}")
            self.stop()
        # A GPU's context stays broken after a kernel's fault. Real ggml has a process of its own to lose.
        if outcome.status == "crashed" and not target(self._checker.device).backend.is_real_ggml:
            self.stop()
        yield index, outcome


# The worker's side.

_checkers: list[Checker] = []


def _fields(outcome: Outcome) -> dict[str, Any]:
    return {name: value for name, value in vars(outcome).items() if name != "case"}


def _start(checker: Checker) -> int:
    load_installed_ops()
    _checkers.append(checker)
    assert checker.shrinker  # opens the devices
    return len(checker.cases)


def _check(index: int) -> dict[str, Any]:
    (checker,) = _checkers
    return _fields(checker.check(checker.cases[index]))


def _shrink(index: int, fields: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    (checker,) = _checkers
    small = checker.shrinker.shrink(Outcome(checker.cases[index], **fields))
    if small is None or small.case.node is None:
        return None
    return json.dumps(small.case.record), _fields(small)
