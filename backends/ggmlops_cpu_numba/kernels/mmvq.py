"""A quantised matrix times a few columns. Each is rounded to bytes, and the rows stream by it.

The blocks are read where they lie, 64 codes to a vector. A thread takes a run of rows, which it reads as four
streams, so that four rows share each load of a column. `rounding` picks the groups that need another pass.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils

from ggmlops.core.types import TYPES

from ..compiler import has, inline
from .blocks import FORMATS, four_blocks, has_signed_dots, k_factors, step_sizes
from .matrices import AHEAD, SUMS_PITCH, VECTOR_DEPTH, VECTOR_PITCH
from .memory import Address, fetch_into, load, pointer, prefetch, stack, store
from .rounding import PASSES, coarse_test, coarsest_step, keep_rest, may_be_coarse, noise_gauge, quantise
from .simd import F32, I32, LANES, Vector, builtin, wide
from .units import GROUP, UNIT, Unit, by_word
from .vectors import I8, SATURATES, Bytes, Vec, byte_dots, signed_dots

_STREAMS = 4
_SCALES = VECTOR_DEPTH // GROUP
# Bytes from a column's values to its codes, which the sums of their words follow, and to its groups' scales,
# which their sums follow.
_CODES, _NUMBERS = 4 * VECTOR_DEPTH, 6 * VECTOR_DEPTH
_K_TYPES = ("q4_K", "q5_K")
_IN_FOURS = ("q4_0", "iq4_nl") if has("avx512vnni") else ()
_Column = tuple[Bytes, Bytes]  # its codes and its numbers


@builtin
def _sum_words(_: Any, type: Any, codes: Any) -> Any:
    """Keep the sum of each four codes of a group. If the weights have a zero, it is times minus that."""
    is_needed = type.literal_value not in _K_TYPES and not has_signed_dots(type.literal_value)

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        if is_needed:
            x = Bytes(builder, args[1]).load(I32, 8)[[*range(8)] * 2]
            sums = byte_dots(x.filled(0), x.filled(0x01010101), x) * (-FORMATS[type.literal_value].zero or 1)
            Bytes(builder, args[1]).store(sums[range(8)], VECTOR_DEPTH)

    return types.void(type, codes), codegen


def _dots(type: str, words: Vec, unit: Unit, codes: Vec) -> Vec:
    """`words` make up for the weights' zero, where that is needed."""
    zero = FORMATS[type].zero
    if has_signed_dots(type):
        return signed_dots(codes.filled(0), (unit.codes.view(I8) - zero).view(I32), codes)
    return byte_dots(words if zero else words.filled(0), unit.codes, codes)


def _add_step(
    type: str, sums: list[list[Vec]], blocks: Sequence[Bytes], columns: Sequence[_Column], is_half: bool
) -> None:
    """If only one block of 32 is left, it is taken twice at half the scale."""
    format = FORMATS[type]
    second = 0 if is_half else TYPES[type].size
    rows = zip(*(format.units(block, block + second) for block in blocks), strict=True)
    for number, units in enumerate(rows):
        for totals, (x, scales) in zip(sums, columns, strict=True):
            if is_half:
                codes, words = (x.load(I32, 8, at)[[*range(8)] * 2] for at in (0, VECTOR_DEPTH))
                scale = scales.load(F32, 1)[by_word(0)] * 0.5
            else:
                codes, words = (x.load(I32, 16, UNIT * number + at) for at in (0, VECTOR_DEPTH))
                scale = scales.load(F32, 2, 8 * number)[by_word(0, 1)]
            for row, unit in enumerate(units):
                dots = _dots(type, words, unit, codes)
                totals[row] = dots.cast("sitofp", F32).fma(unit.scales * scale, totals[row])
                if unit.offsets:
                    totals[row] = unit.offsets.fma(words.cast("sitofp", F32) * scale, totals[row])


