"""Neighbouring elements from whole words of memory. A GPU loads a quad of words as fast as a byte.

Any type's formula serves: with constant lanes, most of its loads lie at known distances from each other.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from ...core.integers import ceil_div
from ...core.types import TYPES, dtype_of
from ...runtime.task import Operand
from ..access import load_at
from ..blocks import Table
from ..expr import Expr, Value, apply, arg, from_bits, lift, minimum, restated, where
from ..map import Map
from ..strided import Strided

SLACK = 12  # bytes after a tensor that a kernel may load, and does not use
_ON_CONSTANTS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq")},
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    **dict.fromkeys(("shr", "shr32"), operator.rshift),
}


def low_byte(bits: Expr) -> Expr:
    """With its sign."""
    return Expr("low_i8", "int", bits)


_FROM_LOW_BITS: dict[str, Callable[[Expr], Expr]] = {
    "i8": low_byte,
    "i16": lambda bits: Expr("low_i16", "int", bits),
    "f16": lambda bits: Expr("low_f16", "float", bits),
    "bf16": lambda bits: from_bits(bits << 16),
    "f32": from_bits,
    "i32": lambda bits: bits,
}
_ZERO, _ONE = lift(0), lift(1)
EACH_BYTE = 0x01010101
_Terms = tuple[tuple[Expr, int], ...]


def quad(tensor: Strided, number: Expr, row: Sequence[Value]) -> list[Expr]:
    """The four elements from `4 * number` on. Beyond the row they are 0."""
    length = tensor.sizes[0]
    if length % 4:
        places = [number * 4 + k for k in range(4)]
        last = arg(length - 1)
        return [where(at <= last, tensor.load([minimum(at, last), *row]), 0) for at in places]
    last = arg(length // 4 - 1)
    start = minimum(number, last) * 4
    values = from_words([tensor.load([start + k, *row]) for k in range(4)], tensor.is_aligned)
    return [where(number <= last, value, 0) for value in values]


def quads(tensor: Strided, number: Expr, count: int, row: Sequence[Value]) -> list[Expr]:
    """The elements of so many quads from `count * number` on. The first must lie within the row."""
    if tensor.sizes[0] % (4 * count):
        return [x for k in range(count) for x in quad(tensor, number * count + k, row)]
    values = [tensor.load([number * (4 * count) + k, *row]) for k in range(4 * count)]
    return from_words(values, tensor.is_aligned)


def from_words(values: Sequence[Expr], is_aligned: bool) -> list[Expr]:
    words = Words(is_aligned)
    return words.of(restated(values, {}, words.folded))


def runs_in_quads(access: Expr, index: Expr) -> bool:
    """Whether elements follow each other along this index, from a whole quad of the operand on."""
    _, terms, start, _ = _address(access)
    moving = [(each, factor) for each, factor in terms if index in each.free]
    others = tuple(term for term in terms if term not in moving)
    is_packed = moving == [(index, TYPES[access.detail.operand.type].size)]
    return is_packed and start % 16 == 0 and _are_multiples(others, 16)


def takes_strides(access: Expr, index: Expr) -> bool:
    """Whether the address moves along this index by a distance that only the launch knows."""
    return any(each.op == "mul" and index in each.free for each, _ in _address(access)[1])


def side_by_side(codes: Sequence[Expr]) -> Expr:
    """The lowest bytes of four integers, as a word."""
    return reduce(Expr.__or__, [(code & 255) << 8 * k for k, code in enumerate(codes)])


def _fits_a_word(expr: Expr) -> bool:
    return expr.op == "load" and len(expr.args) == 1 and expr.detail.operand.type in _FROM_LOW_BITS


def _constant(expr: Expr) -> int | None:
    return expr.detail if expr.op == "const" and expr.kind != "float" else None


def _unshifted(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if expr.op in ("shr", "shr32") else (expr, _ZERO)


def _of_a_lane(expr: Expr) -> tuple[Expr, Expr] | None:
    """For the high or the low bits of `own * count + k`: `own`, and the same value in that form again.

    An item's neighbouring lanes then share what follows from `own`.
    """
    lane, number = expr.args[0], _constant(expr.args[1])
    if number is None or number < 1:
        return None
    start, k = (lane.args[0], _constant(lane.args[1])) if lane.op == "add" else (lane, 0)
    count = _constant(start.args[1]) if start.op == "mul" else None
    width = 1 << number if expr.op == "shr" else number + 1
    if k is None or count is None or not 0 <= k < count or (count * width).bit_count() != 1:
        return None
    own = start.args[0]
    if width <= count:
        return own, own * (count // width) + k // width if expr.op == "shr" else lift(k % width)
    owns = width // count
    return own, own >> owns.bit_length() - 1 if expr.op == "shr" else (own & owns - 1) * count + k


class Words:
    """Unless the operands are aligned, only their 32-bit types are known to start on a word."""

    def __init__(self, is_aligned: bool) -> None:
        self._is_aligned = is_aligned
        self._equals: dict[object, Expr] = {}
        self._worth_it: set[tuple[Operand, _Terms]] = set()
        self._bytes: dict[Expr, tuple[Expr, Value]] = {}  # the word that has each, and its first bit

    def folded(self, expr: Expr) -> Expr:
        """With constants worked out, and equal formulas as one."""
        if expr.op in ("variable", "arg", "stride") or (expr.op, expr.kind) == ("const", "float"):
            return expr
        known = [_constant(each) for each in expr.args]
        if expr.op in _ON_CONSTANTS and None not in known:
            expr = Expr("const", expr.kind, detail=_ON_CONSTANTS[expr.op](*known))
        elif expr.op == "where" and known[0] is not None:
            return expr.args[1 if known[0] else 2]
        elif expr.op in ("shr", "and") and (parts := _of_a_lane(expr)):
            return restated(parts, {parts[0]: parts[0]}, self.folded)[1]
        elif expr.op == "shr32" and expr.args[1].op == "add" and sum(map(_at_most, expr.args[1].args)) < 32:
            first, further = expr.args[1].args  # neighbours share the first shift
            expr = expr.with_args([self.folded(expr.with_args([expr.args[0], first])), further])
        elif expr.op == "load" and known[1:] not in ([], [None]):
            expr = load_at(expr.detail.operand, expr.args[0]) if known[1] else lift(0, expr.kind)
        return self._equals.setdefault((expr.op, expr.kind, expr.detail, *expr.args), expr)

    def joined(self, codes: Sequence[Expr]) -> Expr:
        """As `side_by_side`, with the work that they all do done once."""

        def of(parts: Iterable[Expr]) -> Expr:
            return self.joined(list(parts))

        first = codes[0]
        op = first.op if self._is_aligned and all(each.op == first.op for each in codes) else None
        if op == "or":
            return of(each.args[0] for each in codes) | of(each.args[1] for each in codes)
        if op in ("shl", "and") and len({each.args[1] for each in codes}) == 1:
            number = _constant(first.args[1])
            if op == "shl" and number is not None:
                return of(each.args[0] for each in codes) << number
            sources, shifts = zip(*(_unshifted(each.args[0]) for each in codes), strict=True)
            if number is not None and len(set(shifts)) == 1 and 0 <= number << _at_most(shifts[0]) <= 255:
                return apply("shr", of(sources), shifts[0]) & number * EACH_BYTE
        if op == "load" and all(_fits_a_word(each) and each.detail.operand.type == "i8" for each in codes):
            operand, terms, start, _ = _address(first)
            if [*map(_address, codes)] == [(operand, terms, start + k, 0) for k in range(4)]:
                return self._word(operand, (*terms, (_ONE, start % 4)), start // 4)
        return side_by_side(codes)

    def of(self, values: Sequence[Expr]) -> list[Expr]:
        """Folded values, from whole words."""
        self._survey([load for load in Map((1,), *values).loads if _fits_a_word(load)])
        return restated(values, {}, self._widened)

    def _survey(self, loads: Sequence[Expr]) -> None:
        """Words at an unknown alignment each cost a shift, which only a run of loads repays."""
        runs = defaultdict(list)
        for load in loads:
            operand, terms, start, _ = _address(load)
            runs[operand, terms, TYPES[load.detail.operand.type].size == 4].append(start // 4)
        for (operand, terms, is_wide), words in runs.items():
            if is_wide:
                is_repaid = _are_multiples(terms, 16) and len(set(words)) > 1
            else:
                is_repaid = self._is_aligned and len(words) >= 2 * len(set(words)) > 2
            if is_repaid:
                self._worth_it.add((operand, terms))

    def _widened(self, expr: Expr) -> Expr:
        if _fits_a_word(expr):
            operand, terms, start, moved = _address(expr)
            # Not by the survey, which has not seen the addresses that follow from widened loads.
            is_narrow = TYPES[expr.detail.operand.type].size < 4
            is_free = is_narrow and self._is_aligned and _are_multiples(terms, 4)
            if is_free or (operand, terms) in self._worth_it:
                word, first = self._word(operand, terms, start // 4), (moved + start % 4) * 8
                made = _FROM_LOW_BITS[expr.detail.operand.type](word >> first)
                self._bytes |= {made: (word, first)} if made.op == "low_i8" else {}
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
        start = reduce(Expr.__add__, [each * factor for each, factor in terms if factor] or [_ZERO])
        if _are_multiples(terms, 16):
            word = load_at(operand, apply("in_quad", (start >> 4) + number // 4, number % 4))
        else:
            word = load_at(operand, (start >> 2) + number)
        if not _are_multiples(terms, 4):
            word = apply("funnel", word, load_at(operand, (start >> 2) + (number + 1)), (start & 3) * 8)
        return restated([word], {each: each for each, _ in terms}, self.folded)[0]


def _address(load: Expr) -> tuple[Operand, _Terms, int, Value]:
    """Its operand as words, and its address: unknown terms, a constant, and any move within that word."""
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
    words, start = as_words(load.detail.operand), terms[None]
    odd = [term for term in unknown if not _are_multiples((term,), 4)]
    if len(odd) == 1 and 0 < odd[0][1] * _at_most(odd[0][0]) < 4 - start % 4:
        return words, tuple(term for term in unknown if term not in odd), start, odd[0][0] * odd[0][1]
    return words, unknown, start, 0


@lru_cache(maxsize=4096)
def as_words(operand: Operand) -> Operand:
    words = replace(operand, type="i32", size=ceil_div(operand.size * TYPES[operand.type].size, 4))
    if isinstance(operand, Table) and isinstance(words, Table):
        return replace(
            words, values=lambda: np.asarray(operand.values(), dtype_of(operand.type)).view(np.int32)
        )
    return words


def _are_multiples(terms: _Terms, of: int) -> bool:
    return all(factor * _divisor(each) % of == 0 for each, factor in terms)


def _divisor(expr: Expr) -> int:
    if expr.op in ("stride", "const"):
        return math.gcd(expr.detail, 16)
    return math.prod(map(_divisor, expr.args)) if expr.op == "mul" else 1


def _at_most(shift: Expr) -> int:
    """32 if it may be more, or negative."""
    if (known := _constant(shift)) is not None:
        return known if known >= 0 else 32
    if shift.op == "and":
        return min(map(_at_most, shift.args))
    return min(math.prod(map(_at_most, shift.args)), 32) if shift.op == "mul" else 32
