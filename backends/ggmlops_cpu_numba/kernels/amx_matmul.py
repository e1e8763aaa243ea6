"""MatMul on AMX. A strip of `a` is decoded into the first cache, and columns pass by it from the second.

A column whose sums are too small for bf16's precision, or not finite, is taken again by itself.
"""

from collections.abc import Callable
from typing import Any

from ggmlops.core.host import thread_count
from ggmlops.core.integers import ceil_div
from ggmlops.core.types import QUANTISED, TYPES

from ..compiler import Launch, inline, native
from ..lowering import SPLIT_TERMS, AmxProduct
from . import amx, mmvq
from .amx import FETCHED_LINES, STRIP, TILE
from .blocks import decoded_sizes
from .matmul import COUNT, INNER, TABLE, K, N, Pieces, block_of, launch_in, piece_size, run_epilogue
from .matrices import (
    SUMS_PITCH,
    VECTOR_DEPTH,
    VECTOR_PITCH,
    Matrix,
    applier,
    apply_to_several,
    moved,
    row_stager,
)
from .memory import Address, in_room, load, pointer, prefetch, transpose
from .rounding import bears_bf16, noise_gauge
from .simd import LANES
from .units import GROUP, UNIT

_WIDEST, _TALLEST = 512, 256  # an item's rows of `a`, and its columns
_PACKED = 2**16  # words of the columns that stay in the second cache
_DEPTH, _SPLIT_DEPTH = 512, 128  # of a strip
_STRIP_WORDS = STRIP * _DEPTH // 2
_SUMS = _WIDEST * (_TALLEST + LANES)  # a route's first column may lie anywhere in its tile
_TURNED = LANES * _WIDEST
_ITEMS_PER_THREAD = 2


