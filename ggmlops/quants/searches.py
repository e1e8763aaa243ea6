"""The searches for each group's scale, compiled. Their arithmetic is that of ggml's quantisers.

Each takes a row of f32 for each group. A sum must run through a group in order, so vectors go across groups:
the functions work on batches of _LANES groups, which are turned to have a column each.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from ..core.types import Array
from .formats import IQ4_LEVELS

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LANES = 128
_ZERO, _ONE = np.float32(0), np.float32(1)
TINY = np.float32(1e-15)  # a group with nothing larger counts as zeros
_IQ4 = tuple(IQ4_LEVELS)
_IQ4_BORDERS = tuple((IQ4_LEVELS[1:] + IQ4_LEVELS[:-1]) / 2)
_FP4 = tuple(np.array([0, 1, 2, 3, 4, 6, 8, 12], np.float32))  # doubled


def _compiled(function: _Function) -> _Function:
    return cast(_Function, numba.njit(nogil=True, error_model="numpy")(function))


@_compiled
def _turned(groups: Array, first: int) -> Array:
    x = np.zeros((groups.shape[1], _LANES), np.float32)
    for lane in range(min(_LANES, len(groups) - first)):
        for i in range(len(x)):
            x[i, lane] = groups[first + lane, i]
    return x


@_compiled
def _lanes(rows: int) -> Array:
    return np.zeros((rows, _LANES), np.float32)


@_compiled
def _keep(found: Array, first: int, batch: Array) -> None:
    for row in range(len(batch)):
        for lane in range(min(_LANES, found.shape[1] - first)):
            found[row, first + lane] = batch[row, lane]


@_compiled
def _level(value: Any, lowest: Any, highest: Any) -> Any:
    return min(max(np.rint(value), lowest), highest)


@_compiled
def _extremes(x: Array) -> Array:
    """The first value of the largest magnitude."""
    found = np.zeros(_LANES, np.float32)
    for i in range(len(x)):
        for k in range(_LANES):
            found[k] = x[i, k] if abs(x[i, k]) > abs(found[k]) else found[k]
    return found


@_compiled
def _errors(x: Array, weights: Array, fit: Array, top: Any, is_absolute: bool) -> Array:
    """`fit` has the rows of `with_offsets`."""
    errors = np.zeros(_LANES, np.float32)
    for i in range(len(x)):
        for k in range(_LANES):
            miss = fit[0, k] * _level(fit[2, k] * (x[i, k] - fit[3, k]), _ZERO, top) + fit[1, k] - x[i, k]
            errors[k] += weights[i, k] * (abs(miss) if is_absolute else miss * miss)
    return errors


@_compiled
def _weighted_sums(x: Array, is_absolute: bool) -> tuple[Array, Array]:
    """Each value's weight. And the sums of the weights and of the weighted values, the least and the most."""
    sums, weights, squares = _lanes(4), _lanes(len(x)), np.zeros(_LANES, np.float32)
    for i in range(0 if is_absolute else len(x)):
        for k in range(_LANES):
            squares[k] += x[i, k] * x[i, k]
    for k in range(_LANES):
        squares[k] = np.sqrt(squares[k] / np.float32(len(x)))
        sums[2, k] = sums[3, k] = x[0, k]
    for i in range(len(x)):
        for k in range(_LANES):
            weights[i, k] = squares[k] + abs(x[i, k])
            sums[0, k] += weights[i, k]
            sums[1, k] += weights[i, k] * x[i, k]
            sums[2, k] = x[i, k] if x[i, k] < sums[2, k] else sums[2, k]
            sums[3, k] = x[i, k] if x[i, k] > sums[3, k] else sums[3, k]
    return weights, sums


@_compiled
def _line(x: Array, weights: Array, sums: Array, fit: Array, top: Any) -> Array:
    """Set the least-squares scale and offset for the codes that `fit` gives. Gives the determinants."""
    codes, squares, products = _lanes(1)[0], _lanes(1)[0], _lanes(1)[0]
    for i in range(len(x)):
        for k in range(_LANES):
            code = _level(fit[2, k] * (x[i, k] - fit[3, k]), _ZERO, top)
            weighted = weights[i, k] * code
            codes[k] += weighted
            squares[k] += weighted * code
            products[k] += weighted * x[i, k]
    determinants: Array = _lanes(1)[0]
    for k in range(_LANES):
        determinants[k] = sums[0, k] * squares[k] - codes[k] * codes[k]
        scale = (sums[0, k] * products[k] - sums[1, k] * codes[k]) / determinants[k]
        offset = (squares[k] * sums[1, k] - codes[k] * products[k]) / determinants[k]
        fit[0, k] = products[k] / squares[k] if offset > 0 else scale
        fit[1, k] = _ZERO if offset > 0 else offset
    return determinants


