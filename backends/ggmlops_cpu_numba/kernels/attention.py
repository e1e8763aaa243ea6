"""Attention: a band of queries meets one block of keys at a time, and its softmax is kept up to date.

A few queries read K and V in place. For more, each block is packed and strips of queries pass by it.
A thread takes one band of one head through all the keys.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ggmlops.codegen.attention import Attention
from ggmlops.codegen.strided import Strided

from ..compiler import Launch, has, inline, native
from ..lowering import FEW_QUERIES
from .block_rows import keys_reader, values_reader
from .matmul import piece_size, split, wanted_items
from .matrices import (
    RECORD,
    Matrix,
    address,
    applier,
    apply,
    matrix_at,
    moved,
    record,
    row_stager,
    stage,
    stager,
)
from .memory import Address, in_room, load, pointer, stack, store
from .simd import LANES, fma, from_bits, lane_sum, ramp, splat, where
from .softmax import INFINITY, Scoring, decay, weigh
from .tiles import ROWS, WIDTH, clear, multiplier, multiply, pack, padded, soon

_LONGEST = 512 if has("avx512f") else 256  # block of keys
_PITCH = 576 + LANES  # of a strip, which also holds the rows of q and of the result
_STAGED = LANES * _PITCH
_PANELS = 2**16  # elements of a block of K, or of V
_LEAST_HEIGHT, _TALLEST = 16 * ROWS, 176 * ROWS  # a band

# The arguments: six records, then numbers. A mask or sinks with no reader is absent. The helper is the
# multiplier, or for a few queries the reader of their weights.
_DST, _Q, _K, _V, _MASK, _SINKS = range(0, 6 * RECORD, RECORD)
_SIZE, _VALUE_SIZE, _QUERIES, _KEYS, _HEADS, _BAND, _BLOCK, _HELPER = range(6 * RECORD, 6 * RECORD + 8)
_MASK_HEADS, _MASK_BATCH, _SCALE, _SOFTCAP, _WHOLE, _LOG_OF_BASE = range(_HELPER + 1, _HELPER + 7)
_ABSENT = [0] * (RECORD - 2) + [1, 1]


@inline
def _live_keys(live: Address, staged: Address, mask: Matrix, keys: int, queries: int) -> tuple[int, int]:
    """Set `live` to 1 for each key that some query sees, and give the range from the first to the last."""
    clear(live, keys)
    for query in range(queries - 1, -1, -1):  # under a causal mask the last query sees the most
        stage(staged, 0, moved(mask, 0, query), keys, 1)
        count = splat(0.0)
        for key in range(0, keys, LANES):
            at = ramp(key)
            seen = where((load(staged, at, True) == -INFINITY) | (at >= keys), load(live, at, True), 1.0)
            store(live, at, seen, True)
            count += seen
        if lane_sum(count) == keys:
            break
    first = 0
    last = padded(keys)
    while last and lane_sum(load(live, ramp(last - LANES), True)) == 0:
        last -= LANES
    while last and load(live, last - 1, True) == 0:
        last -= 1
    while first < last and load(live, first, True) == 0:
        first += 1
    return first, last


@inline
def _is_finite(row: Address, columns: int) -> bool:
    zeros = splat(0.0)
    for column in range(0, columns, LANES):
        zeros = fma(load(row, ramp(column), True), 0.0, zeros)
    return bool(lane_sum(zeros) == 0)


@inline
def _add_seen_values(
    out: Address, weights: Address, panels: Address, columns: int, keys: tuple[int, int]
) -> None:
    """One row of `multiply`, without the keys whose weight is 0. Their values may be NaN."""
    seen, packed = keys
    for column in range(0, columns, LANES):
        total = splat(0.0)
        panel = panels + (column // WIDTH * WIDTH * padded(packed) + column % WIDTH)
        for key in range(seen):
            weight = load(weights, key, True)
            if weight != 0:
                total = fma(load(panel, ramp(key * WIDTH), True), weight, total)
        store(out, ramp(column), total, True)


@inline
def _merge(dst: Matrix, keep: float, row: Address, gain: float, columns: int) -> None:
    """The first row of `dst` becomes `keep * itself + gain * row`. With `keep` 0 it is not read."""
    out = pointer(dst.address, "f32")
    for column in range(0, columns, LANES):
        at = ramp(column)
        new = load(row, at, True) * gain
        if keep != 0:
            new = fma(load(out, at, at < columns), keep, new)
        store(out, at, new, at < columns)


@inline
def _scoring(args: Any, head: int) -> Scoring:
    power = np.float32(head + 1 if head < args[_WHOLE] else head - args[_WHOLE] + 0.5)
    slope = decay(from_bits(args[_LOG_OF_BASE]) * power)
    return Scoring(from_bits(args[_SCALE]), from_bits(args[_SOFTCAP]), slope, args[_MASK] != 0)


@inline
def _start(args: Any, head: int, peaks: Address, totals: Address, queries: int) -> None:
    """The sink is the first score. With none, the first real score wipes out its weight of 1."""
    store(peaks, 0, -INFINITY, True)
    if args[_SINKS]:
        stage(peaks, 0, moved(matrix_at(args, _SINKS, 0, 0), head, 0), 1, 1)
    sink = load(peaks, 0, True)
    for row in range(0, queries, LANES):
        store(peaks, ramp(row), sink, True)
        store(totals, ramp(row), 1.0, True)


def _attend(is_tiled: bool) -> Callable[..., None]:
    rows_at_once, panel = (ROWS, _PANELS) if is_tiled else (1, 1)

    def attend(args: Any, begin: int, end: int, room: int) -> None:
        key_panels, value_panels = in_room(room, "f32", panel), in_room(room, "f32", panel)
        strip, scores = in_room(room, "f32", _STAGED), in_room(room, "f32", _STAGED)
        peaks, totals = in_room(room, "f32", _TALLEST), in_room(room, "f32", _TALLEST)
        biases, live = stack("f32", _LONGEST), stack("f32", _LONGEST)
        keeps, gains = stack("f32", LANES), stack("f32", LANES)
        clear(strip, rows_at_once * _PITCH)
        size, value_size, band, helper = args[_SIZE], args[_VALUE_SIZE], args[_BAND], args[_HELPER]
        block = max(args[_BLOCK], 1)  # `range` must not be able to raise
        for item in range(begin, end):
            rest, level = split(item, (args[_QUERIES] + band - 1) // band)
            i3, head = split(rest, args[_HEADS])
            height = min(band, args[_QUERIES] - level * band)
            how = _scoring(args, head)
            dst = moved(matrix_at(args, _DST, head, i3), 0, level * band)
            q = moved(matrix_at(args, _Q, head, i3), 0, level * band)
            k, v = matrix_at(args, _K, head, i3), matrix_at(args, _V, head, i3)
            mask = matrix_at(args, _MASK, head % args[_MASK_HEADS], i3 % args[_MASK_BATCH])
            mask = moved(mask, 0, level * band)
            is_written = False
            _start(args, head, peaks, totals, height)
            for start in range(0, args[_KEYS], block):
                skipped = 0
                keys = min(block, args[_KEYS] - start)
                if how.has_mask:
                    skipped, keys = _live_keys(live, biases, moved(mask, start, 0), keys, height)
                first, keys = start + skipped, keys - skipped
                if keys == 0:
                    continue
                if is_tiled:
                    pack(key_panels, moved(k, first, 0), keys, size)
                    pack(value_panels, moved(v, 0, first), value_size, keys)
                for top in range(0, height, rows_at_once):
                    rows = min(rows_at_once, height - top)
                    below = top + rows_at_once
                    ahead = soon(moved(q, 0, below), size), soon(moved(dst, 0, top), value_size)
                    seen = keys
                    if is_tiled:
                        if how.has_mask:  # a causal one hides the later keys from the whole strip
                            seen = max(_live_keys(live, biases, moved(mask, first, top), keys, rows)[1], 1)
                        stage(strip, _PITCH, moved(q, 0, top), size, rows)
                        multiply(
                            helper, (scores, _PITCH), (strip, _PITCH), key_panels, seen, size, False, ahead
                        )
                    else:
                        apply(scores, moved(k, 0, first), moved(q, 0, top), size, keys)
                    if how.has_mask:
                        ahead = soon(moved(mask, first, below), keys), ahead[1]
                    state = peaks + top, totals + top, keeps, gains, biases
                    weigh(scores, _PITCH, moved(mask, first, top), state, seen, rows, how)
                    for left in range(0, value_size, _PITCH):
                        width = min(_PITCH, value_size - left)
                        if is_tiled:
                            for column in range(0, width, WIDTH):
                                out, weights = (strip + column, _PITCH), (scores, _PITCH)
                                values, some = (
                                    value_panels + column * padded(keys),
                                    min(WIDTH, width - column),
                                )
                                multiply(helper, out, weights, values, some, seen, False, ahead)
                            # A value that is not finite spoils every row, the first too.
                            for row in range(rows if how.has_mask and not _is_finite(strip, width) else 0):
                                at = row * _PITCH
                                _add_seen_values(strip + at, scores + at, value_panels, width, (seen, keys))
                        else:
                            apply(
                                strip,
                                moved(v, first, left),
                                Matrix(helper, address(scores), 4, 0),
                                keys,
                                width,
                            )
                        for row in range(rows):
                            keep, gain = load(keeps, row, is_written), load(gains, row, True)
                            _merge(moved(dst, left, top + row), keep, strip + row * _PITCH, gain, width)
                is_written = True
            for row in range(0 if is_written else height):
                for column in range(0, value_size, LANES):
                    store(
                        pointer(moved(dst, 0, row).address, "f32"),
                        ramp(column),
                        0.0,
                        ramp(column) < value_size,
                    )

    return attend


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def launch(task: Attention) -> Launch:
    dst, q, k, v, mask = task.dst, task.q, task.k, task.v, task.mask
    size, queries, heads, batch = q.sizes
    value_size, keys = v.sizes[:2]
    assert dst.strides[0] == 1 or value_size == 1, "a result is packed"
    widest = max(size, value_size)
    is_tiled = queries > FEW_QUERIES and widest <= _PITCH
    if is_tiled:
        k = k.transposed
        readers = [stager(q), stager(k), stager(v)]
        helper = multiplier()
        longest = min(_LONGEST, _PANELS // piece_size(widest, 1, WIDTH) // WIDTH * WIDTH)
    else:
        v = v.transposed
        of_k = native(keys_reader, k.operand.type) if k.block > 1 else applier(k)
        of_v = native(values_reader, v.operand.type) if v.block > 1 else applier(v, skips_zeros=True)
        readers = [row_stager(q), of_k, of_v]
        helper = stager(Strided.scratch("f32", (1, 1)))
        longest = _LONGEST
    block = piece_size(keys, math.ceil(keys / longest), WIDTH)
    levels = min(math.ceil(wanted_items() / (heads * batch)), queries // _LEAST_HEIGHT)
    band = piece_size(queries, max(levels, math.ceil(queries / _TALLEST)), ROWS)

    args = record(dst, 0, dst)
    for tensor, reader in zip((q, k, v), readers, strict=True):
        args += record(tensor, reader, dst)
    for each in (mask, task.sinks):
        args += record(each, row_stager(each), each) if each else _ABSENT
    args += [size, value_size, queries, keys, heads, band, block, helper]
    args += mask.sizes[2:] if mask else (1, 1)
    whole = 2 ** int(math.log2(heads))
    log_of_base = -max(task.max_bias, 0) / whole * math.log(2)
    args += [_bits(task.scale), _bits(task.softcap), whole, _bits(log_of_base)]
    work = (size + value_size + LANES) * keys * (queries + ROWS) * heads * batch // 16
    return Launch(native(_attend, is_tiled), args, math.ceil(queries / band) * heads * batch, work)
