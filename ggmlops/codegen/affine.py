"""Addresses that are sums of indices times constants, and the way from one numbering of memory to another."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ..core.integers import ceil_div
from .expr import COLUMN, INDEX, Expr, arg, lift, stride


class Term(NamedTuple):
    """`counter * step`, for a counter below `size`."""

    counter: Expr
    step: int
    size: int


class Affine(NamedTuple):
    terms: Sequence[Term]
    offset: int = 0

    @classmethod
    def of(cls, address: Expr, sizes: Sequence[int]) -> Affine | None:
        """The address in a task of these sizes, if it is affine and never steps backwards."""
        steps = _steps(address)
        if not set(steps) <= {None, *INDEX} or min(steps.values(), default=0) < 0:
            return None
        terms = [Term(index, steps.get(index, 0), size) for index, size in zip(INDEX, sizes, strict=False)]
        return cls([term for term in terms if term.size > 1], steps.get(None, 0))

    def fills(self, count: int) -> bool:
        """Whether it reaches each of `count` elements exactly once."""
        reached = 1
        for term in sorted(self.terms, key=lambda term: term.step):
            if term.step != reached:
                return False
            reached *= term.size
        return self.offset == 0 and reached == count

    def divided(self, divisor: int) -> tuple[Affine, Affine] | None:
        """The quotient and the remainder, if no term carries from one into the other."""
        high, low = [], []
        for index, step, size in self.terms:
            if step % divisor == 0:
                high.append(Term(index, step // divisor, size))
            elif step * (size - 1) < divisor:
                low.append(Term(index, step, size))
            elif divisor % step == 0 and index is not COLUMN:  # dividing the column would cost in each lane
                period = arg(divisor // step)
                low.append(Term(index % period, step, divisor // step))
                high.append(Term(index // period, 1, ceil_div(size * step, divisor)))
            else:
                return None
        whole, rest = divmod(self.offset, divisor)
        if rest + sum(step * (size - 1) for _, step, size in low) >= divisor:
            return None
        return Affine(high, whole), Affine(low, rest)

    def expr(self) -> Expr:
        parts = [index * (1 if step == 1 else stride(step)) for index, step, _ in self.terms if step]
        parts += [stride(self.offset)] if self.offset else []
        parts.sort(key=lambda part: COLUMN in part.free)
        return reduce(Expr.__add__, parts) if parts else lift(0)


def position(address: Affine, numbering: Affine) -> dict[Expr, Expr] | None:
    """The indices at which `numbering`, which fills its memory, gives `address`. Columns stay columns."""
    if any(term.counter is COLUMN and term.step > 1 for term in (*address.terms, *numbering.terms)):
        return None
    found = dict.fromkeys(INDEX, lift(0))
    for index, step, _ in sorted(numbering.terms, key=lambda term: -term.step):
        if (parts := address.divided(step)) is None:
            return None
        digit, address = parts
        found[index] = digit.expr()
        if index is not COLUMN and COLUMN in found[index].free:
            return None
    return found


def _steps(expr: Expr) -> dict[Hashable, int]:
    """What multiplies each unknown. None stands for the number 1."""
    if expr.op in ("const", "arg", "stride"):
        return {None: expr.detail}
    if expr.op not in ("add", "sub", "mul", "floordiv", "mod"):
        return {expr: 1}
    a, b = (_steps(each) for each in expr.args)
    if expr.op in ("add", "sub"):
        return _combined(a, b, 1 if expr.op == "add" else -1)
    if expr.op == "mul" and set(a) <= {None}:
        a, b = b, a
    if not set(b) <= {None}:
        return {expr: 1}
    number = b.get(None, 0)
    if expr.op == "mul":
        return _combined({}, a, number)
    # A remainder is written with its quotient, so that the two cancel where an axis was split and joined.
    quotient: dict[Hashable, int] = {(frozenset(a.items()), number): 1}
    return quotient if expr.op == "floordiv" else _combined(a, quotient, -number)


def _combined(a: Mapping[Hashable, int], b: Mapping[Hashable, int], factor: int) -> dict[Hashable, int]:
    sums = {key: a.get(key, 0) + factor * b.get(key, 0) for key in (*a, *b)}
    return {key: step for key, step in sums.items() if step}
