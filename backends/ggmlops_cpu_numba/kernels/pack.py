"""Columns as AMX reads them. An item is sixteen: their noise, and then a tile for each step.

A column's noise is the square of the error that rounding both sides is expected to add to a sum with weights
of size 1. Most errors are independent, but those of values that repeat add up.
"""

import math
from collections.abc import Callable
from typing import Any

from ..compiler import Launch, native
from ..lowering import SPLIT_TERMS, Pack
from . import amx
from .matmul import split
from .matrices import RECORD, matrix_at, moved, record, row_stager, stage
from .memory import load, pointer, prefetch, stack, store, transpose
from .simd import LANES, fma, lane_sum, ramp, splat
from .units import UNIT

_DEPTH = 256  # at a time
_TERM_NOISE = 6e-6  # relative to its square
_PACKED, _PITCH, _K, _N, _HEADS = range(RECORD, RECORD + 5)


def _packer(is_split: bool) -> Callable[..., None]:
    terms = SPLIT_TERMS if is_split else 1
    row_words = _DEPTH // 2 * terms
    staged_words = LANES * row_words

    def pack(args: Any, begin: int, end: int, _room: int) -> None:
        values, staged = stack("f32", _DEPTH), stack("i32", staged_words)
        losses = stack("f32", LANES)
        for item in range(begin, end):
            number, tile = split(item, (args[_N] + LANES - 1) // LANES)
            image, head = split(number, args[_HEADS])
            b = moved(matrix_at(args, 0, head, image), 0, tile * LANES)
            height = min(LANES, args[_N] - tile * LANES)
            noises = pointer(args[_PACKED], "f32") + item * args[_PITCH]
            tiles = pointer(args[_PACKED], "i32") + (item * args[_PITCH] + LANES)
            store(noises, ramp(0), 0.0, True)
            store(losses, ramp(0), 0.0, True)
            for first in range(0, args[_K], _DEPTH):
                count = min(_DEPTH, args[_K] - first)
                for column in range(height):
                    coming = pointer(moved(b, first + _DEPTH, column).address, "f32")
                    stage(values, 0, moved(b, first, column), count, 1)
                    total = lost = splat(0.0)
                    for at in range(0, count, UNIT):
                        for line in range(0, UNIT, LANES):
                            prefetch(coming + (at + line))
                        w, x, y, z = amx.unit_at(values, at, count)
                        total += fma(w, w, x * x) + fma(y, y, z * z)
                        out = staged + (column * row_words + at // 2 * terms)
                        if is_split:
                            amx.split_unit(out, (w, x, y, z), False)
                        else:
                            lost += amx.round_unit(out, (w, x, y, z))
                    store(noises, column, load(noises, column, True) + lane_sum(total), True)
                    store(losses, column, load(losses, column, True) + lane_sum(lost), True)
                for word in range(0, ((count + UNIT - 1) & -UNIT) // 2 * terms, LANES):
                    place = tiles + (first // 2 * terms + word) * LANES
                    transpose(place, LANES, staged + word, row_words, height, LANES)
            lost = load(losses, ramp(0), True)
            store(noises, ramp(0), fma(lost, lost, load(noises, ramp(0), True) * _TERM_NOISE), True)

    return pack


def launch(task: Pack) -> Launch:
    pitch, *tiles = task.packed.sizes
    args = [*record(task.b, row_stager(task.b), task.b), task.packed.operand, pitch, *task.b.sizes[:3]]
    return Launch(native(_packer, task.is_split), args, math.prod(tiles), task.packed.operand.size * 2)
