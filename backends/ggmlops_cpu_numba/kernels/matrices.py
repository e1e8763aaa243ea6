"""Matrices of any float type and strides, for the products and attention.

Only a matrix's reader knows its type and layout. Readers are small native functions that a kernel calls by
address, so that one compiled kernel serves every mix of operands.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from ggmlops.codegen.strided import Strided
from ggmlops.core.types import TYPES

from ..compiler import Argument, inline, native
from ..threadpool import call_native
from .memory import Address, load, pointer, prefetch, stack, store, transpose
from .rounding import is_swamped
from .simd import I64, LANES, Lanes, builtin, fma, lane_sum, ramp, splat

RECORD = 8  # words that `record` gives
AHEAD = 1024  # bytes; the hardware's own prefetching stops at each page
VECTOR_DEPTH = 2**14  # at a time; a row that is read in pieces keeps breaking its stream
_SHORT_DEPTH = 2**12  # for the stack
MOST_ROWS = 1024  # of a matrix for `apply`
MOST_VECTORS = 8  # that share the reading of a matrix
VECTOR_PITCH = 2 * VECTOR_DEPTH + 17 * LANES  # a reader may use what follows a vector
SUMS_PITCH = MOST_ROWS + LANES
ALL_VECTORS, ALL_SUMS = MOST_VECTORS * VECTOR_PITCH, MOST_VECTORS * SUMS_PITCH


class Matrix(NamedTuple):
    reader: int
    address: int
    step: int  # bytes from column to column, or from block to block
    pitch: int  # bytes from row to row


def record(tensor: Strided, reader: int, shared_by: Strided) -> list[Argument]:
    """Arguments for `matrix_at`. Neighbouring matrices of `shared_by` get the same one."""
    size = TYPES[tensor.operand.type].size
    groups = [shared_by.sizes[axis] // tensor.sizes[axis] for axis in (2, 3)]
    return [reader, tensor.operand, *(size * n for n in tensor.strides), *groups]


@inline
def matrix_at(args: Any, at: int, i2: int, i3: int) -> Matrix:
    offset = i2 // args[at + 6] * args[at + 4] + i3 // args[at + 7] * args[at + 5]
    return Matrix(args[at], args[at + 1] + offset, args[at + 2], args[at + 3])


@inline
def moved(matrix: Matrix, column: int, row: int) -> Matrix:
    address = matrix.address + column * matrix.step + row * matrix.pitch
    return Matrix(matrix.reader, address, matrix.step, matrix.pitch)


@builtin
def address(_: Any, p: Any) -> Any:
    return types.int64(p), lambda context, builder, sig, values: builder.ptrtoint(values[0], I64)


@builtin
def spill(_: Any, words: Any) -> Any:
    """The address of a copy, on the stack, of a tuple of integers and pointers."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        room = cgutils.alloca_once(builder, I64, len(words))
        for index, word in enumerate(cgutils.unpack_tuple(builder, values[0])):
            number = word if word.type == I64 else builder.ptrtoint(word, I64)
            builder.store(number, builder.gep(room, [I64(index)]))
        return builder.ptrtoint(room, I64)

    return types.int64(words), codegen


@inline
def invoke(function: int, words: tuple[Any, ...]) -> None:
    call_native(function, spill(words), 0, 0, 0)


def _layout(tensor: Strided) -> str:
    (columns, step), (_, pitch) = tensor.axes[:2]
    return "packed" if step == 1 or columns == 1 else "transposed" if pitch == 1 else "scattered"


@inline
def _ramp_by(first: int, step: int) -> Lanes:
    return ramp(first) * step


@inline
def _ramp(first: int, step: int) -> Lanes:
    return ramp(first)


def stager(tensor: Strided) -> int:
    """The reader for `stage`."""
    layout = _layout(tensor)
    type = tensor.operand.type
    return native(_stage_columns, type) if layout == "transposed" else native(_stage_rows, type, layout)


