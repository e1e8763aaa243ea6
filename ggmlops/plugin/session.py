"""Answers one process of a program, until it ends."""

import mmap
import os
import socket
import sys
import threading
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field

import numpy as np

from ..core.errors import DeviceError, GraphError, UnsupportedOpError
from ..core.integers import round_up
from ..core.types import Array
from ..runtime.backend import Device
from .graphs import Sent, pieces
from .host_buffers import HostBuffers
from .memory import Memory
from .recorder import Recorder
from .runner import Bound, Runner
from .wire import DESCRIPTION_BYTES, FAILED, RECORD, REQUEST, UNKNOWN_GRAPH, WORD, Kind

_SPINS = 20_000  # tries at a message before sleeping: some milliseconds, for the cores are idle beside a GPU


@dataclass
class Run:
    """What all the processes of a program share, and what they have done."""

    device: Device
    refuses_fallback: bool = False
    recorder: Recorder | None = None
    is_dry: bool = False  # nothing is stored or computed, which is enough to record the graphs
    lock: threading.Lock = field(default_factory=threading.Lock)
    processes: int = 0
    graphs: int = 0
    nodes: int = 0
    refusals: Counter[str] = field(default_factory=Counter)  # of distinct nodes, by reason
    errors: set[str] = field(default_factory=set)

    def report(self, error: BaseException) -> None:
        is_ours = isinstance(error, GraphError | DeviceError | UnsupportedOpError)
        if (words := str(error) if is_ours else repr(error)) not in self.errors:
            self.errors.add(words)
            print(f"ggmlops: {words}", file=sys.stderr, flush=True)


class Session:
    def __init__(self, run: Run, channel: socket.socket) -> None:
        self._run = run
        self._channel = channel
        self._memory = Memory(run.device, run.is_dry)
        self._runner = Runner(run.device, self._memory)
        self._is_gpu = run.device.info.kind == "gpu"
        self._spins = _SPINS if self._is_gpu else 0
        self._is_spoilt = False  # by a failure that ggml has no status for: every later graph fails instead
        self._refused: set[tuple[object, ...]] = set()

    def serve(self) -> None:
        """Whatever goes wrong, the channel closes, and so the program does not wait for ever."""
        with self._channel, suppress(ConnectionError):
            for descriptor in socket.recv_fds(self._channel, 1, 1)[1]:
                shared = mmap.mmap(descriptor, 0)
                os.close(descriptor)
                window = np.frombuffer(shared, np.uint8)
                with closing(HostBuffers(self._run.device, shared)) as self._host_buffers:
                    while word := self._receive():
                        with self._run.lock:
                            answer = self._answer_all(window, *WORD.unpack(word))
                        self._channel.send(WORD.pack(answer))

    def _receive(self) -> bytes:
        for _ in range(self._spins // 10):  # each try takes Python that much longer
            try:
                return self._channel.recv(WORD.size, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
        return self._channel.recv(WORD.size)

    def _answer_all(self, window: Array, filled: int) -> int:
        at = answer = 0
        while at < filled:
            kind, nbytes, *numbers = REQUEST.unpack_from(window.data, at)
            at += REQUEST.size
            try:
                answer = self._answer(kind, window[at : at + nbytes], window, *numbers)
            except Exception as error:  # a backend under development can fail in any way
                self._run.report(error)
                self._is_spoilt |= kind in (Kind.WRITE, Kind.FILL, Kind.SUPPORTS)
                answer = FAILED
            at += round_up(nbytes, 8)
        return answer

    def _answer(self, kind: int, given: Array, window: Array, first: int, second: int, third: int) -> int:
        memory, is_dry = self._memory, self._run.is_dry
        match kind:
            case Kind.WRITE if not is_dry:
                memory.write(first, window[second : second + third])
            case Kind.REPLAY:
                bound = self._runner.seen_before(first)
                # While a GPU works, the program can prepare its next graph.
                return self._compute(bound, waits=not self._is_gpu) if bound else UNKNOWN_GRAPH
            case Kind.READ if is_dry:
                window[second : second + third] = 0
            case Kind.READ:
                memory.start_read(first, window[second : second + third])
                self._runner.wait()
            case Kind.WAIT:
                self._runner.wait()
            case Kind.COMPUTE if given.size:
                whole, *more = pieces(given.view(RECORD))
                return min(self._compute_new(each, 0 if more else first) for each in (whole, *more))
            case Kind.SUPPORTS:
                return self._supports(Sent(given.view(RECORD)))
            case Kind.FILL if not is_dry:
                memory.fill(first, second, third)
            case Kind.ALLOCATE:
                return memory.allocate(first)
            case Kind.FREE:
                self._runner.forget(memory.release(first))
            case Kind.ALLOCATE_HOST:
                return self._host_buffers.allocate(first)
            case Kind.FREE_HOST:
                self._host_buffers.free(first)
            case Kind.MEMORY:
                return min((memory.free, memory.total, memory.largest)[first], 2**62)
            case Kind.HELLO:
                return self._greet(given.tobytes().decode(errors="replace"), bool(first), window)
        return 0

    def _greet(self, version: str, is_as_declared: bool, window: Array) -> int:
        self._run.processes += 1
        if not is_as_declared:
            name = f"ggml {version}" if version else "a ggml too old to tell its version"
            detail = ", but its structs are not those of 1.0.0" if version.startswith("1.0.") else ""
            raise DeviceError(
                f"the program has {name}{detail}; ggmlops0 knows the interface of ggml 1.0.x only"
            )
        info = self._run.device.info
        description = f"{info.name}: {info.description}".encode()[: DESCRIPTION_BYTES - 1]
        window[:DESCRIPTION_BYTES] = np.frombuffer(description.ljust(DESCRIPTION_BYTES, b"\0"), np.uint8)
        return self._spins

    def _supports(self, sent: Sent) -> bool:
        try:
            node = sent.last_node()
            verdict = node is None or self._run.device.target.takes_in_a_plan(node)
            reason = "" if verdict or isinstance(verdict, bool) else verdict.reason
        except GraphError as error:
            reason = error.args[0]
        if reason and not sent.is_probe:
            self._refuse(reason, sent.structure.tobytes())
        return not reason

    def _refuse(self, reason: str, *identity: object) -> None:
        self._run.refusals[reason] += identity not in self._refused
        self._refused.add(identity)

    def _compute_new(self, sent: Sent, digest: int) -> int:
        if self._run.recorder:
            self._run.recorder.see(sent, self._memory)
        if self._run.is_dry:
            self._run.nodes += 1
            return 0
        bound = self._runner.prepare(sent, digest)
        for node, verdict in bound.placement.fallbacks:  # the program did not ask, as an RPC server does not
            self._refuse(verdict.reason, node.op, node.op_params, *(each.layout for each in node.parents))
        return self._compute(bound, waits=True)

    def _compute(self, bound: Bound, waits: bool) -> int:
        if self._run.refuses_fallback and self._run.refusals:
            raise UnsupportedOpError(
                f"a node falls back, with --fallback error: {next(iter(self._run.refusals))}"
            )
        if self._is_spoilt:
            return FAILED
        self._runner.start(bound)
        if waits:
            self._runner.wait()
        self._run.graphs += 1
        self._run.nodes += bound.nodes - len(bound.placement.refusals)
        return 0
