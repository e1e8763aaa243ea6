"""Threads: how many a CPU device uses, and a lock between them."""

import os
import threading
import weakref

from .errors import DeviceError


def thread_count() -> int:
    """Every CPU device uses the same number, so that their times compare."""
    chosen = os.environ.get("GGMLOPS_THREADS")
    if not chosen:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not chosen.isdecimal() or int(chosen) < 1:
        raise DeviceError(f"GGMLOPS_THREADS must be a positive integer, got {chosen!r}")
    return int(chosen)


class Lock:
    """A reentrant lock that a forked child finds open, since the thread that held it is not there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _open_locks() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_open_locks)
