"""One build of ggml: what it has, and the workers that run it."""

import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

from ggmlops.core.errors import DeviceError, UnreachableError
from ggmlops.core.host import thread_count
from ggmlops.core.types import TYPES
from ggmlops.interop.upstream import FOLDER_VARIABLE, Numbering

from .process import Worker
from .worker.bindings import FILE

_USUAL_FOLDERS = "bin", "lib", "build/bin", "build/bin/Release"
_CONNECT_SECONDS = 15
_CURE = f"name the folder that holds {FILE} in {FOLDER_VARIABLE} or with --libggml"


def named() -> "Library":
    """The library that the environment names now."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        raise DeviceError(f"no build of ggml is named; {_CURE}")
    return _library(Path(os.path.abspath(os.path.expanduser(folder))))


def endpoint(which: str) -> str | None:
    """HOST:PORT, if the device is an RPC server."""
    scheme, _, address = which.partition("=")
    if scheme.lower() != "rpc":
        return None
    host, _, port = address.partition(":")
    if not (host and port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise DeviceError(f"an RPC server is named ggml:rpc=HOST:PORT, got ggml:{which}")
    return address


class Library:
    """Questions go to a worker of their own, so that a gate that aborts costs no device its memory."""

    def __init__(self, folder: Path) -> None:
        if not os.path.isfile(folder / FILE):
            found = [each for each in _USUAL_FOLDERS if os.path.isfile(folder / each / FILE)]
            cure = f"did you mean {folder / found[0]}?" if found else f"{_CURE}, from a shared-library build"
            raise DeviceError(f"there is no {FILE} in {folder}; {cure}")
        self.folder = folder
        self._lock = threading.RLock()
        self._workers: dict[str | None, Worker] = {}
        self._types: dict[str, bool] = {}
        self.memory: dict[str, int] = {}  # of each device that has been opened
        version, names, self.devices = self.ask("describe")
        self.numbering = Numbering(version, names)

    def ask(self, method: str, *arguments: Any) -> Any:
        return self.worker(None).ask(method, *arguments)

    def worker(self, which: str | None) -> Worker:
        """The device's worker, started again if the last one has died."""
        with self._lock:
            if which not in self._workers or not self._workers[which].is_alive:
                worker = Worker(self.folder, f"ggml:{which}" if which else f"the ggml in {self.folder}")
                if which:
                    self.memory[which] = _open(worker, which)
                self._workers[which] = worker
            return self._workers[which]

    def retire(self, which: str) -> None:
        """Stop the device's worker, unless something still lives in it."""
        with self._lock:
            if (worker := self._workers.get(which)) and not worker.handles:
                worker.close()

    def has_type(self, name: str) -> bool:
        if name not in self._types:
            info = TYPES[name]
            try:
                self._types[name] = self.ask("type", info.number) == (name.encode(), info.size, info.block)
            except DeviceError:  # ggml exports no count of its types, and aborts beyond the last
                self._types[name] = False
        return self._types[name]


def _open(worker: Worker, which: str) -> int:
    address = endpoint(which)
    threads = thread_count()
    try:
        return int(
            worker.ask("open", which, address, threads, patience=_CONNECT_SECONDS if address else None)
        )
    except DeviceError as error:
        worker.close()
        if not address:
            raise
        cause = str(error).removeprefix(f"{worker.label}: ")
        hint = "its server must be running, serve no other client and be of the same ggml version"
        raise UnreachableError(f"cannot connect to {worker.label}; {hint} ({cause})") from None


_library = cache(Library)
