"""Threads: how they take turns."""

import _thread
import threading
import weakref
from collections.abc import Callable, Set
from typing import NamedTuple, TypeVar

from ..core.host import at_fork

_Result = TypeVar("_Result")


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that a forked child finds open, since the thread that held it is not there.

    `with` runs none of our Python, so an interrupt cannot leave it taken.
    """

    def __init__(self) -> None:
        _locks.add(self)


class _Turn(NamedTuple):
    going: _thread.LockType  # held until the turn is over
    used: Set[int]
    written: Set[int]


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_turns: list[_Turn] = []
_queueing = Lock()
_this_thread = threading.local()


def in_turn(work: Callable[[], _Result], used: Set[int], written: Set[int]) -> _Result:
    """Do the work once those who came earlier have finished with what it writes, and writing what it uses.

    Things are named by their `id`, and `used` includes `written`. A turn ends by its lock alone, so an
    interrupt leaves nothing to clear up.
    """
    if (outer := getattr(_this_thread, "inside", None)) and outer.locked():
        return work()  # as a part of the thread's turn, for which others may be waiting
    with (inside := threading.Lock()), (going := threading.Lock()):
        _this_thread.inside = inside  # not `going`, which those who wait hold for a moment
        with _queueing:
            earlier = [turn for turn in _turns if turn.going.locked()]
            _turns[:] = [*earlier, _Turn(going, used, written)]
        for turn in earlier:
            if not (written.isdisjoint(turn.used) and used.isdisjoint(turn.written)):
                with turn.going:
                    pass
        return work()


def _open_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]
    _turns.clear()


at_fork(after_in_child=_open_locks)
