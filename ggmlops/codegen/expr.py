"""The language of formulas: ordinary Python arithmetic on values that record it.

Floats are f32. Integers have 32 bits or more, enough for every offset in the task; `//` and `%` are for
values that are not negative. Nothing is contracted: a fused multiply-add is written `fma`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

Kind = Literal["float", "int", "bool"]
RUN = 1024  # terms that one f32 may gather; with many more, it would round them away
SIZE_MASK = 0x7FFFFFFF  # of a float's bits


class Expr:
    """One operation. `free` holds the indices and loop variables that its value depends on."""

    __slots__ = ("args", "detail", "free", "kind", "op")

    def __init__(self, op: str, kind: Kind, *args: Expr, detail: Any = None) -> None:
        self.op = op
        self.kind = kind
        self.args = args
        self.detail = detail
        self.free: frozenset[Expr] = frozenset().union(*(arg.free for arg in args))

    def with_args(self, args: Sequence[Expr]) -> Expr:
        """The same operation on other arguments. What a loop binds or adds in `free`, it still does."""
        if list(self.args) == list(args):
            return self
        made, before = Expr(self.op, self.kind, *args, detail=self.detail), Expr("", self.kind, *self.args)
        made.free = made.free - (before.free - self.free) | (self.free - before.free)
        return made

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its values; use where()")

    def __add__(self, other: Value) -> Expr:
        return self if _is(other, 0) else apply("add", self, other)

    def __sub__(self, other: Value) -> Expr:
        return self if _is(other, 0) else apply("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Value) -> Expr:
        return self if _is(other, 1) else apply("mul", self, other)

    def __truediv__(self, other: Value) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Value) -> Expr:
        return apply("floordiv", self, other)

    def __mod__(self, other: Value) -> Expr:
        return apply("mod", self, other)

    def __neg__(self) -> Expr:
        return self * -1

    def __and__(self, other: Value) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Value) -> Expr:
        return apply("or", self, other)

    def __lshift__(self, other: Value) -> Expr:
        return apply("shl", self, other)

    def __rshift__(self, other: Value) -> Expr:
        return self if _is(other, 0) else apply("shr", self, other)

    def __lt__(self, other: Value) -> Expr:
        return apply("lt", self, other, kind="bool")

    def __le__(self, other: Value) -> Expr:
        return apply("le", self, other, kind="bool")

    def __gt__(self, other: Value) -> Expr:
        return apply("lt", other, self, kind="bool")

    def __ge__(self, other: Value) -> Expr:
        return apply("le", other, self, kind="bool")

    def equals(self, other: Value) -> Expr:
        return apply("eq", self, other, kind="bool")

    __radd__ = __add__
    __rmul__ = __mul__


Value = Expr | int | float


def _is(value: Value, number: int) -> bool:
    return type(value) is int and value == number


def _kind_of(*values: Value) -> Kind:
    kinds = {value.kind for value in values if isinstance(value, Expr)}
    assert len(kinds) <= 1, f"a formula mixes {kinds}; convert with to_float or to_int"
    return kinds.pop() if kinds else "float" if any(isinstance(value, float) for value in values) else "int"


def lift(value: Value, kind: Kind | None = None) -> Expr:
    """A Python number as a constant, which becomes part of the kernel's source."""
    if isinstance(value, Expr):
        return value
    kind = kind or _kind_of(value)
    return Expr("const", kind, detail=float(np.float32(value)) if kind == "float" else int(value))


def apply(op: str, *values: Value, kind: Kind | None = None) -> Expr:
    """An operation on values of one kind."""
    shared = _kind_of(*values)
    return Expr(op, kind or shared, *(lift(value, shared) for value in values))


def variable(kind: Kind = "int", *depends_on: Expr) -> Expr:
    made = Expr("variable", kind)
    made.free = frozenset((made, *depends_on))
    return made


