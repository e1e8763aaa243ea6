"""A tile of sums of products, for mmq and attention.

Each operand has 32 terms of each of its lines staged in shared memory, as eight quads. Item (x, y) has the
sums of the lines x, x + side, ... of `a` with the lines y, y + side, ... of `b`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..expr import Expr, apply, fma, lift, to_bits, where
from .printer import ITEM, Cell, GroupPrinter, Shared

QUADS = 8
DEPTH = 4 * QUADS
Sums = list[list[Cell]]  # by the line of `b`, and then of `a`


class Piece(NamedTuple):
    """Four terms that an item stages."""

    line: Expr
    quad: Expr
    values: Sequence[Expr]


def _place(line: Expr, quad: Expr) -> Expr:
    """Eight neighbouring lines have a quad in different banks."""
    return line * QUADS + apply("xor", quad, line & 7)


class Tiles:
    def __init__(self, kernel: GroupPrinter, across: int, down: int) -> None:
        self._kernel = kernel
        self._across = across
        self._down = down
        side = kernel.side
        self.width = across * side
        self.height = down * side
        self.a = kernel.shared("tile_a", self.width * QUADS, 4)
        self.b = kernel.shared("tile_b", self.height * QUADS, 4)
        # Of four neighbouring items, two and two read the same quad, which halves the work of NVIDIA's banks.
        self.x = kernel.now(ITEM // 2 % side)
        self.y = kernel.now(ITEM // (2 * side) * 2 + ITEM % 2)
        self.xs = [self.x + side * k for k in range(across)]
        self.ys = [self.y + side * k for k in range(down)]

    def sums(self) -> Sums:
        return [[self._kernel.cell() for _ in self.xs] for _ in self.ys]

    def pieces(
        self, lines: int, quad_at: Callable[[Expr, Expr], Sequence[Expr]], is_transposed: bool = False
    ) -> list[Piece]:
        """This item's share of an operand. Neighbouring items take neighbours in memory."""
        pieces = []
        for first in range(0, lines * QUADS, self._kernel.items):
            number = ITEM + first
            if is_transposed:
                line, quad = number % lines, number // lines
            else:
                line, quad = number // QUADS, number % QUADS
            pieces.append(Piece(line, quad, quad_at(line, quad)))
        return pieces

    def start_loads(self, pieces: Sequence[Piece]) -> None:
        self._kernel.start_loads([value for piece in pieces for value in piece.values])

    def stage(self, operand: Shared, pieces: Sequence[Piece]) -> None:
        lines = self.width if operand is self.a else self.height
        for line, quad, values in pieces:
            with self._kernel.when((line < lines) & (quad < QUADS)):
                self._kernel.write(operand, _place(line, quad), values)

    def multiply(self, sums: Sums, quads: Expr | int = QUADS, zero_hides: bool = False) -> None:
        """Between two barriers. If `zero_hides`, a 0 of `b` adds nothing, even with NaN."""
        kernel = self._kernel
        kernel.barrier()
        with kernel.repeat(QUADS, lift(quads)) as quad:

            def read(operand: Shared, first: Expr, count: int) -> list[list[Expr]]:
                if kernel.side % 8:
                    places = [_place(first + kernel.side * k, quad) for k in range(count)]
                else:
                    places = [_place(first, quad) + QUADS * kernel.side * k for k in range(count)]
                return [kernel.read(operand, place) for place in places]

            of_a = read(self.a, self.x, self._across)
            of_b = read(self.b, self.y, self._down)
            for cells, factors in zip(sums, of_b, strict=True):
                totals = [kernel.get(cell) for cell in cells]
                for k, factor in enumerate(factors):
                    for i, terms in enumerate(of_a):
                        added = fma(terms[k], factor, totals[i])
                        is_zero = to_bits(factor).equals(0)
                        totals[i] = kernel.now(where(is_zero, totals[i], added) if zero_hides else added)
                for cell, total in zip(cells, totals, strict=True):
                    kernel.set(cell, total)
        kernel.barrier()

    def along_lines(self, values: Sequence[Expr], combined: Callable[[Expr, Expr], Expr]) -> list[Expr]:
        """Up to four values, one for each line of `b`, each combined over the items that share the line."""
        kernel = self._kernel
        first = self.y * kernel.side
        kernel.write(self.a, first + self.x, [*values, *values, *values, *values][:4])
        kernel.barrier()
        results, *others = (kernel.read(self.a, first + x)[: len(values)] for x in range(kernel.side))
        for other in others:
            results = [kernel.now(combined(*pair)) for pair in zip(results, other, strict=True)]
        kernel.barrier()
        return results
