"""f32 to blocks, with the bits of ggml's reference functions. Each takes a row of values for each block."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..core.types import Array
from .formats import IQ4_LEVELS

Fields = dict[str, Array]
_IQ4_BORDERS = (IQ4_LEVELS[1:] + IQ4_LEVELS[:-1]) / 2


def _first(x: Array, position: Array) -> Array:
    return np.take_along_axis(x, position[:, None], 1)


def extreme(x: Array) -> Array:
    """The first value of the largest magnitude. A zero loses its sign."""
    return _first(x, np.abs(x).argmax(1)) + np.float32(0)


def _inverse(d: Array) -> Array:
    return np.where(np.abs(d) < np.finfo(np.float32).tiny, np.float32(0), 1 / d)


def _packed(codes: Array, bits: int = 4) -> Fields:
    codes = np.minimum(codes.astype(np.uint8), 2**bits - 1)
    low = {"codes": codes[:, :16] & 15 | codes[:, 16:] << 4}
    return low if bits == 4 else low | {"high": np.packbits(codes >> 4, 1, bitorder="little")}


def _centred(bits: int, x: Array) -> Fields:
    half = 2 ** (bits - 1)
    d = extreme(x) / -half
    return {"d": d, **_packed(x * _inverse(d) + (half + 0.5), bits)}


def _from_minimum(bits: int, x: Array) -> Fields:
    lowest = _first(x, x.argmin(1))
    d = (_first(x, x.argmax(1)) - lowest) / (2**bits - 1)
    return {"d": d, "m": lowest, **_packed((x - lowest) * _inverse(d) + 0.5, bits)}


def _q8_0(x: Array) -> Fields:
    d = np.abs(extreme(x)) / 127
    levels = (x * _inverse(d)).astype(np.float64)
    return {"d": d, "codes": np.trunc(levels + np.copysign(0.5, levels))}


def _iq4_nl(x: Array) -> Fields:
    """The extreme takes the lowest level. The scale is then a least-squares fit, weighted by x squared."""
    largest = extreme(x)
    is_empty = np.abs(largest) < np.float32(1e-15)
    codes = np.searchsorted(_IQ4_BORDERS, x * (1 / (largest / IQ4_LEVELS[0])), "right")
    levels = IQ4_LEVELS[codes]
    weighted = x * x * levels
    fit, norm = (np.cumsum(weighted * each, 1)[:, -1:] for each in (x, levels))  # in order, as `sum` is not
    return {"d": np.where(is_empty, 0, fit / norm), **_packed(np.where(is_empty, 0, codes))}


def _f8_e4m3(x: Array) -> Fields:
    import ml_dtypes  # slow to load

    codes = x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return {"codes": np.where(np.isnan(x), 127, codes)}


ENCODERS: dict[str, Callable[[Array], Fields]] = {
    "q4_0": partial(_centred, 4),
    "q4_1": partial(_from_minimum, 4),
    "q5_0": partial(_centred, 5),
    "q5_1": partial(_from_minimum, 5),
    "q8_0": _q8_0,
    "iq4_nl": _iq4_nl,
    "f8_e4m3": _f8_e4m3,
}
