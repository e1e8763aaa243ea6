"""A quantised matrix times a few columns. Each is rounded to bytes, and the rows stream by it.

The blocks are read where they lie, in steps of 256 elements. A step's codes go `Across`, and the columns are
laid out to match, so that one product of floats scales the whole step. A thread takes a range of rows, which
it reads as four streams. `rounding` picks the blocks that need another pass.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ggmlops.core.types import TYPES

from ..compiler import has, inline
from .blocks import FORMATS, decoded_sizes, has_signed_dots, units
from .dots import TAKES_ANY_BYTE, Chain, in_order, signed_dots, sums_of_words
from .matrices import AHEAD, SUMS_PITCH, VECTOR_DEPTH, VECTOR_PITCH
from .memory import Address, fetch_into, load, pointer, prefetch, stack, store
from .rounding import (
    PASSES,
    by_groups,
    coarse_test,
    coarsest_scale,
    group_gauge,
    keep_rest,
    may_be_coarse,
    noise_gauge,
    noise_left,
    quantise,
    standing_out,
)
from .simd import F32, I32, LANES, builtin, ramp
from .units import BY_16, GROUP, RUN, STEP, UNIT, Across, Field, Runs, by_word
from .vectors import Bytes, Vec, crossed

_STREAMS = 4
# The level of cache that weights are fetched into, and how far ahead. AMD's CPUs, which alone have SSE4a,
# stream up to a third faster through the second.
_CACHE, _AHEAD = (2, 2 * AHEAD) if has("sse4a") else (1, AHEAD)
_PER_STEP, _MOST_UNITS, _MOST_GROUPS = STEP // GROUP, VECTOR_DEPTH // UNIT, VECTOR_DEPTH // GROUP
# Bytes from a column's values to its codes, to its groups' scales, and to its steps.
_CODES, _SCALES, _STEPS = 4 * VECTOR_DEPTH, 5 * VECTOR_DEPTH, 6 * VECTOR_DEPTH
# A step has four units, the scale of each run, and sums of its codes: floats for the weights' offsets, or
# else the start of a `Chain`.
_RUN_SCALES, _RUN_SUMS, _STEP_BYTES = STEP, STEP + UNIT, STEP + 2 * UNIT
_COLUMN_BYTES = 4 * VECTOR_PITCH
_WIDTH = LANES if has("avx512f") else 8  # lanes that are summed at a time
_COLUMN_SUMS = _STREAMS * LANES


def _alike(type: str) -> list[Sequence[int]]:
    """The first lane of each piece. Those that have the same scales are together, and add up as integers."""
    firsts = range(0, LANES, _WIDTH)
    return [firsts] if FORMATS[type].order == BY_16 else [[first] for first in firsts]


def _pieces(across: Sequence[Vec], firsts: Sequence[int]) -> list[Vec]:
    return [unit[range(first, first + _WIDTH)] for first in firsts for unit in across]


def _unmoved(type: str) -> Field | None:
    """Codes that are only masked, and so too large by a power of two. The column's scales make up for it."""
    format = FORMATS[type]
    is_plain = TAKES_ANY_BYTE and not format.levels and len(_alike(type)[0]) == 1
    return format.stored if is_plain and isinstance(format.stored, Field) else None


def _chain(type: str, pieces: int) -> Chain:
    return Chain(pieces, FORMATS[type].zero, FORMATS[type].largest, 127)


