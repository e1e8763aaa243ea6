"""f32 to the blocks of the types that only weights have, with the bits of ggml's reference functions.

No kernel writes these. Each function takes a row of values for each block.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..core.types import Array
from . import searches
from .decoding import f8_values
from .encoding import Fields, extreme
from .formats import IQ4_LEVELS

_TENTH = np.float32(0.1)


def _packed(codes: Array, bits: int, run: int = 1) -> Array:
    """The lowest bits of each code. Each `run` codes go into as many bytes, and the next ones above them."""
    parts = (codes.astype(np.uint8, copy=False) & (2**bits - 1)).reshape(len(codes), -1, 8 // bits, run)
    packed: Array = parts[:, :, 0].copy()
    for part in range(1, 8 // bits):
        packed |= parts[:, :, part] * np.uint8(1 << part * bits)
    return packed.reshape(len(codes), -1)


def _stored(scale: Array) -> Array:
    return scale.astype(np.float16).astype(np.float32)


def _ratio(top: float, bottom: Array) -> Array:
    return np.where(bottom != 0, np.float32(top) / bottom, np.float32(0))


def _codes(levels: Array, lowest: int, highest: int) -> Array:
    """Counted from the lowest. It uses `levels` up."""
    np.rint(levels, out=levels).clip(lowest, highest, out=levels)
    levels -= lowest
    return levels.astype(np.uint8)


def _with_offsets(x: Array, length: int, top: int, most: int, spans: Array) -> tuple[Fields, Array, Array]:
    """The two f16 and the codes. Then each group's scale and minimum, from 0 to `most`."""
    groups = x.reshape(len(x), -1, length)
    found = searches.with_offsets(x.reshape(-1, length), np.float32(top), spans + np.float32(top), top == 3)
    scales, offsets, factors, origins = found.reshape(4, len(x), -1)
    fields, small = {}, []
    for name, wanted in (("d", scales), ("m", -offsets)):
        largest = wanted.max(1, initial=0, keepdims=True) + np.float32(0)
        fields[name] = _stored(largest / most)
        small.append(np.minimum(np.rint(_ratio(most, largest) * wanted).astype(np.int32) & 255, most))
    steps, minima = (fields[name] * each.astype(np.float32) for name, each in zip("dm", small, strict=True))
    levels = (groups + minima[..., None]) / steps[..., None]
    unscaled = steps == 0
    levels[unscaled] = factors[unscaled, None] * (groups[unscaled] - origins[unscaled, None])
    return fields | {"codes": _codes(levels, 0, top).reshape(x.shape)}, small[0], small[1]


def _spans(least: float, count: int) -> Array:
    return np.float32(least) + _TENTH * np.arange(count, dtype=np.float32)


def _q2_k(x: Array) -> Fields:
    fields, scales, minima = _with_offsets(x, 16, 3, 15, _spans(-0.5, 16))
    return fields | {"scales": scales | minima << 4, "codes": _packed(fields["codes"], 2, 32)}


def _q4_or_q5_k(top: int, spans: Array, x: Array) -> Fields:
    fields, scales, minima = _with_offsets(x, 32, top, 63, spans)
    early, late = (np.concatenate([scales[:, part], minima[:, part]], 1) for part in (slice(4), slice(4, 8)))
    high = {"high": _packed(fields["codes"] >> 4, 1, 32)} if top > 15 else {}
    twelve = np.concatenate([early | late >> 4 << 6, _packed(late, 4, 4)], 1)
    return fields | high | {"scales": twelve, "codes": _packed(fields["codes"], 4, 32)}


def _signed_scales(scales: Array, half: int) -> tuple[Array, Array]:
    """The block's scale, and each group's as an integer from -`half` on."""
    factor = _ratio(-half, extreme(scales))
    return _stored(_ratio(1, factor)), np.rint(factor * scales).clip(-half, half - 1)


def _q3_k(x: Array) -> Fields:
    groups = x.reshape(-1, 16)
    found = searches.code_by_code(groups, np.float32(4), 5)
    d, scales = _signed_scales(found[16].reshape(-1, 16), 32)
    steps = (d * scales).ravel()
    levels = groups / steps[:, None]
    levels[steps == 0] = found[:16, steps == 0].T
    codes = _codes(levels, -4, 3).reshape(x.shape)
    small = np.where(scales.any(1, keepdims=True), scales + 32, 0).astype(np.uint8)
    twelve = np.concatenate([_packed(small, 4, 8), _packed(small >> 4, 2, 4)], 1)
    return {"d": d, "scales": twelve, "codes": _packed(codes, 2, 32), "high": _packed(codes >> 2, 1, 32)}


