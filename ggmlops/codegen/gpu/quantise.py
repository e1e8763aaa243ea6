"""Quantises a long run of floats. An item makes a whole block, and its group writes them out as words.

A Map gives each lane single bytes to store, and WGSL has only atomic operations for those.
"""

import operator
from collections import defaultdict
from functools import reduce

from ...core.integers import ceil_div
from ...core.types import TYPES
from ..access import store_at
from ..blocks import LANES, SPAN, Block
from ..encoders import ENCODERS
from ..expr import COLUMN, Expr, arg, fold, from_bits, lift, maximum, minimum, restated, to_bits, where
from .conversion import Conversion
from .printer import ITEM, GroupPrinter
from .words import Words, as_words, from_words

_SIDE = 8  # small groups, so that some load while others wait at their barrier
_CARRIER = 0x4B000000  # shared memory holds floats, and an ordinary one keeps its low bits


class Quantise(Conversion):
    """From floats to blocks."""


def quantise(task: Quantise, kernel: GroupPrinter) -> None:
    kernel.side = _SIDE
    blocks, pairs = task.dst.size, TYPES[task.dst.type].size // 2
    staged = kernel.shared("pairs", kernel.items * pairs)
    (group,) = kernel.place(ceil_div(blocks, kernel.items))
    for k, pair in enumerate(_byte_pairs(task, minimum(group * kernel.items + ITEM, arg(blocks - 1)))):
        kernel.write(staged, ITEM * pairs + k, [kernel.exactly(from_bits(pair | _CARRIER))])
    kernel.barrier()
    words, each = as_words(task.dst), kernel.items * pairs // 2
    for first in range(0, each, kernel.items):
        number = ITEM + first
        place = group * each + number
        with kernel.when((number < each) & (place < arg(words.size))):
            low, high = map(to_bits, kernel.read_many(staged, number * 2, 2)[0])
            kernel.stores([store_at(words, place, low & 0xFFFF | high << 16)])


def _byte_pairs(task: Quantise, number: Expr) -> list[Expr]:
    """A block as integers of 16 bits, from its encoder's stores in every column."""
    block = Block(task.dst, lift(0))
    stores = ENCODERS[block.type](block, lambda position: task.src.load([number * SPAN + position]))
    parts: defaultdict[int, list[Expr]] = defaultdict(list)
    for store in restated(stores, {}, _unrolled):
        field = TYPES[store.detail.operand.type]
        for made in _in_each_column(store) if COLUMN in store.free else [store]:
            (address,) = restated(made.args[:1], {}, Words(is_aligned=True).folded)
            pair, byte = divmod(address.detail * field.size, 2)
            bits = Expr("to_f16", "int", made.args[1]) if field.name == "f16" else made.args[1]
            parts[pair].append((bits & 256**field.size - 1) << 8 * byte)
    return from_words([reduce(operator.or_, parts[pair]) for pair in sorted(parts)], task.src.is_aligned)


def _unrolled(expr: Expr) -> Expr:
    """An `over_row` or a loop over the block, for an item that has all the columns."""
    if expr.op == "folded":
        (count, initial, step), (counter, (carried,)) = expr.args[0].args, expr.args[0].detail
        return fold(count.detail, initial, lambda total, k: restated([step], {counter: k, carried: total})[0])
    if expr.op != "over_row":
        return expr
    combined, (value, *when) = operator.add if expr.detail == "sum" else maximum, expr.args
    if when:  # a loop, which a GPU can skip
        count = where(when[0], LANES, 0)
        return fold(count, 0, lambda total, k: combined(total, restated([value], {COLUMN: k})[0]))
    return reduce(combined, _in_each_column(value))


def _in_each_column(expr: Expr) -> list[Expr]:
    return [restated([expr], {COLUMN: lift(column)})[0] for column in range(LANES)]