@_compiled
def with_offsets(groups: Array, top: Any, spans: Array, is_absolute: bool) -> Array:
    """For codes from 0 to `top`. Each of `spans` is tried as the number of steps over a group's range.

    Four rows: the scale, the offset, and the factor and the origin that gave the best codes.
    """
    found = np.empty((4, len(groups)), np.float32)
    for first in range(0, len(groups), _LANES):
        x = _turned(groups, first)
        weights, sums = _weighted_sums(x, is_absolute)
        best, tried = _lanes(4), _lanes(4)
        for k in range(_LANES):
            best[1, k] = best[3, k] = _ZERO if sums[2, k] > 0 else sums[2, k]
            is_flat = sums[3, k] == best[1, k]
            best[2, k] = _ZERO if is_flat else top / (sums[3, k] - best[1, k])
            best[0, k] = _ZERO if is_flat else _ONE / best[2, k]
        least = _errors(x, weights, best, top, is_absolute)
        for span in spans:
            for k in range(_LANES):
                tried[2, k] = span / (sums[3, k] - best[1, k])
                tried[3, k] = best[1, k]
            determinants = _line(x, weights, sums, tried, top)
            errors = _errors(x, weights, tried, top, is_absolute)
            for k in range(_LANES):
                is_better = (determinants[k] > 0) & (errors[k] < least[k])
                least[k] = errors[k] if is_better else least[k]
                for row in range(4):
                    best[row, k] = tried[row, k] if is_better else best[row, k]
        _keep(found, first, best)
    return found


@_compiled
def _projections(x: Array, factors: Array, half: Any) -> tuple[Array, Array]:
    """The sums of x times its level, and of the levels' squares, each weighted by x squared."""
    products, squares = _lanes(1)[0], _lanes(1)[0]
    for i in range(len(x)):
        for k in range(_LANES):
            level = _level(factors[k] * x[i, k], -half, half - _ONE)
            weight = x[i, k] * x[i, k]
            products[k] += weight * x[i, k] * level
            squares[k] += weight * level * level
    return products, squares


@_compiled
def iq4_code(value: Any) -> int:
    code = 15
    for border in _IQ4_BORDERS:
        code -= value < border
    return code


@_compiled
def _iq4_projections(x: Array, factors: Array) -> tuple[Array, Array]:
    products, squares, scaled, levels = _lanes(1)[0], _lanes(1)[0], _lanes(1)[0], _lanes(1)[0]
    for i in range(len(x)):
        for k in range(_LANES):
            scaled[k] = factors[k] * x[i, k]
            levels[k] = _IQ4[15]
        for code in range(14, -1, -1):  # around the lanes' loop, which then becomes vectors
            border, level = _IQ4_BORDERS[code], _IQ4[code]
            for k in range(_LANES):
                levels[k] = level if scaled[k] < border else levels[k]
        for k in range(_LANES):
            weighted = x[i, k] * x[i, k] * levels[k]
            products[k] += weighted * x[i, k]
            squares[k] += weighted * levels[k]
    return products, squares


@_compiled
def centred(groups: Array, half: Any, reaches: Array, is_iq4: bool) -> Array:
    """For levels from -`half` on, or IQ4's. Each of `reaches` is tried as the level of a group's extreme.

    Two rows: the scale, and the factor that gave the best codes.
    """
    found = np.empty((2, len(groups)), np.float32)
    for first in range(0, len(groups), _LANES):
        x = _turned(groups, first)
        extremes = _extremes(x)
        best, gains, factors = _lanes(2), _lanes(1)[0], _lanes(1)[0]
        for turn, reach in enumerate(reaches):
            for k in range(_LANES):
                is_inverted = is_iq4 and turn == 0
                factors[k] = _ONE / (extremes[k] / reach) if is_inverted else reach / extremes[k]
            products, squares = _iq4_projections(x, factors) if is_iq4 else _projections(x, factors, half)
            for k in range(_LANES):
                is_better = (turn == 0) | (products[k] * products[k] > gains[k] * squares[k])
                if is_better & (squares[k] > 0) & (abs(extremes[k]) >= TINY):
                    best[0, k] = products[k] / squares[k]
                    gains[k] = best[0, k] * products[k]
                    best[1, k] = factors[k]
                elif (turn == 0) & (abs(extremes[k]) >= TINY):
                    best[1, k] = factors[k]
        _keep(found, first, best)
    return found


