"""What the ops with a sliding window share: its count of positions, and the parts of their references."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...core.descriptors import require
from ...core.types import Array

CHANNELS_LAST = (2, 0, 1, 3)


def output_size(axis: int, n: int, taps: int, stride: int, pad: int, dilation: int, *, least: int = 1) -> int:
    reach = dilation * (taps - 1) + 1
    require(taps >= least, f"the kernel is empty on axis {axis}")
    if n == 0 and reach > 2 * pad:
        return 0
    # ggml's division rounds toward zero, so one window may overhang by less than a stride. It sees zeros.
    room = n + 2 * pad - reach
    require(room > -stride, f"the kernel spans {reach} on axis {axis}, the padded input {n + 2 * pad}")
    return max(room, 0) // stride + 1


def _margins(ndim: int, taps: Sequence[int], steps: Sequence[int]) -> list[tuple[int, int]]:
    """Padding for the last axes of an array, with room for a window to overhang."""
    rank = len(taps)
    around = [(p, p + d * k) for k, p, d in zip(taps, steps[rank:], steps[2 * rank :], strict=False)]
    return [(0, 0)] * (ndim - rank) + around[::-1]


def last_axes(index: Sequence[int | slice]) -> tuple[Any, ...]:
    """An index into the last axes of an array."""
    return (..., *index)


def _tap_views(
    padded: Array, taps: Sequence[int], positions: Sequence[int], steps: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Array]]:
    strides, dilations = steps[: len(taps)], steps[-len(taps) :]
    for tap in np.ndindex(*taps[::-1]):
        axes = zip(tap[::-1], positions, strides, dilations, strict=False)
        yield tap, padded[last_axes([slice(k * d, k * d + n * s, s) for k, n, s, d in axes][::-1])]


def under_each_tap(
    images: Array, taps: Sequence[int], positions: Sequence[int], steps: Sequence[int], padding: float = 0
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For the references: each tap's index in NumPy's order, and the pixels that pass under it.

    The arguments are in ggml's order. `steps` has all strides, all pads, and then all dilations.
    """
    padded = np.pad(images, _margins(images.ndim, taps, steps), constant_values=padding)
    return _tap_views(padded, taps, positions, steps)


def under_all_taps(
    images: Array, taps: Sequence[int], positions: Sequence[int], steps: Sequence[int], padding: float
) -> Array:
    """What `under_each_tap` gives without dilation, on a new first axis. It has no loop over the taps."""
    padded = np.pad(images, _margins(images.ndim, taps, steps), constant_values=padding)
    windows = np.lib.stride_tricks.sliding_window_view(padded, taps[::-1], tuple(range(-len(taps), 0)))
    starts = [slice(0, n * stride, stride) for n, stride in zip(positions[: len(taps)], steps, strict=False)]
    chosen = windows[last_axes([*starts[::-1], *[slice(None)] * len(taps)])]
    return np.asarray(np.moveaxis(chosen.reshape(*chosen.shape[: images.ndim], math.prod(taps)), -1, 0))


def summed_back(
    shape: Sequence[int],
    taps: Sequence[int],
    positions: Sequence[int],
    steps: Sequence[int],
    given_by: Callable[[tuple[int, ...]], Array],
) -> Array:
    """The adjoint of `under_each_tap`: images to which each tap has added its values."""
    margins = _margins(len(shape), taps, steps)
    padded = np.pad(np.zeros(shape), margins)
    for tap, seen in _tap_views(padded, taps, positions, steps):
        seen += given_by(tap)
    return padded[tuple(slice(before, before + n) for (before, _), n in zip(margins, shape, strict=True))]


def correlated(kernels: Array, images: Array, positions: Sequence[int], steps: Sequence[int]) -> Array:
    """For the references: arrays (OC, IC, ...) and (N, IC, ...) give (N, OC, ...)."""
    result = np.zeros((len(images), len(kernels), *positions[::-1]))
    for tap, seen in under_each_tap(images, kernels.shape[:1:-1], positions, steps) if kernels.size else ():
        result += np.einsum("nc...,oc->no...", seen, kernels[last_axes(tap)], optimize=True)
    return result
