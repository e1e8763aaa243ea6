"""The worker's requests, and the loop that answers them."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import sys
import time
from ctypes import c_char, c_char_p, c_int, c_size_t, c_void_p

from .bindings import Failure, Ggml
from .graphs import Buffer, Program, make_node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from io import BufferedReader
    from typing import Any, BinaryIO

    from .graphs import NodeSpec

_LONGEST_SPIN = 0.5  # seconds


class Server:
    """Each public method is a request. Buffers and programs go by numbers that the other end chooses."""

    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}
        self._programs: dict[int, Program] = {}
        self._fence: int | None = None

    def load(self, folder: str) -> None:
        self.ggml = Ggml(folder)
        self.ggml.backend_load_all_from_path(os.fsencode(folder))

    def describe(self) -> tuple[str, dict[str, list[str]], list[tuple[str, str, int, int]]]:
        """The version, the ops' names and the devices."""
        ggml = self.ggml
        version = "of unknown version"
        if function := ggml.symbol("ggml_version"):
            function.restype = c_char_p
            version = function().decode()
        devices = [self._about(ggml.backend_dev_get(index)) for index in range(ggml.backend_dev_count())]
        return version, ggml.names(), devices

    def exports(self, symbol: str) -> bool:
        return self.ggml.symbol(symbol) is not None

    def type(self, number: int) -> tuple[bytes, int, int]:
        return self.ggml.type_name(number), self.ggml.type_size(number), self.ggml.blck_size(number)

    def supports(self, device: str, node: NodeSpec) -> bool:
        ggml = self.ggml
        context = ggml.context(len(node[2]))
        result = make_node(ggml, context, node)[node[3]]
        answer = ggml.backend_dev_supports_op(ggml.backend_dev_by_name(device.encode()), result)
        ggml.free(context)
        return bool(answer)

    def open(self, name: str, endpoint: str | None, threads: int) -> int:
        """Start the device's backend, and give its memory in bytes."""
        ggml = self.ggml
        device = self._remote(endpoint) if endpoint else ggml.backend_dev_by_name(name.encode())
        self._backend = device and ggml.backend_dev_init(device, None)
        if not self._backend:
            raise Failure("ggml could not start its backend")
        registry = ggml.backend_dev_backend_reg(device)
        if set_threads := ggml.backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads"):
            ctypes.CFUNCTYPE(None, c_void_p, c_int)(set_threads)(self._backend, threads)
        if endpoint:  # a server confirms no graph, so only a read shows that it has finished
            self._fence = -1
            self.allocate(self._fence, 1)
        return self._about(device)[3]

    def allocate(self, number: int, nbytes: int) -> None:
        self._buffers[number] = Buffer(self.ggml, self._backend, nbytes)

    def release(self, number: int) -> None:
        (self._programs.pop(number, None) or self._buffers.pop(number)).free()

    def write(self, number: int, offset: int, data: bytes | bytearray) -> None:
        source = data if isinstance(data, bytes) else _address(data)
        self.ggml.backend_tensor_set(self._buffers[number].whole, source, offset, len(data))

    def read(self, number: int, offset: int, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        self.ggml.backend_tensor_get(self._buffers[number].whole, _address(data), offset, nbytes)
        return data

    def bind(self, number: int, steps: Sequence[tuple[str, Any]]) -> None:
        """Steps are ("node", spec) or ("copy", (source, destination, bytes))."""
        program = self._programs[number] = Program(self.ggml, self._backend, self._buffers)
        for kind, step in steps:
            if kind == "copy":
                program.add_copy(*step)
            else:
                program.add_node(step)
        program.end_graph()

    def run(self, number: int) -> float:
        """Seconds until the device has finished."""
        start = time.perf_counter()
        self._programs[number].run()
        if self._fence:
            self.read(self._fence, 0, 1)
        return time.perf_counter() - start

    def rest(self) -> None:
        """Return when ggml's threads sleep. OpenMP's spin after their work, on cores that others need."""
        end = time.monotonic() + _LONGEST_SPIN
        while _spinning() and time.monotonic() < end:
            time.sleep(0.001)

    def _about(self, device: int) -> tuple[str, str, int, int]:
        ggml = self.ggml
        free = c_size_t()
        total = c_size_t()
        ggml.backend_dev_memory(device, free, total)
        name = ggml.backend_dev_name(device)
        description = ggml.backend_dev_description(device)
        return name.decode(), description.decode().strip(), ggml.backend_dev_type(device), total.value

    def _remote(self, endpoint: str) -> int:
        ggml = self.ggml
        registry = ggml.backend_reg_by_name(b"RPC")
        add = registry and ggml.backend_reg_get_proc_address(registry, b"ggml_backend_rpc_add_server")
        if not add:
            raise Failure("this ggml has no RPC backend; build it with -DGGML_RPC=ON")
        if not (server := ctypes.CFUNCTYPE(c_void_p, c_char_p)(add)(endpoint.encode())):
            raise Failure("no RPC server of this ggml's protocol answers there")
        return int(ggml.backend_reg_dev_get(server, 0))


def _address(data: bytearray) -> int:
    return ctypes.addressof(c_char.from_buffer(data))


def _spinning() -> bool:
    """Whether a thread beside this one is running. Only Linux tells."""
    tasks = "/proc/self/task"
    try:
        for task in set(os.listdir(tasks)) - {str(os.getpid())}:
            with open(f"{tasks}/{task}/stat", "rb") as file:
                if file.read().rpartition(b")")[2].split()[0] == b"R":
                    return True
    except OSError:
        pass
    return False


def _channel() -> tuple[BufferedReader, BinaryIO]:
    if sys.platform == "win32":
        import socket

        shared = socket.fromshare(sys.stdin.buffer.read())
        return shared.makefile("rb"), shared.makefile("wb")
    return open(0, "rb", closefd=False), open(0, "wb")


def _abort_quietly() -> None:
    """An audit aborts hundreds of times, and wants neither core files nor dialogs."""
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(0x3)  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def serve(server: Server) -> None:
    """Answer requests until the other end closes."""
    _abort_quietly()
    requests, replies = _channel()
    with requests, replies:
        while requests.peek(1):
            method, arguments, released, seconds = pickle.load(requests)
            faulthandler.dump_traceback_later(
                2 * seconds + 2, exit=True
            )  # even if nobody is left to end a hang
            try:
                for number in released:
                    server.release(number)
                reply = True, getattr(server, method)(*arguments)
            except Failure as failure:
                reply = False, str(failure)
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
    os._exit(0)  # some backends' destructors abort while buffers are alive
