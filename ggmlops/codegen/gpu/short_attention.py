"""Attention of few rows to few keys, as when decoding starts. It is bound by latency, so it is one launch.

A row is one query of one head. A group works out all of a row's scores, which fit in shared memory, and then
64 elements of its result, or fewer if the group is small.
"""

import math
from collections.abc import Sequence
from functools import reduce

from ...core.integers import ceil_div
from ..attention import Attention
from ..expr import Expr, arg, fma, lift, maximum, minimum, to_bits, to_float, to_int, where
from ..functions import LARGEST, exp
from .printer import ITEM, GroupPrinter, in_pairs
from .products import repeated
from .scores import bias_of, gain, is_seen, mask_row, score, slope_of
from .words import quad, quads

_MOST_KEYS, _MOST_GROUPS = 1024, 256
_TERMS = 64  # of a key, that an item loads at once
_VALUES = 8  # quads of V, likewise


def is_short(task: Attention) -> bool:
    """A key counts once for each 64 of its elements."""
    size, *rows = task.dst.sizes
    steps = ceil_div(task.q.sizes[0], _TERMS)
    return task.k.sizes[1] * steps <= _MOST_KEYS and ceil_div(size, _TERMS) * math.prod(rows) <= _MOST_GROUPS


class _Row:
    """An item has one key of each turn for the scores. For V, a line of items has a few keys."""

    def __init__(self, task: Attention, kernel: GroupPrinter) -> None:
        self._task, self._kernel = task, kernel
        size, *rows = task.dst.sizes
        piece, *self._row = kernel.place(ceil_div(size, 4 * kernel.side), *rows)
        self._quad = kernel.now(piece * kernel.side + ITEM % kernel.side)
        self._of_k, self._of_v = (repeated(kernel, x, self._row[1:], rows[1:]) for x in (task.k, task.v))
        self._scores, self._seen = (kernel.shared(name, _MOST_KEYS) for name in ("scores", "seen"))
        self._parts = kernel.shared("parts", kernel.items, 4)
        self._each = min(_VALUES, kernel.side)
        self._next_values = kernel.ahead(lambda turn: [*map(self._value, self._keys(turn))])

    def _keys(self, turn: Expr) -> list[Expr]:
        side = self._kernel.side
        return [(turn * self._each + k) * side + ITEM // side for k in range(self._each)]

    def _value(self, key: Expr) -> list[Expr]:
        v = self._task.v
        return quad(v, self._quad, [minimum(key, arg(v.sizes[1] - 1)), *self._of_v])

    def score_keys(self) -> tuple[Expr, Expr]:
        """The highest score, and the number of keys up to the last one that is seen."""
        task, kernel = self._task, self._kernel
        of_mask, slope = mask_row(kernel, task, *self._row), kernel.now(slope_of(task, self._row[1]))
        next_bias = kernel.ahead(lambda turn: [bias_of(task, turn * kernel.items + ITEM, of_mask)])
        peak, reach = kernel.cell(-LARGEST), kernel.cell()
        with kernel.repeat(ceil_div(task.k.sizes[1], kernel.items)) as turn:
            key = kernel.now(turn * kernel.items + ITEM)
            (bias,) = next_bias.take(turn, kernel.now(turn + 1))
            seen = kernel.now(is_seen(task, key, bias))
            own = kernel.exactly(score(task, slope, self._product(key, seen), bias, seen))
            kernel.write(self._scores, key, [own])
            kernel.write(self._seen, key, [where(seen, 1.0, 0.0)])
            kernel.set(peak, maximum(own, kernel.get(peak)))
            kernel.set(reach, where(seen, to_float(key + 1), kernel.get(reach)))
        kernel.write(self._parts, ITEM, [kernel.get(peak), kernel.get(reach)] * 2)
        kernel.barrier()
        lines = kernel.shared("lines", kernel.side, 4)
        with kernel.when(kernel.side > ITEM):
            peaks, reaches, *_ = kernel.read_many(self._parts, ITEM, kernel.side, kernel.side)
            kernel.write(lines, ITEM, [reduce(maximum, peaks), reduce(maximum, reaches)] * 2)
        kernel.barrier()
        peaks, reaches, *_ = kernel.read_many(lines, lift(0), kernel.side)
        return kernel.now(reduce(maximum, peaks)), to_int(kernel.now(reduce(maximum, reaches)))

    def _product(self, key: Expr, seen: Expr) -> Expr:
        task, kernel = self._task, self._kernel
        total, steps = kernel.cell(), ceil_div(task.q.sizes[0], _TERMS)
        with kernel.repeat(steps, where(seen, arg(steps), 0)) as step:
            q = quads(task.q, step, _TERMS // 4, self._row)
            k = quads(task.k, step, _TERMS // 4, [key, *self._of_k])
            kernel.start_loads([*q, *k])
            sums = [lift(0.0)] * 4
            for at, pair in enumerate(zip(q, k, strict=True)):
                sums[at % 4] = kernel.now(fma(*pair, sums[at % 4]))
            kernel.set(total, kernel.get(total) + in_pairs(sums))
        return kernel.get(total)

    def weigh_values(self, peak: Expr, reach: Expr) -> tuple[list[Expr], Expr]:
        """The item's quad of sums, and the total of their weights."""
        task, kernel = self._task, self._kernel
        sums, total = [kernel.cell() for _ in range(4)], kernel.cell()
        in_turn = self._each * kernel.side
        turns = kernel.now((reach + (in_turn - 1)) // in_turn)
        with kernel.repeat(ceil_div(task.k.sizes[1], in_turn), turns) as turn:
            values = self._next_values.take(turn, kernel.now(minimum(turn + 1, turns - 1)))
            for key, four in zip(self._keys(turn), values, strict=True):
                seen = to_bits(kernel.read(self._seen, key)[0]) > 0
                weight = kernel.now(where(seen, exp(kernel.read(self._scores, key)[0] - peak), 0))
                kernel.set(total, kernel.get(total) + weight)
                for cell, value in zip(sums, four, strict=True):
                    kernel.set(cell, fma(weight, where(seen, value, 0), kernel.get(cell)))
        return [*map(kernel.get, sums)], kernel.get(total)

    def finish(self, peak: Expr, sums: Sequence[Expr], total: Expr) -> None:
        task, kernel, side = self._task, self._kernel, self._kernel.side
        totals = kernel.shared("totals", kernel.items)
        kernel.write(self._parts, ITEM, sums)
        kernel.write(totals, ITEM, [total])
        kernel.barrier()
        with kernel.when(side > ITEM):
            factor = gain(task, self._row[1], peak, kernel.now(kernel.total(totals, ITEM, side, side)))
            results = [kernel.now(in_pairs(each)) for each in kernel.read_many(self._parts, ITEM, side, side)]
            places = [self._quad * 4 + k for k in range(4)]
            size = arg(task.dst.sizes[0])
            pairs = zip(places, results, strict=True)
            kernel.finish([task.dst.store([at, *self._row], x * factor, at < size) for at, x in pairs])


def short_attention(task: Attention, kernel: GroupPrinter) -> None:
    row = _Row(task, kernel)
    peak, reach = row.score_keys()
    row.finish(peak, *row.weigh_values(peak, reach))
