"""Readers for `apply` that take a quantised K or V where it lies. They decode to f32, and round nothing."""

from collections.abc import Callable
from typing import Any

from numba import types

from .blocks import FORMATS, decoded_sizes, units
from .memory import load, pointer, prefetch, stack, store
from .simd import F32, I32, LANES, builtin, fma, lane_sum, ramp, splat
from .units import UNIT
from .vectors import I8, Bytes

_ROWS_AHEAD = 16


@builtin
def _decode_step(_: Any, type: Any, out: Any, blocks: Any) -> Any:
    format = FORMATS[type.literal_value]

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        values, first = (Bytes(builder, each) for each in args[1:])
        second = first + decoded_sizes(type.literal_value)[1] // 2
        for number, unit in enumerate(units(type.literal_value, first, second)):
            for start in range(0, UNIT, LANES):
                lanes = range(start, start + LANES)
                words = [lane // 4 for lane in lanes]
                codes = (unit.codes.view(I8)[lanes].cast("zext", I32) - format.zero).cast("sitofp", F32)
                scaled = codes * unit.scales[words]
                values.store(
                    scaled + unit.offsets[words] if unit.offsets else scaled, 4 * (number * UNIT + start)
                )

    return types.void(type, out, blocks), codegen


def keys_reader(type: str) -> Callable[..., None]:
    """Adds each row's dot product with the vector."""
    elements, nbytes = decoded_sizes(type)

    def add_dots(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, vector, row = pointer(args[0], "f32"), pointer(args[1], "f32"), pointer(args[2], "i8")
        pitch, size, keys = args[4], args[5], args[6]
        values = stack("f32", elements)
        for key in range(keys):
            total = splat(0.0)
            for step in range(size // elements):
                prefetch(row + (_ROWS_AHEAD * pitch + step * nbytes))
                _decode_step(type, values, row + step * nbytes)
                for lane in range(0, elements, LANES):
                    x = load(vector, ramp(step * elements + lane), True)
                    total = fma(load(values, ramp(lane), True), x, total)
            store(out, key, load(out, key, True) + lane_sum(total), True)
            row = row + pitch

    return add_dots


def values_reader(type: str) -> Callable[..., None]:
    """Adds the rows, each times its weight in the vector. One whose weight is 0 is not read."""
    elements, nbytes = decoded_sizes(type)

    def add_rows(args: Any, _begin: int, _end: int, _room: int) -> None:
        out, weights, row = pointer(args[0], "f32"), pointer(args[1], "f32"), pointer(args[2], "i8")
        pitch, keys, size = args[3], args[5], args[6]
        values = stack("f32", elements)
        for key in range(keys):
            weight = load(weights, key, True)
            for step in range(size // elements if weight != 0 else 0):
                prefetch(row + (_ROWS_AHEAD * pitch + step * nbytes))
                _decode_step(type, values, row + step * nbytes)
                for lane in range(0, elements, LANES):
                    at = ramp(step * elements + lane)
                    store(out, at, fma(load(values, ramp(lane), True), weight, load(out, at, True)), True)
            row = row + pitch

    return add_rows
