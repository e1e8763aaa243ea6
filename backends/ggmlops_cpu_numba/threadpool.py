"""The replay: one native loop over a table of launches, with threads that help on the large ones.

The caller posts a launch as chunks in a mailbox and takes chunks itself, so a helper that is asleep, busy
or lost to a fork only costs speed. Numba's own threading layers are not used: they compile slowly, and
some abort on concurrent calls or after a fork.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ggmlops.core.arrays import host_memory
from ggmlops.core.host import YIELD, at_fork
from ggmlops.core.parallel import start_thread
from ggmlops.runtime.backend import Replay

from .compiler import ROOM_BYTES, Launch, has, inline, native
from .kernels.simd import I32, I64, builtin, llvm_call

# A row of the table, which the mailbox starts with a copy of. Its counters get a cache line each.
_FUNCTION, _ARGS, _ITEMS, _CHUNKS, _ROW = range(5)
_UNCLAIMED = 16
_FINISHED = 32
_ACTIVE = 48
_MAILBOX = 64
_CHUNK_WORK = 100_000  # less is not worth another thread's attention
_CHUNKS_PER_THREAD = 16
_IDLE_SPINS = 10_000  # some hundreds of microseconds, which bridges the Python between two replays

_NativeFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)


@builtin
def call_native(_: Any, function: Any, args: Any, begin: Any, end: Any, room: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * 4)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(*[types.int64] * 5), codegen


@builtin
def _words(_: Any, address: Any) -> Any:
    return types.CPointer(types.int64)(address), lambda c, builder, s, xs: builder.inttoptr(
        xs[0], I64.as_pointer()
    )


@builtin
def _peek(_: Any, words: Any, index: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load_atomic(builder.gep(values[0], [values[1]]), "acquire", 8)

    return types.int64(words, types.int64), codegen


@builtin
def _atomic(_: Any, operation: Any, words: Any, index: Any, value: Any) -> Any:
    """Gives the old value. It is a full fence, for streamed stores too."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.atomic_rmw(
            operation.literal_value, builder.gep(values[1], [values[2]]), values[3], "seq_cst"
        )

    return types.int64(operation, words, types.int64, types.int64), codegen


@builtin
def _pause(_: Any, spins: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        if has("sse2"):
            llvm_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif has("neon"):
            llvm_call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # YIELD
        # With more threads than cores, the one that we wait for may need this core.
        with builder.if_then(builder.icmp_signed("==", builder.and_(values[0], I64(255)), I64(255))):
            llvm_call(builder, YIELD, I32)

    return types.void(types.int64), codegen


@builtin
def _memcpy(_: Any, dst: Any, src: Any, nbytes: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        places = [builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2]]
        cgutils.raw_memcpy(builder, *places, values[2], 1)

    return types.void(*[types.int64] * 3), codegen


@inline
def _take_chunks(mailbox: Any, room: int) -> None:
    while _peek(mailbox, _UNCLAIMED) > 0:
        left = _atomic("sub", mailbox, _UNCLAIMED, 1)
        if left > 0:  # the launch cannot change until this chunk is finished
            items, chunks = mailbox[_ITEMS], mailbox[_CHUNKS]
            chunk = chunks - left
            begin, end = items * chunk // chunks, items * (chunk + 1) // chunks
            call_native(mailbox[_FUNCTION], mailbox[_ARGS], begin, end, room)
            _atomic("add", mailbox, _FINISHED, 1)


def _replay() -> Callable[..., None]:
    def replay(table: Any, launches: int, mailbox_address: int, room: int) -> None:
        mailbox = _words(mailbox_address)
        for row in range(0, launches * _ROW, _ROW):
            chunks = table[row + _CHUNKS]
            if chunks == 1 or mailbox_address == 0:
                call_native(table[row + _FUNCTION], table[row + _ARGS], 0, table[row + _ITEMS], room)
                continue
            for field in range(_ROW):
                mailbox[field] = table[row + field]
            mailbox[_FINISHED] = 0
            _atomic("xchg", mailbox, _UNCLAIMED, chunks)
            _take_chunks(mailbox, room)
            spins = 0
            while _peek(mailbox, _FINISHED) < chunks:
                spins += 1
                _pause(spins)

    return replay


def _help() -> Callable[..., None]:
    def help(mailbox: Any, _begin: int, _end: int, room: int) -> None:
        idle = spins = 0
        while idle < _IDLE_SPINS:
            _take_chunks(mailbox, room)
            idle = 0 if _peek(mailbox, _ACTIVE) else idle + 1
            spins += 1
            _pause(spins)

    return help


def _copy() -> Callable[..., None]:
    def copy(args: Any, begin: int, end: int, _room: int) -> None:
        first, last = args[2] * begin // args[3], args[2] * end // args[3]
        _memcpy(args[0] + first, args[1] + first, last - first)

    return copy


class _Room(threading.local):
    """Each thread's own. Its pages cost nothing until a kernel touches them."""

    def __init__(self) -> None:
        self._memory = host_memory(ROOM_BYTES)
        self.address = self._memory.ctypes.data


class Pool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._replay = _NativeFunction(native(_replay))
        self._help = _NativeFunction(native(_help))
        self._room = _Room()
        self._reset()
        at_fork(after_in_child=self._reset)

    def copy(self, dst: int, src: int, nbytes: int) -> Launch:
        """The C library's memcpy, one piece a thread: it picks its best method by the size."""
        return Launch(native(_copy), [dst, src, nbytes, self.threads], self.threads, nbytes)

    def bind(self, launches: Sequence[Launch], keep_alive: object) -> Replay:
        args = np.fromiter(chain.from_iterable(launch.args for launch in launches), np.int64)
        starts = accumulate((8 * len(launch.args) for launch in launches), initial=args.ctypes.data)
        rows = [
            (launch.function, start, launch.items, self._chunks(launch))
            for launch, start in zip(launches, starts, strict=False)
        ]
        table = np.array(rows, np.int64)
        address = table.ctypes.data
        is_shared = any(row[_CHUNKS] > 1 for row in rows)

        def replay(_pointed_to: object = (table, args, keep_alive)) -> None:
            # A second caller runs alone instead of waiting for the helpers.
            if is_shared and self._in_use.acquire(blocking=False):
                try:
                    self._run_with_helpers(address, len(rows))
                finally:
                    self._mailbox[_ACTIVE] = 0
                    self._wanted.clear()
                    self._in_use.release()
            else:
                self._replay(address, len(rows), 0, self._room.address)

        return replay

    def _chunks(self, launch: Launch) -> int:
        if self.threads == 1:
            return 1
        chunks = min(launch.items, launch.work // _CHUNK_WORK, self.threads * _CHUNKS_PER_THREAD)
        return chunks - chunks % self.threads if chunks > self.threads else max(chunks, 1)

    def _run_with_helpers(self, table: int, launches: int) -> None:
        while self._helpers < self.threads - 1:
            start_thread(self._serve, "ggmlops-cpu")
            self._helpers += 1
        self._mailbox[_ACTIVE] = 1
        self._wanted.set()
        self._replay(table, launches, self._mailbox_address, self._room.address)

    def _serve(self) -> None:
        while self._wanted.wait():
            self._help(self._mailbox_address, 0, 0, self._room.address)

    def _reset(self) -> None:
        self._mailbox = host_memory(8 * _MAILBOX).view(np.int64)
        self._mailbox[:] = 0
        self._mailbox_address = self._mailbox.ctypes.data
        self._in_use = threading.Lock()
        self._wanted = threading.Event()
        self._helpers = 0