def _q6_k(x: Array) -> Fields:
    groups = x.reshape(-1, 16)
    reaches = -(32 + _TENTH * np.array([0, *range(-9, 0), *range(1, 10)], np.float32))
    wanted, factors = searches.centred(groups, np.float32(32), reaches, False).reshape(2, -1, 16)
    is_empty = np.abs(extreme(wanted)) < searches.TINY
    d, scales = _signed_scales(np.where(is_empty, 0, wanted), 128)
    steps, factors = (d * scales).ravel(), np.where(is_empty, 0, factors).ravel()
    levels = groups / steps[:, None]
    levels[steps == 0] = factors[steps == 0, None] * groups[steps == 0]
    levels[factors == 0] = -32
    codes = _codes(levels, -32, 31).reshape(x.shape)
    return {"d": d, "scales": scales, "codes": _packed(codes, 4, 64), "high": _packed(codes >> 4, 2, 32)}


def _iq4_xs(x: Array) -> Fields:
    groups = x.reshape(-1, 32)
    reaches = np.array([-IQ4_LEVELS[0], *(IQ4_LEVELS[0] + np.arange(-7, 8))], np.float32)
    wanted = searches.centred(groups, np.float32(0), reaches, True)[0].reshape(-1, 8)
    d = -extreme(wanted) / 32
    scales = np.rint(_ratio(1, d) * wanted).clip(-32, 31)
    codes = searches.iq4_codes(groups, _ratio(1, d * scales).ravel()).reshape(x.shape)
    small = (scales + 32).astype(np.uint8)
    return {
        "d": d,
        "scales": _packed(small, 4),
        "high": _packed(small >> 4, 2),
        "codes": _packed(codes, 4, 16),
    }


def _mxfp4(x: Array) -> Fields:
    """ggml takes the logarithm in f32, where one just under a whole number rounds up to it."""
    logarithms = np.log2(np.abs(extreme(x)), dtype=np.float64).astype(np.float32)
    exponents = (np.floor(logarithms) + 125).clip(0).astype(np.int32).ravel()
    codes = searches.fp4_codes(x, np.ldexp(np.float32(1), exponents - 128))
    return {"exponent": exponents, "codes": _packed(codes, 4, 16)}


def _nvfp4(x: Array) -> Fields:
    """A scale's halves round up. Subnormals stay so, and all from 248 on become the largest, 448."""
    groups = x.reshape(-1, 16)
    wanted = np.abs(extreme(groups)).ravel() / 6
    normal = ((wanted.view(np.int32) >> 19) + 1 >> 1) - (120 << 3)
    subnormal = np.minimum(wanted * 512 + 0.5, 7).astype(np.int32)
    scales = np.where(wanted < 2**-6, subnormal, np.where(normal >= 15 << 3, 0x7E, normal))
    return {"scales": scales, "codes": _packed(searches.fp4_codes(groups, f8_values()[scales] / 2), 4, 8)}


def _q1_0(x: Array) -> Fields:
    return {"d": searches.mean_sizes(x), "codes": np.packbits(x >= 0, 1, bitorder="little")}


def _two_bits(run: int, x: Array) -> Fields:
    d, codes = searches.ternary_codes(x)
    return {"d": d, "codes": _packed(codes, 2, run)}


def _tq1_0(x: Array) -> Fields:
    """A byte is the fraction of 256, rounded up, whose digits in base 3 are the codes."""
    d, codes = searches.ternary_codes(x)
    runs = []
    for run, digits in zip(np.split(codes, [160, 240], 1), (5, 5, 4), strict=True):
        parts = run.reshape(len(x), digits, -1)
        number = sum(parts[:, digit] * np.uint8(3 ** (4 - digit)) for digit in range(digits))
        runs.append((np.asarray(number, np.uint16) * 256 + 242) // 243)
    return {"d": d, "codes": np.concatenate(runs, 1)}


ENCODERS: dict[str, Callable[[Array], Fields]] = {
    "q1_0": _q1_0,
    "q2_0": partial(_two_bits, 1),
    "q2_K": _q2_k,
    "q3_K": _q3_k,
    "q4_K": partial(_q4_or_q5_k, 15, _spans(-1, 21)),
    "q5_K": partial(_q4_or_q5_k, 31, _spans(-0.5, 16)),
    "q6_K": _q6_k,
    "iq4_xs": _iq4_xs,
    "tq1_0": _tq1_0,
    "tq2_0": partial(_two_bits, 32),
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}
