"""Activations as bytes, and which groups of them must be multiplied again for what the rounding left.

A product adds further passes, over those groups only, while its sums are small beside the noise that the
rounding is expected to add. That happens where the weights ignore an outlier, or the terms cancel.
A long row is judged in pieces, and then as a whole, since the pieces may cancel too.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ggmlops.core.types import TYPES

from ..compiler import inline
from .blocks import FORMATS, units
from .memory import Address, load, stack
from .simd import F32, I32, I64, LANES, Vector, builtin, fma, lane_sum, llvm_call, ramp, splat
from .units import GROUP, STEP, UNIT
from .vectors import I8, Bytes, Vec

PASSES = 4  # each gains eight bits, which makes more than f32 has
_ALLOWED = np.float32(1.5e-4)  # expected NMSE; the real one can be twice that, and MUL_MAT's limit is 5e-4
_NOISE = np.float32(GROUP / 12)  # of a group, in squared scales
_STANDS_OUT = 6  # times the mean square of the scales
_GROUP_SAMPLES = 4  # rows
_WORDS = STEP // 4
_FLATTENED = 8  # elements of a group
_ROUNDING = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_SIZE = 0x7FFFFFFF


def _reduced(vector: Vec, how: str) -> Any:
    name = f"llvm.vector.reduce.{how}.v{vector.value.type.count}i32"
    return llvm_call(vector.builder, name, I32, vector.value)


def _quantised(values: Vec, zero: int) -> tuple[Vec, Vec]:
    """A group as bytes around `zero`, and their scale. One value that is not finite spoils it."""
    builder = values.builder
    top = _reduced(values.view(I32) & _SIZE, "umax")
    top = builder.bitcast(llvm_call(builder, "llvm.umax.i32", I32, top, I32(27 << 23)), F32)  # 2**-100
    pair = values.made(builder.insert_element(ir.VectorType(F32, 1)(0), top, I32(0)))
    inverse = pair.made(builder.fdiv(pair.filled(127).value, pair.value))
    codes = values.fma(inverse[[0] * GROUP], _ROUNDING + zero).view(I32).cast("trunc", I8)
    return codes, pair * (1 / 127)


def _sum(codes: Vec, zero: int) -> Vec:
    total = _reduced((codes + (128 - zero)).cast("zext", I32), "add")
    alone = codes.made(codes.builder.insert_element(ir.VectorType(I32, 1)(0), total, I32(0)))
    return (alone - 128 * int(codes.value.type.count)).cast("sitofp", F32)


@builtin
def quantise(_: Any, values: Any, codes: Any, scale: Any, totals: Any, zero: Any, parts: Any) -> Any:
    """One group of f32, and the sums of so many parts. They are of rounded values, whose errors cancel."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        values, codes, scale, totals = (Bytes(builder, each) for each in args[:4])
        rounded, step = _quantised(values.load(F32, GROUP), zero.literal_value)
        codes.store(rounded)
        scale.store(step)
        for part in range(count := parts.literal_value):
            lanes = range(part * GROUP // count, (part + 1) * GROUP // count)
            totals.store(_sum(rounded[lanes], zero.literal_value) * step, 4 * part)

    return types.void(values, codes, scale, totals, zero, parts), codegen


def _left_over(builder: Any, args: Any, zero: int) -> Vec:
    values, codes, scale = (Bytes(builder, each) for each in args[:3])
    steps = (codes.load(I8, GROUP) - zero).cast("sitofp", F32)
    return steps.fma(scale.load(F32, 1)[[0] * GROUP] * -1, values.load(F32, GROUP))


@builtin
def keep_rest(_: Any, values: Any, codes: Any, scale: Any, zero: Any) -> Any:
    """Replace a group's values by what their rounding left."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        Bytes(builder, args[0]).store(_left_over(builder, args, zero.literal_value))

    return types.void(values, codes, scale, zero), codegen


def _flat_words(codes: Bytes) -> Vec:
    """For each four codes of a group, whether they are all the same."""
    words = codes.load(I32, GROUP // 4)
    rotated = words.view(I8)[[byte & -4 | (byte + 1) & 3 for byte in range(GROUP)]].view(I32)
    return words.made(codes.builder.icmp_unsigned("==", words.value, rotated.value))


def _bits(lanes: Vec) -> Any:
    return lanes.builder.zext(lanes.builder.bitcast(lanes.value, ir.IntType(lanes.value.type.count)), I64)


@builtin
def _flat(_: Any, codes: Any) -> Any:
    return types.int64(codes), lambda c, builder, s, args: _bits(_flat_words(Bytes(builder, args[0])))


@builtin
def _losses(_: Any, values: Any, codes: Any, scale: Any, zero: Any) -> Any:
    """How many of a group's values the rounding changed, and how many of those lie among equal codes."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lost = _left_over(builder, args, zero.literal_value).view(I32) & _SIZE
        slight = (Bytes(builder, args[0]).load(F32, GROUP) * 2.0**-20).view(I32) & _SIZE
        changed = lost.made(builder.icmp_unsigned(">", lost.value, slight.value))
        flat = _flat_words(Bytes(builder, args[1]))[[lane // 4 for lane in range(GROUP)]]
        counts = [llvm_call(builder, "llvm.ctpop.i64", I64, _bits(x)) for x in (changed, changed & flat)]
        return context.make_tuple(builder, signature.return_type, counts)

    return types.UniTuple(types.int64, 2)(values, codes, scale, zero), codegen


def _squares_by_word(type: str, block: Bytes) -> Iterator[Vec]:
    """For each unit of a block."""
    for unit in units(type, block, block):
        total = unit.scales.filled(0)
        for shift in range(0, 32, 8):
            codes = ((unit.codes >> shift & 255) - FORMATS[type].zero).cast("sitofp", F32)
            weights = codes.fma(unit.scales, unit.offsets or 0)
            total = weights.fma(weights, total)
        yield total


@builtin
def _squares(_: Any, type: Any, block: Any) -> Any:
    """Sixteen numbers, whose sum is the mean square of the first weights of a block."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return (next(_squares_by_word(type.literal_value, Bytes(builder, args[1]))) * (1 / UNIT)).value

    return Vector("float")(type, block), codegen


@builtin
def _store_squares(_: Any, type: Any, block: Any, out: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        for number, squares in enumerate(_squares_by_word(type.literal_value, Bytes(builder, args[1]))):
            Bytes(builder, args[2]).store(squares, number * UNIT)

    return types.void(type, block, out), codegen


def group_gauge(type: str) -> Any:
    """As `noise_gauge`, from the weights of one group. They may be far larger than the others."""
    groups, nbytes = TYPES[type].block // GROUP, TYPES[type].size

    @inline
    def gauge(matrix: Address, pitch: int, group: int, rows: int) -> Any:
        total, squares = splat(0.0), stack("f32", _WORDS)
        for sample in range(1, 2 * _GROUP_SAMPLES, 2):
            row = rows * sample // (2 * _GROUP_SAMPLES)
            _store_squares(type, matrix + (row * pitch + group // groups * nbytes), squares)
            total += load(squares, ramp(group % groups * (GROUP // 4)), ramp(0) < GROUP // 4)
        return lane_sum(total) * np.float32(_NOISE / (GROUP * _GROUP_SAMPLES))

    return gauge


def noise_gauge(type: str, samples: int) -> Any:
    """A function for the noise in each sum of a quantised matrix, if one group's scale were 1."""
    block, nbytes = TYPES[type].block, TYPES[type].size

    @inline
    def gauge(matrix: Address, pitch: int, columns: int, rows: int) -> Any:
        total = splat(0.0)
        blocks = columns // block
        for sample in range(1, 2 * samples, 2):  # along the diagonal
            row, at = rows * sample // (2 * samples), blocks * sample // (2 * samples)
            total += _squares(type, matrix + (row * pitch + at * nbytes))
        return lane_sum(total) * np.float32(_NOISE / samples)

    return gauge


@inline
def _sum_of_squares(values: Address, count: int) -> Any:
    total = splat(0.0)
    whole = count & -LANES
    for first in range(0, whole, LANES):
        x = load(values, ramp(first), True)
        total = fma(x, x, total)
    if whole < count:
        x = load(values, ramp(whole), ramp(whole) < count)
        total = fma(x, x, total)
    return lane_sum(total)


@inline
def standing_out(scales: Address, groups: int) -> Any:
    """The scale above which one group has much of a column's noise, so that its own weights count."""
    return np.sqrt(_sum_of_squares(scales, groups) * np.float32(_STANDS_OUT) / np.float32(groups))


@inline
def by_groups(noise: float, gauges: Address, scales: Address, groups: int) -> Any:
    """The mean `noise`, or more if the coarse groups meet large weights."""
    total = splat(0.0)
    for first in range(0, groups, LANES):
        scale = load(scales, ramp(first), ramp(first) < groups)
        total = fma(scale * scale, load(gauges, ramp(first), ramp(first) < groups), total)
    weighted, squares = lane_sum(total), _sum_of_squares(scales, groups)
    return weighted / squares if weighted > noise * squares else noise


@inline
def coarsest_scale(sums: Address, count: int, noise: float, scales: Address, groups: int) -> Any:
    """The largest scale of a group that these sums can bear: inf if they bear all, 0 if that is unknown."""
    budget = _sum_of_squares(sums, count) * _ALLOWED / (noise * np.float32(count))
    if not budget < np.inf:
        return np.float32(0)
    if _sum_of_squares(scales, groups) < budget:
        return np.float32(np.inf)
    return np.sqrt(budget / np.float32(groups))


@inline
def noise_left(noise: float, scales: Address, groups: int) -> Any:
    """In each sum, after the last pass. `noise` is from `noise_gauge`."""
    return noise * _sum_of_squares(scales, groups)


@inline
def is_swamped(sums: Address, count: int, left: float) -> bool:
    """By the noise left in all of a row's pieces. It has slack, since each may use up its own share."""
    return bool(_sum_of_squares(sums, count) * np.float32(1.5 * _ALLOWED) < left * np.float32(count))


@inline
def bears_bf16(sums: Address, count: int, gauged: float, noise: float) -> bool:
    """Whether a column's sums dwarf its noise, from `pack`. `gauged` is from `noise_gauge`."""
    budget = _sum_of_squares(sums, count) * _ALLOWED
    return bool(gauged / _NOISE * noise * np.float32(count) < budget < np.inf)


def coarse_test(zero: int) -> Any:
    """A function that says whether a group needs another pass. Its codes lie around `zero`."""

    @inline
    def is_coarse(values: Address, codes: Address, scale: Address, limit: float) -> bool:
        step = load(scale, 0, True)
        if not step < np.inf or (step <= limit and not _flat(codes)):
            return False
        # Equal codes are what an outlier erased, or a constant run. Their errors do not average out.
        changed, flattened = _losses(values, codes, scale, zero)
        return bool(flattened >= _FLATTENED or (step > limit and changed > 0))

    return is_coarse


@inline
def may_be_coarse(codes: Address, groups: int, limit: float) -> bool:
    """A quick test of a whole column."""
    flat = 0
    for group in range(groups):
        flat |= _flat(codes + group * GROUP)
    return limit < np.inf or flat != 0
