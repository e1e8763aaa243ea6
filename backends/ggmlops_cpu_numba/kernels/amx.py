"""AMX: eight registers, each a tile of 16 rows of 64 bytes, which multiply bf16 and add up in f32.

A step is 32 terms. A strip has two tiles for each step: a row of weights in each of their rows. Columns go 16
to a tile, with two terms in each word. The sums of a strip lie by tile, a row of weights in each row.
"""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..compiler import has, inline
from .blocks import FORMATS, units
from .halves import narrow, widen
from .memory import Address, fetch_into, load
from .simd import F32, I32, I64, LANES, Vector, builtin, ramp
from .units import UNIT
from .vectors import I8, Bytes, Vec, concatenated

STRIP = 2 * LANES  # rows
TILE = LANES * LANES  # words
FETCHED_LINES = 2
_CONFIGURATION = bytes([1]).ljust(16, b"\0") + bytes([64, 0] * 8).ljust(32, b"\0") + bytes([16] * 8 + [0] * 8)


@cache
def is_usable() -> bool:
    """Linux lends the tiles only to a process that asks: arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA)."""
    if sys.platform != "linux" or not all(map(has, ("amx-bf16", "avx512bf16", "avx512bw"))):
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))) == 0)


def _assemble(builder: Any, text: str, *operands: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
    builder.asm(kind, text, "r," * len(operands) + "~{memory}", operands, side_effect=True)


@builtin
def take_tiles(_: Any) -> Any:
    def codegen(context: Any, builder: Any, *_: Any) -> None:
        words = cgutils.alloca_once_value(builder, cgutils.make_bytearray(_CONFIGURATION))
        _assemble(builder, "ldtilecfg ($0)", words)

    return types.void(), codegen


@builtin
def release_tiles(_: Any) -> Any:
    """Or else the system saves them whenever the thread stops."""
    return types.void(), lambda context, builder, *_: _assemble(builder, "tilerelease")


def _store_steps(out: Bytes, pitch: int, vectors: Sequence[Vec]) -> None:
    """Each two vectors as one step's bf16."""
    kind = ir.FunctionType(ir.VectorType(I32, LANES), [vectors[0].value.type] * 2)
    for step, (early, late) in enumerate(zip(vectors[::2], vectors[1::2], strict=True)):
        both = out.builder.asm(kind, "vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", [early.value, late.value], False)
        out.store(early.made(both), step * pitch)


@builtin
def decode_step(_: Any, type: Any, out: Any, first: Any, second: Any) -> Any:
    """A block, or two of 32, into a strip. Of each unit, the first of each four goes first, and so on."""
    format = FORMATS[type.literal_value]

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        out, early, late = (Bytes(builder, each) for each in args[1:])
        for number, unit in enumerate(units(type.literal_value, early, late)):
            codes = unit.codes.view(I8)
            offsets = unit.offsets or unit.scales * -format.zero
            picks = ([lane + byte if lane % 4 == 0 else UNIT for lane in range(UNIT)] for byte in range(4))
            fourths = [codes.joined(codes.filled(0), each).view(I32).cast("sitofp", F32) for each in picks]
            _store_steps(out + number * 16 * TILE, 8 * TILE, [x.fma(unit.scales, offsets) for x in fourths])

    return types.void(type, out, first, second), codegen


@inline
def unit_at(row: Address, first: int, stop: int) -> Any:
    """64 floats as four vectors, with zeros from `stop` on."""
    return (
        load(row, ramp(first), ramp(first) < stop),
        load(row, ramp(first + 16), ramp(first + 16) < stop),
        load(row, ramp(first + 32), ramp(first + 32) < stop),
        load(row, ramp(first + 48), ramp(first + 48) < stop),
    )


def _lost(values: Vec) -> Vec:
    builder = values.builder
    return values - values.made(widen(builder, narrow(builder, values.value, "bf16"), "bf16"))


@builtin
def round_unit(_: Any, out: Any, values: Any) -> Any:
    """64 of a column's values, in the order of `decode_step`. Gives what they lost, summed to one vector."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        a, b, c, d = (Vec(builder, each) for each in cgutils.unpack_tuple(builder, args[1]))
        unit = concatenated([a, b, c, d])
        _store_steps(Bytes(builder, args[0]), 64, [unit[range(first, UNIT, 4)] for first in range(4)])
        return (_lost(a) + _lost(b) + _lost(c) + _lost(d)).value

    return Vector("float")(out, values), codegen


@builtin
def split_unit(_: Any, out: Any, values: Any, is_of_weights: Any) -> Any:
    """64 values, each as the sum of two bf16. Three terms then stand for a product: all but the least."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        whole = [Vec(builder, each) for each in cgutils.unpack_tuple(builder, args[1])]
        upper = [(each.view(I32) & -0x10000).view(F32) for each in whole]
        lower = [each - most for each, most in zip(whole, upper, strict=True)]
        if is_of_weights.literal_value:
            _store_steps(Bytes(builder, args[0]), 8 * TILE, upper + upper + lower)
        else:
            _store_steps(Bytes(builder, args[0]), 64, upper + lower + upper)

    return types.void(out, values, is_of_weights), codegen


@builtin
def multiply(_: Any, count: Any, operands: Any) -> Any:
    """A strip by one or two tiles of columns, which lie `pitch` words apart.

    A few lines that lie `ahead` bytes beyond each of those tiles are fetched into the second cache.
    """

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        *places, pitch, steps, adds, ahead = cgutils.unpack_tuple(builder, args[1])
        sums, strip, columns = (Bytes(builder, each) for each in places)
        tiles = range(2 * count.literal_value)  # of sums; 4 and 5 are weights, and 6 and 7 columns

        def fetch(tile: int, place: Bytes, hint: str = "t1") -> None:
            """With the hint, it does not push the strip out of the first cache."""
            _assemble(builder, f"tileloadd{hint} ($0,$1), %tmm{tile}", place.pointer, I64(64))

        with builder.if_else(adds) as (going_on, starting):
            with going_on:
                for tile in tiles:
                    fetch(tile, sums + 4 * TILE * tile)
            with starting:
                for tile in tiles:
                    _assemble(builder, f"tilezero %tmm{tile}")
        with cgutils.for_range(builder, steps) as loop:
            for tile in tiles:
                side, half = divmod(tile, 2)
                if half == 0:
                    words = builder.add(builder.mul(loop.index, I64(TILE)), builder.mul(pitch, I64(side)))
                    fetch(6 + side, terms := columns + builder.mul(words, I64(4)))
                    for line in range(FETCHED_LINES):
                        fetch_into(builder, 2, (terms + ahead + 64 * line).pointer)
                if side == 0:
                    fetch(4 + half, strip + builder.mul(loop.index, I64(8 * TILE)) + 4 * TILE * half, hint="")
                _assemble(builder, f"tdpbf16ps %tmm{6 + side}, %tmm{4 + half}, %tmm{tile}")
        for tile in tiles:
            _assemble(builder, f"tilestored %tmm{tile}, ($0,$1)", (sums + 4 * TILE * tile).pointer, I64(64))

    return types.void(count, operands), codegen
