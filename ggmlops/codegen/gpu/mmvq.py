"""A product with a few columns, in f32. It reads weights of any type where they lie."""

import math
from collections.abc import Callable
from dataclasses import replace

from ...core.integers import ceil_div, power_of_two, round_up
from ..blocks import SPAN
from ..expr import Expr, arg, minimum, where
from ..matmul import MatMul
from .columns import InBytes, InQuads, InSpans, QuadAt
from .printer import ITEM, GroupPrinter, Shared
from .products import LONG_SUM, GroupProduct, Matrix, finish, matrix_of
from .words import Half, quad

# With so many bytes of shared memory: the spans of columns that a group stages, and the sums of an item.
_ROOM = ((2**15, 32, 8), (0, 32, 4))
_TOGETHER = 2  # sums at once
_GROUPS = 256  # that a large GPU runs at once


def _team(parts: int, most: int) -> int:
    """The largest that leaves at most a fifth of its items idle."""
    team = max(most, 16)
    while team > 16 and 4 * round_up(parts, team) > 5 * parts:
        team //= 2
    return team


def mmvq(task: MatMul, kernel: GroupPrinter) -> None:
    """A team of items takes a few rows. In each turn an item has one span of blocks, or one quad of floats.

    Its sums gather in shared memory, with a line of the group's items for each row, matrix and column.
    """
    m, n, *batch = task.dst.sizes
    has_spans = task.a.block > 1
    parts = ceil_div(task.a.sizes[0], SPAN if has_spans else 4)
    columns = min(power_of_two(n), 4)
    most_staged, most_sums = next(room for least, *room in _ROOM if kernel.shared_memory >= least)
    team = min(_team(parts, most_staged // columns), kernel.items)
    if not has_spans and task.a.sizes[0] > LONG_SUM:  # or each item's own sum would grow too long
        team = kernel.items
    teams = kernel.items // team
    operands = [task.a.operand, *filter(None, [task.second_a])]
    each = len(operands) * columns  # sums for a row
    wanted = ceil_div(m * math.prod(batch), teams * _GROUPS)
    rows = min(power_of_two(wanted), most_sums // each)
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
    quad_at = _columns(task, kernel, matrix, left)
    with kernel.repeat(turns, where(left < matrix.stop, arg(turns), 0)) as turn:
        part = kernel.now(turn * team + member)
        terms = way.turn(quad_at, turn, member)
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


def _columns(task: MatMul, kernel: GroupPrinter, matrix: Matrix, left: Expr) -> QuadAt:
    """What gives a quad of one of the group's columns."""
    if not (isinstance(task, GroupProduct) and task.column):
        return lambda number, column: quad(task.b, number, matrix.column(left + column))
    element, last = kernel.row_by(task.column), arg(task.a.sizes[0] // 4 - 1)
    return lambda number, _: [element(minimum(number, last) * 4 + k) for k in range(4)]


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