def _add_four_blocks(
    type: str, sums: list[list[Vec]], blocks: Sequence[Bytes], columns: Sequence[_Column]
) -> None:
    """Both halves of a block go into the same sums, which halves the work on the scales."""
    rows = [four_blocks(type, block) for block in blocks]
    firsts = [8 * block + word for block in range(4) for word in range(4)]
    halves = firsts, [word + 4 for word in firsts]
    for totals, (x, scales) in zip(sums, columns, strict=True):
        codes, words = (
            [x.load(I32, 16, at).joined(x.load(I32, 16, at + UNIT), half) for half in halves]
            for at in (0, VECTOR_DEPTH)
        )
        scale = scales.load(F32, 4)[by_word(0, 1, 2, 3)]
        for row, (early, late, own) in enumerate(rows):
            dots = byte_dots(byte_dots(words[0] + words[1], early, codes[0]), late, codes[1])
            totals[row] = dots.cast("sitofp", F32).fma(own * scale, totals[row])


def _add_k_block(
    type: str, sums: list[list[Vec]], blocks: Sequence[Bytes], columns: Sequence[_Column]
) -> None:
    """The scales and the offsets of all eight groups meet the column's in one product."""
    for row, block in enumerate(blocks):
        units, of_row = list(FORMATS[type].units(block, block)), k_factors(block)
        for totals, (x, scales) in zip(sums, columns, strict=True):
            factors = of_row * scales.load(F32, 8).joined(scales.load(F32, 8, 4 * _SCALES))
            total = totals[row] + factors.joined(factors.filled(0), [*range(16, 24), *range(8, 16)])
            for number, unit in enumerate(units):
                dots = byte_dots(unit.codes.filled(0), unit.codes, x.load(I32, 16, UNIT * number))
                total = dots.cast("sitofp", F32).fma(factors[by_word(2 * number, 2 * number + 1)], total)
            totals[row] = total


def _of_sixteens(quarters: Sequence[Vec]) -> Vec:
    """The sum of each four words. Lane 4i + k has the i-th of quarter k, so shuffles stay within 16 bytes."""

    def folded(a: Vec, b: Vec, *order: int) -> Vec:
        early = [first + lane for first in range(0, LANES, 4) for lane in order]
        return a.joined(b, early) + a.joined(b, [lane + 2 for lane in early])

    a, b, c, d = quarters
    return folded(folded(a, b, 0, 16, 1, 17), folded(c, d, 0, 16, 1, 17), 0, 1, 16, 17)