def _of_blocks(type: str) -> Callable[..., None]:
    elements, nbytes = decoded_sizes(type)

    @inline
    def decode(out: Address, row: Matrix, depth: int, ahead: int) -> None:
        """An odd last block is taken twice, and meets zeros."""
        for k in range(0, depth, elements):
            early = pointer(row.address + k // elements * nbytes, "i8")
            for line in range(0, nbytes, 64):
                prefetch(early + (ahead + line))
            amx.decode_step(type, out + k * LANES, early, early + (row.step if k + GROUP < depth else 0))

    return decode


def _of_floats(type: str) -> Callable[..., None]:
    @inline
    def decode(out: Address, row: Matrix, depth: int, ahead: int) -> None:
        src = pointer(row.address, type)
        for k in range(0, depth, UNIT):
            for line in range(0, UNIT, 32):
                prefetch(src + (k + line + ahead // 2))
            amx.split_unit(out + k * SPLIT_TERMS * LANES, amx.unit_at(src, k, depth), True)

    return decode


def _multiplier(type: str) -> Callable[..., None]:
    block = TYPES[type].block
    decode = _of_blocks(type) if block > 1 else _of_floats(type)
    terms, deepest = (1, _DEPTH) if block > 1 else (SPLIT_TERMS, _SPLIT_DEPTH)

    @inline
    def multiply(sums: Address, strip: Address, a: Matrix, columns: Any, sizes: tuple[int, int, int]) -> None:
        packed, pitch = columns
        length, width, tiles = sizes
        stride = max(2 * _PACKED // (tiles * LANES * terms) & -deepest, deepest)
        for first in range(0, length, stride):
            stop = min(first + stride, length)
            for top in range(0, width, STRIP):
                # Each strip fetches its share of the columns' next terms.
                coming = 2 * LANES * terms * (stop - first) + top // STRIP * FETCHED_LINES % LANES * 64
                for k in range(first, stop, deepest):
                    depth = min(deepest, stop - k)
                    goes_on = k + depth < stop
                    ahead = (
                        depth // block * a.step
                        if goes_on
                        else STRIP * a.pitch - (k - first) // block * a.step
                    )
                    for row in range(STRIP):  # the last fills the strip
                        decode(
                            strip + row * LANES, moved(a, k // block, min(top + row, width - 1)), depth, ahead
                        )
                    steps = (depth + UNIT - 1) // UNIT * 2 * terms
                    for tile in range(0, tiles, 2):
                        out = sums + (top * tiles + tile * STRIP) * LANES
                        place = packed + (tile * pitch + k // 2 * terms * LANES)
                        operands = out, strip, place, pitch, steps, k > 0, coming
                        if tile + 1 < tiles:
                            amx.multiply(2, operands)
                        else:
                            amx.multiply(1, operands)

    return multiply


@inline
def _no_noise(matrix: Address, pitch: int, columns: int, rows: int) -> float:
    return 0.0


def _by_amx(type: str) -> Callable[..., None]:
    block = TYPES[type].block
    multiply = _multiplier(type)
    gauge, terms = (noise_gauge(type, samples=64), 1) if block > 1 else (_no_noise, SPLIT_TERMS)

    def by_amx(args: Any, begin: int, end: int, room: int) -> None:
        sums, strip = in_room(room, "f32", _SUMS), in_room(room, "i32", _STRIP_WORDS)
        turned = in_room(room, "f32", _TURNED)
        spare = in_room(room, "f32", VECTOR_PITCH), in_room(room, "f32", SUMS_PITCH), VECTOR_DEPTH
        pitch = LANES + (args[K] + UNIT - 1) // UNIT * 2 * terms * TILE
        amx.take_tiles()
        for item in range(begin, end):
            a, b, left, right, top, bottom, batch = block_of(args, item)
            if top >= bottom:
                continue
            a, width = moved(a, 0, left), right - left
            tiles = (bottom - 1) // LANES - top // LANES + 1
            number = 0 if args[TABLE] else batch[0] + batch[1] * args[COUNT]
            packed = (
                pointer(args[INNER], "f32")
                + (number * ((args[N] + LANES - 1) // LANES) + top // LANES) * pitch
            )
            multiply(sums, strip, a, (packed + LANES, pitch), (args[K], width, tiles))
            noise = gauge(pointer(a.address, "i8"), a.pitch, args[K], width)
            for tile in range(tiles):
                for row in range(0, width, LANES):
                    place = sums + ((row & -STRIP) * tiles + tile * STRIP + row % STRIP) * LANES
                    transpose(turned + row, _WIDEST, place, LANES, LANES, LANES)
                start = (top // LANES + tile) * LANES
                first, stop = max(start, top), min(start + LANES, bottom)
                for column in range(first, stop):
                    line = turned + (column - start) * _WIDEST
                    if not bears_bf16(line, width, noise, load(packed, tile * pitch + column - start, True)):
                        apply_to_several(line, spare, a, (moved(b, 0, column), 1), args[K], width, block)
                run_epilogue(
                    args, turned + (first - start) * _WIDEST, _WIDEST, (left, right, first, stop), batch
                )
        amx.release_tiles()

    return by_amx


def launch(task: AmxProduct) -> Launch:
    assert task.pack
    m, n, heads, images = task.dst.sizes
    type = task.a.operand.type
    band = piece_size(n, ceil_div(n, _TALLEST), LANES)
    others = ceil_div(n, band) * heads * images
    threads = thread_count()
    across = ceil_div(max(ceil_div(m, _WIDEST) * others, _ITEMS_PER_THREAD * threads), threads) * threads
    span = piece_size(m, max(across // others, ceil_div(m, _WIDEST)), STRIP)
    readers = native(mmvq.applier, type, 1) if type in QUANTISED else applier(task.a), row_stager(task.b)
    work = (task.a.sizes[0] + LANES) * max(m, LANES) * (n + 4 * LANES) // 64
    return launch_in(Pieces(native(_by_amx, type), readers, task.pack.packed.operand, span, band, work), task)
