"""A quantised matrix times a few columns. Each is rounded to bytes, and the rows stream by it.

The blocks are read where they lie, 64 codes to a vector. A thread takes a run of rows, which it reads as four
streams, so that four rows share each load of the column. `rounding` picks the groups that need another pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numba import types
from numba.core import cgutils

from ggmlops.core.types import TYPES

from ..compiler import inline
from .blocks import FORMATS, has_signed_dots, k_factors
from .matrices import AHEAD, VECTOR_DEPTH
from .memory import Address, fetch_into, load, pointer, prefetch, stack, store
from .rounding import PASSES, coarse_test, coarsest_step, keep_rest, may_be_coarse, noise_gauge, quantise
from .simd import F32, I32, LANES, builtin, splat
from .units import GROUP, UNIT, by_word
from .vectors import I8, Bytes, Vec, byte_dots, signed_dots

_STREAMS = 4
_SCALES = VECTOR_DEPTH // GROUP
_CODES = 2 * VECTOR_DEPTH  # bytes: the column's codes, and then the sums of its words
_NUMBERS = 2 * _SCALES  # a scale for each group of the column, and then a sum
_K_TYPES = ("q4_K", "q5_K")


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


def _add_step(
    type: str, sums: Sequence[Vec], blocks: Sequence[Bytes], x: Bytes, scales: Bytes, is_half: bool
) -> list[Vec]:
    """If only one block of 32 is left, it is taken twice at half the scale."""
    format = FORMATS[type]
    second = 0 if is_half else TYPES[type].size
    sums = list(sums)
    rows = zip(*(format.units(block, block + second) for block in blocks), strict=True)
    for number, units in enumerate(rows):
        if is_half:
            codes, words = (x.load(I32, 8, at)[[*range(8)] * 2] for at in (0, VECTOR_DEPTH))
            scale = scales.load(F32, 1)[by_word(0)] * 0.5
        else:
            codes, words = (x.load(I32, 16, UNIT * number + at) for at in (0, VECTOR_DEPTH))
            scale = scales.load(F32, 2, 8 * number)[by_word(0, 1)]
        for row, unit in enumerate(units):
            if has_signed_dots(type):
                dots = signed_dots(codes.filled(0), (unit.codes.view(I8) - format.zero).view(I32), codes)
            else:
                dots = byte_dots(words if format.zero else words.filled(0), unit.codes, codes)
            sums[row] = dots.cast("sitofp", F32).fma(unit.scales * scale, sums[row])
            if unit.offsets:
                sums[row] = unit.offsets.fma(words.cast("sitofp", F32) * scale, sums[row])
    return sums


def _add_k_block(
    type: str, sums: Sequence[Vec], blocks: Sequence[Bytes], x: Bytes, scales: Bytes
) -> list[Vec]:
    """The scales and the offsets of all eight groups meet the column's in one product."""
    of_column = scales.load(F32, 8).joined(scales.load(F32, 8, 4 * _SCALES))
    added = []
    for total, block in zip(sums, blocks, strict=True):
        factors = k_factors(block) * of_column
        total += factors.joined(factors.filled(0), [*range(16, 24), *range(8, 16)])
        for number, unit in enumerate(FORMATS[type].units(block, block)):
            dots = byte_dots(unit.codes.filled(0), unit.codes, x.load(I32, 16, UNIT * number))
            total = dots.cast("sitofp", F32).fma(factors[by_word(2 * number, 2 * number + 1)], total)
        added.append(total)
    return added


