"""A product with a few columns. It reads weights of any type where they lie."""

import math
from collections.abc import Callable
from dataclasses import replace

from ...core.integers import ceil_div, power_of_two
from ..blocks import SPAN
from ..expr import Expr, Value, arg, minimum, where
from ..matmul import PRODUCT, SECOND_PRODUCT, MatMul
from .columns import InBytes, InQuads, InSpans
from .printer import ITEM, GroupPrinter, Shared
from .products import IN_BYTES, LONG_SUM, GroupProduct, finish, loads_of_epilogue, matrix_of
from .spans import Half
from .words import quad

_TEAM = 32  # a larger one stages more of a column, and fewer groups then run at once
_MOST_SUMS = 8  # of an item
_GROUPS = 256  # that a large GPU runs at once


def mmvq(task: MatMul, kernel: GroupPrinter) -> None:
    """A team of items takes a few rows. In each turn an item has one span of blocks, or one quad of floats.

    Its sums gather in shared memory, with a line of the group's items for each row, matrix and column.
    """
    m, n, *batch = task.dst.sizes
    has_spans = task.a.block > 1
    parts = ceil_div(task.a.sizes[0], SPAN if has_spans else 4)
    is_roomy = kernel.shared_memory > 2**14
    columns = min(power_of_two(n), 4 if is_roomy else 2)
    team = min(_TEAM if parts > 32 and columns == 1 else 16, kernel.items)
    if not has_spans and task.a.sizes[0] > LONG_SUM:  # or each item's own sum would grow too long
        team = kernel.items
    teams = kernel.items // team
    operands = [task.a.operand, *filter(None, [task.second_a])]
    each = len(operands) * columns  # sums for a row
    wanted = ceil_div(m * math.prod(batch), teams * _GROUPS)
    rows = min(power_of_two(wanted), (_MOST_SUMS if is_roomy else 4) // each)
    piece, band, *at = kernel.place(ceil_div(n, columns), ceil_div(m, teams * rows), *batch)
    matrix = matrix_of(task, at, kernel)
    left = kernel.now(matrix.start + piece * columns)
    member = kernel.now(ITEM % team)
    top = kernel.now(band * (teams * rows))
    partial = kernel.shared("partial", rows * each * kernel.items)
    in_bytes = task.precision == IN_BYTES
    way = (InBytes if in_bytes else InSpans if has_spans else InQuads)(kernel, task.a, team, columns)

    turns = ceil_div(parts, team)

    def weights(number: Expr) -> list[list[Half]]:
        """For a row of a turn."""
        part = minimum(number // rows * team + member, arg(parts - 1))
        at = matrix.row(top + number % rows * teams + ITEM // team)
        return [way.weights(replace(matrix.a, operand=x), part, at) for x in operands]

    take_weights = kernel.ahead(weights)
    formula = kernel.row_by(task.column) if isinstance(task, GroupProduct) and task.column else None

    def quad_at(number: Expr, column: Value) -> list[Expr]:
        return formula.quad(number) if formula else quad(task.b, number, matrix.column(left + column))

    take_quads = kernel.ahead(lambda turn: [quad_at(*at) for at in way.places(turn)])
    row, column = ITEM // columns, ITEM % columns  # of the result that this item may finish
    loaded = loads_of_epilogue(task, matrix, top + row % (teams * rows), left + column)
    loaded = {load: kernel.exactly(value) for load, value in loaded.items()}
    if formula:
        kernel.work_out(formula)
    with kernel.repeat(turns, where(left < matrix.stop, arg(turns), 0)) as turn:
        part = kernel.now(turn * team + member)
        quads = take_quads(turn, kernel.now(minimum(turn + 1, arg(turns - 1))))
        terms = way.staged([[*map(kernel.exactly, each)] for each in quads])
        held = terms(0) if columns == 1 and rows > 1 else None
        with kernel.repeat(rows) as step:
            number = kernel.now(turn * rows + step)
            values = take_weights(number, kernel.now(minimum(number + 1, arg(turns * rows - 1))))
            for which in range(columns):
                factors = held or terms(which)
                for line, halves in enumerate(values):
                    place = ITEM + (step * each + line * columns + which) * kernel.items
                    earlier = where(turn > 0, kernel.read(partial, place)[0], 0)
                    added = way.dot(halves, factors)
                    kernel.write(partial, place, [earlier + where(part < arg(parts), added, 0)])

    sums = _over_teams(kernel, partial, rows * each, team)
    with kernel.when(teams * rows * columns > ITEM):
        lines = [row // teams * each + k * columns + column for k in range(len(operands))]
        totals = [sums(line * teams + row % teams) for line in lines]
        known = loaded | dict(zip((PRODUCT, SECOND_PRODUCT), totals, strict=False))
        row, column = top + row, left + column
        with kernel.when((row < arg(m)) & (column < matrix.stop)):
            finish(task, kernel, matrix, row, column, known)


def _over_teams(kernel: GroupPrinter, partial: Shared, lines: int, team: int) -> Callable[[Expr], Expr]:
    """Adds up each eight sums. What it returns finishes the n-th run of `team`."""
    left = team // 8
    eights = kernel.shared("eights", lines * kernel.items // 8)
    kernel.barrier()
    for first in range(0, count := lines * kernel.items // 8, kernel.items):
        with kernel.when((at := ITEM + first) < count):
            kernel.write(eights, at, [kernel.total(partial, at // left * team + at % left, 8, left)])
    kernel.barrier()
    return lambda number: kernel.total(eights, number * left, left)
