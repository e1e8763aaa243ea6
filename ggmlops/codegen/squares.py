"""Sums of a row's squares, for values whose squares lie outside f32's range.

Such a row is summed a second time, scaled by a power of two. Any other row pays only for the test.
"""

from collections.abc import Callable
from typing import NamedTuple

from .expr import Expr, Value, fma, over_row, where
from .functions import LARGEST, fabs

_SHRINK = 2.0**-80
_GROW = 2.0**90
_FAINT = 2.0**-100  # below this, squares that vanished may have counted


class Squares(NamedTuple):
    """`total` is of the values times `factor`, which is 1 in most rows."""

    total: Expr
    factor: Expr

    def mean(self, count: Expr, eps: Expr) -> Expr:
        """The mean square plus `eps`, scaled alike."""
        return self.total / count + eps * self.factor * self.factor


def _factor(total: Expr, floor: Value, may_grow: Expr | None = None) -> tuple[Expr, Expr]:
    is_faint = total + floor < _FAINT
    factor = where(is_faint if may_grow is None else is_faint & may_grow, _GROW, 1.0)
    factor = where(total <= LARGEST, factor, _SHRINK)
    return factor, (factor < 1) | (factor > 1)


def squares(term: Callable[[Value], Expr], floor: Value) -> Squares:
    """`term(factor)` is the square of a value times the factor. Totals far below `floor` do not matter."""
    plain = over_row("sum", term(1))
    factor, is_scaled = _factor(plain, floor)
    return Squares(where(is_scaled, over_row("sum", term(factor), is_scaled), plain), factor)


def squares_of(x: Expr, floor: Value) -> Squares:
    return squares(lambda factor: (x * factor) * (x * factor), floor)


def offsets(x: Expr, origin: Expr, factor: Expr) -> Expr:
    """Values count from one near them, or a mean far from zero would round the spread away."""
    return fma(x, factor, -(origin * factor))


def moments(
    x: Expr, origin: Expr, count: Expr, floor: Value, exists: Expr | None = None
) -> tuple[Expr, Squares]:
    """The mean of a row's `offsets`, and the squares of their distances from it."""

    def summed(value: Expr, when: Expr | None) -> Expr:
        return over_row("sum", value if exists is None else where(exists, value, 0), when)

    def measured(offset: Expr, when: Expr | None = None) -> tuple[Expr, Expr]:
        mean = summed(offset, when) / count
        return mean, summed((offset - mean) * (offset - mean), when)

    plain = measured(x - origin)
    factor, is_scaled = _factor(plain[1], floor, fabs(origin) < 1)  # a constant row is faint at any size
    scaled = measured(offsets(x, origin, factor), is_scaled)
    mean, total = (where(is_scaled, *pair) for pair in zip(scaled, plain, strict=True))
    return mean, Squares(total, factor)
