"""Attention with a running softmax.

A group takes a band of rows past a block of keys at a time, and skips the blocks that the mask hides. A row
is a query of one of the heads that share K and V. With few rows the blocks are dealt round to several groups,
and a later launch joins their parts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

from ...core.integers import ceil_div, power_of_two
from ...runtime.task import Operand, Task
from ..attention import Attention
from ..expr import COLUMN, INDEX, Expr, apply, arg, fma, maximum, minimum, where
from ..functions import LARGEST, exp
from ..map import Map
from ..strided import Strided
from .printer import ITEM, GroupPrinter
from .products import repeated
from .scores import bias_of, gain, is_seen, mask_row, score, slope_of
from .short_attention import is_short, short_attention
from .tiles import DEPTH, QUADS, Piece, Sums, Tiles
from .words import quad

_FEW_ROWS = 16
_BLOCK = 64  # keys, in the largest group
_MOST_SPLITS, _ENOUGH_GROUPS = 16, 256


@dataclass(frozen=True)
class GroupAttention:
    """`parts` is by element, query, head, image and split. After the elements come the peak and the total."""

    task: Attention
    parts: Strided | None

    @property
    def flops(self) -> int:
        return self.task.flops

    @property
    def operands(self) -> list[Operand]:
        return [*self.task.operands[1:], (self.parts or self.task.dst).operand]


def _sharing(task: Attention) -> int:
    return task.q.sizes[2] // math.lcm(task.k.sizes[2], task.v.sizes[2])


def in_splits(task: Attention, offset: int) -> list[Task]:
    """It may use the scratch from `offset` on."""
    size, queries, heads, images = task.dst.sizes
    groups = ceil_div(queries * _sharing(task), _FEW_ROWS) * heads // _sharing(task) * images
    wanted = min(ceil_div(task.k.sizes[1], _BLOCK), _ENOUGH_GROUPS // groups, _MOST_SPLITS)
    if wanted <= 1 or queries > _FEW_ROWS or is_short(task):
        return [GroupAttention(task, None)]
    splits = power_of_two(wanted, 4)
    parts = Strided.scratch("f32", [size + 2, queries, heads, images, splits], offset)
    sums, peaks, totals = (
        [parts.load([at, *INDEX[1:4], split]) for split in range(splits)]
        for at in (COLUMN, arg(size), arg(size + 1))
    )
    peak = reduce(maximum, peaks)
    factors = [exp(each - peak) for each in peaks]
    result, total = (reduce(Expr.__add__, map(Expr.__mul__, each, factors)) for each in (sums, totals))
    joined = Map(task.dst.sizes, task.dst.store(INDEX, result * gain(task, INDEX[2], peak, total)))
    return [GroupAttention(task, parts), joined]


class _Band:
    """An item has four keys, or four elements of each part of V, for each of its rows."""

    def __init__(self, split: GroupAttention, kernel: GroupPrinter) -> None:
        self.task = task = split.task
        self.kernel = kernel
        self.parts = split.parts
        size, queries, heads, images = task.dst.sizes
        self.sharing = _sharing(task)
        self.rows = queries * self.sharing
        self.is_low = self.rows <= _FEW_ROWS or bool(split.parts)
        self.tiles = tiles = Tiles(kernel, 4, 1 if self.is_low else 2)
        self.splits = split.parts.sizes[4] if split.parts else 1
        widths = 1 if size <= tiles.width else 2
        bands = ceil_div(self.rows, tiles.height)
        counts = self.splits, ceil_div(size, widths * tiles.width), heads // self.sharing, bands, images
        self.split, piece, self.shared_head, band, self.image = kernel.place(*counts)
        self.top = kernel.now(
            (arg(bands - 1) - band) * tiles.height
        )  # the last queries see most, so go first
        self.of_k, self.of_v = (
            repeated(kernel, each, (self.shared_head, self.image), (heads // self.sharing, images))
            for each in (task.k, task.v)
        )
        self.lefts = [kernel.now((piece * widths + k) * tiles.width) for k in range(widths)]
        self.own_rows = [[*map(kernel.now, self.row(y))] for y in tiles.ys]
        self.mask_rows = [mask_row(kernel, task, *row) for row in self.own_rows]
        self.slopes = [kernel.now(slope_of(task, head)) for _, head, _ in self.own_rows]
        self.peaks = [kernel.cell(-LARGEST) for _ in tiles.ys]
        self.totals = [kernel.cell() for _ in tiles.ys]
        self.results = [tiles.sums() for _ in self.lefts]

    def row(self, line: Expr) -> list[Expr]:
        """Its query, head and image. Rows beyond the end repeat the last, and so do keys."""
        number, sharing = minimum(self.top + line, arg(self.rows - 1)), arg(self.sharing)
        return [number // sharing, self.shared_head * sharing + number % sharing, self.image]

    def pass_keys(self) -> None:
        task, kernel, tiles = self.task, self.kernel, self.tiles
        with kernel.repeat(ceil_div(task.k.sizes[1], tiles.width * self.splits)) as turn:
            start = kernel.now((turn * arg(self.splits) + self.split) * tiles.width)
            keys = [start + x for x in tiles.xs]
            biases = [[bias_of(task, key, row) for key in keys] for row in self.mask_rows]
            seen = [[*map(partial(is_seen, task), keys, each)] for each in biases]
            with kernel.when_all(kernel.any(reduce(or_, (each for row in seen for each in row)))):
                values = [self._values(start, left) for left in self.lefts]
                pieces = [piece for part in values for some in part for piece in some] if self.is_low else []
                tiles.start_loads(pieces)
                weights, keeps = self._weights(self._products(start), biases, seen)
                for results, part in zip(self.results, values, strict=True):
                    self._add_values(results, keeps, weights, part)

    def _products(self, start: Expr) -> Sums:
        task, kernel, tiles = self.task, self.kernel, self.tiles
        sums, steps = tiles.sums(), ceil_div(task.q.sizes[0], DEPTH)
        last = arg(task.k.sizes[1] - 1)

        def operands(step: Expr) -> list[list[Piece]]:
            first = step * QUADS
            return [
                tiles.pieces(
                    tiles.width, lambda x, k: quad(task.k, first + k, [minimum(start + x, last), *self.of_k])
                ),
                tiles.pieces(tiles.height, lambda y, k: quad(task.q, first + k, self.row(y))),
            ]

        with kernel.repeat(steps) as step:
            keys, queries = operands(step)
            tiles.start_loads([*keys, *queries])
            tiles.stage(tiles.a, keys)
            tiles.stage(tiles.b, queries)
            tiles.multiply(sums)
        return sums

    def _weights(
        self, products: Sums, biases: Sequence[Sequence[Expr]], seen: Sequence[Sequence[Expr]]
    ) -> tuple[list[list[Expr]], list[Expr]]:
        """And for each row, what is left of its earlier weights under the new peak."""
        task, kernel = self.task, self.kernel
        scores = [
            [
                kernel.exactly(score(task, slope, kernel.get(cell), *rest))
                for cell, *rest in zip(*row, strict=True)
            ]
            for slope, *row in zip(self.slopes, products, biases, seen, strict=True)
        ]
        before = [kernel.get(cell) for cell in self.peaks]
        highest = [reduce(maximum, row, peak) for row, peak in zip(scores, before, strict=True)]
        weights, keeps = [], []
        for k, peak in enumerate(self.tiles.along_lines(highest, maximum)):
            keeps.append(kernel.now(exp(before[k] - peak)))
            weights.append(
                [where(*pair, 0) for pair in zip(seen[k], (exp(x - peak) for x in scores[k]), strict=True)]
            )
            kernel.set(self.peaks[k], peak)
            kernel.set(
                self.totals[k], fma(kernel.get(self.totals[k]), keeps[k], reduce(Expr.__add__, weights[k]))
            )
        return weights, keeps

    def _values(self, start: Expr, left: Expr) -> list[list[Piece]]:
        """For each staging. An item loads a quad of each of the four keys that one item has weights for."""
        v, side = self.task.v, self.kernel.side
        count = arg(v.sizes[1])
        number, item = (ITEM % side, ITEM // side)[:: -1 if v.strides[0] > 1 else 1]
        keys = [start + item + side * k for k in range(4)]
        quads = [
            [
                where(key < count, x, 0)
                for x in quad(v, left // 4 + number, [minimum(key, count - 1), *self.of_v])
            ]
            for key in keys
        ]
        return [
            [
                Piece(number * 4 + k, apply("xor", item, first), values)
                for k, values in enumerate(zip(*quads, strict=True))
            ]
            for first in range(0, side, QUADS)
        ]

    def _add_values(
        self,
        results: Sums,
        keeps: Sequence[Expr],
        weights: Sequence[Sequence[Expr]],
        values: Sequence[list[Piece]],
    ) -> None:
        kernel, tiles = self.kernel, self.tiles
        sums = tiles.sums()
        for number, pieces in enumerate(values):
            tiles.start_loads(pieces)
            tiles.stage(tiles.a, pieces)
            with kernel.when((tiles.x // QUADS).equals(number)):
                tiles.stage(
                    tiles.b,
                    [Piece(y, tiles.x % QUADS, own) for y, own in zip(tiles.ys, weights, strict=True)],
                )
            tiles.multiply(sums, min(kernel.side, QUADS), zero_hides=bool(self.task.mask))
        for cells, added, keep in zip(results, sums, keeps, strict=True):
            for cell, other in zip(cells, added, strict=True):
                kernel.set(cell, fma(kernel.get(cell), keep, kernel.get(other)))

    def finish(self) -> None:
        task, kernel, tiles = self.task, self.kernel, self.tiles
        size = arg(task.dst.sizes[0])
        totals = tiles.along_lines([kernel.get(cell) for cell in self.totals], Expr.__add__)
        for k, (y, row, total) in enumerate(zip(tiles.ys, self.own_rows, totals, strict=True)):
            peak = kernel.get(self.peaks[k])
            places = [left + x for left in self.lefts for x in tiles.xs]
            sums = zip(places, [kernel.get(cell) for part in self.results for cell in part[k]], strict=True)
            if parts := self.parts:
                stores = [parts.store([at, *row, self.split], value, at < size) for at, value in sums]
                for at, value in ((size, peak), (size + 1, total)):
                    stores.append(parts.store([at, *row, self.split], value, places[0].equals(0)))
            else:
                factor = gain(task, row[1], peak, total)
                stores = [task.dst.store([at, *row], value * factor, at < size) for at, value in sums]
            with kernel.when(self.top + y < arg(self.rows)):
                kernel.finish(stores)


def attention(task: GroupAttention, kernel: GroupPrinter) -> None:
    if is_short(task.task):
        short_attention(task.task, kernel)
        return
    band = _Band(task, kernel)
    band.pass_keys()
    band.finish()
