"""A product with a few columns, in f32. It reads weights of any type where they lie."""

import math
from collections.abc import Callable
from dataclasses import replace

from ...core.integers import ceil_div, power_of_two
from ..blocks import SPAN
from ..expr import Expr, Value, arg, minimum, where
from ..matmul import MatMul
from .columns import InBytes, InQuads, InSpans
from .printer import ITEM, GroupPrinter, Shared
from .products import LONG_SUM, GroupProduct, finish, matrix_of
from .spans import Half
from .words import quad

_STAGED = 32  # spans of columns; with more shared memory a GPU is slower
_MOST_SUMS = 8  # of an item
_TOGETHER = 2  # sums at once
_GROUPS = 256  # that a large GPU runs at once


def mmvq(task: MatMul, kernel: GroupPrinter) -> None:
    """A team of items takes a few rows. In each turn an item has one span of blocks, or one quad of floats.

    Its sums gather in shared memory, with a line of the group's items for each row, matrix and column.
    """
    m, n, *batch = task.dst.sizes
    has_spans = task.a.block > 1
    parts = ceil_div(task.a.sizes[0], SPAN if has_spans else 4)
    columns = min(power_of_two(n), 4)
    team = min(_STAGED if parts > 32 and columns == 1 else 16, kernel.items)
    if not has_spans and task.a.sizes[0] > LONG_SUM:  # or each item's own sum would grow too long
        team = kernel.items
    teams = kernel.items // team
    operands = [task.a.operand, *filter(None, [task.second_a])]
    each = len(operands) * columns  # sums for a row
    wanted = ceil_div(m * math.prod(batch), teams * _GROUPS)
    rows = min(power_of_two(wanted), (_MOST_SUMS if kernel.shared_memory > 2**14 else 4) // each)
    together = max(min(_TOGETHER // each, rows), 1)
    piece, band, *at = kernel.place(ceil_div(n, columns), ceil_div(m, teams * rows), *batch)
    matrix = matrix_of(task, at, kernel)
    left = kernel.now(matrix.start + piece * columns)
    member = kernel.now(ITEM % team)
    top = kernel.now(band * (teams * rows))
    partial = kernel.shared(rows * each * kernel.items)
    way = (
        InBytes if isinstance(task, GroupProduct) and task.in_bytes else InSpans if has_spans else InQuads
    )(kernel, task.a, team, columns)

    turns = ceil_div(parts, team)
    steps = rows // together

    def weights(number: Expr) -> list[list[Half]]:
        """For a step of a turn."""
        part = minimum(number // steps * team + member, arg(parts - 1))
        places = [
            matrix.row(top + (number % steps * together + k) * teams + ITEM // team) for k in range(together)
        ]
        return [way.weights(replace(matrix.a, operand=x), part, row) for row in places for x in operands]

    take_weights = kernel.ahead(weights)
    formula = kernel.row_by(task.column) if isinstance(task, GroupProduct) and task.column else None

    def quad_at(number: Expr, column: Value) -> list[Expr]:
        return formula.quad(number) if formula else quad(task.b, number, matrix.column(left + column))

    take_quads = kernel.ahead(lambda turn: [quad_at(*at) for at in way.places(turn)])
    if formula:
        kernel.work_out(formula)
    with kernel.repeat(turns, where(left < matrix.stop, arg(turns), 0)) as turn:
        part = kernel.now(turn * team + member)
        quads = take_quads(turn, kernel.now(minimum(turn + 1, arg(turns - 1))))
        terms = way.staged([[*map(kernel.exactly, each)] for each in quads])
        held = terms(0) if columns == 1 and steps > 1 else None
        with kernel.repeat(steps) as step:
            number = kernel.now(turn * steps + step)
            values = take_weights(number, kernel.now(minimum(number + 1, arg(turns * steps - 1))))
            for which in range(columns):
                factors = held or terms(which)
                for line, halves in enumerate(values):
                    place = ITEM + (step * (together * each) + line * columns + which) * kernel.items
                    earlier = where(turn > 0, kernel.read(partial, place)[0], 0)
                    added = way.dot(halves, factors)
                    kernel.write(partial, place, [earlier + where(part < arg(parts), added, 0)])

    sums = _over_teams(kernel, partial, rows * each, team)
    with kernel.when(teams * rows * columns > ITEM):
        row, column = ITEM // columns, ITEM % columns
        lines = [row // teams * each + k * columns + column for k in range(len(operands))]
        finish(
            task,
            kernel,
            matrix,
            top + row,
            left + column,
            *(sums(line * teams + row % teams) for line in lines),
        )


def _over_teams(kernel: GroupPrinter, partial: Shared, lines: int, team: int) -> Callable[[Expr], Expr]:
    """Adds up each eight sums. What it returns finishes the n-th run of `team`."""
    left = team // 8
    eights = kernel.shared(lines * kernel.items // 8)
    kernel.barrier()
    for first in range(0, count := lines * kernel.items // 8, kernel.items):
        with kernel.when((at := ITEM + first) < count):
            kernel.write(eights, at, [kernel.total(partial, at // left * team + at % left, 8, left)])
    kernel.barrier()
    return lambda number: kernel.total(eights, number * left, left)
