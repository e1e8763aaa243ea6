"""mmvq for a few columns, and mmq for many. Both read weights of any type where they lie, and sum in f32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from ...core.integers import ceil_div, power_of_two
from ...runtime.task import Operand
from ..blocks import SPAN
from ..expr import INDEX, RUN, Expr, Value, arg, fma, lift, minimum, where
from ..map import Map
from ..matmul import PRODUCT, SECOND_PRODUCT, MatMul
from ..strided import Strided
from .printer import ITEM, Cell, GroupPrinter, Shared
from .tiles import DEPTH, QUADS, Piece, Sums, Tiles
from .words import in_blocks, quad

_FEW_COLUMNS = 12
_MOST_SUMS = 8  # of an item in mmvq
_TOGETHER = 2  # of them at once
_ENOUGH_GROUPS = 512
_TEAM = 32
_FEW_ROWS = 2**15
_LONG_SUM = 16 * RUN  # a longer one goes in runs, which takes twice the registers
_TILES = ((8, 8, 256), (8, 4, 128), (4, 4, 0))  # an item's sums across and down, and the groups that it needs


@dataclass(frozen=True)
class GroupProduct(MatMul):
    """One that is left to these kernels, on a backend that has others too."""

    column: Map | None = None  # set by fusion: the formula of the one column, which is then not in memory

    __hash__ = MatMul.__hash__

    @property
    def row(self) -> Strided | None:
        """Each group would work it out, so they must be few."""
        is_short = self.dst.sizes[1:] == (1, 1, 1) and self.dst.sizes[0] <= _FEW_ROWS and is_thin(self)
        return self.b if is_short and self.a.block > 1 and not self.column else None

    def row_by(self, formula: Map) -> "GroupProduct":
        return replace(self, column=formula)

    @property
    def operands(self) -> list[Operand]:
        sources = self.column.operands if self.column else [self.b.operand]
        return [*self.epilogue_or_store.operands, self.a.operand, *sources, *filter(None, [self.second_a])]


def is_thin(task: MatMul) -> bool:
    return task.dst.sizes[1] <= _FEW_COLUMNS and task.a.strides[0] == 1


def can_pair(task: MatMul) -> bool:
    return task.dst.sizes[1] == 1 and is_thin(task) and not task.routes


def product(task: MatMul, kernel: GroupPrinter) -> None:
    (_mmvq if is_thin(task) else _mmq)(task, kernel)


class _Matrix(NamedTuple):
    """What one matrix of the result takes: a matrix of `a`, and a range of the rows of `b`."""

    a: Strided
    of_a: Sequence[Expr]
    batch: Sequence[Expr]
    start: Expr
    stop: Expr

    def row(self, number: Expr) -> list[Expr]:
        """Rows beyond the end repeat the last, and so do columns."""
        return [minimum(number, arg(self.a.sizes[1] - 1)), *self.of_a]

    def column(self, number: Expr) -> list[Expr]:
        return [minimum(number, self.stop - 1), *self.batch]


def _matrix(task: MatMul, batch: Sequence[Expr], kernel: GroupPrinter) -> _Matrix:
    if not (routes := task.routes):
        shares = (n // own for n, own in zip(task.b.sizes[2:], task.a.sizes[2:], strict=True))
        of_a = [
            kernel.now(at // arg(share) if share > 1 else at) for at, share in zip(batch, shares, strict=True)
        ]
        return _Matrix(task.a, of_a, batch, lift(0), arg(task.dst.sizes[1]))
    heads, images = task.dst.sizes[2:]
    table = routes.table.with_axes([(3, 1), (heads, 3), (images, 3 * heads)])
    number, start, stop = (kernel.now(table.load([field, *batch])) for field in range(3))
    chosen = number - arg(routes.first)
    exists = (chosen >= 0) & (chosen < arg(routes.matrices))
    a = task.a.with_axes([*task.a.axes[:2], (routes.matrices, routes.step)])
    return _Matrix(a, [where(exists, chosen, 0)], batch, start, where(exists, stop, start))


def _finish(
    task: MatMul, kernel: GroupPrinter, matrix: _Matrix, row: Expr, column: Expr, *sums: Expr
) -> None:
    given = zip((*INDEX[:4], PRODUCT, SECOND_PRODUCT), (row, column, *matrix.batch, *sums), strict=False)
    with kernel.when((row < arg(task.dst.sizes[0])) & (column < matrix.stop)):
        kernel.finish(task.epilogue_or_store.stores, dict(given))


def _mmvq(task: MatMul, kernel: GroupPrinter) -> None:
    """A team of items takes a few rows. In each turn an item has one span of blocks, or one quad of floats.

    Its sums gather in shared memory, with a line of the group's items for each row, matrix and column.
    """
    m, n, *batch = task.dst.sizes
    has_spans = task.a.block > 1
    parts = ceil_div(task.a.sizes[0], SPAN if has_spans else 4)
    columns = min(power_of_two(n), 4)
    team = min(_TEAM if parts > 32 and columns <= 2 else 16, kernel.items)
    if not has_spans and task.a.sizes[0] > _LONG_SUM:  # or each item's own sum would grow too long
        team = kernel.items
    teams = kernel.items // team
    operands = [task.a.operand, *filter(None, [task.second_a])]
    each = len(operands) * columns  # sums for a row
    rows = min(power_of_two(m * math.prod(batch) // (teams * _ENOUGH_GROUPS) // 2 + 1), _MOST_SUMS // each)
    rows = rows if kernel.shared_memory > 2**14 else max(rows // 2, 1)
    together = max(min(_TOGETHER // each, rows), 1)
    piece, band, *at = kernel.place(ceil_div(n, columns), ceil_div(m, teams * rows), *batch)
    matrix = _matrix(task, at, kernel)
    left = kernel.now(matrix.start + piece * columns)
    member = kernel.now(ITEM % team)
    top = kernel.now(band * (teams * rows))
    partial = kernel.shared(rows * each * kernel.items)
    staged = kernel.shared(columns * team * (QUADS + 1), 4) if has_spans else None

    turns = ceil_div(parts, team)
    steps = rows // together

    def weights(number: Expr) -> list[Expr]:
        """For a step of a turn."""
        part = minimum(number // steps * team + member, arg(parts - 1))
        places = [
            matrix.row(top + (number % steps * together + k) * teams + ITEM // team) for k in range(together)
        ]
        lines = [(replace(matrix.a, operand=x), row) for row in places for x in operands]
        return [
            x
            for a, row in lines
            for x in (in_blocks(a, part, range(2), row) if has_spans else quad(a, part, row))
        ]

    take_weights = kernel.ahead(weights)
    quad_at = _columns(task, kernel, matrix, left)
    with kernel.repeat(turns, where(left < matrix.stop, arg(turns), 0)) as turn:
        part = kernel.now(turn * team + member)

        def terms(column: int) -> list[Expr]:
            if not staged:
                return quad_at(part, column)
            return [
                x
                for k in range(QUADS)
                for x in kernel.read(staged, (member + column * team) * (QUADS + 1) + k)
            ]

        if staged:
            quads = team * QUADS
            _pass_columns(
                kernel, staged, columns * quads, lambda k: quad_at(turn * quads + k % quads, k // quads)
            )
        held = terms(0) if columns == 1 and steps > 1 else None
        with kernel.repeat(steps) as step:
            number = kernel.now(turn * steps + step)
            values = take_weights(number, kernel.now(minimum(number + 1, arg(turns * steps - 1))))
            for which in range(columns):
                factors = held or terms(which)
                for line, first in enumerate(range(0, len(values), len(factors))):
                    place = ITEM + (step * (together * each) + line * columns + which) * kernel.items
                    earlier = where(turn > 0, kernel.read(partial, place)[0], 0)
                    added = _dot(values[first : first + len(factors)], factors)
                    kernel.write(partial, place, [earlier + where(part < arg(parts), added, 0)])

    sums = _over_teams(kernel, partial, rows * each, team)
    with kernel.when(teams * rows * columns > ITEM):
        row, column = ITEM // columns, ITEM % columns
        lines = [row // teams * each + k * columns + column for k in range(len(operands))]
        _finish(
            task,
            kernel,
            matrix,
            top + row,
            left + column,
            *(sums(line * teams + row % teams) for line in lines),
        )


def _columns(
    task: MatMul, kernel: GroupPrinter, matrix: _Matrix, left: Expr
) -> Callable[[Expr, Value], list[Expr]]:
    """What gives a quad of one of the group's columns."""
    if not (isinstance(task, GroupProduct) and task.column):
        return lambda number, column: quad(task.b, number, matrix.column(left + column))
    element, last = kernel.row_by(task.column), arg(task.a.sizes[0] // 4 - 1)
    return lambda number, _: [element(minimum(number, last) * 4 + k) for k in range(4)]


def _pass_columns(
    kernel: GroupPrinter, staged: Shared, count: int, quad_at: Callable[[Expr], list[Expr]]
) -> None:
    """Through shared memory, since an item's part of a column is a whole cache line."""
    numbers = [ITEM + first for first in range(0, count, kernel.items)]
    quads = [[*map(kernel.now, quad_at(number))] for number in numbers]
    kernel.barrier()
    for number, values in zip(numbers, quads, strict=True):
        with kernel.when(number < count):
            kernel.write(staged, number + number // QUADS, values)
    kernel.barrier()


def _over_teams(kernel: GroupPrinter, partial: Shared, lines: int, team: int) -> Callable[[Expr], Expr]:
    """Adds up each eight sums. What it returns finishes the n-th run of `team`."""
    left = team // 8
    eights = kernel.shared(lines * kernel.items // 8)
    kernel.barrier()
    with kernel.when(lines * kernel.items // 8 > ITEM):
        kernel.write(eights, ITEM, [kernel.total(partial, ITEM // left * team + ITEM % left, 8, left)])
    kernel.barrier()
    return lambda number: kernel.total(eights, number * left, left)


def _dot(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """In two sums, which do not wait for each other."""
    totals = [a[0] * b[0], a[1] * b[1]]
    for k in range(2, len(a)):
        totals[k % 2] = fma(a[k], b[k], totals[k % 2])
    return totals[0] + totals[1]


def _tile(task: MatMul, kernel: GroupPrinter) -> tuple[int, int]:
    """The largest that fits, and leaves enough groups for a large GPU."""
    m, n, heads, images = task.dst.sizes
    for across, down, enough in _TILES[-1:] if task.a.sizes[0] > _LONG_SUM else _TILES:
        width, height = across * kernel.side, down * kernel.side
        is_filled = 2 * m > width and 2 * n > height
        groups = ceil_div(m, width) * ceil_div(n, height) * heads * images
        if is_filled and groups >= enough and 4 * DEPTH * (width + height) <= kernel.shared_memory:
            break
    return across, down


def _mmq(task: MatMul, kernel: GroupPrinter) -> None:
    """A group has one tile of the result. The next terms are on their way while it multiplies the last."""
    m, n, *batch = task.dst.sizes
    tiles = Tiles(kernel, *_tile(task, kernel))
    down, across, *at = kernel.place(ceil_div(n, tiles.height), ceil_div(m, tiles.width), *batch)
    matrix = _matrix(task, at, kernel)
    top = kernel.now(across * tiles.width)
    left = kernel.now(matrix.start + down * tiles.height)
    sums = tiles.sums()
    earlier = tiles.sums() if task.a.sizes[0] > _LONG_SUM else None

    steps = ceil_div(task.a.sizes[0], DEPTH)
    with kernel.repeat(steps + 1, where(left < matrix.stop, arg(steps + 1), 0)) as turn:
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

    # The sums move past the first, so that the epilogue is printed once.
    lines = earlier or sums
    with kernel.repeat(len(lines)) as j:
        with kernel.repeat(len(lines[0])) as i:
            row, column = top + tiles.x + i * kernel.side, left + tiles.y + j * kernel.side
            _finish(task, kernel, matrix, row, column, kernel.get(lines[0][0]))
            _move_up(kernel, lines[0])
        for cells in zip(*lines, strict=True):
            _move_up(kernel, cells)


def _weights(matrix: _Matrix, tiles: Tiles, top: Expr, step: Expr, items: int) -> list[Piece]:
    """An item decodes half a span, whose elements share their scale."""
    a = matrix.a
    if a.block == 1:
        return tiles.pieces(
            tiles.width, lambda line, k: quad(a, step * QUADS + k, matrix.row(top + line)), a.strides[0] > 1
        )
    pieces = []
    for first in range(0, 2 * tiles.width, items):
        line, half = (ITEM + first) // 2, ITEM % 2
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
