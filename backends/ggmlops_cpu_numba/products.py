"""MatMul. A block of `a` is packed as f32 to stay in the second cache, and strips of `b` pass by it."""

import math
from collections.abc import Callable
from typing import Any

from ggmlops.backend import Call
from ggmlops.kernels.products import MatMul
from ggmlops.threads import thread_count

from .compiler import Launch, has, inline, native
from .matrices import (
    RECORD,
    Matrix,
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
from .memory import stack
from .simd import LANES
from .tiles import ROWS, WIDTH, clear, multiplier, multiply, pack, padded, soon

_BLOCK_WIDTH, _BLOCK_DEPTH = (256, 384) if has("avx512f") else (128, 256)
_PITCH = _BLOCK_DEPTH + LANES
_PANELS, _STAGED = _BLOCK_WIDTH * _BLOCK_DEPTH, LANES * _PITCH
_LEAST_HEIGHT = 32 * ROWS  # rows of `b` that repay the packing
_FEW_ROWS = 3  # so few rows of `b` read `a` in place
_FEW_WIDTH, _FEW_ELEMENTS = 1024, 2**16
_ITEMS_PER_THREAD = 8

# The arguments: three records, then numbers.
_DST, _A, _B = range(0, 3 * RECORD, RECORD)
_K, _M, _N, _COUNT, _SPAN, _BAND, _MULTIPLY = range(3 * RECORD, 3 * RECORD + 7)


@inline
def split(number: int, base: int) -> tuple[int, int]:
    """`divmod`, which in Numba could raise."""
    return number // base, number % base


@inline
def _block(args: Any, item: int) -> tuple[Matrix, Matrix, Matrix, int, int]:
    """An item's corner of dst, its a, its corner of b, its first column and its height."""
    span, band = args[_SPAN], args[_BAND]
    rest, piece = split(item, (args[_M] + span - 1) // span)
    rest, level = split(rest, (args[_N] + band - 1) // band)
    i3, i2 = split(rest, args[_COUNT])
    left, top = piece * span, level * band
    dst, a, b = matrix_at(args, _DST, i2, i3), matrix_at(args, _A, i2, i3), matrix_at(args, _B, i2, i3)
    return moved(dst, left, top), a, moved(b, 0, top), left, min(band, args[_N] - top)


def _by_tiles() -> Callable[..., None]:
    def by_tiles(args: Any, begin: int, end: int) -> None:
        panels = stack("f32", _PANELS)
        strip, sums = stack("f32", _STAGED), stack("f32", _STAGED)
        clear(strip, ROWS * _PITCH)
        blocks = (args[_K] + _BLOCK_DEPTH - 1) // _BLOCK_DEPTH
        stride = max(padded((args[_K] + blocks - 1) // blocks), 1)  # `range` must not be able to raise
        for item in range(begin, end):
            dst, a, b, left, height = _block(args, item)
            width = min(args[_SPAN], args[_M] - left)
            for k in range(0, args[_K], stride):
                depth = min(stride, args[_K] - k)
                pack(panels, moved(a, left, k), width, depth)
                for top in range(0, height, ROWS):
                    rows = min(ROWS, height - top)
                    stage(strip, _PITCH, moved(b, k, top), depth, rows)
                    ahead = soon(moved(b, k, top + ROWS), depth) + soon(moved(dst, 0, top), width)
                    multiply(args[_MULTIPLY], sums, strip, panels, (_PITCH, width, depth), ahead)
                    for row in range(rows):
                        merge(moved(dst, 0, top + row), min(k, 1), sums + row * _PITCH, 1, width)

    return by_tiles


def _by_rows() -> Callable[..., None]:
    def by_rows(args: Any, begin: int, end: int) -> None:
        sums = stack("f32", _FEW_WIDTH)
        for item in range(begin, end):
            dst, a, b, left, height = _block(args, item)
            width = min(args[_SPAN], args[_M] - left)
            for row in range(height):
                apply(sums, moved(a, 0, left), moved(b, 0, row), args[_K], width)
                merge(moved(dst, 0, row), 0, sums, 1, width)

    return by_rows


def piece_size(total: int, pieces: int, multiple: int) -> int:
    """The size that cuts `total` into at most that many pieces, as evenly as the multiple allows."""
    return multiple * math.ceil(total / (max(pieces, 1) * multiple))


def wanted_items() -> int:
    threads = thread_count()
    return 1 if threads == 1 else threads * _ITEMS_PER_THREAD


def launch(task: MatMul, call: Call) -> Launch:
    dst, a, b = task.dst, task.a, task.b
    m, n = dst.sizes[:2]
    if m < n if min(m, n) <= _FEW_ROWS else dst.strides[1] == 1:  # vectors run along m
        dst, a, b = dst.turned, b, a
    k, (m, n, *batch) = a.sizes[0], dst.sizes
    matrices = math.prod(batch)
    pieces = math.ceil(wanted_items() / matrices)
    if n <= _FEW_ROWS:
        function, readers, inner = native(_by_rows), (applier(a), row_stager(b)), 0
        # The rows of `b` after the first should find `a` in the cache.
        span = min(_FEW_ELEMENTS // k, _FEW_WIDTH) if a.strides[0] == 1 else _FEW_WIDTH
        span, band = piece_size(m, max(pieces, math.ceil(m / max(span, LANES))), LANES), n
        work = k * m * n // 4
    else:
        a = a.turned
        function, readers, inner = native(_by_tiles), (stager(a), stager(b)), multiplier()
        levels = min(math.ceil(pieces / math.ceil(m / _BLOCK_WIDTH)), n // _LEAST_HEIGHT) or 1
        span = piece_size(m, max(math.ceil(m / _BLOCK_WIDTH), pieces // levels), WIDTH)
        band = piece_size(n, levels, ROWS)
        work = (k + LANES) * max(m, LANES) * (n + LANES) // 16
    records = [
        *record(dst, call, 0, dst),
        *record(a, call, readers[0], dst),
        *record(b, call, readers[1], dst),
    ]
    items = math.ceil(m / span) * math.ceil(n / band) * matrices
    return Launch(function, [*records, k, m, n, batch[0], span, band, inner], items, work * matrices)
