"""Memory that tensors use where it lies, and how a change to the file behind it becomes an error."""

import ctypes
import mmap
import os
import signal
import sys
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from ..core.errors import GraphError
from ..core.types import Array

_SA_SIGINFO, _MAP_FIXED = 4, 0x10


class MappedFile:
    """Watches the file of a read-only mapping, for as long as that lasts.

    It holds the file open, so one that is renamed, deleted or replaced by another has not changed.
    """

    def __init__(self, mapping: mmap.mmap, descriptor: int, path: str, error: type[Exception]) -> None:
        self._path = path
        self._error = error
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._state: tuple[int, int] | None = self._present_state()
        start = np.frombuffer(mapping, np.uint8).ctypes.data
        self.addresses = range(start, start + len(mapping))
        _files[mapping] = self
        if sys.platform == "linux":
            _catch_lost_pages()

    def check(self) -> None:
        """Call this after reading, to know that what was read is right."""
        if self._present_state() != self._state:
            raise self._error(
                f"{self._path}: the file was changed while its tensors were in use; load it again. "
                "To replace a file that is in use, write a new one and rename it"
            )

    def blank(self) -> None:
        """Put zeros in the mapping's place, so that a kernel that is reading it can finish."""
        self._state = None
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        start = ctypes.c_void_p(self.addresses.start)
        size = ctypes.c_size_t(len(self.addresses))
        ctypes.CDLL(None).mmap(start, size, mmap.PROT_READ, flags, -1, ctypes.c_long(0))

    def _present_state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


_files: weakref.WeakKeyDictionary[mmap.mmap, MappedFile] = weakref.WeakKeyDictionary()


def _lenders(array: Array) -> list[Any]:
    """The array, what it is a view of, and so on to the owner of the memory."""
    chain: list[Any] = [array]
    while isinstance(last := chain[-1], np.ndarray | memoryview):
        if (lender := last.obj if isinstance(last, memoryview) else last.base) is None:
            break
        chain.append(lender)
    return chain


def file_behind(array: Array) -> MappedFile | None:
    """The file that the array maps read-only, if there is one and it can be watched."""
    *views, owner = _lenders(array)
    if not isinstance(owner, mmap.mmap):
        return None
    if (
        owner not in _files
        and isinstance(view := views[-1], np.memmap)
        and view.mode == "r"
        and view.filename
    ):
        with suppress(OSError), open(view.filename, "rb") as file:
            MappedFile(owner, file.fileno(), str(view.filename), GraphError)
    return _files.get(owner)


def can_borrow(array: Array) -> bool:
    """Whether the array cannot change unseen. That it is read-only says nothing of what it is a view of."""
    return isinstance(_lenders(array)[-1], bytes) or file_behind(array) is not None


class _SignalInfo(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int) for name in ("number", "errno", "code")), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


@cache
def _catch_lost_pages() -> _SignalAction:
    """Reading a page that its file has lost raises SIGBUS, and a file can be cut short during a run.

    The signal comes from a plain load in the reading thread, so it is safe to run Python there. One from any
    other memory goes to the handler that was there before.
    """
    before = _SignalAction()
    sigaction = ctypes.CDLL(None).sigaction

    def handle(number: int, info: Any, _context: Any) -> None:
        is_sent = info.contents.code <= 0
        for file in [] if is_sent else list(_files.values()):
            if info.contents.address in file.addresses:
                file.blank()
                return
        sigaction(number, ctypes.byref(before), None)
        if is_sent:  # a fault comes again by itself
            signal.raise_signal(number)

    action = _SignalAction(handler=_Handler(handle), flags=_SA_SIGINFO)
    sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(before))
    return action  # the cache keeps the handler alive