@inline
def stage(out: Address, pitch: int, matrix: Matrix, columns: int, rows: int) -> None:
    """Copy a corner as f32. Zeros fill each row's last vector; rows may be filled up to a multiple of 16."""
    invoke(matrix.reader, (out, pitch, matrix.address, matrix.step, matrix.pitch, columns, rows))


def _stage_rows(type: str, layout: str) -> Callable[..., None]:
    size = TYPES[type].size
    places = _ramp if layout == "packed" else _ramp_by

    def stage_rows(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, src = pointer(args[0], "f32"), pointer(args[2], type)
        out_pitch = args[1]
        step = args[3] // size
        pitch = args[4] // size
        columns = args[5]
        whole = columns & -LANES
        for _ in range(args[6]):
            for column in range(0, whole, LANES):
                store(out, ramp(column), load(src, places(column, step), True), True)
            if whole < columns:
                store(out, ramp(whole), load(src, places(whole, step), ramp(whole) < columns), True)
            out, src = out + out_pitch, src + pitch

    return stage_rows


def _stage_columns(type: str) -> Callable[..., None]:
    size = TYPES[type].size

    def stage_columns(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, src = pointer(args[0], "f32"), pointer(args[2], type)
        out_pitch = args[1]
        step = args[3] // size
        columns = args[5]
        rows = args[6]
        for column in range(0, columns, LANES):
            for row in range(0, rows, LANES):
                block = src + (column * step + row)
                for line in range(LANES, 2 * LANES):
                    prefetch(block + line * step)
                transpose(
                    out + (row * out_pitch + column), out_pitch, block, step, columns - column, rows - row
                )

    return stage_columns


def applier(tensor: Strided, skips_zeros: bool = False, vectors: int = 1) -> int:
    """The reader for `apply`. With `skips_zeros`, what a zero in the vector would multiply is not read.

    A transposed matrix takes only one vector.
    """
    layout = _layout(tensor)
    type = tensor.operand.type
    if layout == "transposed":
        return native(_add_columns, type, skips_zeros)
    return native(_add_dots, type, layout, skips_zeros, vectors)


@inline
def apply(out: Address, matrix: Matrix, vector: Matrix, columns: int, rows: int) -> None:
    """`out[row]` = that row of a matrix of floats . the first row of `vector`. It is read in place."""
    room = stack("f32", _SHORT_DEPTH), stack("f32", SUMS_PITCH), _SHORT_DEPTH
    apply_to_several(out, room, matrix, (vector, 1), columns, rows, 1)


@inline
def apply_to_several(
    out: Address, room: Any, matrix: Matrix, vectors: tuple[Matrix, int], columns: int, rows: int, block: int
) -> None:
    """As many as the reader takes. Their sums lie SUMS_PITCH apart.

    `room` is for the vectors, for their sums, and then the depth that is taken at a time.
    """
    noises = stack("f32", MOST_VECTORS)
    for is_exact in range(2):
        _apply_in_pieces(out, room, matrix, vectors, (columns, rows, block), (noises, is_exact))
        is_done = True
        for each in range(vectors[1] if block > 1 and columns > room[2] else 0):
            is_done &= not is_swamped(out + each * SUMS_PITCH, rows, load(noises, each, True))
        if is_done:
            break


@inline
def _apply_in_pieces(
    out: Address, room: Any, matrix: Matrix, vectors: tuple[Matrix, int], sizes: Any, rounding: Any
) -> None:
    """A reader that rounds gets where to add each vector's noise, and whether to take every pass."""
    staged, part, deepest = room
    vector, count = vectors
    columns, rows, block = sizes
    noises, is_exact = rounding
    for each in range(count):
        store(noises, each, 0.0, True)
    for first in range(0, columns, max(deepest, 1)):  # `range` must not be able to raise
        depth = min(deepest, columns - first)
        corner = moved(matrix, first // block, 0)
        sums = part if first else out  # a long sum would round away terms that came one by one
        for each in range(count):
            for row in range(0, rows, LANES):
                store(sums + each * SUMS_PITCH, ramp(row), 0.0, True)
        stage(staged, VECTOR_PITCH, moved(vector, first, 0), depth, count)
        words = sums, staged, corner.address, matrix.step, matrix.pitch, depth, rows, noises, is_exact
        invoke(matrix.reader, words)
        for each in range(count if first else 0):
            for row in range(each * SUMS_PITCH, each * SUMS_PITCH + rows, LANES):
                store(out, ramp(row), load(out, ramp(row), True) + load(part, ramp(row), True), True)


def row_stager(tensor: Strided) -> int:
    """A reader for `stage` that writes no row beyond those asked for, as the vector of `apply` needs."""
    return stager(tensor.with_axes([tensor.axes[0], (1, 0)]))


def _add_dots(type: str, layout: str, skips_zeros: bool, vectors: int) -> Callable[..., None]:
    size = TYPES[type].size
    places = _ramp if layout == "packed" else _ramp_by
    is_packed = layout == "packed"
    all_lanes = 4 * vectors * LANES

    @inline
    def add(sums: Address, lines: Any, at: Lanes, x: Address, inside: Lanes) -> None:
        wanted = inside & (splat(not skips_zeros) | ((load(x, ramp(0), True) == 0) == splat(False)))
        for line in range(4):
            elements = load(lines[line], at, wanted)
            for each in range(vectors):
                place = ramp((4 * each + line) * LANES)
                store(
                    sums,
                    place,
                    fma(elements, load(x, ramp(each * VECTOR_PITCH), True), load(sums, place, True)),
                    True,
                )

    def add_dots(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, vector, src = pointer(args[0], "f32"), pointer(args[1], "f32"), pointer(args[2], type)
        step = args[3] // size
        pitch = args[4] // size
        columns = args[5]
        last = args[6] - 1
        whole = columns & -LANES
        quarter = last // 4 + 1
        sums = stack("f32", all_lanes)  # which end up in registers
        # Four rows share each load of the vector. They lie far apart, so that each starts a long stream.
        for row in range(quarter):
            lines = (
                src + row * pitch,
                src + min(row + quarter, last) * pitch,
                src + min(row + 2 * quarter, last) * pitch,
                src + min(row + 3 * quarter, last) * pitch,
            )
            for lane in range(0, all_lanes, LANES):
                store(sums, ramp(lane), 0.0, True)
            for column in range(0, whole, LANES):
                if is_packed:
                    for line in lines:
                        prefetch(line + (column + AHEAD // size))
                add(sums, lines, places(column, step), vector + column, True)
            if whole < columns:
                add(sums, lines, places(whole, step), vector + whole, ramp(whole) < columns)
            for each in range(vectors):
                for line in range(4):
                    at = each * SUMS_PITCH + row + line * quarter
                    total = lane_sum(load(sums, ramp((4 * each + line) * LANES), True))
                    store(out, at, load(out, at, True) + total, True)

    return add_dots


def _add_columns(type: str, skips_zeros: bool) -> Callable[..., None]:
    size = TYPES[type].size
    band = 32  # columns that are read side by side

    def add_columns(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, vector, src = pointer(args[0], "f32"), pointer(args[1], "f32"), pointer(args[2], type)
        step = args[3] // size
        columns = args[5]
        rows = args[6]
        for first in range(0, columns, band):
            for row in range(0, rows, 2 * LANES):
                low, high = ramp(row), ramp(row + LANES)
                low_sum, high_sum = splat(0.0), splat(0.0)
                for column in range(first, min(first + band, columns)):
                    x = load(vector, column, True)
                    line = src + column * step
                    prefetch(line + (band * step + row))
                    prefetch(line + (band * step + row + LANES))
                    if x != 0 or not skips_zeros:
                        low_sum = fma(load(line, low, low < rows), x, low_sum)
                        high_sum = fma(load(line, high, high < rows), x, high_sum)
                store(out, low, load(out, low, low < rows) + low_sum, low < rows)
                store(out, high, load(out, high, high < rows) + high_sum, high < rows)

    return add_columns
