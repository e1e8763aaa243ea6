"""The primitive functions of formulas, on vectors and numbers, as straight-line code within 2 ulp or so.

LLVM's own exp, log, sin and cos would call the C library once for each lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .simd import F32, F64, I32, builtin, float_intrinsic, lanewise, like

_LN2_HIGH, _LN2_LOW = 355 / 512, math.log(2) - 355 / 512  # the first times an exponent is exact
_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.041668393, 0.008368742, 0.0013814517)  # minimax, |x| < ln(2)/2
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_SQRT_HALF_BITS = 0x3F3504F3

# 1 / (2 pi) in pieces of 28 bits, whose products with an f32 are exact in f64.
_TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107
_TURN_PIECES = [(_TURNS >> (196 - end) & (2**28 - 1)) / 2**end for end in range(28, 197, 28)]


@dataclass(frozen=True)
class _Value:
    """An LLVM value, whose operations take Python numbers too."""

    builder: Any
    raw: Any

    def _operands(self, *others: _Value | float) -> list[Any]:
        return [self.raw, *(each.raw if isinstance(each, _Value) else self.raw.type(each) for each in others)]

    def do(self, instruction: str, *others: _Value | float) -> _Value:
        return _Value(self.builder, getattr(self.builder, instruction)(*self._operands(*others)))

    def call(self, intrinsic: str, *others: _Value | float) -> _Value:
        return _Value(self.builder, float_intrinsic(intrinsic)(self.builder, *self._operands(*others)))

    def to(self, element: Any, conversion: str = "bitcast") -> _Value:
        return _Value(self.builder, getattr(self.builder, conversion)(self.raw, like(self.raw, element)))

    def test(self, symbol: str, other: float) -> Any:
        return self.builder.fcmp_ordered(symbol, *self._operands(other))

    def unless(self, condition: Any, other: _Value | float) -> _Value:
        mine, theirs = self._operands(other)
        return _Value(self.builder, self.builder.select(condition, theirs, mine))

    def fma(self, factor: _Value | float, addend: _Value | float) -> _Value:
        return self.call("fmuladd", factor, addend)

    def __add__(self, other: _Value | float) -> _Value:
        return self.do("fadd", other)

    def __sub__(self, other: _Value | float) -> _Value:
        return self.do("fsub", other)

    def __mul__(self, other: _Value | float) -> _Value:
        return self.do("fmul", other)


def _polynomial(x: _Value, coefficients: Sequence[float]) -> _Value:
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def _exp(x: _Value) -> _Value:
    # Masked scores take no part in the arithmetic, since an underflow is slow on some CPUs.
    vanishes = x.test("<", -104.0)
    x = x.unless(x.test(">", 89.0), 89.0).unless(vanishes, 0.0)
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    near_one = _polynomial(n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x)), _EXP)
    # 2**n as two factors, each of which is a normal number. The shifts drop the rounder's own bits.
    twice_biased = rounded.to(I32).do("add", 2 * 127)
    first = twice_biased.do("lshr", 1)
    for exponent in (first, twice_biased.do("sub", first)):
        near_one *= exponent.do("shl", 23).to(F32)
    return near_one.unless(vanishes, 0.0)


def _log(x: _Value) -> _Value:
    is_tiny = x.test("<", 2.0**-126)
    bits = x.unless(is_tiny, x * 2.0**23).to(I32)
    exponent = bits.do("sub", _SQRT_HALF_BITS).do("ashr", 23)
    f = bits.do("sub", exponent.do("shl", 23)).to(F32) - 1.0  # x is 2**exponent * (1 + f), with |f| < 0.42
    n = exponent.to(F32, "sitofp")
    n = n.unless(is_tiny, n - 23.0)
    s = f.do("fdiv", f + 2.0)  # log(1 + f) is 2 * atanh(s), and 2 * s is f - s * f
    square = s * s
    series = s.fma(square * _polynomial(square, [2 / 3, 2 / 5, 2 / 7, 2 / 9]) - f, f)
    finite = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, series))
    special = x.unless(x.test("<", 0.0), math.nan).unless(x.test("==", 0.0), -math.inf)
    return special.unless(x.builder.and_(x.test(">", 0.0), x.test("<", math.inf)), finite)


def _turns(x: _Value) -> _Value:
    """An angle of any size as a part of a turn, from -1/2 to 1/2, in f64."""

    def fraction(value: _Value) -> _Value:
        return value - value.call("rint")

    wide = x.to(F64, "fpext")
    total = fraction(wide * _TURN_PIECES[0])
    for piece in _TURN_PIECES[1:]:
        total = fraction(total + fraction(wide * piece))
    return total


def _sine_of_quarter(turns: _Value) -> _Value:
    angle = (turns * math.tau).to(F32, "fptrunc")
    square = angle * angle
    series = _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7)])
    return (angle * square).fma(series, angle)


def _sin(x: _Value) -> _Value:
    turns = _turns(x)
    size = turns.call("fabs")
    return _sine_of_quarter(size.unless(size.test(">", 0.25), size - 0.5).call("copysign", turns))


def _cos(x: _Value) -> _Value:
    return _sine_of_quarter(_turns(x).call("fabs").fma(-1.0, 0.25))


def _function(emit: Callable[[_Value], _Value]) -> Callable[..., Any]:
    def definition(_: Any, x: Any) -> Any:
        return lanewise([x], ["float"], "float", lambda builder, raw: emit(_Value(builder, raw)).raw)

    return builtin(definition)


exp, log, sin, cos = map(_function, (_exp, _log, _sin, _cos))
fabs = _function(lambda x: x.call("fabs"))
floor = _function(lambda x: x.call("floor"))
sqrt = _function(lambda x: x.call("sqrt"))
