"""The process that compiles, so that a crash in the driver's compiler cannot take the user's with it."""

import json
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress

from ggmlops.core.errors import DeviceError
from ggmlops.runtime.threads import Lock


class Worker:
    """It starts with the first kernel that is not in the cache, and again after a crash.

    With no device, it makes SPIR-V.
    """

    def __init__(self, device_index: int | None) -> None:
        self._device_index = device_index
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = Lock()

    def binary(self, source: str) -> bytes | str:
        """Or the words of the compiler's error. A slow kernel is better than none."""
        with self._lock:
            for options in ("", "-cl-opt-disable"):
                if (answer := self._ask(source, options)) is not None:
                    return answer
        raise DeviceError("sycl-dpctl: the driver's compiler crashed, also without its optimiser")

    def _ask(self, source: str, options: str) -> bytes | str | None:
        process = self._process if self._process and self._process.poll() is None else self._start()
        assert process.stdin and process.stdout
        # Forgotten until it has answered: after an interrupt its answer would be taken for the next.
        self._process = None
        try:
            pickle.dump((source, options), process.stdin)
            process.stdin.flush()
            answer: bytes | str = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return None
        else:
            self._process = process
            return answer
        finally:
            if not self._process:
                _stop(process)

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, json.dumps(self._device_index)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # out of the way of Ctrl-C
        )
        weakref.finalize(self, _stop, process)
        return process


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # which closes the pipes, and waits
        process.kill()


def _serve(device_index: int | None) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the driver prints must not mix with them
    from .device import Compiler, dpctl, sycl_devices  # type: ignore[attr-defined]
    from .spirv import to_spirv

    build: Callable[[str, str], bytes] = to_spirv
    if device_index is not None:
        build = Compiler(dpctl.SyclContext([sycl_devices()[device_index]]), device_index).compile_here
    requests = os.fdopen(0, "rb")
    while requests.peek():
        try:
            answer: bytes | str = build(*pickle.load(requests))
        except dpctl.program.SyclProgramCompilationError as error:
            answer = str(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
