"""A quantised matrix times many columns, in bytes: `tiles` for integer dot products.

Sixteen rows of the matrix make a tile, with four signed codes of each row in every vector. After the codes
come three vectors for each group: what its sum starts from, its scales and its offsets. The columns are
unsigned, around 128, which that start makes up for.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from .block_rows import quantise, step_sizes
from .blocks import FORMATS, GROUP, UNIT
from .compiler import has, inline
from .memory import pointer, stack, transpose
from .simd import F32, I32, I64, LANES, builtin, wide
from .tiles import ROWS
from .vectors import I8, Bytes, Vec, byte_dots

DEPTH = 768  # whole blocks of every type
_GROUPS, _ZERO, _VECTOR = DEPTH // GROUP, 128, 64
_STAGED = 4 * LANES * LANES  # words in a step of sixteen rows
_STRIP_BYTES, _STRIP_NUMBERS = ROWS * DEPTH, 2 * ROWS * _GROUPS
# Each sum needs a register for its integers and one for its floats.
_TILES, _COLUMNS = (2, ROWS) if has("avx512f") else (1, min(ROWS, 3))


@builtin
def _unpack(_: Any, type: Any, first: Any, second: Any, codes: Any, extras: Any) -> Any:
    """One step of one row: a vector of codes for each unit, and this row's lane of each group's extras."""
    format = FORMATS[type.literal_value]

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        early, late, staged, floats = (Bytes(builder, each) for each in args[1:])
        for number, unit in enumerate(format.units(early, late)):
            staged.store(unit.codes.view(I8) - format.zero, number * LANES * _VECTOR)
            for start in range(0, UNIT, format.group):
                at = 3 * _VECTOR * ((number * UNIT + start) // format.group)
                floats.store(unit.scales[[start // 4]], at + _VECTOR)
                if unit.offsets:
                    floats.store(unit.offsets[[start // 4]], at + 2 * _VECTOR)

    return types.void(type, first, second, codes, extras), codegen


@builtin
def _set_start(_: Any, type: Any, codes: Any, extras: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        total = Vec(builder, wide(I32)(0))
        for word in range(FORMATS[type.literal_value].group // 4):
            vector = Bytes(builder, args[1]).load(I32, LANES, word * _VECTOR)
            total = byte_dots(total, total.filled(0x01010101), vector, False)
        Bytes(builder, args[2]).store(total * -_ZERO)

    return types.void(type, codes, extras), codegen


def packer(type: str) -> Callable[..., None]:
    """The reader that `tiles.pack` calls. The last row fills a tile, and the last block a step."""
    (elements, nbytes), group = step_sizes(type), FORMATS[type].group

    def pack(args: Any, _begin: int, _end: int) -> None:
        src, pitch, block_bytes, rows, depth = pointer(args[2], "i8"), args[3], args[4], args[5], args[6]
        staged = stack("i32", _STAGED)
        for top in range(0, rows, LANES):
            codes = pointer(args[0], "i32") + top * depth
            extras = codes + _extras_at(depth) // 4
            for step in range((depth + elements - 1) // elements):
                k = step * elements
                to_second = block_bytes if k + GROUP < depth else 0
                for row in range(LANES):
                    block = src + (min(top + row, rows - 1) * pitch + step * nbytes)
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
            for number in range(depth // group):
                _set_start(type, codes + number * group // 4 * LANES, extras + number * 3 * LANES)

    return pack


@inline
def _extras_at(depth: int) -> int:
    """Bytes from a tile's start. An odd last block was unpacked twice."""
    return (depth + GROUP) * LANES


def _sum_tile(builder: Any, type: str, tiles: int, values: Any) -> None:
    out, pitch, adds, panel, tile_bytes, extras_at, groups, x, numbers = values
    format = FORMATS[type]
    pairs = [(tile, column) for column in range(_COLUMNS) for tile in range(tiles)]
    sums = {pair: cgutils.alloca_once_value(builder, wide(F32)(0)) for pair in pairs}
    starts = [Bytes(builder, panel) + builder.mul(tile_bytes, I64(tile)) for tile in range(tiles)]
    with cgutils.for_range(builder, groups) as loop:

        def at(base: Bytes, stride: int) -> Bytes:
            moved: Bytes = base + builder.mul(loop.index, I64(stride))
            return moved

        codes = [at(start, format.group // 4 * _VECTOR) for start in starts]
        extras = [at(start + extras_at, 3 * _VECTOR) for start in starts]
        words = at(Bytes(builder, x), format.group)
        floats = Bytes(builder, numbers) + builder.shl(
            builder.udiv(loop.index, I64(GROUP // format.group)), I64(3)
        )
        dots = {(tile, column): extras[tile].load(I32, LANES) for tile, column in pairs}
        for word in range(format.group // 4):
            for tile, column in pairs:
                unsigned = words.load(I32, 1, column * DEPTH + 4 * word)[[0] * LANES]
                signed = codes[tile].load(I32, LANES, word * _VECTOR)
                dots[tile, column] = byte_dots(dots[tile, column], unsigned, signed, format.zero == 128)
        for tile, column in pairs:
            scale, weight = (floats.load(F32, 1, 8 * _GROUPS * column + part)[[0] * LANES] for part in (0, 4))
            total = Vec(builder, builder.load(sums[tile, column]))
            total = (
                dots[tile, column]
                .cast("sitofp", F32)
                .fma(extras[tile].load(F32, LANES, _VECTOR) * scale, total)
            )
            if format.has_offsets:
                total = extras[tile].load(F32, LANES, 2 * _VECTOR).fma(weight, total)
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
def _tile(_: Any, type: Any, width: Any, operands: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        needed = builder.udiv(builder.add(args[1], I64(LANES - 1)), I64(LANES))
        for tiles in range(1, _TILES + 1):
            with builder.if_then(builder.icmp_signed("==", needed, I64(tiles))):
                _sum_tile(builder, type.literal_value, tiles, cgutils.unpack_tuple(builder, args[2]))

    return types.void(type, types.int64, operands), codegen


def multiplier(type: str) -> Callable[..., None]:
    """What `tiles.multiply` calls. It rounds the strip to bytes first."""
    group, has_offsets = FORMATS[type].group, FORMATS[type].has_offsets

    def multiply(args: Any, _begin: int, _end: int) -> None:
        out, strip, panels = pointer(args[0], "f32"), pointer(args[2], "f32"), pointer(args[4], "f32")
        pitch, width, depth, adds = args[1], args[5], args[6], args[7] != 0
        x, numbers = (
            stack("i8", _STRIP_BYTES),
            stack("f32", _STRIP_NUMBERS),
        )  # a scale and a sum for each group
        for row in range(ROWS):
            for number in range(depth // GROUP):
                values, at = strip + (row * args[3] + number * GROUP), row * _GROUPS + number
                quantise(values, x + at * GROUP, numbers + 2 * at, numbers + (2 * at + 1), _ZERO, has_offsets)
        for left in range(0, width, _TILES * LANES):
            for row in range(0, ROWS, _COLUMNS):
                panel = panels + left * depth, 4 * LANES * depth, _extras_at(depth), depth // group
                place = out + (row * pitch + left), pitch, adds
                columns = x + row * DEPTH, numbers + 2 * row * _GROUPS
                _tile(type, min(_TILES * LANES, width - left), place + panel + columns)

    return multiply
