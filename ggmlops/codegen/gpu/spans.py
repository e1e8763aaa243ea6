"""A span of a quantised row, from whole words: as values, as levels with their scale, or as bytes."""

from collections.abc import Sequence
from functools import reduce
from itertools import chain
from typing import NamedTuple

from ..blocks import LANES, as_byte
from ..decoders import Place, Scaled
from ..expr import Expr, Value, apply, lift, restated, variable
from ..strided import Strided, scaled
from .words import EACH_BYTE, Words, from_words

_HALF = variable()


def in_blocks(tensor: Strided, span: Expr, halves: Sequence[Expr | int], row: Sequence[Value]) -> list[Expr]:
    """The elements of these halves of a span."""
    return from_words([each.value for each in chain(*_halves(tensor, span, halves, row))], tensor.is_aligned)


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
    return _as_halves(from_words([*chain(*parts)], tensor.is_aligned), len(parts), LANES)


def in_bytes(tensor: Strided, span: Expr, halves: Sequence[Expr | int], row: Sequence[Value]) -> list[Half]:
    """Four levels are taken from a word at once, where the type lays them side by side."""
    words, values = Words(tensor.is_aligned), []
    for elements in _halves(tensor, span, halves, row):
        values += [*in_fours(elements, words), *restated(_shared(elements[0]), {}, words.folded)]
    return _as_halves(words.of(values), len(halves), 4)


def in_fours(elements: Sequence[Scaled], words: Words) -> list[Expr]:
    """Their levels, as words of signed bytes."""
    codes, (lowest, *_) = zip(*(as_byte(each.level) for each in elements), strict=True)
    folded = restated(codes, {}, words.folded)
    fours = [words.joined(folded[k : k + 4]) for k in range(0, len(folded), 4)]
    if lowest:  # with no carry from byte to byte
        return [apply("xor", each + (128 + lowest) * EACH_BYTE, 128 * EACH_BYTE) for each in fours]
    return fours


def any_element(tensor: Strided) -> Scaled:
    """Its formulas show what the type is like."""
    return scaled(tensor, Place(variable(), _HALF, lift(0)), [])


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


def dot_of_bytes(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Of words of four signed bytes. Only for a device that `has_integer_dots`."""
    return reduce(Expr.__add__, [apply("dot_bytes", *pair) for pair in zip(a, b, strict=True)])


def sum_of_bytes(words: Sequence[Expr]) -> Expr:
    return dot_of_bytes(words, [lift(EACH_BYTE)] * len(words))
