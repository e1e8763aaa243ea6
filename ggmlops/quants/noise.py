"""Random blocks whose values lie between -1 and 1."""

from functools import cache

import numpy as np

from ..core.types import TYPES, WRITTEN, Array, dtype_of
from . import decode, encode
from .formats import FORMATS

_STOCK = 4096  # blocks of each type. Picking among them costs far less than making each.


def random_blocks(type: str, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    return _stock(type).take(random.integers(_STOCK, size=shape, dtype=np.uint16))


@cache
def _stock(type: str) -> Array:
    """Quantised noise if the type is written, and otherwise random bytes with scales to suit."""
    random = np.random.default_rng(TYPES[type].number)
    info = TYPES[type]
    if type in WRITTEN:
        sizes = random.uniform(0.5, 1, (_STOCK, 1))
        return encode(random.uniform(-1, 1, (_STOCK, info.block)) * sizes, type).reshape(-1)
    blocks = random.integers(256, size=_STOCK * info.size, dtype=np.uint8).view(FORMATS[type])
    stored = blocks.view(dtype_of(type))
    if type == "mxfp4":
        blocks["exponent"] = random.integers(122, 125, _STOCK)
    elif type == "nvfp4":
        blocks["scales"] = random.integers(35, size=(_STOCK, 4))
    else:
        ratios = random.uniform(1, 8, _STOCK)
        _set_scales(blocks, np.ones(_STOCK), ratios)
        largest = np.abs(decode(stored, type)).reshape(_STOCK, -1).max(1)
        _set_scales(
            blocks, random.uniform(0.5, 0.99, _STOCK) * random.choice([-1, 1], _STOCK) / largest, ratios
        )
    return stored


def _set_scales(blocks: Array, d: Array, ratios: Array) -> None:
    names = blocks.dtype.names or ()
    if "d" in names:
        blocks["d"] = d
    else:  # iq1_m keeps it in the top bits of its scales
        quarters = d.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4, dtype=np.uint16)
        blocks["scales"] = blocks["scales"] & 0xFFF | quarters << 12
    if "m" in names:
        blocks["m"] = d * ratios
