"""Threads of our own. They have large stacks, whatever the system or the user gives to others."""

import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from .host import at_fork

_Result = TypeVar("_Result")
_STACK_BYTES = 2**24
_starting = threading.Lock()
at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


def start_thread(work: Callable[[], object], name: str) -> None:
    with _starting:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=work, name=name, daemon=True).start()
        finally:
            threading.stack_size(usual)


def side_by_side(works: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """The results as they come. The standard library's pool refuses work once the main thread has ended."""
    ends: queue.SimpleQueue[tuple[_Result] | BaseException] = queue.SimpleQueue()

    def attempt(work: Callable[[], _Result]) -> None:
        try:
            ends.put((work(),))
        except BaseException as error:
            ends.put(error)

    for work in works:
        start_thread(partial(attempt, work), "ggmlops-worker")
    results = []
    for end in [ends.get() for _ in works]:
        if isinstance(end, BaseException):
            raise end
        results.append(end[0])
    return results


def on_a_large_stack(work: Callable[[], _Result]) -> _Result:
    """For a compiler, which recurses deeply. Only the main thread is known to have the room."""
    return work() if threading.current_thread() is threading.main_thread() else side_by_side([work])[0]