def _for_sixteens(floats: Sequence[Vec]) -> Vec:
    """From a float for each word of the quarters, one for each of those sums."""
    a, b, c, d = floats
    return a.joined(b).joined(c.joined(d), [lane % 4 * LANES + lane // 4 * 4 for lane in range(LANES)])


def _add_block(type: str, sums: list[list[Vec]], blocks: Sequence[Bytes], columns: Sequence[_Column]) -> None:
    """Of 256 elements. With AVX2, gathering the sums is cheaper than spreading the scales."""
    format = FORMATS[type]
    quarters = range(0, 4 * UNIT, UNIT)
    words = [_of_sixteens([x.load(I32, 16, VECTOR_DEPTH + at) for at in quarters]) for x, _ in columns]
    scales = [each.load(F32, 8)[[lane % 4 * 2 + lane // 8 for lane in range(LANES)]] for _, each in columns]
    for row, block in enumerate(blocks):
        units = list(format.units(block, block))
        own = _for_sixteens([unit.scales for unit in units])
        offsets = [unit.offsets for unit in units if unit.offsets]
        for totals, (x, _), of_words, scale in zip(sums, columns, words, scales, strict=True):
            pairs = zip(units, (x.load(I32, 16, at) for at in quarters), strict=True)
            dots = _of_sixteens([_dots(type, codes.filled(0), unit, codes) for unit, codes in pairs])
            if format.zero and not has_signed_dots(type):
                dots += of_words
            added = dots.cast("sitofp", F32) * own
            if offsets:
                added = _for_sixteens(offsets).fma(of_words.cast("sitofp", F32), added)
            totals[row] = added.fma(scale, totals[row])


def _by_column(builder: Any, sums: Any) -> list[list[Vec]]:
    found = [Vec(builder, each) for each in cgutils.unpack_tuple(builder, sums)]
    return [found[first : first + _STREAMS] for first in range(0, len(found), _STREAMS)]


@builtin
def _no_sums(_: Any, columns: Any) -> Any:
    """For each column, one for each stream."""
    sums = types.UniTuple(Vector("float"), _STREAMS * columns.literal_value)
    return sums(columns), lambda context, builder, *_: context.make_tuple(
        builder, sums, [wide(F32)(0)] * len(sums)
    )


@builtin
def _step(_: Any, type: Any, halves: Any, sums: Any, lines: Any, at: Any, x: Any, scales: Any) -> Any:
    """Add to each row's sums so many halves of a step, from `at` bytes into it. A step is a block or two."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        blocks = [Bytes(builder, line) + args[4] for line in cgutils.unpack_tuple(builder, args[3])]
        for block in blocks:
            for line in range(0, step_sizes(type.literal_value)[1] * halves.literal_value // 2 - 4, 64):
                fetch_into(builder, 1, (block + (AHEAD + line)).pointer)
        totals = _by_column(builder, args[2])
        codes, scales = (Bytes(builder, each) for each in args[5:7])
        columns = [(codes + 4 * k * VECTOR_PITCH, scales + 4 * k * VECTOR_PITCH) for k in range(len(totals))]
        if type.literal_value in _K_TYPES:
            _add_k_block(type.literal_value, totals, blocks, columns)
        elif SATURATES and TYPES[type.literal_value].block == 4 * UNIT:
            _add_block(type.literal_value, totals, blocks, columns)
        elif halves.literal_value == 4:
            _add_four_blocks(type.literal_value, totals, blocks, columns)
        else:
            _add_step(type.literal_value, totals, blocks, columns, halves.literal_value == 1)
        return context.make_tuple(builder, sums, [each.value for column in totals for each in column])

    return sums(type, halves, sums, lines, types.int64, x, scales), codegen


@builtin
def _totals(_: Any, sums: Any) -> Any:
    """The sum of the lanes of each vector. Four together take half the shuffles."""

    def folded(first: Vec, second: Vec, run: int) -> Vec:
        early = [lane for lane in range(2 * LANES) if lane // run % 2 == 0]
        return first.joined(second, early) + first.joined(second, [lane + run for lane in early])

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        found = []
        for a, b, c, d in _by_column(builder, args[0]):
            total = folded(folded(a, b, 8), folded(c, d, 8), 4)
            for distance in (2, 1):
                total += total[[lane ^ distance for lane in range(LANES)]]
            found += [builder.extract_element(total.value, I32(4 * k)) for k in range(_STREAMS)]
        return context.make_tuple(builder, signature.return_type, found)

    return types.UniTuple(types.float32, len(sums))(sums), codegen


@cache
def _rows_adder(type: str, vectors: int) -> Callable[..., None]:
    elements, nbytes = step_sizes(type)
    may_be_odd = TYPES[type].block < UNIT
    has_fours = type in _IN_FOURS

    @inline
    def add_rows(out: Address, matrix: Any, x: Address, scales: Address, steps: Address, count: int) -> None:
        """Add the listed steps of each row."""
        src, pitch, columns, rows = matrix
        last = rows - 1
        half = columns // elements
        has_half = may_be_odd and load(steps, count - 1, True) == half
        doubled = half & -2 if has_fours and count - has_half == half else 0
        quarter = last // _STREAMS + 1
        # Four rows share each load of the column. They lie far apart, so that each starts a long stream.
        for row in range(quarter):
            lines = (
                src + row * pitch,
                src + min(row + quarter, last) * pitch,
                src + min(row + 2 * quarter, last) * pitch,
                src + min(row + 3 * quarter, last) * pitch,
            )
            sums = _no_sums(vectors)
            if has_fours:
                for step in range(0, doubled, 2):
                    sums = _step(type, 4, sums, lines, step * nbytes, x + step * UNIT, scales + 2 * step)
            for number in range(doubled, count - has_half):
                step = load(steps, number, True)
                k = step * elements
                sums = _step(type, 2, sums, lines, step * nbytes, x + k, scales + step * (elements // GROUP))
            if has_half:
                k = half * elements
                sums = _step(type, 1, sums, lines, half * nbytes, x + k, scales + k // GROUP)
            for number, total in enumerate(_totals(sums)):
                at = number // _STREAMS * SUMS_PITCH + row + number % _STREAMS * quarter
                store(out, at, load(out, at, True) + total, True)

    return add_rows


def applier(type: str, vectors: int) -> Callable[..., None]:
    """The reader for `apply_to_several`. It uses up the columns, which share only their first pass."""
    per_step = step_sizes(type)[0] // GROUP
    needs_sums = type in _K_TYPES
    add_rows, add_to_all = _rows_adder(type, 1), _rows_adder(type, vectors)
    gauge = noise_gauge(type, samples=8)
    is_coarse = coarse_test(0)

    @inline
    def round_step(column: Any, step: int, groups: int, is_again: bool) -> None:
        vector, x, scales = column
        for group in range(step * per_step, min((step + 1) * per_step, groups)):
            values, codes, scale = vector + group * GROUP, x + group * GROUP, scales + group
            if is_again:
                keep_rest(values, codes, scale, 0)
            quantise(values, codes, scale, scale + _SCALES, 0, needs_sums)
            _sum_words(type, codes)

    @inline
    def refine(out: Address, matrix: Any, column: Any, steps: Address, noise: float) -> None:
        vector, x, scales = column
        groups, rows = matrix[2] // GROUP, matrix[3]
        for _ in range(1, PASSES):
            limit = coarsest_step(out, rows, noise, scales, groups)
            count = 0
            for step in range((groups + per_step - 1) // per_step if may_be_coarse(x, groups, limit) else 0):
                for group in range(step * per_step, min((step + 1) * per_step, groups)):
                    if is_coarse(vector + group * GROUP, x + group * GROUP, scales + group, limit):
                        round_step(column, step, groups, True)
                        store(steps, count, step, True)
                        count += 1
                        break
            if count == 0:
                break
            add_rows(out, matrix, x, scales, steps, count)

    def apply(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, staged, src = pointer(args[0], "f32"), pointer(args[1], "f32"), pointer(args[2], "i8")
        pitch, length, rows = args[4], args[5], args[6]
        x, scales = pointer(args[1] + _CODES, "i8"), pointer(args[1] + _NUMBERS, "f32")
        steps = stack("i64", _SCALES)
        for line in range(0, AHEAD, 64):  # the streams start while the columns are rounded
            for stream in range(_STREAMS):
                prefetch(src + (stream * ((rows - 1) // _STREAMS + 1) * pitch + line))
        count = (length // GROUP + per_step - 1) // per_step
        for each in range(vectors):
            column = staged + each * VECTOR_PITCH, x + 4 * each * VECTOR_PITCH, scales + each * VECTOR_PITCH
            for step in range(count):
                round_step(column, step, length // GROUP, False)
                store(steps, step, step, True)
        add_to_all(out, (src, pitch, length, rows), x, scales, steps, count)
        noise = gauge(src, pitch, length, rows)
        for each in range(vectors):
            column = staged + each * VECTOR_PITCH, x + 4 * each * VECTOR_PITCH, scales + each * VECTOR_PITCH
            refine(out + each * SUMS_PITCH, (src, pitch, length, rows), column, steps, noise)

    return apply