# The position in a task. Vector lanes and neighbouring threads run along the first axis, the column.
INDEX = tuple(variable() for _ in range(9))
COLUMN, ROW = INDEX[:2]


def arg(value: int) -> Expr:
    """An integer that is passed at launch, so that its value causes no compile."""
    return Expr("arg", "int", detail=int(value))


def stride(value: int) -> Expr:
    """An `arg` whose divisibility a compiler may use to widen loads."""
    return Expr("stride", "int", detail=int(value))


def real(value: float) -> Expr:
    """A float that is passed at launch."""
    return from_bits(arg(int(np.float32(value).view(np.int32))))


def where(condition: Expr, yes: Value, no: Value) -> Expr:
    kind = _kind_of(yes, no)
    return Expr("where", kind, condition, lift(yes, kind), lift(no, kind))


def minimum(a: Value, b: Value) -> Expr:
    """The smaller; `b` if either is NaN."""
    return where(apply("lt", a, b, kind="bool"), a, b)


def maximum(a: Value, b: Value) -> Expr:
    """The larger; `b` if either is NaN."""
    return where(apply("lt", b, a, kind="bool"), a, b)


def largest(a: Value, b: Value) -> Expr:
    """The larger; NaN if either is."""
    return apply("largest", a, b) if _kind_of(a, b) == "float" else maximum(a, b)


def smallest(a: Value, b: Value) -> Expr:
    """The smaller; NaN if either is."""
    first = lift(a, _kind_of(a, b))
    return where(first.equals(first), minimum(first, b), first)


def fma(a: Value, b: Value, c: Value) -> Expr:
    """`a * b + c`, fused where the device can."""
    return apply("fma", a, b, c)


def cancelling_fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """Where `c` nearly cancels the product, so a device that does not fuse must still keep all its bits."""
    return Expr("fma", "float", a, b, c, detail="cancels")


def to_float(value: Expr) -> Expr:
    return Expr("to_float", "float", value)


def to_int(value: Expr) -> Expr:
    """Toward zero. The result is arbitrary unless it fits 32 bits."""
    return Expr("to_int", "int", value)


def as_f16(value: Expr) -> Expr:
    """Rounded to f16. Only for a backend with a `Reader`."""
    return Expr("as_f16", "float", value)


def size_bits(value: Expr) -> Expr:
    """In the order of the floats' sizes, with NaN on top."""
    return to_bits(value) & SIZE_MASK


def from_bits(value: Expr) -> Expr:
    return Expr("from_bits", "float", value)


def to_bits(value: Expr) -> Expr:
    """A float's 32 bits, as a signed integer."""
    return Expr("to_bits", "int", value)


def quotient(a: Value, b: Value) -> Expr:
    """`a / b`, correctly rounded. On a GPU the operator is faster, and may miss by a few ulp."""
    return apply("quotient", a, b)


def near_edges(general: Expr, within: Value) -> Expr:
    """`general`, which equals the cheaper `within` in the columns of the task's `interior`."""
    return Expr("near_edges", general.kind, general, lift(within, general.kind))


def fold(count: int | Expr, initial: Value, step: Callable[[Expr, Expr], Expr]) -> Expr:
    """A loop within one element: `total = step(total, k)` for each k below `count`.

    A Python integer unrolls it. Otherwise `count` must be the same for all columns. If it differs between
    rows, a row may run as often as its neighbours: beyond its count, `step` must load and change nothing.
    """
    return fold_several(count, [initial], lambda totals, k: [step(totals[0], k)])[0]


def fold_several(
    count: int | Expr, initial: Sequence[Value], step: Callable[[Sequence[Expr], Expr], Sequence[Expr]]
) -> Sequence[Expr]:
    """`fold` with several totals, each of which may depend on the others."""
    totals: Sequence[Expr] = [lift(value) for value in initial]
    if isinstance(count, int):
        for k in range(count):
            totals = step(totals, lift(k))
        return totals
    counter = variable()
    carried = tuple(variable(total.kind, COLUMN) for total in totals)
    loop = Expr("fold", totals[0].kind, count, *totals, *step(carried, counter), detail=(counter, carried))
    loop.free = (loop.free | {COLUMN}) - {counter, *carried}
    return [Expr("folded", total.kind, loop, detail=which) for which, total in enumerate(totals)]