@builtin
def _lay_out(_: Any, type: Any, step: Any, codes: Any, scales: Any) -> Any:
    """One step of a column, from its rounded groups."""
    name = type.literal_value
    format, field = FORMATS[name], _unmoved(name)
    bits = Runs(name, (), format.order).each(field.first_bit) if field else [0] * LANES

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        out, codes, scales = (Bytes(builder, each) for each in args[1:])
        words, of_groups = codes.load(I32, STEP // 4), scales.load(F32, _PER_STEP)
        across = [words[[4 * run + word for run in format.order]] for word in range(4)]
        for word, unit in enumerate(across):
            out.store(unit, word * UNIT)
        of_runs = of_groups[[run // 2 for run in format.order]]
        out.store(of_runs * [2.0**-bit for bit in bits], _RUN_SCALES)
        if format.offsets and format.group == RUN:
            out.store(sums_of_words(across).cast("sitofp", F32) * of_runs, _RUN_SUMS)
        elif format.offsets:
            by_run = sums_of_words(across)[[format.order.index(run) for run in range(LANES)]]
            by_group = by_run[range(0, LANES, 2)] + by_run[range(1, LANES, 2)]
            out.store(by_group.cast("sitofp", F32) * of_groups, _RUN_SUMS)
        elif not has_signed_dots(name):
            for firsts in _alike(name):
                pieces = _pieces(across, firsts)
                start = _chain(name, len(pieces)).start(pieces) << bits[firsts[0] :][:_WIDTH]
                out.store(start, _RUN_SUMS + 4 * firsts[0])

    return types.void(type, step, codes, scales), codegen


def _dots(type: str, codes: Sequence[Vec], x: Sequence[Bytes], start: Vec) -> Vec:
    """Summed over pieces of the weights and of a column, which are loaded as they are needed."""
    total = start.filled(0)
    if has_signed_dots(type):
        for weights, terms in zip(codes, x, strict=True):
            total = in_order(signed_dots(total, weights, terms.load(I32, _WIDTH)))
        return total
    starts = [start if FORMATS[type].zero else total]
    return _chain(type, len(codes)).sums(starts, lambda k: [(codes[k], x[k].load(I32, _WIDTH))])[0]


def _with_offsets(total: Vec, offsets: Vec, sums: Bytes) -> Vec:
    """They may have fewer lanes than the total, or more."""
    count = offsets.value.type.count
    for first in range(0, count, _WIDTH):
        a, b = (x.joined(x.filled(0), range(first, first + _WIDTH)) for x in (offsets, sums.load(F32, count)))
        total = a.fma(b, total)
    return total


@builtin
def _add_step(_: Any, type: Any, columns: Any, sums: Any, weights: Any, step: Any) -> Any:
    """Of one row, to its sums for each column."""
    name = type.literal_value
    format, info = FORMATS[name], TYPES[name]
    alike, field = _alike(name), _unmoved(name)
    decode = field.unmoved if field else partial(format.codes, is_signed=has_signed_dots(name))
    by_offset = format.order if format.group == RUN else range(0, LANES, 2)

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        sums, weights, step = (Bytes(builder, each) for each in args[2:])
        blocks = [weights + k * info.size for k in range(STEP // info.block)]
        for line in range(0, len(blocks) * info.size - 4, 64):
            fetch_into(builder, _CACHE, (weights + (_AHEAD + line)).pointer)
        own = format.scales(Across(name, blocks, format.order[: _WIDTH * len(alike)]))
        offsets = format.offsets and format.offsets(Across(name, blocks, by_offset))
        codes = [decode(Across(name, blocks, format.order, word)) for word in range(4)]
        for number in range(columns.literal_value):
            column, place = step + number * _COLUMN_BYTES, sums + 4 * number * _COLUMN_SUMS
            total = place.load(F32, _WIDTH)
            for firsts in alike:
                at = firsts[0]
                x = [column + (word * UNIT + 4 * first) for first in firsts for word in range(4)]
                dots = _dots(name, _pieces(codes, firsts), x, column.load(I32, _WIDTH, _RUN_SUMS + 4 * at))
                scales = own[range(at, at + _WIDTH)] * column.load(F32, _WIDTH, _RUN_SCALES + 4 * at)
                total = dots.cast("sitofp", F32).fma(scales, total)
            place.store(in_order(_with_offsets(total, offsets, column + _RUN_SUMS) if offsets else total))
        # Without this, LLVM keeps the columns for the next stream, and runs out of registers.
        if columns.literal_value > 2:
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)

    return types.void(type, columns, sums, weights, step), codegen


@builtin
def _add_blocks(_: Any, type: Any, columns: Any, sums: Any, blocks: Any, x: Any, scales: Any) -> Any:
    """One small block, or two of 32, in order: after the last step, or in a further pass."""
    name = type.literal_value

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        sums, codes, scales = (Bytes(builder, args[k]) for k in (2, 4, 5))
        first, second = (Bytes(builder, each) for each in cgutils.unpack_tuple(builder, args[3]))
        for at, unit in enumerate(units(name, first, second, has_signed_dots(name))):
            for number, lane in product(range(columns.literal_value), range(0, LANES, _WIDTH)):
                column, place = number * _COLUMN_BYTES, sums + 4 * number * _COLUMN_SUMS
                lanes = range(lane, lane + _WIDTH)
                x = codes + (column + UNIT * at + 4 * lane)
                scale = scales.load(F32, 2, column + 8 * at)[by_word(0, 1)][lanes]
                terms = [x.load(I32, _WIDTH)]
                dots = _dots(name, [unit.codes[lanes]], [x], _chain(name, 1).start(terms))
                total = dots.cast("sitofp", F32).fma(unit.scales[lanes] * scale, place.load(F32, _WIDTH))
                if unit.offsets:
                    total = unit.offsets[lanes].fma(sums_of_words(terms).cast("sitofp", F32) * scale, total)
                place.store(total)

    return types.void(type, columns, sums, blocks, x, scales), codegen


@builtin
def _totals(_: Any, sums: Any) -> Any:
    """The sum of the lanes of each of a column's four vectors. Together they take half the shuffles."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [Bytes(builder, args[0]).load(F32, LANES, 4 * LANES * k) for k in range(_STREAMS)]
        halves = [
            reduce(Vec.__add__, [each[range(k, k + 8)] for k in range(0, _WIDTH, 8)]) for each in vectors
        ]
        both = reduce(Vec.__add__, [crossed(halves, word) for word in range(4)])
        total = both[range(4)] + both[range(4, 8)]
        return cgutils.pack_array(builder, [builder.extract_element(total.value, I32(k)) for k in range(4)])

    return types.UniTuple(types.float32, _STREAMS)(sums), codegen


@inline
def _parts(column: int) -> tuple[Address, Address, Address, Address]:
    """From a column's address: its values, codes, scales and steps."""
    return (
        pointer(column, "f32"),
        pointer(column + _CODES, "i8"),
        pointer(column + _SCALES, "f32"),
        pointer(column + _STEPS, "i8"),
    )


@inline
def _round(column: int, first: int) -> None:
    """One group, whose sum is not needed."""
    values, x, scales, _ = _parts(column)
    quantise(values + first, x + first, scales + first // GROUP, scales, 0, 0)


@cache
def _rows_adder(type: str, vectors: int) -> Callable[..., None]:
    block, size = TYPES[type].block, TYPES[type].size
    all_sums = vectors * _COLUMN_SUMS

    @inline
    def add_rows(out: Address, matrix: Any, column: int, firsts: Address, steps: int, count: int) -> None:
        """Add some of each row, from the listed elements on: so many steps, and then small blocks."""
        src, pitch, length, rows = matrix
        _, x, scales, laid_out = _parts(column)
        last = rows - 1
        quarter = last // _STREAMS + 1
        sums, lines = stack("f32", all_sums), stack("i64", _STREAMS)
        for row in range(quarter):
            for stream in range(_STREAMS):  # they lie far apart, so that each is long
                store(lines, stream, min(row + stream * quarter, last) * pitch, True)
            for lane in range(0, all_sums, LANES):
                store(sums, ramp(lane), 0.0, True)
            for number in range(steps):
                k = load(firsts, number, True)
                for stream in range(_STREAMS):
                    first = src + (load(lines, stream, True) + k // block * size)
                    _add_step(type, vectors, sums + stream * LANES, first, laid_out + k // STEP * _STEP_BYTES)
            if block < STEP:
                for number in range(steps, count):
                    k = load(firsts, number, True)
                    for stream in range(_STREAMS):
                        first = src + (load(lines, stream, True) + k // block * size)
                        blocks = first, first + (size if k + GROUP < length else 0)
                        _add_blocks(type, vectors, sums + stream * LANES, blocks, x + k, scales + k // GROUP)
            for each in range(vectors):
                for stream, added in enumerate(_totals(sums + each * _COLUMN_SUMS)):
                    at = each * SUMS_PITCH + row + stream * quarter
                    store(out, at, load(out, at, True) + added, True)

    return add_rows


def _refiner(type: str) -> Callable[..., None]:
    elements = decoded_sizes(type)[0]
    by_steps = elements == STEP
    add_rows = _rows_adder(type, 1)
    is_coarse, gauge = coarse_test(0), group_gauge(type)

    @inline
    def of_column(noise: Any, matrix: Any, scales: Address) -> Any:
        src, pitch, length, rows = matrix
        groups, gauges = length // GROUP, stack("f32", _MOST_GROUPS)
        least = standing_out(scales, groups)
        for group in range(groups):
            is_large = load(scales, group, True) > least
            store(gauges, group, gauge(src, pitch, group, rows) if is_large else np.float32(0), True)
        return by_groups(noise, gauges, scales, groups)

    @inline
    def refine(out: Address, matrix: Any, column: int, firsts: Address, noise: Any) -> None:
        """Add to one column's sums what the rounding left in the blocks that have a coarse group."""
        values, x, scales, laid_out = _parts(column)
        length, rows = matrix[2], matrix[3]
        for _ in range(1, PASSES):
            limit = coarsest_scale(out, rows, of_column(noise, matrix, scales), scales, length // GROUP)
            count = 0
            for first in range(0, length if may_be_coarse(x, length // GROUP, limit) else 0, elements):
                groups = range(first, min(first + elements, length), GROUP)
                is_needed = False
                for k in groups:
                    is_needed = is_needed or is_coarse(values + k, x + k, scales + k // GROUP, limit)
                if not is_needed:
                    continue
                for k in groups:
                    keep_rest(values + k, x + k, scales + k // GROUP, 0)
                    _round(column, k)
                if by_steps:
                    _lay_out(type, laid_out + first // STEP * _STEP_BYTES, x + first, scales + first // GROUP)
                store(firsts, count, first, True)
                count += 1
            if count == 0:
                break
            add_rows(out, matrix, column, firsts, count if by_steps else 0, count)

    return refine


def applier(type: str, vectors: int) -> Callable[..., None]:
    """The reader for `apply_to_several`. It uses up the columns, which share only their first pass."""
    elements = decoded_sizes(type)[0]
    add_rows, refine = _rows_adder(type, vectors), _refiner(type)
    gauge = noise_gauge(type, samples=8)

    def apply(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, columns, src = pointer(args[0], "f32"), args[1], pointer(args[2], "i8")
        pitch, length, rows = args[4], args[5], args[6]
        noises, is_exact = pointer(args[7], "f32"), args[8] != 0
        for line in range(0, _AHEAD, 64):  # the streams start while the columns are rounded
            for stream in range(_STREAMS):
                prefetch(src + (stream * ((rows - 1) // _STREAMS + 1) * pitch + line))
        steps = length // STEP
        for each in range(vectors):
            column = columns + each * _COLUMN_BYTES
            _, x, scales, laid_out = _parts(column)
            for k in range(0, length, GROUP):
                _round(column, k)
            store(scales, length // GROUP, 0.0, True)  # an odd last block is read twice
            for step in range(steps):
                _lay_out(type, laid_out + step * _STEP_BYTES, x + step * STEP, scales + step * _PER_STEP)
        firsts = stack("i64", _MOST_UNITS)
        count = steps + (length % STEP + elements - 1) // elements
        for number in range(count):
            store(firsts, number, min(number, steps) * STEP + max(number - steps, 0) * elements, True)
        matrix = src, pitch, length, rows
        add_rows(out, matrix, columns, firsts, steps, count)
        noise = gauge(src, pitch, length, rows)
        for each in range(vectors):
            column = columns + each * _COLUMN_BYTES
            refine(out + each * SUMS_PITCH, matrix, column, firsts, np.float32(np.inf) if is_exact else noise)
            left = noise_left(noise, _parts(column)[2], length // GROUP)
            store(noises, each, load(noises, each, True) + left, True)

    return apply