@builtin
def _step(_: Any, type: Any, is_half: Any, sums: Any, lines: Any, at: Any, x: Any, scales: Any) -> Any:
    """Add to each row's sums the block, or the pair of blocks, `at` bytes into it."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        blocks = [Bytes(builder, line) + args[4] for line in cgutils.unpack_tuple(builder, args[3])]
        for block in blocks:
            for line in range(0, step_sizes(type.literal_value)[1] - 8, 64):
                fetch_into(builder, 1, (block + (AHEAD + line)).pointer)
        before = [Vec(builder, each) for each in cgutils.unpack_tuple(builder, args[2])]
        codes, scales = (Bytes(builder, each) for each in args[5:7])
        if type.literal_value in _K_TYPES:
            after = _add_k_block(type.literal_value, before, blocks, codes, scales)
        else:
            after = _add_step(type.literal_value, before, blocks, codes, scales, is_half.literal_value)
        return context.make_tuple(builder, sums, [each.value for each in after])

    return sums(type, is_half, sums, lines, types.int64, x, scales), codegen


@builtin
def _totals(_: Any, sums: Any) -> Any:
    """The sum of the lanes of each of four vectors. Together they take half the shuffles."""

    def folded(first: Vec, second: Vec, run: int) -> Vec:
        early = [lane for lane in range(2 * LANES) if lane // run % 2 == 0]
        return first.joined(second, early) + first.joined(second, [lane + run for lane in early])

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c, d = (Vec(builder, each) for each in cgutils.unpack_tuple(builder, args[0]))
        total = folded(folded(a, b, 8), folded(c, d, 8), 4)
        for distance in (2, 1):
            total += total[[lane ^ distance for lane in range(LANES)]]
        found = [builder.extract_element(total.value, I32(4 * k)) for k in range(_STREAMS)]
        return context.make_tuple(builder, signature.return_type, found)

    return types.UniTuple(types.float32, _STREAMS)(sums), codegen


def step_sizes(type: str) -> tuple[int, int]:
    """The elements and the bytes that `Format.units` decodes."""
    blocks = max(UNIT // TYPES[type].block, 1)
    return blocks * TYPES[type].block, blocks * TYPES[type].size


def _rows_adder(type: str) -> Callable[..., None]:
    elements, nbytes = step_sizes(type)
    may_be_odd = TYPES[type].block < UNIT

    @inline
    def add_rows(out: Address, matrix: Any, x: Address, scales: Address, steps: Address, count: int) -> None:
        """Add the listed steps of each row."""
        src, pitch, columns, rows = matrix
        last = rows - 1
        half = columns // elements
        has_half = may_be_odd and load(steps, count - 1, True) == half
        quarter = last // _STREAMS + 1
        # Four rows share each load of the column. They lie far apart, so that each starts a long stream.
        for row in range(quarter):
            lines = (
                src + row * pitch,
                src + min(row + quarter, last) * pitch,
                src + min(row + 2 * quarter, last) * pitch,
                src + min(row + 3 * quarter, last) * pitch,
            )
            sums = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
            for number in range(count - has_half):
                step = load(steps, number, True)
                k = step * elements
                sums = _step(
                    type, False, sums, lines, step * nbytes, x + k, scales + step * (elements // GROUP)
                )
            if has_half:
                k = half * elements
                sums = _step(type, True, sums, lines, half * nbytes, x + k, scales + k // GROUP)
            for line, total in enumerate(_totals(sums)):
                at = row + line * quarter
                store(out, at, load(out, at, True) + total, True)

    return add_rows


def applier(type: str) -> Callable[..., None]:
    """The reader for `matrices.apply`. It uses up the staged column."""
    per_step = step_sizes(type)[0] // GROUP
    needs_sums = type in _K_TYPES
    add_rows = _rows_adder(type)
    gauge = noise_gauge(type, samples=8)
    is_coarse = coarse_test(0)

    def apply(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, vector, src = pointer(args[0], "f32"), pointer(args[1], "f32"), pointer(args[2], "i8")
        pitch, columns, rows = args[4], args[5], args[6]
        x, scales = stack("i8", _CODES), stack("f32", _NUMBERS)
        steps = stack("i64", _SCALES)
        for line in range(0, AHEAD, 64):  # the streams start while the column is rounded
            for stream in range(_STREAMS):
                prefetch(src + (stream * ((rows - 1) // _STREAMS + 1) * pitch + line))
        groups = columns // GROUP
        count = all_steps = (groups + per_step - 1) // per_step
        for step in range(all_steps):
            store(steps, step, step, True)
        for turn in range(PASSES):
            for number in range(count):
                first = load(steps, number, True) * per_step
                for group in range(first, min(first + per_step, groups)):
                    values, codes, scale = vector + group * GROUP, x + group * GROUP, scales + group
                    if turn:
                        keep_rest(values, codes, scale, 0)
                    quantise(values, codes, scale, scale + _SCALES, 0, needs_sums)
                    _sum_words(type, codes)
            add_rows(out, (src, pitch, columns, rows), x, scales, steps, count)
            limit = coarsest_step(out, rows, gauge(src, pitch, columns, rows), scales, groups)
            count = 0
            for step in range(all_steps if may_be_coarse(x, groups, limit) else 0):
                for group in range(step * per_step, min((step + 1) * per_step, groups)):
                    if is_coarse(vector + group * GROUP, x + group * GROUP, scales + group, limit):
                        store(steps, count, step, True)
                        count += 1
                        break
            if count == 0:
                break

    return apply
