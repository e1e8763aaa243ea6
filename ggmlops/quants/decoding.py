"""Blocks to f32, with ggml's roundings. Each function takes N blocks, and gives their values in order."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ..core.types import Array
from .formats import IQ4_LEVELS

_DOUBLED_F4: Array = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


@cache
def f8_values() -> Array:
    import ml_dtypes  # slow to load

    return np.asarray(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn), np.float32)


@cache
def _codebook(type: str) -> Array:
    from gguf import quants  # slow to import, and few types need it

    holder = getattr(quants, type.upper())
    holder.init_grid()
    return np.asarray(holder.grid, np.float32).reshape(holder.grid_shape)


def _flat(array: Array) -> Array:
    return array.reshape(len(array), -1)


def _unpacked(packed: Array, bits: int, run: int = 1) -> Array:
    """Each `run` bytes give the lowest `bits` of them all, then the next `bits`, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return _flat((packed.reshape(len(packed), -1, 1, run) >> shifts) & (2**bits - 1))


def _fields(words: Array, bits: int, count: int) -> Array:
    """The lowest `count` fields of each word."""
    return _flat((words[..., None] >> np.arange(0, bits * count, bits, dtype=words.dtype)) & (2**bits - 1))


def _real(numbers: Array, offset: float = 0) -> Array:
    floats = _flat(numbers).astype(np.float32)
    return floats + np.float32(offset) if offset else floats


def _scaled(scales: Array, levels: Array, offsets: Array | None = None) -> Array:
    """The scales, and the offsets, each serve an equal share of a block's levels."""
    values = levels.reshape(*scales.shape, -1) * scales[..., None]
    return np.asarray(values if offsets is None else values + offsets[..., None])


def _uniform(bits: int, run: int, lowest: int) -> Callable[[Array], Array]:
    def decode(x: Array) -> Array:
        codes = _unpacked(x["codes"], bits, run)
        names = x.dtype.names or ()
        if "high" in names:
            codes |= _unpacked(x["high"], 1) << 4
        return _scaled(_real(x["d"]), _real(codes, lowest), _real(x["m"]) if "m" in names else None)

    return decode


def _q2_k(x: Array) -> Array:
    scales, minima = _real(x["d"]) * _real(x["scales"] & 15), _real(x["m"]) * _real(x["scales"] >> 4)
    return _scaled(scales, _real(_unpacked(x["codes"], 2, 32)), -minima)


def _q3_k(x: Array) -> Array:
    scales = _unpacked(x["scales"][:, :8], 4, 8) | _unpacked(x["scales"][:, 8:], 2, 4) << 4
    codes = _unpacked(x["codes"], 2, 32) | _unpacked(x["high"], 1, 32) << 2
    return _scaled(_real(x["d"]) * _real(scales, -32), _real(codes, -4))


def _q4_or_q5_k(x: Array) -> Array:
    early, late = x["scales"][:, :8].reshape(-1, 2, 4), _unpacked(x["scales"][:, 8:], 4, 4).reshape(-1, 2, 4)
    scales, minima = np.concatenate([early & 63, late | early >> 6 << 4], 2).swapaxes(0, 1)
    codes = _unpacked(x["codes"], 4, 32)
    if "high" in (x.dtype.names or ()):
        codes |= _unpacked(x["high"], 1, 32) << 4
    return _scaled(_real(x["d"]) * _real(scales), _real(codes), -(_real(x["m"]) * _real(minima)))


def _q6_k(x: Array) -> Array:
    codes = _unpacked(x["codes"], 4, 64) | _unpacked(x["high"], 2, 32) << 4
    return _scaled(_real(x["d"]) * _real(x["scales"]), _real(codes, -32))


def _tq1_0(x: Array) -> Array:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    powers = 3 ** np.arange(5, dtype=np.uint8)[:, None]
    runs = zip(np.split(x["codes"][:, None], [32, 48], 2), (5, 5, 4), strict=True)
    fractions = np.concatenate([_flat(run * powers[:digits]) for run, digits in runs], 1)
    return _scaled(_real(x["d"]), _real(fractions.astype(np.uint16) * 3 >> 8, -1))


def _signed_entries(type: str, scales: Array, entries: Array, signs: Array) -> Array:
    sizes = _flat(_scaled(scales, _codebook(type)[entries]))
    return np.where(_unpacked(signs, 1), -sizes, sizes)


def _even_signs(seven: Array) -> Array:
    """The eighth sign makes the number of negative ones even."""
    return np.asarray(seven | (np.bitwise_count(seven) & 1) << 7, np.uint8)


def _odd_scales(x: Array, codes: Array, unit: float) -> Array:
    return np.asarray(_real(x["d"]) * _real(2 * codes + 1) * np.float32(unit))


