"""Our end of a worker: its requests, and its death as a DeviceError with ggml's last words."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from ggmlops.core.errors import DeviceError

_PROGRAM = """
import sys
sys.path.append({folder!a})
from worker.server import Server, serve
{setup}
serve(server)
"""
_DEFAULT_TIMEOUT = 120
_LONGEST_TIMEOUT = 10**6
_ABORTED = (3, 0xC0000409) if sys.platform == "win32" else (-signal.SIGABRT,)
# ggml would start a debugger at each abort, and keep LLVM's OpenMP threads spinning for 200 ms.
_ENVIRONMENT = {"GGML_NO_BACKTRACE": "1", "KMP_BLOCKTIME": "5"}


def timeout() -> float:
    """Seconds after which a request counts as a hang."""
    text = os.environ.get("GGMLOPS_LIBGGML_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    with suppress(ValueError):
        if float(text) > 0:
            return min(float(text), _LONGEST_TIMEOUT)
    raise DeviceError(f"GGMLOPS_LIBGGML_TIMEOUT must be a positive number of seconds, got {text!r}")


class Handle:
    """A buffer or a program in a worker, released with its last reference."""

    def __init__(self, worker: "Worker", number: int, needs: object) -> None:
        self.worker = worker
        self.number = number
        self._needs = needs


class Worker:
    """One process with the library loaded. `label` starts each of its errors."""

    def __init__(self, folder: Path, label: str, setup: str = "server = Server()") -> None:
        self.label = label
        self._owner = os.getpid()
        self.has_died = False  # of its own accord
        self._end = ""
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._released: deque[int] = deque()
        self.handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        with theirs:
            program = _PROGRAM.format(folder=str(Path(__file__).parent), setup=setup)
            self._process = _start(program, theirs, self._log)
        self._replies = self._socket.makefile("rb")
        resources = self._replies, self._socket, self._log
        self._stop = weakref.finalize(self, _stop, self._owner, self._process, resources)
        self.ask("load", str(folder))

    @property
    def is_alive(self) -> bool:
        """A forked child must leave its parent's worker alone."""
        return self._stop.alive and self._owner == os.getpid()

    def close(self, why: str = "it was stopped") -> None:
        self._end = self._end or why
        self._stop()

    def require_alive(self) -> None:
        if not self.is_alive:
            why = self._end or "this process was forked"
            raise DeviceError(f"{self.label} has lost its memory, so plan again. Before that, {why}")

    def create(self, method: str, *arguments: Any, needs: object = None) -> Handle:
        """A request whose result stays in the worker, and keeps `needs` alive."""
        handle = Handle(self, next(self._numbers), needs)
        self.ask(method, handle.number, *arguments)
        # The collector may run in the middle of a request, so releases travel with the next one.
        weakref.finalize(handle, self._released.append, handle.number)
        self.handles.add(handle)
        return handle

    def ask(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        seconds = min(timeout(), patience or _LONGEST_TIMEOUT)
        with self._lock:
            self.require_alive()
            released = [self._released.popleft() for _ in range(len(self._released))]
            request = pickle.dumps((method, arguments, released, seconds), pickle.HIGHEST_PROTOCOL)
            self._log.truncate(0)
            self._log.seek(0)  # on Windows the worker writes wherever we left off
            self._socket.settimeout(seconds)
            try:
                self._socket.sendall(request, getattr(socket, "MSG_NOSIGNAL", 0))
                succeeded, value = pickle.load(self._replies)
            except TimeoutError:
                self.close(f"ggml hung: no answer in {seconds:g} s, which GGMLOPS_LIBGGML_TIMEOUT sets")
                raise DeviceError(f"{self.label}: {self._end}") from None
            except (OSError, EOFError, pickle.UnpicklingError):
                self.has_died = True
                self.close(self._cause_of_death())
                raise DeviceError(f"{self.label}: {self._end}") from None
            except BaseException:  # the reply would be taken for the next request's
                self.close("a request was interrupted")
                raise
        if not succeeded:
            raise DeviceError(f"{self.label}: {value}")
        return value

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(0)
        # Each of ggml's threads says the same, after the full path of the source file.
        said = self._log.read().decode(errors="replace")
        places = re.findall(r"[\w.+-]+\.\w+:\d+: (?:(?!/\S+:\d+: ).)+", said)
        words = [*said.strip().splitlines()[-1:], *places[:1]][-1:]
        status = self._process.returncode or 0
        if status in _ABORTED:
            how = "aborted"
        else:
            how = f"died ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
        return ": ".join([f"ggml {how}", *words]).strip()


def _start(program: str, channel: socket.socket, log: IO[bytes]) -> subprocess.Popen[Any]:
    """With the channel as its standard input, and out of the way of Ctrl-C."""
    arguments = "-I", "-S", "-c", program
    start = partial(subprocess.Popen, stdout=log, stderr=log, env=_ENVIRONMENT | os.environ)
    if sys.platform == "win32":
        # A socket is handed to one process by its number. A virtual environment's Python starts another.
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
        process = start([sys._base_executable, *arguments], stdin=subprocess.PIPE, creationflags=flags)
        with process.stdin:
            process.stdin.write(channel.share(process.pid))
        return process
    return start([sys.executable, *arguments], stdin=channel.fileno(), start_new_session=True)


def _stop(owner: int, process: "subprocess.Popen[bytes]", resources: tuple[Any, ...]) -> None:
    if owner == os.getpid():
        process.kill()
        process.wait()
    for resource in resources:
        resource.close()
