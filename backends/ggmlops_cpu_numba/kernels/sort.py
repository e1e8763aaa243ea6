"""Sort. An entry is a key above an index in one integer, so that entries order as the result must.

A row's entries go on a list. If only the first k are wanted, a full list is sorted and cut to k, and from
then on its last key turns most of the row away, sixteen elements at a time. Threads share out
whole rows.
"""

import math
from collections.abc import Callable
from typing import Any

from ggmlops.lowering.sort import MAGNITUDES

from ..compiler import Argument, Launch, inline, native
from ..lowering import Sort
from .memory import Address, load, pointer, stack, store
from .simd import LANES, Lanes, lane_bits, ramp, where

_FEW = 48  # entries that insertion sorts faster than four passes over the digits do
_DIGITS = 256
_COUNTERS = 4 * 256
_BIAS = 2**31  # makes the keys positive


@inline
def _insert_each(entries: Address, count: int) -> None:
    for done in range(1, count):
        entry = load(entries, done, True)
        place = done
        while place > 0 and load(entries, place - 1, True) > entry:
            store(entries, place, load(entries, place - 1, True), True)
            place -= 1
        store(entries, place, entry, True)


@inline
def _counter(entry: int, digit: int) -> int:
    return digit * _DIGITS + (((entry >> 32) + _BIAS) >> (8 * digit) & (_DIGITS - 1))


@inline
def _sort(entries: Address, other: Address, count: int, starts: Address) -> None:
    """Equal keys must already be in the order of their indices."""
    if count <= _FEW:
        _insert_each(entries, count)
        return
    for counter in range(_COUNTERS):
        store(starts, counter, 0, True)
    for k in range(count):
        entry = load(entries, k, True)
        for digit in range(4):
            counter = _counter(entry, digit)
            store(starts, counter, load(starts, counter, True) + 1, True)
    for digit in range(4):
        total = 0
        for counter in range(digit * _DIGITS, (digit + 1) * _DIGITS):
            size = load(starts, counter, True)
            store(starts, counter, total, True)
            total += size
        for k in range(count):
            entry = load(entries, k, True)
            counter = _counter(entry, digit)
            place = load(starts, counter, True)
            store(other, place, entry, True)
            store(starts, counter, place + 1, True)
        entries, other = other, entries


@inline
def _read_packed(line: Address, index: Lanes, step: int, mask: Lanes) -> Lanes:
    return load(line, index, mask)


@inline
def _read_strided(line: Address, index: Lanes, step: int, mask: Lanes) -> Lanes:
    return load(line, index * step, mask)


def _kernel(word: str, is_packed: bool) -> Callable[..., None]:
    read = _read_packed if is_packed else _read_strided

    def kernel(args: Any, begin: int, end: int, _room: int) -> None:
        dst, src, spare = pointer(args[0], "i32"), pointer(args[1], word), pointer(args[2], "i64")
        n, n1, n2, step, step1, step2, step3 = args[3], args[4], args[5], args[7], args[8], args[9], args[10]
        wanted, room, items, rows = args[11], args[12], args[13], args[14]
        sign, magnitude, infinity = args[15], args[16], args[17]
        starts, batch = stack("i32", _COUNTERS), stack("i64", LANES)
        entries = spare + 2 * room * begin
        for row in range(rows * begin // items, rows * end // items):
            line = src + (row % n1 * step1 + row // n1 % n2 * step2 + row // n1 // n2 * step3)
            count = 0
            limit = _BIAS
            for first in range(0, n, LANES):
                index = ramp(first)
                bits = read(line, index, step, index < n)
                size = bits & magnitude
                key = where(size > infinity, infinity + 1, where(bits < 0, 0 - size, size))
                key = where(sign < 0, 0 - key, key)
                chosen = lane_bits((key < limit) & (index < n))
                if chosen != 0:
                    store(batch, ramp(0), (key << 32) + index, True)
                    for lane in range(LANES):
                        store(entries, count, load(batch, lane, True), True)
                        count += chosen >> lane & 1
                    if count >= room - LANES:
                        _sort(entries, entries + room, count, starts)
                        count = wanted
                        limit = load(entries, wanted - 1, True) >> 32
            if count > wanted:
                _sort(entries, entries + room, count, starts)
            for k in range(wanted):
                store(dst, row * wanted + k, load(entries, k, True), True)

    return kernel


def launch(task: Sort) -> Launch:
    src = task.src
    room, _, items = task.spare.sizes
    rows = math.prod(task.src.sizes[1:])
    args: list[Argument] = [*task.operands]
    args += [*src.sizes, *src.strides, task.dst.sizes[0], room, items, rows]
    args += [-1 if task.descends else 1, *MAGNITUDES[src.operand.type]]
    function = native(_kernel, src.bits.operand.type, src.strides[0] == 1)
    return Launch(function, args, items, rows * (4 * src.sizes[0] + 100 * task.dst.sizes[0]))
