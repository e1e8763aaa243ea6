"""Neighbouring elements from whole words of memory. A GPU takes as long to load a byte as a word.

Any type's formula serves: with constant lanes, most of its loads lie at known distances from each other.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from ...core.integers import ceil_div
from ...core.types import TYPES, dtype_of
from ...runtime.task import Operand
from ..access import load_at
from ..blocks import LANES, Table
from ..decoders import Place
from ..expr import Expr, Value, apply, arg, from_bits, lift, minimum, restated, where
from ..map import Map
from ..strided import Strided, decoded

SLACK = 8  # bytes after a tensor that a kernel may load, and does not use
_ON_CONSTANTS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq")},
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    **dict.fromkeys(("shr", "shr32"), operator.rshift),
}
_FROM_LOW_BITS: dict[str, Callable[[Expr], Expr]] = {
    "i8": lambda bits: Expr("low_i8", "int", bits),
    "i16": lambda bits: Expr("low_i16", "int", bits),
    "f16": lambda bits: Expr("low_f16", "float", bits),
    "bf16": lambda bits: from_bits(bits << 16),
}
_Terms = tuple[tuple[Expr, int], ...]


def in_blocks(tensor: Strided, span: Expr, halves: Sequence[Expr | int], row: Sequence[Value]) -> list[Expr]:
    """The elements of these halves of a span."""
    places = [Place(span, half, lift(lane)) for half in halves for lane in range(LANES)]
    return _from_words(tensor, [decoded(tensor, at, row) for at in places])


def quad(tensor: Strided, number: Expr, row: Sequence[Value]) -> list[Expr]:
    """The four elements from `4 * number` on. Beyond the row they are 0."""
    length = tensor.sizes[0]
    if length % 4:
        places = [number * 4 + k for k in range(4)]
        last = arg(length - 1)
        return [where(at <= last, tensor.load([minimum(at, last), *row]), 0) for at in places]
    last = arg(length // 4 - 1)
    start = minimum(number, last) * 4
    values = _from_words(tensor, [tensor.load([start + k, *row]) for k in range(4)])
    return [where(number <= last, value, 0) for value in values]


def _from_words(tensor: Strided, values: Sequence[Expr]) -> list[Expr]:
    words = _Words()
    values = restated(values, {}, words.folded)
    if not tensor.is_aligned:
        return values
    words.survey([load for load in Map((1,), *values).loads if _is_narrow(load)])
    return restated(values, {}, words.widened)


def _is_narrow(expr: Expr) -> bool:
    return expr.op == "load" and len(expr.args) == 1 and expr.detail.operand.type in _FROM_LOW_BITS


def _constant(expr: Expr) -> int | None:
    return expr.detail if expr.op == "const" and expr.kind != "float" else None


class _Words:
    def __init__(self) -> None:
        self._equals: dict[object, Expr] = {}
        self._worth_it: set[tuple[Operand, _Terms]] = set()
        self._words: dict[tuple[Operand, _Terms, int], Expr] = {}
        self._bytes: dict[Expr, tuple[Expr, int]] = {}  # the word that has each, and its first bit

    def folded(self, expr: Expr) -> Expr:
        """With constants worked out, and equal formulas as one."""
        if expr.op in ("variable", "arg", "stride") or (expr.op, expr.kind) == ("const", "float"):
            return expr
        known = [_constant(each) for each in expr.args]
        if expr.op in _ON_CONSTANTS and None not in known:
            expr = Expr("const", expr.kind, detail=_ON_CONSTANTS[expr.op](*known))
        elif expr.op == "where" and known[0] is not None:
            return expr.args[1 if known[0] else 2]
        elif expr.op == "load" and known[1:] not in ([], [None]):
            expr = load_at(expr.detail.operand, expr.args[0]) if known[1] else lift(0, expr.kind)
        return self._equals.setdefault((expr.op, expr.kind, expr.detail, *expr.args), expr)

    def survey(self, loads: Sequence[Expr]) -> None:
        """Words at an unknown alignment each cost a shift, which only a run of loads repays."""
        runs = defaultdict(list)
        for load in loads:
            operand, terms, start = _in_bytes(load)
            runs[operand, terms].append(start // 4)
        for (operand, terms), words in runs.items():
            if _is_whole_words(terms) or len(words) >= 2 * len(set(words)) > 2:
                self._worth_it.add((operand, terms))

    def widened(self, expr: Expr) -> Expr:
        if _is_narrow(expr):
            operand, terms, start = _in_bytes(expr)
            if (operand, terms) in self._worth_it:
                word = self._word(operand, terms, start // 4)
                made = _FROM_LOW_BITS[expr.detail.operand.type](word >> start % 4 * 8)
                self._bytes |= {made: (word, start % 4 * 8)} if made.op == "low_i8" else {}
                return made
        if expr.op == "and" and (mask := _constant(expr.args[1])) is not None and 0 <= mask <= 255:
            return self._field(expr, mask)
        return expr

    def _field(self, expr: Expr, mask: int) -> Expr:
        """Bits of a byte, straight from its word, whose shift four bytes then share."""
        byte, shift = expr.args[0].args if expr.args[0].op in ("shr", "shr32") else (expr.args[0], lift(0))
        if byte not in self._bytes or mask << _at_most(shift) > 255:
            return expr
        word, start = self._bytes[byte]
        made = (word if _constant(shift) == 0 else apply("shr", word, shift)) >> start & mask
        self._bytes |= {made: (word, start)} if mask == 255 else {}
        return made

    def _word(self, operand: Operand, terms: _Terms, number: int) -> Expr:
        start = reduce(Expr.__add__, [each * factor for each, factor in terms] or [lift(0)])
        word, following = (
            self._words.setdefault((operand, terms, at), load_at(operand, (start >> 2) + at))
            for at in (number, number + 1)
        )
        return word if _is_whole_words(terms) else apply("funnel", word, following, (start & 3) * 8)


def _in_bytes(load: Expr) -> tuple[Operand, _Terms, int]:
    """Its operand as words, and its address as unknown terms and a constant."""
    terms: defaultdict[Expr | None, int] = defaultdict(int)

    def add(expr: Expr, factor: int) -> None:
        if (known := _constant(expr)) is not None:
            terms[None] += known * factor
        elif expr.op in ("add", "sub"):
            add(expr.args[0], factor)
            add(expr.args[1], factor if expr.op == "add" else -factor)
        elif expr.op == "mul" and (known := _constant(expr.args[1])) is not None:
            add(expr.args[0], factor * known)
        else:
            terms[expr] += factor

    add(load.args[0], TYPES[load.detail.operand.type].size)
    unknown = tuple((each, factor) for each, factor in terms.items() if each is not None)
    return _as_words(load.detail.operand), unknown, terms[None]


@lru_cache(maxsize=4096)
def _as_words(operand: Operand) -> Operand:
    words = replace(operand, type="i32", size=ceil_div(operand.size * TYPES[operand.type].size, 4))
    if isinstance(operand, Table) and isinstance(words, Table):
        return replace(
            words, values=lambda: np.asarray(operand.values(), dtype_of(operand.type)).view(np.int32)
        )
    return words


def _is_whole_words(terms: _Terms) -> bool:
    return all(factor * _divisor(each) % 4 == 0 for each, factor in terms)


def _divisor(expr: Expr) -> int:
    if expr.op == "stride":
        return math.gcd(expr.detail, 4)
    return math.prod(map(_divisor, expr.args)) if expr.op == "mul" else 1


def _at_most(shift: Expr) -> int:
    if (known := _constant(shift)) is not None:
        return known
    if shift.op == "and":
        return min(map(_at_most, shift.args))
    return min(math.prod(map(_at_most, shift.args)), 32) if shift.op == "mul" else 32