def _iq2_xxs(x: Array) -> Array:
    entries = _fields(x["codes"][..., 0], 8, 4)
    rest = x["codes"][..., 1]
    return _signed_entries(
        "iq2_xxs", _odd_scales(x, rest >> 28, 1 / 8), entries, _even_signs(_fields(rest, 7, 4))
    )


def _iq2_xs(x: Array) -> Array:
    scales = _odd_scales(x, _unpacked(x["scales"], 4), 1 / 8)
    return _signed_entries("iq2_xs", scales, x["codes"] & 511, _even_signs(x["codes"] >> 9))


def _iq2_s(x: Array) -> Array:
    entries = x["codes"] | _unpacked(x["high"], 2).astype(np.uint16) << 8
    return _signed_entries("iq2_s", _odd_scales(x, _unpacked(x["scales"], 4), 1 / 8), entries, x["signs"])


def _iq3_xxs(x: Array) -> Array:
    signs = _even_signs(_fields(x["signs"], 7, 4))
    return _signed_entries("iq3_xxs", _odd_scales(x, x["signs"] >> 28, 1 / 4), x["codes"], signs)


def _iq3_s(x: Array) -> Array:
    entries = x["codes"] | _unpacked(x["high"], 1).astype(np.uint16) << 8
    return _signed_entries("iq3_s", _odd_scales(x, _unpacked(x["scales"], 4), 1), entries, x["signs"])


def _shifted_entries(scales: Array, entries: Array, is_lowered: Array) -> Array:
    levels = _codebook("iq1_s")[entries].reshape(*is_lowered.shape, -1)
    return _scaled(scales, levels + (0.125 - _real(is_lowered) / 4)[..., None])


def _iq1_s(x: Array) -> Array:
    entries = x["codes"] | _fields(x["high"], 3, 4) << 8
    return _shifted_entries(_odd_scales(x, x["high"] >> 12 & 7, 1), entries, x["high"] >> 15)


def _iq1_m(x: Array) -> Array:
    """The top four bits of each word of scales are a quarter of `d`."""
    d = (x["scales"] >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(1, dtype=np.uint16).view(np.float16)
    high = _unpacked(x["high"], 4).astype(np.uint16)
    scales = _real(d) * _real(2 * _fields(x["scales"], 3, 4) + 1)
    return _shifted_entries(scales, x["codes"] | (high & 7) << 8, high >> 3)


def _iq4_xs(x: Array) -> Array:
    scales = _real(_unpacked(x["scales"], 4) | _unpacked(x["high"], 2) << 4, -32)
    return _scaled(_real(x["d"]) * scales, IQ4_LEVELS[_unpacked(x["codes"], 4, 16)])


def _mxfp4(x: Array) -> Array:
    scales = np.ldexp(np.float32(1), _flat(x["exponent"]).astype(np.int32) - 128)
    return _scaled(scales, _DOUBLED_F4[_unpacked(x["codes"], 4, 16)])


def _nvfp4(x: Array) -> Array:
    """A scale is f8 with its sign ignored. Of the two codes for NaN, ggml reads one as 0 and one as 480."""
    scales = np.where(x["scales"] == 255, np.float32(480), np.nan_to_num(f8_values()[x["scales"] & 127]))
    return _scaled(scales / 2, _DOUBLED_F4[_unpacked(x["codes"], 4, 8)])


DECODERS: dict[str, Callable[[Array], Array]] = {
    "f8_e4m3": lambda x: f8_values()[x["codes"]],
    "q1_0": lambda x: _scaled(_real(x["d"]), _real(2 * _unpacked(x["codes"], 1), -1)),
    "q2_0": _uniform(2, 1, -1),
    "q4_0": _uniform(4, 16, -8),
    "q4_1": _uniform(4, 16, 0),
    "q5_0": _uniform(4, 16, -16),
    "q5_1": _uniform(4, 16, 0),
    "q8_0": lambda x: _scaled(_real(x["d"]), _real(x["codes"])),
    "q2_K": _q2_k,
    "q3_K": _q3_k,
    "q4_K": _q4_or_q5_k,
    "q5_K": _q4_or_q5_k,
    "q6_K": _q6_k,
    "iq1_s": _iq1_s,
    "iq1_m": _iq1_m,
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _iq2_s,
    "iq3_xxs": _iq3_xxs,
    "iq3_s": _iq3_s,
    "iq4_nl": lambda x: _scaled(_real(x["d"]), IQ4_LEVELS[_unpacked(x["codes"], 4, 16)]),
    "iq4_xs": _iq4_xs,
    "tq1_0": _tq1_0,
    "tq2_0": _uniform(2, 32, -1),
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}
