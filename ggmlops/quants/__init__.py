"""The quantised types in NumPy: for users' arrays and for checking. No kernel uses this package.

In memory a tensor of such a type is an array of opaque blocks, with one item for each block of a row.
"""

from collections.abc import Callable

import numpy as np

from ..core.errors import GraphError
from ..core.host import thread_count
from ..core.parallel import side_by_side
from ..core.types import FOR_WEIGHTS, QUANTISED, TYPES, Array, dtype_of, require_encoded, round_to
from .decoding import DECODERS
from .encoding import ENCODERS, Fields
from .formats import FORMATS

_CHUNK = 2**17  # elements at a time, so that the steps between stay in the cache
# The largest scale times the largest code. Beyond it, these types' searches can end in a finite scale.
_LARGEST = {"nvfp4": 448 * 6, "q3_K": 65504 * 32 * 4, "q6_K": 65504 * 128 * 32}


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
    require_encoded(type)
    length = TYPES[type].block
    row = (1, *values.shape)[-1]
    if row % length:
        raise GraphError(f"a row of {type} must be a multiple of {length} elements, got {row}")
    rows = values.reshape(-1, length)
    blocks = np.empty(len(rows), FORMATS[type])
    step = 2 * _CHUNK // length
    encoder = _encoder(type)

    starts = iter(range(0, len(rows), step))  # which the threads share

    def fill() -> None:
        for start in starts:
            with np.errstate(all="ignore"):
                fields = encoder(np.array(rows[start : start + step], np.float32, order="C"))
                for name, content in fields.items():
                    field = blocks[name][start : start + step]
                    field[...] = content.reshape(field.shape)

    if len(rows) > step or type in FOR_WEIGHTS:  # Numba may need more stack than the caller has
        side_by_side([fill] * min(thread_count(), len(rows) // step + 1))
    else:
        fill()
    return blocks.view(dtype_of(type)).reshape(_with_row(values.shape, 1, length))


def _encoder(type: str) -> Callable[[Array], Fields]:
    if type not in FOR_WEIGHTS:
        return ENCODERS[type]
    from . import weights  # which loads Numba

    return weights.ENCODERS[type]


def overflows(values: Array, stored: Array, type: str) -> Array:
    """For each block that `encode` made, whether it could not hold its values."""
    blocks = stored.reshape(-1).view(FORMATS[type])
    held = [np.isfinite(blocks[name]) for name in ("d", "m") if name in (blocks.dtype.names or ())]
    limit = np.float32(_LARGEST.get(type, np.finfo(np.float32).max))  # a Python float would take their type
    if type in FOR_WEIGHTS and values.size and not -limit <= values.min() <= values.max() <= limit:
        held.append((np.abs(values) <= limit).reshape(blocks.size, -1).all(1))  # their scales may not show it
    return np.asarray(~np.all([np.ones(blocks.size, bool), *held], 0))


def _with_row(shape: tuple[int, ...], times: int, per: int) -> tuple[int, ...]:
    return (*shape[:-1], *(n * times // per for n in shape[-1:]))
