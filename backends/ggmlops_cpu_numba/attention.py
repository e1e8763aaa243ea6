"""Attention: a band of queries meets one block of keys at a time, and its softmax is kept up to date.

A few queries read K and V in place. For more, each block is packed and strips of queries pass by it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ggmlops.backend import Call
from ggmlops.kernels.products import Attention
from ggmlops.kernels.tasks import Strided

from .compiler import Launch, has, inline, native
from .matrices import (
    RECORD,
    Matrix,
    address,
    applier,
    apply,
    matrix_at,
    merge,
    moved,
    record,
    row_stager,
    stage,
    stager,
)
from .memory import Address, load, stack, store
from .products import piece_size, split, wanted_items
from .simd import LANES, Lanes, fma, from_bits, lane_max, lane_sum, ramp, splat, to_int, where
from .tiles import ROWS, WIDTH, clear, multiplier, multiply, pack, padded, soon

_LONGEST = 512 if has("avx512f") else 256  # block of keys
_PITCH = 576 + LANES  # of a strip, which also holds the rows of q and of the result
_STAGED = LANES * _PITCH
_PANELS = 2**16  # elements of a block of K, or of V
_TALLEST, _LEAST_HEIGHT = 176 * ROWS, 16 * ROWS  # a band
_FEW_QUERIES = 2
_INFINITY = np.float32(np.inf)

# The arguments: six records, then numbers. A mask or sinks with no reader is absent.
_DST, _Q, _K, _V, _MASK, _SINKS = range(0, 6 * RECORD, RECORD)
_SIZE, _VALUE_SIZE, _QUERIES, _KEYS, _HEADS, _BAND, _BLOCK, _MULTIPLY = range(6 * RECORD, 6 * RECORD + 8)
_MASK_HEADS, _MASK_BATCH, _SCALE, _SOFTCAP, _SLOPES = range(_MULTIPLY + 1, _MULTIPLY + 6)


@inline
def exp(x: Lanes) -> Lanes:
    """For x up to 0. What would be subnormal is 0."""
    whole = fma(x, 1.442695041, 12582912.0) - np.float32(12582912.0)
    rest = fma(whole, -0.693147181, x)
    power = fma(
        fma(fma(fma(fma(rest, 0.008290315, 0.04189793), rest, 0.16667636), rest, 0.4999915), rest, 0.9999997),
        rest,
        1.0,
    )
    return where(x < -87.0, 0.0, power * from_bits(to_int(where(x > -88.0, whole, 0.0)) + 127 << 23))


@inline
def tanh(x: Lanes) -> Lanes:
    decay = exp(where(x < 0, x + x, -2.0 * x))
    return where(x < 0, decay - 1.0, 1.0 - decay) / (1.0 + decay)


@inline
def _live_keys(live: Address, staged: Address, mask: Matrix, keys: int, queries: int) -> tuple[int, int]:
    """Set `live` to 1 for each key that some query sees, and give the range from the first to the last."""
    clear(live, keys)
    for query in range(queries - 1, -1, -1):  # under a causal mask the last query sees the most
        stage(staged, 0, moved(mask, 0, query), keys, 1)
        count = splat(0.0)
        for key in range(0, keys, LANES):
            at = ramp(key)
            seen = where((load(staged, at, True) == -_INFINITY) | (at >= keys), load(live, at, True), 1.0)
            store(live, at, seen, True)
            count += seen
        if lane_sum(count) == keys:
            break
    first, last = 0, keys
    while first < last and load(live, first, True) == 0:
        first += 1
    while first < last and load(live, last - 1, True) == 0:
        last -= 1
    return first, last


@inline
def _drop_dead_values(panels: Address, live: Address, width: int, keys: int) -> None:
    """A weight of 0 would not hide a NaN."""
    for key in range(keys):
        if load(live, key, True) == 0:
            for column in range(0, width, WIDTH):
                clear(panels + (column * padded(keys) + key * WIDTH), WIDTH)


@inline
def _finish_scores(scores: Address, mask: Address, keys: int, numbers: Any) -> Lanes:
    """Scale, cap and mask a row, and give its highest score."""
    scale, softcap, slope, has_mask = numbers
    if softcap != 0:
        for key in range(0, keys, LANES):
            store(scores, ramp(key), tanh(load(scores, ramp(key), True) * (scale / softcap)), True)
        scale = softcap
    highest = splat(-_INFINITY)
    for key in range(0, keys, LANES):
        at = ramp(key)
        score = load(scores, at, True) * scale
        if has_mask:
            bias = load(mask, at, True)
            score = where(bias == -_INFINITY, bias, fma(bias, slope, score))
        if key + LANES > keys:
            score = where(at < keys, score, -_INFINITY)
        store(scores, at, score, True)
        highest = where(score > highest, score, highest)
    return lane_max(highest)


@inline
def _weigh(scores: Address, masks: Address, state: Any, keys: int, rows: int, numbers: Any) -> None:
    """Turn a strip of scores into weights, and update the rows' highest scores and totals of weights.

    The result is always normalised. Its new value is `keeps` * the old + `gains` * the weighted values.
    """
    peaks, totals, keeps, gains = state
    at, inside = ramp(0), ramp(0) < rows
    for row in range(rows):
        store(keeps, row, _finish_scores(scores + row * _PITCH, masks + row * _PITCH, keys, numbers), True)
    old, new = load(peaks, at, inside), load(keeps, at, inside)
    peak = where(new > old, new, old)
    store(peaks, at, peak, inside)
    peak = where(peak == -_INFINITY, 0.0, peak)
    store(keeps, at, peak, True)
    for row in range(rows):
        line, shift, total = scores + row * _PITCH, load(keeps, row, True), splat(0.0)
        for key in range(0, keys, LANES):
            weight = exp(load(line, ramp(key), True) - shift)
            store(line, ramp(key), weight, True)
            total += weight
        store(gains, row, lane_sum(total), True)
    kept = load(totals, at, inside) * exp(old - peak)
    total = kept + load(gains, at, inside)
    store(totals, at, total, inside)
    gain = where(total == 0, 0.0, 1.0 / total)
    store(keeps, at, kept * gain, True)
    store(gains, at, gain, True)


@inline
def _slope(args: Any, head: int) -> Lanes:
    whole, log_of_base = args[_SLOPES], from_bits(args[_SLOPES + 1])
    return exp(log_of_base * np.float32(head + 1 if head < whole else head - whole + 0.5))


def _attend(is_tiled: bool) -> Callable[..., None]:
    rows_at_once, room = (ROWS, _PANELS) if is_tiled else (1, 1)

    def attend(args: Any, begin: int, end: int) -> None:
        key_panels, value_panels = stack("f32", room), stack("f32", room)
        strip, scores, masks = stack("f32", _STAGED), stack("f32", _STAGED), stack("f32", _STAGED)
        peaks, totals = stack("f32", _TALLEST), stack("f32", _TALLEST)
        keeps, gains, live = stack("f32", LANES), stack("f32", LANES), stack("f32", _LONGEST)
        clear(strip, rows_at_once * _PITCH)
        size, value_size, band, block = args[_SIZE], args[_VALUE_SIZE], args[_BAND], max(args[_BLOCK], 1)
        for item in range(begin, end):
            rest, level = split(item, (args[_QUERIES] + band - 1) // band)
            i3, head = split(rest, args[_HEADS])
            height = min(band, args[_QUERIES] - level * band)
            dst = moved(matrix_at(args, _DST, head, i3), 0, level * band)
            q = moved(matrix_at(args, _Q, head, i3), 0, level * band)
            k, v = matrix_at(args, _K, head, i3), matrix_at(args, _V, head, i3)
            mask = matrix_at(args, _MASK, head % args[_MASK_HEADS], i3 % args[_MASK_BATCH])
            mask, has_mask = moved(mask, 0, level * band), mask.reader != 0
            numbers = from_bits(args[_SCALE]), from_bits(args[_SOFTCAP]), _slope(args, head), has_mask

            store(keeps, 0, -_INFINITY, True)
            if args[_SINKS]:
                stage(keeps, 0, moved(matrix_at(args, _SINKS, 0, 0), head, 0), 1, 1)
            for row in range(0, height, LANES):
                store(peaks, ramp(row), load(keeps, 0, True), True)
                store(totals, ramp(row), 1.0, True)

            is_written = False
            for start in range(0, args[_KEYS], block):
                skipped, keys = 0, min(block, args[_KEYS] - start)
                if has_mask:
                    skipped, keys = _live_keys(live, masks, moved(mask, start, 0), keys, height)
                first, keys = start + skipped, keys - skipped
                if keys == 0:
                    continue
                if is_tiled:
                    pack(key_panels, moved(k, first, 0), keys, size)
                    pack(value_panels, moved(v, 0, first), value_size, keys)
                    if has_mask:
                        _drop_dead_values(value_panels, live + skipped, value_size, keys)
                for top in range(0, height, rows_at_once):
                    rows, below = min(rows_at_once, height - top), top + rows_at_once
                    if is_tiled:
                        stage(strip, _PITCH, moved(q, 0, top), size, rows)
                        ahead = soon(moved(q, 0, below), size) + soon(moved(dst, 0, top), value_size)
                        multiply(args[_MULTIPLY], scores, strip, key_panels, (_PITCH, keys, size), ahead)
                    else:
                        apply(scores, moved(k, 0, first), moved(q, 0, top), size, keys)
                    if has_mask:
                        stage(masks, _PITCH, moved(mask, first, top), keys, rows)
                    _weigh(scores, masks, (peaks + top, totals + top, keeps, gains), keys, rows, numbers)
                    for left in range(0, value_size, _PITCH):
                        width = min(_PITCH, value_size - left)
                        if is_tiled:
                            next_mask = soon(
                                moved(mask if has_mask else q, first * has_mask, below), keys * has_mask
                            )
                            sizes = _PITCH, width, keys
                            multiply(
                                args[_MULTIPLY], strip, scores, value_panels, sizes, next_mask + next_mask
                            )
                        else:
                            weights = Matrix(args[_MULTIPLY], address(scores), 4, 0)
                            apply(strip, moved(v, first, left), weights, keys, width)
                        for row in range(rows):
                            keep, gain = load(keeps, row, is_written), load(gains, row, True)
                            merge(moved(dst, left, top + row), keep, strip + row * _PITCH, gain, width)
                is_written = True
            if not is_written:
                clear(strip, _PITCH)
                for row in range(height):
                    for left in range(0, value_size, _PITCH):
                        merge(moved(dst, left, row), 0, strip, 0, min(_PITCH, value_size - left))

    return attend


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def launch(task: Attention, call: Call) -> Launch:
    dst, q, k, v, mask = task.dst, task.q, task.k, task.v, task.mask
    (size, queries, heads, batch), (value_size, keys) = q.sizes, v.sizes[:2]
    widest = max(size, value_size)
    is_tiled = queries > _FEW_QUERIES and widest <= _PITCH
    if is_tiled:
        k = k.turned
        readers, inner = [stager(q), stager(k), stager(v)], multiplier()
        longest = min(_LONGEST, _PANELS // piece_size(widest, 1, WIDTH) // WIDTH * WIDTH)
    else:
        v = v.turned
        readers, inner = (
            [row_stager(q), applier(k), applier(v, skips_zeros=True)],
            stager(Strided.scratch("f32", (1, 1))),
        )
        longest = _LONGEST
    block = piece_size(keys, math.ceil(keys / longest), WIDTH)
    levels = min(math.ceil(wanted_items() / (heads * batch)), queries // _LEAST_HEIGHT)
    band = piece_size(queries, max(levels, math.ceil(queries / _TALLEST)), ROWS)

    args = record(dst, call, 0, dst)
    for tensor, reader in zip((q, k, v), readers, strict=True):
        args += record(tensor, call, reader, dst)
    for each in (mask, task.sinks):
        args += record(each, call, row_stager(each), each) if each else [0] * (RECORD - 2) + [1, 1]
    whole = 2 ** int(math.log2(heads))
    args += [
        size,
        value_size,
        queries,
        keys,
        heads,
        band,
        block,
        inner,
        *(mask.sizes[2:] if mask else (1, 1)),
    ]
    args += [
        _bits(task.scale),
        _bits(task.softcap),
        whole,
        _bits(-max(task.max_bias, 0) / whole * math.log(2)),
    ]
    work = (size + value_size + LANES) * keys * (queries + ROWS) * heads * batch // 16
    return Launch(native(_attend, is_tiled), args, math.ceil(queries / band) * heads * batch, work)
