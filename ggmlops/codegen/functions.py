"""Mathematical functions for formulas.

A backend supplies the PRIMITIVES, and the rest are written here once. Each keeps its relative accuracy, a
few ulp, in its tails and near zero; NaN gives NaN, and an infinity gives the function's limit.
"""

import math
from collections.abc import Sequence
from functools import partial

from .expr import Expr, Value, apply, cancelling_fma, fma, lift, maximum, minimum, where

PRIMITIVES = ("fabs", "floor", "sqrt", "exp", "log", "sin", "cos")
fabs, floor, sqrt, exp, log, sin, cos = (partial(apply, name) for name in PRIMITIVES)

LARGEST = 3.4028234663852886e38

# The normal distribution's tail is exp(-a*a/2) * t * P(t), with t = 3 / (3 + a): a minimax fit, within 6e-8.
_TAIL = (
    *(0.13295645, 0.13354641, 0.112636186, 0.11901464, -0.05115016),
    *(0.21560054, -0.26823625, 0.1280747, -0.022442505),
)
_TAIL_END = 14.5  # where it rounds to 0


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def clamp(x: Expr, low: Value, high: Value) -> Expr:
    return where(x < low, low, where(x > high, high, x))


def with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return where(x < 0, -magnitude, magnitude)


def nearest(x: Expr) -> Expr:
    """Halves go away from zero. Adding 0.5 itself would round the float below 0.5 up."""
    return with_sign_of(x, floor(fabs(x) + (0.5 - 2**-25)))


def cos_sin_of_turns(turns: Expr) -> tuple[Expr, Expr]:
    """Of the angle `2 pi * turns`. Whole turns drop out exactly, which is the costly part in radians."""
    series = [(-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)]
    part = turns - nearest(turns)
    size = fabs(part)
    cosine, sine = (x * polynomial(x * x, series) for x in (0.25 - size, minimum(0.5 - size, size)))
    return cosine, with_sign_of(part, sine)


def expm1(x: Expr) -> Expr:
    series = fma(x * x, polynomial(x, [1 / math.factorial(n) for n in range(2, 9)]), x)
    return where(fabs(x) < 0.5, series, exp(x) - 1)


def tanh(x: Expr) -> Expr:
    below_one = expm1(fabs(x) * -2)
    return with_sign_of(x, (0 - below_one) / (below_one + 2))


def sigmoid(x: Expr) -> Expr:
    small = exp(-fabs(x))
    return where(x < 0, small, 1) / (small + 1)


def softplus(x: Expr) -> Expr:
    small = exp(-fabs(x))
    rounded = small + 1
    return maximum(0, x) + (log(rounded) + (small - (rounded - 1)) / rounded)  # with what the rounding lost


def normal_cdf(x: Expr) -> Expr:
    """(1 + erf(x / sqrt(2))) / 2."""
    a = minimum(_TAIL_END, fabs(x))
    t = 3 / (a + 3)
    half = a * -0.5
    exponent = a * half
    rough = exp(exponent) * (t * polynomial(t, _TAIL))
    tail = fma(rough, cancelling_fma(a, half, -exponent), rough)  # exp would magnify the square's rounding
    return where(x < 0, tail, 1 - tail)


def times_gate(x: Expr, gate: Expr) -> Expr:
    """`x * gate`, for a gate that closes as x falls: 0, not NaN, at -inf."""
    return maximum(-LARGEST, x) * gate
