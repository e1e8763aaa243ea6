"""A quantised matrix times many columns, in bytes: `tiles` for integer dot products.

Sixteen rows of the matrix make a tile, with four signed codes of each row in every vector. After the codes
come three vectors for each group: what its sum starts from, its scales and its offsets. The columns are
unsigned, around 128, which that start makes up for, unless `_zero` says that they are signed. For Arm's
SMMLA, each two vectors of codes are interleaved, so that eight codes of a row lie together.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numba import types
from numba.core import cgutils

from ..compiler import has, inline
from . import neon
from .blocks import FORMATS, decoded_sizes, has_signed_dots, units
from .dots import IS_SIGNED, Chain, in_order, signed_dots
from .memory import load, pointer, prefetch, stack, store, transpose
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
)
from .simd import F32, I32, I64, LANES, builtin, ramp, wide
from .tiles import ROWS, padded
from .units import GROUP, UNIT
from .vectors import Bytes, Vec, concatenated

DEPTH = 768  # whole blocks of every type
WIDEST = 576 if has("avx512f") else 192
_STRIP_SUMS = ROWS * WIDEST
_GROUPS = DEPTH // GROUP
_NUMBERS = 3 * _GROUPS  # for a column: the scales of its groups, then a sum for each group of the weights
_ZERO = 128
_VECTOR = 64
_STAGED = 4 * LANES * LANES  # words in a step of sixteen rows
_STRIP_BYTES, _STRIP_NUMBERS = ROWS * DEPTH, ROWS * _NUMBERS
# Each sum needs a register for its integers and one for its floats.
_TILES, _COLUMNS = (2, ROWS) if has("avx512f") else (1, 2 if has("i8mm") else min(ROWS, 3))


def _zero(type: str) -> int:
    """Of the columns' bytes."""
    return 0 if IS_SIGNED or has_signed_dots(type) else _ZERO


def _totals(type: str) -> int:
    """How many sums the weights' offsets need of a column's group."""
    return GROUP // FORMATS[type].group if FORMATS[type].offsets else 0


