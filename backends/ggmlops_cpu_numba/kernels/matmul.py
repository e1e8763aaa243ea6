"""MatMul. A block of `a` is packed, as f32 or bytes, for the second cache, and strips of `b` pass by it.

Sums gather in the launch's room. Each finished strip goes to the task's formulas, which store it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.strided import Strided
from ggmlops.core.host import thread_count
from ggmlops.core.integers import ceil_div
from ggmlops.core.types import TYPES

from ..compiler import Argument, Launch, has, inline, native
from ..threadpool import call_native
from . import map, mmq, mmvq
from .matrices import (
    ALL_SUMS,
    ALL_VECTORS,
    MOST_ROWS,
    MOST_VECTORS,
    RECORD,
    SUMS_PITCH,
    VECTOR_DEPTH,
    VECTOR_PITCH,
    Matrix,
    address,
    applier,
    apply_to_several,
    matrix_at,
    moved,
    record,
    row_stager,
    spill,
    stage,
    stager,
)
from .memory import Address, in_room, load, pointer
from .rounding import is_swamped
from .simd import LANES
from .tiles import ROWS, WIDTH, Strip, clear, multiplier, multiply, pack, padded, soon

# The width and the depth of a packed block of `a`.
_IN_FLOATS = (256, 384) if has("avx512f") else (128, 256)
_IN_BYTES = mmq.WIDEST, mmq.DEPTH
_LEAST_HEIGHT = 32 * ROWS  # of a band of `b`, which must repay the packing
_TALLEST = 720  # and fit the room
_FEW_ROWS = 3  # so few rows of `b` read `a` in place, however it lies
# And so many, of floats and of blocks, if its rows are packed and long.
_SEVERAL_ROWS = (8, 24) if has("avx2") and not has("avx512f") else (16, 8 if has("i8mm") else 16)
_TOGETHER = 4, MOST_VECTORS  # of them, at a time
_LONG_ROW = 256
_FEW_BYTES = 2**18  # of `a`, which stay in the second cache
_LEAST_ITEM = 2**19  # elements of `a`
_ITEMS_PER_THREAD = 8
_BYTE_ITEMS = 4  # times fewer: each item packs its `a` and rounds its `b` again

# The arguments: two records, numbers, and after the epilogue its own arguments.
_A = 0
_B = RECORD
K, M, N, COUNT, _SPAN, _BAND, INNER = range(2 * RECORD, 2 * RECORD + 7)
_AGAIN = INNER + 1
TABLE, _ROUTES, _FIRST, _MATRICES, _STEP, _EPILOGUE = range(_AGAIN + 2, _AGAIN + 8)


@inline
def split(number: int, base: int) -> tuple[int, int]:
    """`divmod`, which in Numba could raise."""
    return number // base, number % base


@inline
def block_of(args: Any, item: int) -> tuple[Matrix, Matrix, int, int, int, int, tuple[int, int]]:
    """An item's a and b, its range of columns and of rows, and its place in the batch."""
    span, band = args[_SPAN], args[_BAND]
    rest, route = split(item, args[_ROUTES])  # the few routes that are taken lie together: deal them out
    rest, piece = split(rest, (args[M] + span - 1) // span)
    rest, level = split(rest, (args[N] + band - 1) // band)
    i3, i2 = split(rest + route, args[COUNT])
    left, top = piece * span, level * band
    a, b = matrix_at(args, _A, i2, i3), matrix_at(args, _B, i2, i3)
    stop = args[N]
    if args[TABLE]:
        fields = pointer(args[TABLE], "i32") + 3 * route
        chosen = load(fields, 0, True) - args[_FIRST]
        a = Matrix(a.reader, a.address + chosen * args[_STEP], a.step, a.pitch)
        top += load(fields, 1, True)
        stop = load(fields, 2, True) if 0 <= chosen < args[_MATRICES] else top
    return a, b, left, min(left + span, args[M]), top, min(top + band, stop), (i2, i3)


@inline
def run_epilogue(
    args: Any, sums: Address, pitch: int, box: tuple[int, int, int, int], batch: tuple[int, int]
) -> None:
    job = (address(sums), pitch, box[0], box[1], box[2], box[3], batch[0], batch[1])
    call_native(args[_EPILOGUE], address(args) + 8 * (_EPILOGUE + 1), spill(job), 0, 0)


@inline
def _take_swamped_again(args: Any, room: Any, strip: Strip, a: Matrix, b: Matrix, sizes: Any) -> None:
    """By mmvq, the rows of a strip whose pieces cancelled. `a` comes transposed."""
    (sums, pitch), (width, rows, block) = strip, sizes
    weights = Matrix(args[_AGAIN], a.address, a.pitch, a.step)
    vectors = Matrix(args[_AGAIN + 1], b.address, b.step, b.pitch)
    for row in range(rows):
        line = sums + row * pitch
        if is_swamped(line, width, load(line, padded(width), True)):
            apply_to_several(line, room, weights, (moved(vectors, 0, row), 1), args[K], width, block)


def _by_tiles(block: int) -> Callable[..., None]:
    """`block` is the number of elements in a block of `a`."""
    widest, deepest = _IN_BYTES if block > 1 else _IN_FLOATS
    strip_pitch = deepest + LANES
    multiple = max(block, LANES)
    panels_size, strip_size, band_size = widest * deepest, LANES * strip_pitch, _TALLEST * (widest + LANES)
    rounds = block > 1

    def by_tiles(args: Any, begin: int, end: int, room: int) -> None:
        panels = in_room(room, "f32", panels_size)
        strip = in_room(room, "f32", strip_size)
        band = in_room(room, "f32", band_size)
        spare = in_room(room, "f32", VECTOR_PITCH), in_room(room, "f32", SUMS_PITCH), VECTOR_DEPTH
        clear(strip, ROWS * strip_pitch)
        blocks = (args[K] + deepest - 1) // deepest
        stride = max(
            ((args[K] + blocks - 1) // blocks + multiple - 1) & -multiple, 1
        )  # `range` must not raise
        for item in range(begin, end):
            a, b, left, right, top, bottom, batch = block_of(args, item)
            if top >= bottom:
                continue
            width = right - left
            pitch = padded(width) + LANES * rounds
            for k in range(0, args[K], stride):
                depth = min(stride, args[K] - k)
                pack(panels, moved(a, left, k // block), width, depth)
                for row in range(top, bottom, ROWS):
                    rows = min(ROWS, bottom - row)
                    sums = band + (row - top) * pitch * (blocks > 1)
                    stage(strip, strip_pitch, moved(b, k, row), depth, rows)
                    next_sums = Matrix(0, address(sums + ROWS * pitch), 4, 4 * pitch)
                    ahead = soon(moved(b, k, row + ROWS), depth), soon(next_sums, width)
                    multiply(
                        args[INNER],
                        (sums, pitch),
                        (strip, strip_pitch),
                        panels,
                        width,
                        depth,
                        k > 0,
                        ahead,
                        rows,
                    )
                    if k + depth < args[K]:
                        continue
                    if rounds and k > 0:
                        of_a, of_b = moved(a, left, 0), moved(b, 0, row)
                        _take_swamped_again(args, spare, (sums, pitch), of_a, of_b, (width, rows, block))
                    run_epilogue(args, sums, pitch, (left, right, row, row + rows), batch)

    return by_tiles


def _by_rows(is_transposed: bool, block: int) -> Callable[..., None]:
    def by_rows(args: Any, begin: int, end: int, room: int) -> None:
        sums = in_room(room, "f32", ALL_SUMS)
        places = in_room(room, "f32", ALL_VECTORS), in_room(room, "f32", ALL_SUMS), VECTOR_DEPTH
        together = max(args[INNER], 1)
        for item in range(begin, end):
            a, b, left, right, top, bottom, batch = block_of(args, item)
            for first in range(top, bottom, together):
                start = min(first, bottom - together)  # the last rows may be taken again
                vectors = moved(b, 0, start), together
                apply_to_several(sums, places, moved(a, 0, left), vectors, args[K], right - left, block)
                stop = start + together
                box = (first, stop, left, right) if is_transposed else (left, right, first, stop)
                run_epilogue(args, sums + (first - start) * SUMS_PITCH, SUMS_PITCH, box, batch)

    return by_rows


def piece_size(total: int, pieces: int, multiple: int) -> int:
    """The size that cuts `total` into at most that many pieces, as evenly as the multiple allows."""
    return multiple * math.ceil(total / (max(pieces, 1) * multiple))


def wanted_items() -> int:
    threads = thread_count()
    return 1 if threads == 1 else threads * _ITEMS_PER_THREAD


def _routing(task: MatMul) -> list[Argument]:
    if (routes := task.routes) is None:
        return [0, 1, 0, 0, 0]
    table = routes.table.operand
    step = routes.step * TYPES[task.a.operand.type].size
    return [table, math.prod(task.dst.sizes[2:]), routes.first, routes.matrices, step]


class Pieces(NamedTuple):
    """A kernel, and how it shares out each matrix of a product."""

    function: int
    readers: tuple[int, int]  # of `a` and of `b`
    inner: Argument  # the kernel's own
    span: int  # rows of `a` in an item
    band: int  # and of `b`
    work: int
    again: tuple[int, int] = 0, 0  # the readers for a row of `b` that is taken by itself


def launch_in(pieces: Pieces, task: MatMul, is_transposed: bool = False, a: Strided | None = None) -> Launch:
    """`a` is the first operand as its reader takes it."""
    m, n, *batch = task.dst.sizes
    b, m, n = (task.a, n, m) if is_transposed else (task.b, m, n)
    epilogue, numbers = map.epilogue_function(task.epilogue_or_store, is_transposed)
    args = [*record(a or task.a, pieces.readers[0], task.dst), *record(b, pieces.readers[1], task.dst)]
    args += [task.a.sizes[0], m, n, batch[0], pieces.span, pieces.band, pieces.inner, *pieces.again]
    args += [*_routing(task), epilogue, *task.epilogue_or_store.operands, *numbers]
    matrices = math.prod(batch)
    items = ceil_div(m, pieces.span) * ceil_div(n, pieces.band) * matrices
    return Launch(pieces.function, args, items, pieces.work * matrices)


def launch(task: MatMul) -> Launch:
    m, n, *batch = task.dst.sizes
    k = task.a.sizes[0]
    block = task.a.block
    type = task.a.operand.type
    is_transposed = m < n and m <= _FEW_ROWS and block == 1 and not task.routes  # then `b` is read in place
    a, b, m, n = (task.b, task.a, n, m) if is_transposed else (task.a, task.b, m, n)
    matrices = math.prod(batch)
    pieces = math.ceil(wanted_items() / min(matrices, task.routes.matrices if task.routes else matrices))
    shares = a.strides[0] == 1 and k >= _LONG_ROW and not task.routes
    again = 0, 0
    if n <= (_SEVERAL_ROWS[block > 1] if shares else _FEW_ROWS):
        function = native(_by_rows, is_transposed, block)
        inner = ceil_div(n, ceil_div(n, _TOGETHER[block > 1])) if shares else 1
        readers = native(mmvq.applier, type, inner) if block > 1 else applier(a, vectors=inner), row_stager(b)
        row_bytes = k // block * TYPES[a.operand.type].size
        # The later rows of `b` should find `a` in the cache, unless rounding them for each item costs more.
        is_read_again = a.strides[0] == 1 and n > inner and not (shares and block > 1)
        span = min(_FEW_BYTES // row_bytes, MOST_ROWS) if is_read_again else MOST_ROWS
        # An item starts its streams and stages `b` afresh, so a small matrix gets only one for each thread.
        pieces = min(pieces, max(k * m // _LEAST_ITEM // thread_count(), 1) * thread_count())
        span = piece_size(m, max(pieces, math.ceil(m / max(span, LANES))), LANES)
        band = n
        work = 2 * k * m * n
    else:
        a = a.transposed
        across = math.ceil(m / (_IN_BYTES if block > 1 else _IN_FLOATS)[0])
        function = native(_by_tiles, block)
        readers = native(mmq.packer, type) if block > 1 else stager(a), stager(b)
        inner = native(mmq.multiplier, type) if block > 1 else multiplier()
        if block > 1 and k > mmq.DEPTH:
            again = native(mmvq.applier, type, 1), row_stager(b)
        pieces = ceil_div(pieces, _BYTE_ITEMS) if block > 1 else pieces
        levels = max(min(math.ceil(pieces / across), n // _LEAST_HEIGHT), math.ceil(n / _TALLEST))
        span, band = piece_size(m, max(across, pieces // levels), WIDTH), piece_size(n, levels, ROWS)
        work = (k + LANES) * max(m, LANES) * (n + LANES) // 16
    return launch_in(Pieces(function, readers, inner, span, band, work, again), task, is_transposed, a)
