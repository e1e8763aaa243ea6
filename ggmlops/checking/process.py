"""A worker process that cannot hold up its parent."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

_SECONDS_TO_END = 10


def _begin() -> int:
    os.dup2(2, 1)  # what a driver prints must not mix with the results
    threading.Thread(target=_end_with_parent, daemon=True).start()
    return os.getpid()


def _end_with_parent() -> None:
    """A pool's process would wait for ever for a parent that was killed, and keep its device's memory."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _after(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


class WatchedProcess:
    """A worker process, which is killed if a call takes too long."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._last = self._pool.submit(_begin)
        self.has_hung = False

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        self._last = self._pool.submit(function, *arguments)
        watch = _after(seconds, self._kill)
        self._last.add_done_callback(lambda _: watch.cancel())
        return self._last

    def stop(self) -> None:
        if not self._last.done():
            self._kill()
        watch = _after(_SECONDS_TO_END, self._kill)  # a driver can hang as it shuts down, too
        self._pool.shutdown(cancel_futures=True)
        watch.cancel()

    def _kill(self) -> None:
        self.has_hung = not self._last.done()
        for child in multiprocessing.active_children():
            if not self._started.exception() and child.pid == self._started.result():
                child.kill()