def _chain(type: str) -> Chain:
    return Chain(FORMATS[type].group // 4, _ZERO, 127, FORMATS[type].largest)


@builtin
def _unpack(_: Any, type: Any, first: Any, second: Any, codes: Any, extras: Any) -> Any:
    """One step of one row: a vector of codes for each unit, and this row's lane of each group's extras."""
    format = FORMATS[type.literal_value]

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        early, late, staged, floats = (Bytes(builder, each) for each in args[1:])
        for number, unit in enumerate(units(type.literal_value, early, late, is_signed=True)):
            staged.store(unit.codes, number * LANES * _VECTOR)
            for start in range(0, UNIT, format.group):
                at = 3 * _VECTOR * ((number * UNIT + start) // format.group)
                floats.store(unit.scales[[start // 4]], at + _VECTOR)
                if unit.offsets:
                    floats.store(unit.offsets[[start // 4]], at + 2 * _VECTOR)

    return types.void(type, first, second, codes, extras), codegen


@builtin
def _set_start(_: Any, type: Any, codes: Any, extras: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        chain = _chain(type.literal_value)
        words = [Bytes(builder, args[1]).load(I32, LANES, word * _VECTOR) for word in range(chain.pieces)]
        Bytes(builder, args[2]).store(chain.start(words))

    return types.void(type, codes, extras), codegen


@builtin
def _interleave(_: Any, codes: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        place = Bytes(builder, args[0])
        place.store(place.load(I32, 2 * LANES)[[row + late for row in range(LANES) for late in (0, LANES)]])

    return types.void(codes), codegen


def packer(type: str) -> Callable[..., None]:
    """The reader that `tiles.pack` calls. The last row fills a tile, and the last block a step."""
    elements, nbytes = decoded_sizes(type)
    group = FORMATS[type].group
    gauge, of_group = noise_gauge(type, samples=64), group_gauge(type)
    needs_start = _zero(type) != 0
    interleaves = has("i8mm")

    def pack(args: Any, _begin: int, _end: int, _room: int) -> None:
        src = pointer(args[2], "i8")
        pitch = args[3]
        block_bytes = args[4]
        rows = args[5]
        depth = args[6]
        staged = stack("i32", _STAGED)
        for top in range(0, rows, LANES):
            codes = pointer(args[0], "i32") + top * depth
            extras = codes + _extras_at(depth) // 4
            for step in range((depth + elements - 1) // elements):
                k = step * elements
                to_second = block_bytes if k + GROUP < depth else 0
                for row in range(LANES):
                    block = src + (min(top + row, rows - 1) * pitch + step * nbytes)
                    for line in range(0, nbytes, 64):
                        prefetch(block + (LANES * pitch + line))
                    _unpack(
                        type,
                        block,
                        block + to_second,
                        staged + row * LANES,
                        extras + (k // group * 3 * LANES + row),
                    )
                for unit in range(elements // UNIT):
                    place = codes + (k + unit * UNIT) // 4 * LANES
                    transpose(place, LANES, staged + unit * LANES * LANES, LANES, LANES, LANES)
                    for word in range(0, LANES if interleaves else 0, 2):
                        _interleave(place + word * LANES)
            for number in range(depth // group if needs_start else 0):
                _set_start(type, codes + number * group // 4 * LANES, extras + number * 3 * LANES)
        store(pointer(args[0], "f32"), _noise_at(depth), gauge(src, pitch, depth, rows), True)
        for number in range(depth // GROUP):
            store(
                pointer(args[0], "f32"), _gauges_at(depth) + number, of_group(src, pitch, number, rows), True
            )

    return pack


@inline
def _extras_at(depth: int) -> int:
    """Bytes from a tile's start. An odd last block was unpacked twice."""
    return (depth + GROUP) * LANES


@inline
def _noise_at(depth: int) -> int:
    """The last float of the first tile, which its codes and extras never reach."""
    return LANES * depth - 1


@inline
def _gauges_at(depth: int) -> int:
    """One for each group, before that."""
    return _noise_at(depth) - depth // GROUP


def _dots_in_pairs(codes: Bytes, x: Bytes, group: int, columns: int) -> list[Vec]:
    """One group's dot products for each of one or two columns. SMMLA takes two rows by two columns."""
    sums = []
    for rows in range(LANES // 2):
        total = Vec(x.builder, neon.WORDS(0))
        for k in range(0, group, 8):
            both = x.load(I32, 2, k).joined(x.load(I32, 2, (columns - 1) * DEPTH + k))
            weights = codes.load(I32, 4, k * LANES + 16 * rows)
            total = total.made(neon.byte_matrices(x.builder, total.value, both.value, weights.value))
        sums.append(total)
    return [
        concatenated(sums)[[row // 2 * 4 + 2 * column + row % 2 for row in range(LANES)]]
        for column in range(columns)
    ]


def _dots(
    type: str, codes: Sequence[Bytes], extras: Sequence[Bytes], x: Bytes, pairs: Sequence[tuple[int, int]]
) -> dict[tuple[int, int], Vec]:
    """One group's dot products for each tile and column."""
    format = FORMATS[type]
    if has("i8mm"):
        return dict(zip(pairs, _dots_in_pairs(codes[0], x, format.group, len(pairs)), strict=True))
    words = format.group // 4

    def operands(word: int) -> list[tuple[Vec, Vec]]:
        return [
            (
                x.load(I32, 1, column * DEPTH + 4 * word)[[0] * LANES],
                codes[tile].load(I32, LANES, word * _VECTOR),
            )
            for tile, column in pairs
        ]

    dots = [extras[tile].load(I32, LANES) for tile, _ in pairs]
    if _zero(type):
        dots = _chain(type).sums(dots, operands)
    else:
        dots = [start.filled(0) for start in dots]
        for word in range(words):
            for k, (terms, weights) in enumerate(operands(word)):
                dots[k] = in_order(signed_dots(dots[k], weights, terms))
    return dict(zip(pairs, dots, strict=True))


def _sum_tile(builder: Any, type: str, tiles: int, columns: int, values: Any) -> None:
    out, pitch, adds, panel, tile_bytes, extras_at, first, stop, x, numbers = values
    format = FORMATS[type]
    pairs = [(tile, column) for column in range(columns) for tile in range(tiles)]
    sums = {pair: cgutils.alloca_once_value(builder, wide(F32)(0)) for pair in pairs}
    starts = [Bytes(builder, panel) + builder.mul(tile_bytes, I64(tile)) for tile in range(tiles)]
    with cgutils.for_range(builder, stop, first) as loop:

        def at(base: Bytes, stride: int) -> Bytes:
            moved: Bytes = base + builder.mul(loop.index, I64(stride))
            return moved

        codes = [at(start, format.group // 4 * _VECTOR) for start in starts]
        extras = [at(start + extras_at, 3 * _VECTOR) for start in starts]
        words = at(Bytes(builder, x), format.group)
        scales = Bytes(builder, numbers) + builder.shl(
            builder.udiv(loop.index, I64(GROUP // format.group)), I64(2)
        )
        x_sums = at(Bytes(builder, numbers) + 4 * _GROUPS, 4)
        dots = _dots(type, codes, extras, words, pairs)
        for tile, column in pairs:
            scale, x_sum = (
                each.load(F32, 1, 4 * _NUMBERS * column)[[0] * LANES] for each in (scales, x_sums)
            )
            total = Vec(builder, builder.load(sums[tile, column]))
            total = (
                dots[tile, column]
                .cast("sitofp", F32)
                .fma(extras[tile].load(F32, LANES, _VECTOR) * scale, total)
            )
            if format.offsets:
                total = extras[tile].load(F32, LANES, 2 * _VECTOR).fma(x_sum, total)
            builder.store(total.value, sums[tile, column])
    places = {
        (tile, column): Bytes(builder, out) + builder.mul(pitch, I64(4 * column)) + tile * _VECTOR
        for tile, column in pairs
    }
    with builder.if_then(adds):
        for pair, place in places.items():
            builder.store(builder.fadd(place.load(F32, LANES).value, builder.load(sums[pair])), sums[pair])
    for pair, place in places.items():
        place.store(Vec(builder, builder.load(sums[pair])))


@builtin
def _tile(_: Any, type: Any, columns: Any, width: Any, operands: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        needed = builder.udiv(builder.add(args[2], I64(LANES - 1)), I64(LANES))
        for tiles in range(1, _TILES + 1):
            with builder.if_then(builder.icmp_signed("==", needed, I64(tiles))):
                values = cgutils.unpack_tuple(builder, args[3])
                _sum_tile(builder, type.literal_value, tiles, columns.literal_value, values)

    return types.void(type, columns, types.int64, operands), codegen


def _refiner(type: str, zero: int) -> Callable[..., None]:
    per_group = GROUP // FORMATS[type].group
    totals = _totals(type)
    is_coarse = coarse_test(zero)

    @inline
    def refine(sums: Any, column: Any, panels: Any, width: int, depth: int) -> None:
        """Add to one column's sums what the rounding left of its coarse groups."""
        vector, x, scales = column
        groups = depth // GROUP
        for _ in range(1, PASSES):
            noise = by_groups(
                load(panels, _noise_at(depth), True), panels + _gauges_at(depth), scales, groups
            )
            limit = coarsest_scale(sums, width, noise, scales, groups)
            is_done = True
            for group in range(groups if may_be_coarse(x, groups, limit) else 0):
                values, codes, scale = vector + group * GROUP, x + group * GROUP, scales + group
                if not is_coarse(values, codes, scale, limit):
                    continue
                is_done = False
                keep_rest(values, codes, scale, zero)
                quantise(values, codes, scale, scales + (_GROUPS + group * totals), zero, totals)
                terms = group * per_group, (group + 1) * per_group, x, scales
                for left in range(0, width, LANES):
                    panel = panels + left * depth, 0, _extras_at(depth)
                    place = sums + left, 0, True
                    _tile(type, 1, LANES, place + panel + terms)
            if is_done:
                break

    return refine


def multiplier(type: str) -> Callable[..., None]:
    """What `tiles.multiply` calls. It rounds the strip to bytes first, and uses it up.

    After each row's sums it adds up their noise.
    """
    group, totals = FORMATS[type].group, _totals(type)
    zero = _zero(type)
    refine = _refiner(type, zero)

    def multiply(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, strip, panels = pointer(args[0], "f32"), pointer(args[2], "f32"), pointer(args[4], "f32")
        width = args[5]
        depth = args[6]
        adds = args[7] != 0
        rows = args[14]
        x = stack("i8", _STRIP_BYTES)
        numbers = stack("f32", _STRIP_NUMBERS)
        # These sums are judged by themselves, apart from those that they are added to.
        sums, pitch = (stack("f32", _STRIP_SUMS), WIDEST) if adds else (out, args[1])
        for row in range(ROWS):
            for number in range(depth // GROUP):
                values, codes = strip + (row * args[3] + number * GROUP), x + (row * DEPTH + number * GROUP)
                scales = numbers + row * _NUMBERS
                quantise(values, codes, scales + number, scales + (_GROUPS + number * totals), zero, totals)
        for left in range(0, width, _TILES * LANES):
            for row in range(0, rows, _COLUMNS):
                panel = panels + left * depth, 4 * LANES * depth, _extras_at(depth)
                place = sums + (row * pitch + left), pitch, False
                terms = 0, depth // group, x + row * DEPTH, numbers + row * _NUMBERS
                _tile(type, _COLUMNS, min(_TILES * LANES, width - left), place + panel + terms)
        for row in range(rows):
            column = strip + row * args[3], x + row * DEPTH, numbers + row * _NUMBERS
            line, total = sums + row * pitch, out + row * args[1]
            refine(line, column, panels, width, depth)
            noise = noise_left(load(panels, _noise_at(depth), True), column[2], depth // GROUP)
            store(total, padded(width), noise + load(total, padded(width), adds), True)
            for left in range(0, width if adds else 0, LANES):
                store(total, ramp(left), load(total, ramp(left), True) + load(line, ramp(left), True), True)

    return multiply