def unrolled(loop: Expr, times: int) -> Expr:
    """A fold's loop over an `arg`, as one that takes several steps in each turn and one for the rest."""
    count, *values = loop.args
    counter, carried = loop.detail
    initial, steps = values[: len(carried)], values[len(carried) :]

    def from_step(first: Expr, number: int, totals: Sequence[Expr]) -> Sequence[Expr]:
        for k in range(number):
            totals = restated(steps, {counter: first + k, **dict(zip(carried, totals, strict=True))})
        return totals

    turns, left = map(arg, divmod(count.detail, times))
    most = fold_several(turns, initial, lambda totals, k: from_step(k * times, times, totals))
    rest = fold_several(left, most, lambda totals, k: from_step(turns * times + k, 1, totals))
    return rest[0].args[0]


def long_sum(count: int | Expr, most: int, step: Callable[[Expr, Expr], Expr], initial: Value = 0.0) -> Expr:
    """A `fold` whose `step` adds to the total, up to `most` times. A long one is summed in runs."""
    if most <= RUN:
        return fold(count, initial, step)
    last_of_run = arg((1 << most.bit_length() // 2) - 1)

    def add(totals: Sequence[Expr], k: Expr) -> Sequence[Expr]:
        starts_run = (k & last_of_run).equals(0)
        earlier, recent = totals
        return [where(starts_run, earlier + recent, earlier), step(where(starts_run, 0, recent), k)]

    earlier, recent = fold_several(count, [initial, 0.0], add)
    return earlier + recent


def running_sum(value: Expr) -> Expr:
    """The sum of `value` up to this column. Only for a backend that holds the task's whole row at once."""
    summed = Expr("running_sum", value.kind, value)
    summed.free |= {COLUMN}
    return summed


def over_row(combine: Literal["sum", "max"], value: Expr, when: Expr | None = None) -> Expr:
    """The sum or the maximum of `value` over all columns: one number for the row, NaN if any value is.

    A row where `when` is false may skip the work, and its result is then arbitrary.
    """
    if (combine, value.kind) != ("max", "float"):
        return _reduced(combine, value, when)
    # As integers in the floats' order, with NaN on top.
    bits = to_bits(value)
    ordered = where(bits < 0, -1 - (bits & SIZE_MASK), bits)
    top = _reduced("max", where(value.equals(value), ordered, SIZE_MASK), when)
    return where(top < 0, -from_bits(-1 - top), from_bits(top))


def least_of_row(value: Expr) -> Expr:
    """Of integers. By flipped bits, since NVIDIA's compiler can drop a negation inside a maximum."""
    return apply("xor", over_row("max", apply("xor", value, -1)), -1)


def top_number(value: Expr) -> Expr:
    """The maximum of a row's floats, passing over NaN. It is faster than `over_row`'s."""
    return _reduced("max", value, None)


def _reduced(combine: str, value: Expr, when: Expr | None) -> Expr:
    reduced = Expr("over_row", value.kind, value, *([] if when is None else [when]), detail=combine)
    reduced.free -= {COLUMN}
    return reduced


def restated(
    exprs: Sequence[Expr],
    replacements: Mapping[Expr, Expr],
    change: Callable[[Expr], Expr] = lambda same: same,
) -> list[Expr]:
    """The formulas with some parts replaced, and each of the others passed through `change`."""
    done = dict(replacements)

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = change(expr.with_args([visit(each) for each in expr.args]))
        return done[expr]

    return [visit(expr) for expr in exprs]
