"""Decodes a long run of blocks. An item takes several elements under one scale, and stores them as quads."""

from ...core.integers import ceil_div
from ...core.types import TYPES
from ..blocks import LANES, SPAN
from ..decoders import CODEBOOKS, Place
from ..expr import Expr, apply, arg, from_bits, to_bits
from ..strided import decoded
from .conversion import Conversion
from .printer import ITEM, SMALL_SIDE, GroupPrinter
from .quads import Quad, in_words, store_quads, within
from .spans import in_blocks
from .words import from_words


class Dequantise(Conversion):
    """From blocks to floats."""

    @property
    def spans(self) -> int:
        return self.src.sizes[0] // SPAN

    @property
    def half_quads(self) -> int:
        """The quads that half a span fills."""
        return LANES * TYPES[self.dst.type].size // 16


def dequantise(task: Dequantise, kernel: GroupPrinter) -> None:
    make = _by_halves if task.src.operand.type in CODEBOOKS else _by_quads
    store_quads(task.dst, make(task, kernel), kernel)


def _by_quads(task: Dequantise, kernel: GroupPrinter) -> list[Quad]:
    """An item has the same quad of both halves of a span, so neighbours store side by side."""
    items, count = task.half_quads, LANES // task.half_quads
    (group,) = kernel.place(ceil_div(task.spans * items, kernel.items))
    span, exists = within((group * kernel.items + ITEM) // items, task.spans)
    own = ITEM & (items - 1)
    places = [Place(span, half, own * count + k) for half in range(2) for k in range(count)]
    values = from_words([decoded(task.src, at, []) for at in places], task.src.is_aligned)
    words = in_words(values, task.dst.type)
    return [Quad((span * 2 + half) * items + own, exists, words[4 * half :][:4]) for half in range(2)]


def _by_halves(task: Dequantise, kernel: GroupPrinter) -> list[Quad]:
    """A codebook is quick to read only for whole halves. The group then deals their quads out in order."""
    kernel.side = SMALL_SIDE
    each = task.half_quads
    staged = kernel.shared("quads", each * kernel.items, 4)

    def entry(number: Expr) -> Expr:  # in different banks, for writing and for reading
        return apply("xor", number, (number >> 3) % each)

    (group,) = kernel.place(ceil_div(2 * task.spans, kernel.items))
    span, _ = within((group * kernel.items + ITEM) // 2, task.spans)
    words = in_words(in_blocks(task.src, span, [ITEM & 1], []), task.dst.type)
    for k in range(each):
        own = [kernel.exactly(from_bits(word)) for word in words[4 * k :][:4]]
        kernel.write(staged, entry(ITEM * each + k), own)
    kernel.barrier()
    quads = []
    for k in range(each):
        number = (group * each + k) * kernel.items + ITEM
        floats = kernel.read(staged, entry(ITEM) + k * kernel.items)
        quads.append(Quad(number, number < arg(2 * each * task.spans), [*map(to_bits, floats)]))
    return quads
