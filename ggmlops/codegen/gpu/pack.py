"""The columns of a product in bytes: each span rounded to eight bits, and then what that left."""

from dataclasses import dataclass
from functools import reduce

from ...core.integers import ceil_div
from ...runtime.task import Operand
from ..blocks import SPAN
from ..expr import Expr, arg, fma, from_bits, lift, maximum, size_bits, to_bits, to_float, where
from ..strided import Strided
from .printer import ITEM, GroupPrinter, in_pairs
from .spans import sum_of_bytes
from .words import quad, side_by_side

PASSES = 2
QUADS_OF_A_SPAN = 3  # two of bytes; then their unit, each half's sum, and the errors' squares and sum as bf16
_ROUNDING = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_LEAST_SIZE = 27 << 23  # the bits of 2**-100


@dataclass(frozen=True)
class Pack:
    """`packed` is by word, column, quad, span, pass and batch."""

    packed: Strided
    b: Strided

    @classmethod
    def of(cls, b: Strided, offset: int) -> "Pack":
        k, n, *batch = b.sizes
        return cls(Strided.scratch("i32", [4, n, QUADS_OF_A_SPAN, k // SPAN, PASSES, *batch], offset), b)

    @property
    def operands(self) -> list[Operand]:
        return [self.packed.operand, self.b.operand]


def errors_in(word: Expr) -> tuple[Expr, Expr]:
    return from_bits(word << 16), from_bits(word & -0x10000)


def pack(task: Pack, kernel: GroupPrinter) -> None:
    """An item has one span. A value that is not finite spoils its unit."""
    _, n, _, spans, _, *batch = task.packed.sizes
    group, *at = kernel.place(ceil_div(n * spans, kernel.items), *batch)
    number = group * kernel.items + ITEM
    with kernel.when(number < arg(n * spans)):
        column, span = kernel.digits(number, (n, spans))
        values = [x for k in range(SPAN // 4) for x in quad(task.b, span * (SPAN // 4) + k, [column, *at])]
        kernel.start_loads(values)
        top = reduce(maximum, map(size_bits, values))
        size = from_bits(maximum(top, _LEAST_SIZE))
        unit, gain = size * (1 / 127), 127 / size
        for turn in range(PASSES):
            codes = [to_bits(fma(x, gain, _ROUNDING)) - to_bits(lift(_ROUNDING)) for x in values]
            values = [
                kernel.now(fma(x, gain, -to_float(code))) for x, code in zip(values, codes, strict=True)
            ]
            words = [side_by_side(codes[k : k + 4]) for k in range(0, SPAN, 4)]
            low, high = (to_float(sum_of_bytes(half)) * unit for half in (words[:4], words[4:]))
            # Squares that vanish must still tell such a span from one of zeros.
            noise = where(top > 0, maximum(in_pairs([x * x for x in values]) * unit * unit, 1e-37), 0)
            errors = size_bits(noise) >> 16 | to_bits(in_pairs(values) * unit) & -0x10000
            words += [*map(to_bits, (unit, low, high)), errors]
            for k in range(QUADS_OF_A_SPAN):
                place = task.packed.address([0, column, k, span, turn, *at]) >> 2
                kernel.store_quad(task.packed.operand, place, words[4 * k : 4 * k + 4])
            unit, gain = unit * (1 / 254), lift(254.0)