@_compiled
def code_by_code(groups: Array, half: Any, rounds: int) -> Array:
    """For levels from -`half` on: each in turn moves to its best place. A row for each, then the scales."""
    length = groups.shape[1]
    found = np.empty((length + 1, len(groups)), np.float32)
    for first in range(0, len(groups), _LANES):
        x = _turned(groups, first)
        extremes = _extremes(x)
        factors, levels = _lanes(1)[0], _lanes(length + 1)
        for k in range(_LANES):
            factors[k] = -half / extremes[k]
        products, squares = _projections(x, factors, half)
        for i in range(length):
            for k in range(_LANES):
                levels[i, k] = _level(factors[k] * x[i, k], -half, half - _ONE)
        for step in range(rounds * length):
            i = step % length
            for k in range(_LANES):
                weight = x[i, k] * x[i, k]
                product = products[k] - weight * x[i, k] * levels[i, k]
                square = squares[k] - weight * levels[i, k] * levels[i, k]
                level = _level(x[i, k] * square / product, -half, half - _ONE)
                is_better = (product > 0) & (level != levels[i, k])
                product += weight * x[i, k] * level
                square += weight * level * level
                is_better &= (square > 0) & (
                    product * product * squares[k] > products[k] * products[k] * square
                )
                levels[i, k] = level if is_better else levels[i, k]
                products[k] = product if is_better else products[k]
                squares[k] = square if is_better else squares[k]
        for k in range(_LANES):
            is_empty = abs(extremes[k]) < TINY
            levels[length, k] = products[k] / squares[k] if squares[k] > 0 and not is_empty else _ZERO
            for i in range(length if is_empty else 0):
                levels[i, k] = -half
        _keep(found, first, levels)
    return found


@_compiled
def iq4_codes(groups: Array, factors: Array) -> Array:
    codes = np.empty(groups.shape, np.uint8)
    for group in range(len(groups)):
        for i in range(groups.shape[1]):
            codes[group, i] = iq4_code(factors[group] * groups[group, i])
    return codes


@_compiled
def fp4_codes(groups: Array, scales: Array) -> Array:
    """The first of the nearest. The top bit is the sign, which 0 never has."""
    codes = np.empty(groups.shape, np.uint8)
    for group in range(len(groups)):
        for i in range(groups.shape[1]):
            least = size = abs(groups[group, i])
            best = 0
            for code in range(1, 8):
                miss = abs(_FP4[code] * scales[group] - size)
                best = code if miss < least else best
                least = min(miss, least)
            codes[group, i] = best + 8 * ((groups[group, i] < 0) & (best > 0))
    return codes


@_compiled
def ternary_codes(groups: Array) -> tuple[Array, Array]:
    """Each group's largest size; and 0, 1 or 2 for the nearest of minus that, zero and that."""
    sizes, codes = np.empty(len(groups), np.float32), np.empty(groups.shape, np.uint8)
    bits = groups.view(np.int32)
    for group in range(len(groups)):
        largest = np.int32(0)
        for i in range(groups.shape[1]):  # as integers, whose maximum may be taken in any order
            largest = max(largest, np.int32(bits[group, i] & 0x7FFFFFFF))
        sizes[group] = np.int32(largest).view(np.float32)
        factor = _ONE / sizes[group] if largest else _ZERO
        for i in range(groups.shape[1]):
            level = groups[group, i] * factor
            codes[group, i] = 1 + (level >= np.float32(0.5)) - (level <= np.float32(-0.5))
    return sizes, codes


@_compiled
def mean_sizes(groups: Array) -> Array:
    means = np.empty(len(groups), np.float32)
    for group in range(len(groups)):
        total = _ZERO
        for value in groups[group]:
            total += abs(value)
        means[group] = total / np.float32(groups.shape[1])
    return means
