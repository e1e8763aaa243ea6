"""Decodes a long run of blocks. An item has the same quad of the result in both halves of a span."""

from collections.abc import Sequence

from ...core.types import TYPES
from ..blocks import LANES, SPAN
from ..decoders import Place
from ..expr import Expr, restated, to_float
from ..map import Map
from ..strided import Strided, scaled
from .conversion import Conversion
from .printer import GroupPrinter
from .quads import in_words
from .spans import in_fours
from .words import Words, as_words, from_words, low_byte


class Dequantise(Conversion):
    """From blocks to floats."""


def dequantise(task: Dequantise, kernel: GroupPrinter) -> None:
    count = 16 // TYPES[task.dst.type].size  # elements of a quad
    items = LANES // count  # of a span
    with kernel.item_for_each([task.src.sizes[0] // SPAN * items]) as (number,):
        span, own = number // items, number & items - 1
        places = [Place(span, half, own * count + k) for half in range(2) for k in range(count)]
        # Not `exactly`: a decoder rounds once at most, in whatever order it is worked out.
        words = [*map(kernel.now, in_words(_values(task.src, places), task.dst.type))]
        for half in range(2):
            kernel.store_quad(as_words(task.dst), (span * 2 + half) * items + own, words[4 * half :][:4])


def _values(src: Strided, places: Sequence[Place]) -> list[Expr]:
    """The lighter of two formulas, since only some types have four levels side by side in a word."""
    elements, words = [scaled(src, at, []) for at in places], Words(src.is_aligned)
    levels = [to_float(low_byte(four >> 8 * k)) for four in in_fours(elements, words) for k in range(4)]
    from_fours = [each._replace(level=level).value for each, level in zip(elements, levels, strict=True)]
    return min(
        from_words([each.value for each in elements], src.is_aligned),
        words.of(restated(from_fours, {}, words.folded)),
        key=lambda values: Map((1,), *values).weight,
    )
