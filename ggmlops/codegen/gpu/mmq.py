"""A product with many columns, in tiles. It reads weights of any type where they lie."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise

from ...core.integers import ceil_div
from ..expr import RUN, Expr, Value, arg, lift, minimum, where
from ..matmul import PRODUCT, MatMul
from ..strided import Strided
from .integer_dots import bytes_of_a_tile, try_in_bytes
from .mmvq import mmvq
from .printer import ITEM, Cell, GroupPrinter
from .products import LONG_SUM, GroupProduct, Matrix, finish, is_thin, loads_of_epilogue, matrix_of
from .spans import in_blocks
from .tiles import DEPTH, QUADS, Piece, Sums, Tiles
from .tiny_products import is_tiny, tiny_products
from .words import quad

# An item's sums across and down, and the groups that they need.
_TILES = ((8, 8, 256), (8, 4, 128), (4, 4, 0))
_BYTE_TILES = ((4, 8, 96), (4, 4, 0), (4, 2, 0))
_EARLY_LOADS = 32  # of an epilogue, for all of an item's sums


def _packed(task: MatMul) -> Strided | None:
    return task.packed if isinstance(task, GroupProduct) else None


def _tile(task: MatMul, kernel: GroupPrinter) -> tuple[int, int]:
    """The largest that fits, and leaves enough groups for a large GPU."""
    m, n, heads, images = task.dst.sizes
    for across, down, enough in _BYTE_TILES if _packed(task) else _TILES:
        width, height = across * kernel.side, down * kernel.side
        is_filled = 2 * m > width and 2 * n > height
        groups = ceil_div(m, width) * ceil_div(n, height) * heads * images
        nbytes = bytes_of_a_tile(kernel, width, height) if _packed(task) else 4 * DEPTH * (width + height)
        fits = nbytes <= kernel.shared_memory and (task.a.sizes[0] <= LONG_SUM or across * down <= 16)
        if is_filled and fits and groups >= enough:
            break
    return across, down


def mmq(task: MatMul, kernel: GroupPrinter) -> None:
    """A group has one tile of the result. The next terms are on their way while it multiplies the last."""
    m, n, *batch = task.dst.sizes
    tiles = Tiles(kernel, *_tile(task, kernel))
    down, across, *at = kernel.place(ceil_div(n, tiles.height), ceil_div(m, tiles.width), *batch)
    matrix = matrix_of(task, at, kernel)
    top = kernel.now(across * tiles.width)
    left = kernel.now(matrix.start + down * tiles.height)
    sums = tiles.sums()
    earlier = tiles.sums() if task.a.sizes[0] > LONG_SUM else None

    is_left = left < matrix.stop
    if packed := _packed(task):
        is_left = try_in_bytes(kernel, tiles, matrix, packed, (top, left), earlier or sums)

    steps = ceil_div(task.a.sizes[0], DEPTH)
    with kernel.repeat(steps + 1, where(is_left, arg(steps + 1), 0)) as turn:
        step = minimum(turn, arg(steps - 1))
        of_a = _weights(matrix, tiles, top, step, kernel.items)
        of_b = tiles.pieces(
            tiles.height,
            lambda line, k: quad(task.b, step * QUADS + k, matrix.column(left + line)),
            task.b.strides[0] > 1,
        )
        tiles.start_loads([*of_a, *of_b])
        tiles.multiply(sums, where(turn > 0, QUADS, 0))
        tiles.stage(tiles.a, of_a)
        tiles.stage(tiles.b, of_b)
        if earlier:
            with kernel.when((turn & RUN // DEPTH - 1).equals(0) | turn.equals(arg(steps))):
                _set_aside(kernel, sums, earlier)

    _finish_tile(task, kernel, matrix, (top + tiles.x, left + tiles.y), earlier or sums)


def _finish_tile(
    task: MatMul, kernel: GroupPrinter, matrix: Matrix, first: tuple[Expr, Expr], sums: Sums
) -> None:
    """Only the first line's epilogues are printed: each turn moves the next line's sums and loads into it."""

    def place(i: Value, j: Value) -> tuple[Expr, Expr]:
        return first[0] + i * kernel.side, first[1] + j * kernel.side

    down, across = len(sums), len(sums[0])
    moving = {PRODUCT: sums}
    loads = [[loads_of_epilogue(task, matrix, *place(i, j)) for i in range(across)] for j in range(down)]
    for load in loads[0][0] if len(loads[0][0]) * down * across <= _EARLY_LOADS else ():
        moving[load] = [[kernel.cell(kernel.exactly(each[load])) for each in line] for line in loads]
    rows = task.dst.sizes[0]
    with kernel.repeat(down) as j:
        with kernel.when(place(0, j)[1] < matrix.stop):
            for i in range(across):
                known = {each: kernel.get(lines[0][i]) for each, lines in moving.items()}
                row, column = place(i, j)
                # Without a test between them, the epilogues of a line overlap.
                with kernel.when(row < arg(rows)) if rows % (across * kernel.side) else nullcontext():
                    finish(task, kernel, matrix, row, column, known)
        for lines in moving.values():
            for cells in zip(*lines, strict=True):
                _move_up(kernel, cells)


def _weights(matrix: Matrix, tiles: Tiles, top: Expr, step: Expr, items: int) -> list[Piece]:
    """An item decodes half a span, whose elements share their scale."""
    a = matrix.a
    if a.block == 1:
        return tiles.pieces(
            tiles.width, lambda line, k: quad(a, step * QUADS + k, matrix.row(top + line)), a.strides[0] > 1
        )
    pieces = []
    for first in range(0, 2 * tiles.width, items):
        line, half = (ITEM + first) // 2, ITEM & 1
        values = in_blocks(a, step, [half], matrix.row(top + line))
        pieces += [Piece(line, half * 4 + k, values[4 * k : 4 * k + 4]) for k in range(4)]
    return pieces


def _set_aside(kernel: GroupPrinter, sums: Sums, earlier: Sums) -> None:
    for cells, others in zip(sums, earlier, strict=True):
        for cell, other in zip(cells, others, strict=True):
            kernel.set(other, kernel.get(other) + kernel.get(cell))
            kernel.set(cell, lift(0.0))


def _move_up(kernel: GroupPrinter, cells: Sequence[Cell]) -> None:
    for cell, following in pairwise(cells):
        kernel.set(cell, kernel.get(following))


def product(task: MatMul, kernel: GroupPrinter) -> None:
    (tiny_products if is_tiny(task) else mmvq if is_thin(task) else mmq)(task, kernel)
