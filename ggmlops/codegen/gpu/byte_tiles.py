"""A tile's operands as bytes in shared memory, two spans in a step, and their products.

They lie by copy, span, quad and line. With two copies, an item stages the next step while others multiply.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from ..expr import Expr, fma, from_bits, to_bits, to_float
from ..strided import Strided
from .pack import QUADS_OF_A_SPAN
from .printer import ITEM, GroupPrinter, Shared, in_pairs
from .spans import Half, any_element, dot_of_bytes, under_one_scale
from .tiles import QUADS, Sums, Tiles

SPANS = 2
_OF_A_ROW = 4  # quads for a span: each half's bytes, and then its scale and offset


def _copies(kernel: GroupPrinter) -> int:
    return 2 if kernel.shared_memory > 2**15 else 1


def staged_quads(kernel: GroupPrinter, width: int, height: int) -> tuple[int, int]:
    """Of the rows and of the columns. With one row more, neighbours write to different banks."""
    spans = _copies(kernel) * SPANS
    return spans * _OF_A_ROW * (width + 1), max(spans * QUADS_OF_A_SPAN, QUADS) * height


def _crossed(quad: Sequence[Expr]) -> list[Expr]:
    """A row's words change places, or each would share one of NVIDIA's register banks with its factor."""
    return [quad[k ^ 1] for k in range(4)]


class ByteTiles:
    """It uses the arrays of `tiles`, which the same group may need later for f32."""

    def __init__(self, kernel: GroupPrinter, tiles: Tiles, a: Strided) -> None:
        assert kernel.items == 2 * SPANS * tiles.width >= SPANS * tiles.height
        self._kernel, self._tiles, self._a = kernel, tiles, a
        self._pitch = tiles.width + 1
        for array, count in zip(
            (tiles.a, tiles.b), staged_quads(kernel, tiles.width, tiles.height), strict=True
        ):
            kernel.shared(array.name, count, array.width)

    def stage(self, step: Expr, half: Half, words: Sequence[Expr]) -> Expr:
        """An item has half a span of a row, and a span of a column. Returns where the first span lies."""
        kernel, tiles = self._kernel, self._tiles
        first = kernel.now((step & _copies(kernel) - 1) * SPANS)
        if _copies(kernel) == 1:
            kernel.barrier()
        levels, scale, offset = half
        of_row = [_crossed([*map(from_bits, levels)]), [scale, scale if offset is None else offset] * 2]
        for k, values in enumerate(of_row):
            quad = first * _OF_A_ROW + ITEM % (2 * SPANS) * 2 + k
            kernel.write(tiles.a, quad * self._pitch + ITEM // (2 * SPANS), values)
        *codes, unit, low, high, _ = map(from_bits, words)
        quad, count = (first + ITEM // tiles.height % SPANS) * QUADS_OF_A_SPAN, SPANS * tiles.height
        with kernel.when(count > ITEM) if count < kernel.items else nullcontext():
            for k, values in enumerate([codes[:4], codes[4:], [unit, low + high, low, high]]):
                kernel.write(tiles.b, (quad + k) * tiles.height + ITEM % tiles.height, values)
        kernel.barrier()
        return first

    def multiply(self, first: Expr, span: int, sums: Sums) -> None:
        kernel, tiles = self._kernel, self._tiles
        runs, has_offset = under_one_scale(self._a), any_element(self._a).offset is not None

        def quads(array: Shared, line: Expr, pitch: int, count: int) -> list[list[Expr]]:
            start = line + first * (count * pitch)
            return [kernel.read(array, start + (span * count + k) * pitch) for k in range(count)]

        rows = [quads(tiles.a, x, self._pitch, _OF_A_ROW) for x in tiles.xs]
        for y, cells in zip(tiles.ys, sums, strict=True):
            *codes, (unit, whole, *by_half) = quads(tiles.b, y, tiles.height, QUADS_OF_A_SPAN)
            for row, cell in zip(rows, cells, strict=True):
                total, scaled, levels = kernel.get(cell), [], [*map(_crossed, row[::2])]
                for run in runs:
                    pairs = [[to_bits(x) for half in run for x in each[half]] for each in (levels, codes)]
                    scale, offset, *_ = row[2 * run[0] + 1]
                    scaled.append(to_float(dot_of_bytes(*pairs)) * scale)
                    if has_offset:
                        total = fma(offset, whole if len(run) > 1 else by_half[run[0]], total)
                kernel.set(cell, fma(in_pairs(scaled), unit, total))
