"""A softmax that is kept up to date as a strip of queries meets one block of keys after another."""

from typing import Any, NamedTuple

import numpy as np

from ..compiler import inline
from .matrices import Matrix, moved, stage
from .memory import Address, load, store
from .simd import LANES, Lanes, fma, from_bits, lane_max, lane_sum, ramp, splat, to_bits, where

INFINITY = np.float32(np.inf)
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # adding it leaves a power of two's exponent in the low bits


class Scoring(NamedTuple):
    scale: float
    softcap: float
    slope: float
    has_mask: bool


@inline
def decay(x: Lanes) -> Lanes:
    """exp(x) for x up to 0, in two thirds of the general one's steps. What would be subnormal is 0."""
    vanishes = x < -87.0
    x = where(vanishes, 0.0, x)
    rounded = fma(x, 1.442695041, _ROUNDER)
    r = fma(rounded - _ROUNDER, -0.693147181, x)
    upper = fma(fma(r, 0.008290315, 0.04189793), r, 0.16667636)
    near_one = fma(fma(fma(upper, r, 0.4999915), r, 0.9999997), r, 1.0)
    return where(vanishes, 0.0, near_one * from_bits(to_bits(rounded) << 23))


@inline
def _tanh(x: Lanes) -> Lanes:
    small = decay(where(x < 0, x + x, -2.0 * x))
    square = x * x
    series = fma(fma(fma(square, -17 / 315, 2 / 15), square, -1 / 3) * square, x, x)
    return where(square < 0.03, series, where(x < 0, small - 1.0, 1.0 - small) / (1.0 + small))


@inline
def _score(scores: Address, mask: Address, at: Lanes, scale: float, how: Scoring) -> Lanes:
    score = load(scores, at, True) * scale
    if how.has_mask:
        bias = load(mask, at, True)
        score = where(bias == -INFINITY, bias, fma(bias, how.slope, score))
    return score


@inline
def _finish_scores(scores: Address, mask: Address, keys: int, how: Scoring) -> Lanes:
    """Scale, cap and mask a row, and give its highest score."""
    scale = how.scale
    highest = splat(-INFINITY)
    whole = keys & -LANES
    if how.softcap != 0:
        for key in range(0, keys, LANES):
            store(scores, ramp(key), _tanh(load(scores, ramp(key), True) * (scale / how.softcap)), True)
        scale = how.softcap
    for key in range(0, whole, LANES):
        score = _score(scores, mask, ramp(key), scale, how)
        store(scores, ramp(key), score, True)
        highest = where(score > highest, score, highest)
    if whole < keys:
        score = where(ramp(whole) < keys, _score(scores, mask, ramp(whole), scale, how), -INFINITY)
        store(scores, ramp(whole), score, True)
        highest = where(score > highest, score, highest)
    return lane_max(highest)


@inline
def weigh(scores: Address, pitch: int, mask: Matrix, state: Any, keys: int, rows: int, how: Scoring) -> None:
    """Turn a strip of scores into weights, and update the rows' highest scores and totals of weights.

    The result is always normalised. Its new value is `keeps` * the old + `gains` * the weighted values.
    """
    peaks, totals, keeps, gains, biases = state
    at = ramp(0)
    inside = ramp(0) < rows
    old = peak = load(peaks, at, inside)
    for row in range(rows):
        if how.has_mask:
            stage(biases, 0, moved(mask, 0, row), keys, 1)
        highest = _finish_scores(scores + row * pitch, biases, keys, how)
        peak = where((at == row) & (highest > old), highest, peak)
    store(peaks, at, peak, inside)
    peak = where(peak == -INFINITY, 0.0, peak)
    store(keeps, at, peak, True)
    total = kept = load(totals, at, inside) * decay(old - peak)
    for row in range(rows):
        line = scores + row * pitch
        shift = load(keeps, row, True)
        added = splat(0.0)
        for key in range(0, keys, LANES):
            weight = decay(load(line, ramp(key), True) - shift)
            store(line, ramp(key), weight, True)
            added += weight
        total = where(at == row, kept + lane_sum(added), total)
    store(totals, at, total, inside)
    gain = where(total == 0, 0.0, 1.0 / total)
    store(keeps, at, kept * gain, True)
    store(gains, at, gain, True)
