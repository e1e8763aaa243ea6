"""Neighbouring elements from whole words of memory. A GPU takes as long to load a byte as a word.

Any type's formula serves: with constant lanes, most of its loads lie at known distances from each other.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...core.integers import ceil_div
from ...core.types import TYPES, dtype_of
from ...runtime.task import Operand
from ..access import load_at
from ..blocks import LANES, Table, as_byte
from ..decoders import Place, Scaled
from ..expr import Expr, Value, apply, arg, from_bits, lift, minimum, restated, variable, where
from ..map import Map
from ..strided import Strided, scaled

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
_ZERO, _ONE, _HALF = lift(0), lift(1), variable()
EACH_BYTE = 0x01010101
_Terms = tuple[tuple[Expr, int], ...]


def in_blocks(tensor: Strided, span: Expr, halves: Sequence[Expr | int], row: Sequence[Value]) -> list[Expr]:
    """The elements of these halves of a span."""
    return _from_words(tensor, [each.value for each in chain(*_halves(tensor, span, halves, row))])


class Half(NamedTuple):
    """Of a span: sixteen levels, or four words of their bytes, and what they share."""

    levels: Sequence[Expr]
    scale: Expr
    offset: Expr | None = None


def in_levels(tensor: Strided, span: Expr, row: Sequence[Value]) -> list[Half]:
    """Both halves of a span."""
    parts = [
        [*(each.level for each in half), *_shared(half[0])] for half in _halves(tensor, span, (0, 1), row)
    ]
    return _as_halves(_from_words(tensor, [*chain(*parts)]), len(parts), LANES)


def in_bytes(tensor: Strided, span: Expr, halves: Sequence[Expr | int], row: Sequence[Value]) -> list[Half]:
    """Four levels are taken from a word at once, where the type lays them side by side."""
    words, values = _Words(), []
    for elements in _halves(tensor, span, halves, row):
        codes, (lowest, *_) = zip(*(as_byte(each.level) for each in elements), strict=True)
        folded = restated([*codes, *_shared(elements[0])], {}, words.folded)
        fours = [words.joined(folded[k : k + 4], tensor.is_aligned) for k in range(0, LANES, 4)]
        if lowest:  # with no carry from byte to byte
            fours = [apply("xor", each + (128 + lowest) * EACH_BYTE, 128 * EACH_BYTE) for each in fours]
        values += [*fours, *folded[LANES:]]
    return _as_halves(words.of(tensor, values), len(halves), 4)


def any_element(tensor: Strided) -> Scaled:
    """Its formulas show what the type is like."""
    return scaled(tensor, Place(variable(), _HALF, _ZERO), [])


def under_one_scale(tensor: Strided) -> list[tuple[int, ...]]:
    """The halves of a span."""
    return [(0,), (1,)] if _HALF in any_element(tensor).scale.free else [(0, 1)]


def _halves(
    tensor: Strided, span: Expr, halves: Sequence[Expr | int], row: Sequence[Value]
) -> list[list[Scaled]]:
    return [[scaled(tensor, Place(span, half, lift(k)), row) for k in range(LANES)] for half in halves]


def _shared(element: Scaled) -> list[Expr]:
    return [each for each in element[1:] if each is not None]


def _as_halves(values: Sequence[Expr], count: int, levels: int) -> list[Half]:
    each = len(values) // count
    parts = [values[first : first + each] for first in range(0, len(values), each)]
    return [Half(part[:levels], *part[levels:]) for part in parts]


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
    return words.of(tensor, restated(values, {}, words.folded))


def dot_of_bytes(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Of words of four signed bytes. Only for a device that `has_integer_dots`."""
    return reduce(Expr.__add__, [apply("dot_bytes", *pair) for pair in zip(a, b, strict=True)])


def sum_of_bytes(words: Sequence[Expr]) -> Expr:
    return dot_of_bytes(words, [lift(EACH_BYTE)] * len(words))


def side_by_side(codes: Sequence[Expr]) -> Expr:
    """The lowest bytes of four integers, as a word."""
    return reduce(Expr.__or__, [(code & 255) << 8 * k for k, code in enumerate(codes)])


def _is_narrow(expr: Expr) -> bool:
    return expr.op == "load" and len(expr.args) == 1 and expr.detail.operand.type in _FROM_LOW_BITS


def _constant(expr: Expr) -> int | None:
    return expr.detail if expr.op == "const" and expr.kind != "float" else None


def _unshifted(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if expr.op in ("shr", "shr32") else (expr, _ZERO)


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

    def joined(self, codes: Sequence[Expr], is_aligned: bool) -> Expr:
        """As `side_by_side`, with the work that they all do done once."""

        def of(parts: Iterable[Expr]) -> Expr:
            return self.joined(list(parts), is_aligned)

        first = codes[0]
        op = first.op if is_aligned and all(each.op == first.op for each in codes) else None
        if op == "or":
            return of(each.args[0] for each in codes) | of(each.args[1] for each in codes)
        if op in ("shl", "and") and len({each.args[1] for each in codes}) == 1:
            number = _constant(first.args[1])
            if op == "shl" and number is not None:
                return of(each.args[0] for each in codes) << number
            sources, shifts = zip(*(_unshifted(each.args[0]) for each in codes), strict=True)
            if number is not None and len(set(shifts)) == 1 and 0 <= number << _at_most(shifts[0]) <= 255:
                return apply("shr", of(sources), shifts[0]) & number * EACH_BYTE
        if op == "load" and all(_is_narrow(each) and each.detail.operand.type == "i8" for each in codes):
            operand, terms, start = _address(first)
            if [*map(_address, codes)] == [(operand, terms, start + k) for k in range(4)]:
                return self._word(operand, (*terms, (_ONE, start % 4)), start // 4)
        return side_by_side(codes)

    def of(self, tensor: Strided, values: Sequence[Expr]) -> list[Expr]:
        """Folded values, from whole words."""
        if not tensor.is_aligned:
            return list(values)
        self._survey([load for load in Map((1,), *values).loads if _is_narrow(load)])
        return restated(values, {}, self._widened)

    def _survey(self, loads: Sequence[Expr]) -> None:
        """Words at an unknown alignment each cost a shift, which only a run of loads repays."""
        runs = defaultdict(list)
        for load in loads:
            operand, terms, start = _address(load)
            runs[operand, terms].append(start // 4)
        for (operand, terms), words in runs.items():
            if _is_whole_words(terms) or len(words) >= 2 * len(set(words)) > 2:
                self._worth_it.add((operand, terms))

    def _widened(self, expr: Expr) -> Expr:
        if _is_narrow(expr):
            operand, terms, start = _address(expr)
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
        byte, shift = _unshifted(expr.args[0])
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


def _address(load: Expr) -> tuple[Operand, _Terms, int]:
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
