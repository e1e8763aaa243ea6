"""Starts a program with the plug-in in it, and serves it until it ends."""

import os
import platform
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import IO, Any

from ..core.errors import DeviceError
from ..runtime.cache import cached, fingerprint
from .session import Run, Session

_FLAGS = ("-std=gnu11", "-O2", "-w", "-shared", "-fPIC", "-pthread", "-x", "c", "-", "-ldl")


def _plugin() -> bytes:
    source = files(__package__).joinpath("plugin.c").read_bytes()

    def build() -> bytes:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        if not shutil.which(compiler[0]):
            raise DeviceError(
                f"the plug-in is built on first use, and there is no C compiler {compiler[0]!r}; "
                "install gcc or clang, or name one in CC"
            )
        with tempfile.TemporaryDirectory() as folder:
            made = Path(folder, "plugin.so")
            done = subprocess.run([*compiler, *_FLAGS, "-o", made], input=source, capture_output=True)
            if done.returncode:
                raise DeviceError(
                    f"{compiler[0]} could not build the plug-in: {done.stderr.decode(errors='replace')}"
                )
            return made.read_bytes()

    return cached("plugin", fingerprint(source, _FLAGS, platform.machine(), platform.libc_ver()), build)


@contextmanager
def _serving(run: Run) -> Iterator[str]:
    """The path of a socket, in a folder that only this user can enter."""

    sessions: dict[socket.socket, threading.Thread] = {}

    def accept() -> None:
        with suppress(OSError):  # when it is shut down
            while True:
                channel = listener.accept()[0]
                sessions[channel] = threading.Thread(
                    target=Session(run, channel).serve, name="ggmlops0", daemon=True
                )
                sessions[channel].start()

    with (
        tempfile.TemporaryDirectory(prefix="ggmlops-") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        path = os.path.join(folder, "socket")
        try:
            listener.bind(path)
        except OSError as error:
            raise DeviceError(f"cannot listen at {path}: {error}; name another folder in TMPDIR") from None
        listener.listen()
        accepting = threading.Thread(target=accept, daemon=True)
        accepting.start()
        try:
            yield path
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            accepting.join()
            # A thread that is still freeing a GPU's memory when Python exits would abort the process.
            for channel, thread in sessions.items():
                with suppress(OSError):  # it has closed itself
                    channel.shutdown(socket.SHUT_RDWR)
                thread.join()


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _wait_passing_signals(start: Callable[[], subprocess.Popen[Any]]) -> int:
    """The handlers come first, since the program may be running, and be signalled, before `start` returns."""
    program: subprocess.Popen[Any] | None = None
    early: list[int] = []

    def forward(number: int, _: Any) -> None:
        if program is None:
            early.append(number)
        # A terminal has sent these to the program too, and a second Ctrl-C means more than the first.
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
            program.send_signal(number)

    numbers = signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
    heeded = [each for each in numbers if signal.getsignal(each) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, forward) for number in heeded}
    try:
        program = start()
        for number in early:
            program.send_signal(number)
        return program.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_program(
    command: Sequence[str], run: Run, environment: Mapping[str, str], output: IO[bytes] | None = None
) -> int:
    """Its exit status, which is negative for a signal. With an `output` it has no streams of ours."""
    if sys.platform != "linux":
        raise DeviceError("running a program on ggmlops0 needs Linux")
    # In memory, its path has no space to confuse LD_PRELOAD, and no mount can forbid to run it.
    with open(os.memfd_create("ggmlops0"), "wb", buffering=0) as plugin, _serving(run) as path:
        plugin.write(_plugin())
        preloaded = f"{environment.get('LD_PRELOAD', '')} /proc/{os.getpid()}/fd/{plugin.fileno()}".strip()
        # Between graphs, ggml's idle threads would spin on the cores that this process needs.
        patient = {"OMP_WAIT_POLICY": "passive"}
        start = partial(
            subprocess.Popen[bytes],
            command,
            stdin=subprocess.DEVNULL if output else None,
            stdout=output,
            stderr=output,
            close_fds=False,
            env={**patient, **environment, "LD_PRELOAD": preloaded, "GGMLOPS_SOCKET": path},
        )
        try:
            return _wait_passing_signals(start)
        except OSError as error:
            raise DeviceError(f"cannot run {command[0]}: {error.strerror}") from None
