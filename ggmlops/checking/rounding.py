"""Sources moved at random by as much as a kernel's rounding may move them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.tensor import Tensor
from ..core.types import FLOATS, INTEGERS, Array

_SPREAD = 4  # times the rounding of one value, for a kernel rounds more than once
_LARGEST_MOVED = 1e38  # beyond it lie the values that masks use in place of an infinity
_MOST_WEIGHTS = 2**20  # more are slow to move, and the activations that meet them move each term as far


class Rounding(NamedTuple):
    """The most that one rounding takes from a value."""

    relative: float
    group: int = 1  # neighbours in a row that share a scale
    absolute: float = 0.0
    overflow: float = np.inf  # from this size on a value is lost
    shared: Callable[..., Array] = np.max  # the size in a group that sets the error of all smaller values


_F32 = Rounding(2**-21)  # a few steps: sums gather errors that shaking their terms does not
# What an op may declare. Neither f16's range nor an outlier in a group excuses an error.
_DECLARED = {"f16": Rounding(2**-11), "bf16": Rounding(2**-8), "q8": Rounding(2**-8, 32, shared=np.median)}


def documented_rounding(node: Tensor) -> dict[int, Rounding]:
    return {index: _DECLARED[name] for index, name in node.op.rounds(node).items() if name != "f32"}


def shaken(
    node: Tensor,
    operands: Sequence[Array | None],
    rounding: Mapping[int, Rounding],
    random: np.random.Generator,
    by_value: bool,
) -> list[Array | None]:
    """Floats that have no `rounding` are moved as by f32's. `by_value` moves equal values alike."""
    moved = list(operands)
    for index, (source, values) in enumerate(zip(node.src, operands, strict=True)):
        if values is None or not values.size or source.type in INTEGERS:
            continue
        if source.type in FLOATS or index in rounding or values.size <= _MOST_WEIGHTS:
            moved[index] = _shaken(values, rounding.get(index, _F32), random, by_value)
    return moved


def _shaken(values: Array, rounding: Rounding, random: np.random.Generator, by_value: bool) -> Array:
    if by_value:
        noise = (np.frexp(values)[0] * random.uniform(2**30, 2**31) + random.uniform(0, 2)) % 2 - 1
    else:
        noise = random.uniform(-1, 1, values.shape)
    sizes = np.abs(values)
    if rounding.group > 1:
        width = values.shape[3]
        padded = np.pad(sizes, [(0, 0)] * 3 + [(0, -width % rounding.group)], "symmetric")
        shared = rounding.shared(padded.reshape(*values.shape[:3], -1, rounding.group), axis=4)
        sizes = np.maximum(sizes, shared.repeat(rounding.group, axis=3)[..., :width])
    moved = values + _SPREAD * noise * (sizes * rounding.relative + rounding.absolute)
    return np.where(sizes < _LARGEST_MOVED, np.where(sizes < rounding.overflow, moved, np.nan), values)
