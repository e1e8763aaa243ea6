"""The quantised types in NumPy: for users' arrays and for checking. No kernel uses this package.

In memory a tensor of such a type is an array of opaque blocks, with one item for each block of a row.
"""

import numpy as np

from ..core.errors import GraphError
from ..core.types import QUANTISED, TYPES, Array, dtype_of, require_written, round_to
from .decoding import DECODERS
from .encoding import ENCODERS
from .formats import FORMATS

_CHUNK = 2**17  # elements at a time, so that the steps between stay in the cache


def decode(stored: Array, type: str) -> Array:
    """The values of a tensor's items: f32 for blocks, and the items themselves for a plain type."""
    if type not in QUANTISED:
        return stored
    length = TYPES[type].block
    blocks = stored.reshape(-1).view(FORMATS[type])
    values = np.empty((blocks.size, length), np.float32)
    step = _CHUNK // length
    with np.errstate(all="ignore"):
        for start in range(0, blocks.size, step):
            values[start : start + step] = DECODERS[type](blocks[start : start + step]).reshape(-1, length)
    return values.reshape(_with_row(stored.shape, length, 1))


def encode(values: Array, type: str) -> Array:
    """The items that store `values` as `type`. Blocks stay as they are."""
    if type not in QUANTISED or values.dtype == dtype_of(type):
        return round_to(values, type)
    require_written(type)
    length = TYPES[type].block
    row = (1, *values.shape)[-1]
    if row % length:
        raise GraphError(f"a row of {type} must be a multiple of {length} elements, got {row}")
    rows = values.reshape(-1, length)
    blocks = np.empty(len(rows), FORMATS[type])
    step = _CHUNK // length
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), step):
            for name, content in ENCODERS[type](rows[start : start + step].astype(np.float32)).items():
                field = blocks[name][start : start + step]
                field[...] = content.reshape(field.shape)
    return blocks.view(dtype_of(type)).reshape(_with_row(values.shape, 1, length))


def overflows(stored: Array, type: str) -> Array:
    """For each block that `encode` made, whether its scale or its minimum is not finite."""
    blocks = stored.view(FORMATS[type])
    scales = [blocks[name] for name in ("d", "m") if name in (blocks.dtype.names or ())]
    return np.asarray(~np.isfinite(scales).all(0))


def _with_row(shape: tuple[int, ...], times: int, per: int) -> tuple[int, ...]:
    return (*shape[:-1], *(n * times // per for n in shape[-1:]))
