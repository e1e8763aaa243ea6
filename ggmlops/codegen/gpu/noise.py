"""The error that rounding its columns is expected to add to a tile of sums.

A span's errors meet the squares of that span's weights. Errors that lean one way also meet a row's mean.
"""

from functools import reduce

from ...core.integers import ceil_div
from ..blocks import LANES, SPAN
from ..expr import Expr, fma, lift, real, to_float, where
from ..functions import LARGEST
from .printer import ITEM, Cell, GroupPrinter, Shared, in_pairs
from .spans import Half, dot_of_bytes, sum_of_bytes
from .tiles import Sums, Tiles

_ALLOWED = 2e-4  # expected NMSE; MUL_MAT's limit is 5e-4
_FAINT = 1e-30  # below this, squares that vanished may have counted


class Noise:
    """Of one pass. In each step of so many `spans`, an item has half a span of a row, and one of a column."""

    def __init__(self, kernel: GroupPrinter, tiles: Tiles, spans: int) -> None:
        self._kernel, self._tiles, self._spans = kernel, tiles, spans
        self._of_weights, self._of_errors = (kernel.shared(x, kernel.items) for x in ("weights", "errors"))
        self._expected = [kernel.cell() for _ in tiles.ys]  # of the item's own sums, by column
        self._totals = [kernel.cell() for _ in range(3)]  # its weights, and its errors and their squares

    def stage(self, half: Half, error_squares: Expr, error_sum: Expr) -> None:
        """Before the step's first barrier. The squares that an item reads lie side by side."""
        kernel, tiles, side = self._kernel, self._tiles, self._kernel.side
        weight_squares, weight_sum = _squares_and_sum(half)
        in_row = 2 * self._spans
        for array, part, line, count, squares in (
            (self._of_weights, ITEM % in_row, ITEM // in_row, len(tiles.xs), weight_squares),
            (self._of_errors, ITEM // tiles.height, ITEM % tiles.height, len(tiles.ys), error_squares),
        ):
            kernel.write(array, (part * side + line % side) * count + line // side, [squares])
        for cell, added in zip(self._totals, (weight_sum, error_sum, error_squares), strict=True):
            kernel.set(cell, kernel.get(cell) + added)

    def add(self, span: int) -> None:
        kernel, tiles, across = self._kernel, self._tiles, len(self._tiles.xs)
        starts = [(tiles.x + (2 * span + half) * kernel.side) * across for half in range(2)]
        squares = in_pairs([kernel.total(self._of_weights, first, across) for first in starts])
        first = (tiles.y + span * kernel.side) * len(tiles.ys)
        for k, cell in enumerate(self._expected):
            kernel.set(cell, fma(squares, kernel.read(self._of_errors, first + k)[0], kernel.get(cell)))

    def drowns(self, sums: Sums, length: int) -> Expr:
        """Whether it is too much for any column of the tile. It overwrites the staged operands."""
        kernel, tiles, side = self._kernel, self._tiles, self._kernel.side
        quads = ceil_div(len(sums), 4)
        rooms = [*map(self._room, sums, self._expected)] * 4
        for k in range(quads):
            kernel.write(tiles.b, (tiles.y * quads + k) * side + tiles.x, rooms[4 * k : 4 * k + 4])
        kernel.write(tiles.a, ITEM, [*map(kernel.get, self._totals), lift(0.0)])
        kernel.barrier()

        column, in_row, across = ITEM % tiles.height, 2 * self._spans, len(tiles.xs)
        _, drift, squares, _ = self._sums(tiles.a, column, self._spans, tiles.height)
        four = self._sums(tiles.b, (column % side * quads + column // side // 4) * side, side)
        room = reduce(
            lambda rest, k: where((column // side % 4).equals(k), four[k], rest), (1, 2, 3), four[0]
        )
        rows = [self._sums(tiles.a, (ITEM % side * across + k) * in_row, in_row)[0] for k in range(across)]
        means = [row * real(1 / length) for row in rows]
        kernel.write(self._of_weights, ITEM, [in_pairs([mean * mean for mean in means])])
        kernel.barrier()
        room -= kernel.total(self._of_weights, lift(0), side) * drift * drift
        is_sure = (room < LARGEST) & ((room > _FAINT) | squares.equals(0))
        return kernel.any(kernel.exactly(where(is_sure, 0, 1)) > 0)

    def _room(self, sums: list[Cell], expected: Cell) -> Expr:
        squares = in_pairs([each * each for each in map(self._kernel.get, sums)])
        return _ALLOWED * squares - self._kernel.get(expected) * (1 / SPAN)

    def _sums(self, array: Shared, first: Expr, count: int, step: int = 1) -> list[Expr]:
        quads = [self._kernel.read(array, first + k * step) for k in range(count)]
        return [self._kernel.now(in_pairs(each)) for each in zip(*quads, strict=True)]


def _squares_and_sum(half: Half) -> tuple[Expr, Expr]:
    levels, scale, offset = half
    squares = to_float(dot_of_bytes(levels, levels)) * scale * scale
    total = to_float(sum_of_bytes(levels)) * scale
    if offset is None:
        return squares, total
    return squares + (2 * total + LANES * offset) * offset, total + LANES * offset
