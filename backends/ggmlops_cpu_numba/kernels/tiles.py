"""The inner loop of products: a strip of a few rows times packed panels, with a tile of sums in registers.

A panel is WIDTH columns of f32, one row after another. Each step along the depth loads one row of the panel,
and multiplies it by one element of each of the strip's ROWS rows.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from ..compiler import has, inline, native
from .matrices import Matrix, invoke, moved, stage
from .memory import Address, fetch_into, pointer, store
from .simd import F32, I64, LANES, builtin, float_intrinsic, llvm_call, ramp, repeated, wide

# The sums take 24 of the 32 registers of AVX-512 and NEON, 12 of AVX's 16, and 8 of SSE's 16.
ROWS = 6 if has("avx") or has("neon") else 2
WIDTH = 4 * LANES if has("avx512f") else LANES
_VECTORS = WIDTH // LANES
_STEPS_PER_LINE = 16  # along the depth, for each cache line that is fetched ahead in each row

Strip = tuple[Address, int]  # f32 rows, and their pitch


@inline
def padded(count: int) -> int:
    return (count + LANES - 1) & -LANES


@inline
def pack(panels: Address, matrix: Matrix, width: int, depth: int) -> None:
    """Stage `depth` rows as panels of WIDTH columns, each `padded(depth)` rows long."""
    for column in range(0, width, WIDTH):
        corner = moved(matrix, column, 0)
        stage(panels + column * padded(depth), WIDTH, corner, min(WIDTH, width - column), depth)


def _sum_tile(builder: Any, vectors: int, values: Any) -> None:
    out, out_pitch, strip, pitch, panel, depth, adds, (ahead, ahead_pitch, ahead_bytes) = values
    fma = float_intrinsic("fmuladd")

    def vector_at(base: Any, offset: Any, index: int) -> Any:
        return builder.bitcast(
            builder.gep(base, [builder.add(offset, I64(index * LANES))]), wide(F32).as_pointer()
        )

    sums = [
        [cgutils.alloca_once_value(builder, wide(F32)(None)) for _ in range(vectors)] for _ in range(ROWS)
    ]
    lines = [builder.gep(strip, [builder.mul(pitch, I64(row))]) for row in range(ROWS)]
    with cgutils.for_range_slice(builder, I64(0), depth, I64(_STEPS_PER_LINE)) as (first, count):
        reach = llvm_call(builder, "llvm.smin.i64", I64, builder.mul(count, I64(64)), ahead_bytes)
        for row in range(ROWS):
            address = builder.add(builder.add(ahead, reach), builder.mul(ahead_pitch, I64(row)))
            fetch_into(builder, 2, builder.inttoptr(address, cgutils.voidptr_t))
        last = llvm_call(builder, "llvm.smin.i64", I64, builder.add(first, I64(_STEPS_PER_LINE)), depth)
        with cgutils.for_range_slice(builder, first, last, I64(1)) as (k, _):
            offset = builder.mul(k, I64(WIDTH))
            columns = [builder.load(vector_at(panel, offset, index), align=64) for index in range(vectors)]
            for line, row_sums in zip(lines, sums, strict=True):
                x = repeated(builder, builder.load(builder.gep(line, [k])))
                for column, total in zip(columns, row_sums, strict=True):
                    builder.store(fma(builder, column, x, builder.load(total)), total)
    places = [
        (vector_at(out, builder.mul(out_pitch, I64(row)), index), total)
        for row, row_sums in enumerate(sums)
        for index, total in enumerate(row_sums)
    ]
    with builder.if_then(adds):
        for place, total in places:
            builder.store(builder.fadd(builder.load(place, align=64), builder.load(total)), total)
    for place, total in places:
        builder.store(builder.load(total), place, align=64)


@builtin
def _tile(_: Any, width: Any, operands: Any) -> Any:
    """One loop for each number of vectors, so that a narrow last panel costs only its own."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        *words, ahead = cgutils.unpack_tuple(builder, values[1])
        needed = builder.udiv(builder.add(values[0], I64(LANES - 1)), I64(LANES))
        for vectors in range(1, _VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", needed, I64(vectors))):
                _sum_tile(builder, vectors, [*words, cgutils.unpack_tuple(builder, ahead)])

    return types.void(types.int64, operands), codegen


def _multiply() -> Callable[..., None]:
    def multiply(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, strip, panels = pointer(args[0], "f32"), pointer(args[2], "f32"), pointer(args[4], "f32")
        width = args[5]
        depth = args[6]
        adds = args[7] != 0
        for column in range(0, width, WIDTH):
            at = 8 if column == 0 else 11
            ahead = (args[at], args[at + 1], args[at + 2])
            panel = panels + column * padded(depth)
            _tile(
                min(WIDTH, width - column), (out + column, args[1], strip, args[3], panel, depth, adds, ahead)
            )

    return multiply


def multiplier() -> int:
    return native(_multiply)


@inline
def soon(matrix: Matrix, columns: int) -> tuple[int, int, int]:
    """A strip for `multiply` to fetch into the cache as it works. It may lie outside the matrix."""
    return matrix.address, matrix.pitch, columns * matrix.step - 1


@inline
def multiply(
    function: int,
    out: Strip,
    strip: Strip,
    panels: Address,
    width: int,
    depth: int,
    adds: bool,
    ahead: Any,
    rows: int = ROWS,
) -> None:
    """`out = strip @ panels` for ROWS rows, or `out +=` if it `adds`. `out` must be aligned.

    `function` is `multiplier()`, and `ahead` is two results of `soon`, the more urgent first. Only the
    first `rows` need to be right.
    """
    invoke(function, out + strip + (panels, width, depth, 1 if adds else 0) + ahead[0] + ahead[1] + (rows,))


@inline
def clear(room: Address, count: int) -> None:
    """A strip's spare rows are multiplied too, and what was in its memory could be subnormal and slow."""
    for index in range(0, count, LANES):
        store(room, ramp(index), 0.0, True)
