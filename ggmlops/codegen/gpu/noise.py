"""The error that rounding its columns is expected to add to a tile of sums.

A span's errors meet the squares of that span's weights. Errors that lean one way also meet a row's mean.
"""

from functools import reduce

from ...core.integers import ceil_div
from ..blocks import LANES, SPAN
from ..expr import Expr, arg, lift, real, to_float, where
from ..functions import LARGEST
from .byte_tiles import SPANS
from .printer import ITEM, Cell, GroupPrinter, Shared, in_pairs
from .spans import Half, dot_of_bytes, sum_of_bytes
from .tiles import Sums, Tiles

_ALLOWED = 2e-4  # expected NMSE; MUL_MAT's limit is 5e-4
_FAINT = 1e-30  # below this, squares that vanished may have counted


def floats_of_noise(kernel: GroupPrinter) -> int:
    """In shared memory, with the group's vote."""
    return 2 * (kernel.items + kernel.side) + 1


class Noise:
    """Of one pass. In each step of SPANS, an item has half a span of a row, and one of a column.

    A step may have only one barrier, so odd and even steps have places of their own.
    """

    def __init__(self, kernel: GroupPrinter, tiles: Tiles) -> None:
        self._kernel, self._tiles = kernel, tiles
        self._of_items = kernel.shared("of_items", 2 * kernel.items)
        self._of_lines = kernel.shared("of_lines", 2 * kernel.side)
        self._weights, self._drift, self._squares, self._expected = (kernel.cell() for _ in range(4))
        self._waiting = kernel.cell()  # the squares of errors that have not met their weights' yet

    def stage(self, step: Expr, half: Half, error_squares: Expr, error_sum: Expr) -> None:
        """Before the step's barrier."""
        weight_squares, weight_sum = _squares_and_sum(half)
        self._kernel.write(self._of_items, ITEM + (step & 1) * self._kernel.items, [weight_squares])
        self._add(self._weights, weight_sum)
        self._add(self._drift, error_sum)
        self._add(self._squares, error_squares)

    def gather(self, step: Expr, error_squares: Expr) -> None:
        """After the barrier, a line of items adds up the weights' squares, span by span."""
        kernel, side, in_row = self._kernel, self._kernel.side, 2 * SPANS
        self._add_errors(step - 1)
        kernel.set(self._waiting, error_squares)
        with kernel.when(side > ITEM):
            place = ITEM % in_row * (side // in_row) + ITEM // in_row
            total = kernel.total(self._of_items, ITEM + (step & 1) * kernel.items, side, side)
            kernel.write(self._of_lines, place + (step & 1) * side, [total])

    def _add_errors(self, step: Expr) -> None:
        """A barrier after the step's `gather`."""
        kernel, count = self._kernel, self._kernel.side // SPANS
        first = ITEM // self._tiles.height % SPANS * count + (step & 1) * kernel.side
        expected = kernel.get(self._waiting) * kernel.total(self._of_lines, first, count)
        self._add(self._expected, where(step < 0, 0, expected))

    def _add(self, cell: Cell, value: Expr) -> None:
        self._kernel.set(cell, self._kernel.get(cell) + value)

    def drowns(self, sums: Sums, steps: int) -> Expr:
        """Whether it is too much for any column of the tile. It overwrites the staged operands."""
        kernel, tiles, side = self._kernel, self._tiles, self._kernel.side
        kernel.barrier()
        self._add_errors(arg(steps - 1))
        quads = ceil_div(len(sums), 4)
        sizes = [in_pairs([x * x for x in map(kernel.get, cells)]) for cells in sums] * 4
        for k in range(quads):
            kernel.write(tiles.b, (tiles.y * quads + k) * side + tiles.x, sizes[4 * k : 4 * k + 4])
        totals = self._weights, self._drift, self._squares, self._expected
        kernel.write(tiles.a, ITEM, [*map(kernel.get, totals)])
        kernel.barrier()

        column, in_row, across = ITEM % tiles.height, 2 * SPANS, len(tiles.xs)
        _, drift, squares, expected = self._sums(tiles.a, column, SPANS, tiles.height)
        four = self._sums(tiles.b, (column % side * quads + column // side // 4) * side, side)
        size = reduce(
            lambda rest, k: where((column // side % 4).equals(k), four[k], rest), (1, 2, 3), four[0]
        )
        rows = [self._sums(tiles.a, (ITEM % side * across + k) * in_row, in_row)[0] for k in range(across)]
        means = [row * real(1 / (steps * SPANS * SPAN)) for row in rows]
        kernel.write(self._of_items, ITEM, [in_pairs([mean * mean for mean in means])])
        kernel.barrier()
        leaning = kernel.total(self._of_items, lift(0), side) * drift * drift
        room = _ALLOWED * size - expected * (1 / SPAN) - leaning
        is_sure = (room < LARGEST) & ((room > _FAINT) | squares.equals(0))
        return kernel.any(kernel.exactly(where(is_sure, 0, 1)) > 0)

    def _sums(self, array: Shared, first: Expr, count: int, step: int = 1) -> list[Expr]:
        kernel = self._kernel
        return [kernel.now(in_pairs(each)) for each in kernel.read_many(array, first, count, step)]


def _squares_and_sum(half: Half) -> tuple[Expr, Expr]:
    levels, scale, offset = half
    squares = to_float(dot_of_bytes(levels, levels)) * scale * scale
    total = to_float(sum_of_bytes(levels)) * scale
    if offset is None:
        return squares, total
    return squares + (2 * total + LANES * offset) * offset, total + LANES * offset
