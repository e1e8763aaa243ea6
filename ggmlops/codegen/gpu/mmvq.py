"""A product with a few columns. It reads weights of any type where they lie."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from ...core.integers import ceil_div, power_of_two
from ..blocks import SPAN
from ..expr import Expr, Value, arg, minimum, where
from ..matmul import PRODUCT, SECOND_PRODUCT, MatMul
from .columns import InBytes, InQuads, InSpans
from .printer import ITEM, GroupPrinter, Shared
from .products import IN_BYTES, LONG_SUM, GroupProduct, finish, loads_of_epilogue, matrix_of
from .spans import Half
from .words import quad

_TEAM = 32  # as a rule: a larger one stages more of a column, and fewer groups then run at once
_MOST_SUMS = 8  # of an item
_GROUPS = 256  # that a large GPU runs at once


class _Shares(NamedTuple):
    """How a group deals out its work."""

    columns: int
    team: int  # items to a row
    rows: int  # of a team
    at_once: int  # of those rows, in a step
    looks_ahead: bool  # whether a step starts the next one's loads


def _shares(task: MatMul, kernel: GroupPrinter, parts: int, has_formula: bool) -> _Shares:
    m, n, *batch = task.dst.sizes
    is_roomy = kernel.shared_memory > 2**14
    columns = min(power_of_two(n), 4 if is_roomy else 2)
    team = min(_TEAM if parts > _TEAM and columns == 1 else 16, kernel.items)
    if task.a.block == 1 and task.a.sizes[0] > LONG_SUM:  # or each item's own sum would grow too long
        team = kernel.items
    groups = ceil_div(m * math.prod(batch) * team, kernel.items)  # if each team had one row
    most = (_MOST_SUMS if is_roomy else 4) // (columns * (2 if task.second_a else 1))
    rows = min(power_of_two(ceil_div(groups, _GROUPS)), most)
    if rows == 1 and groups > _GROUPS // 2 and team == _TEAM < kernel.items and task.a.block > 1 and is_roomy:
        # Two rows repay reading the column. Each group works out a formula, so fewer groups gain more there.
        team, rows = team if has_formula else 2 * team, 2
    # One column in bytes is so little work that registers are better spent on more rows, or more groups.
    is_light = columns == 1 and task.precision == IN_BYTES
    at_once = 2 if columns == 1 and 1 < rows <= (4 if is_light else 2) else 1
    return _Shares(columns, team, rows, at_once, rows > at_once and not is_light)


def mmvq(task: MatMul, kernel: GroupPrinter) -> None:
    """A team of items takes a few rows. In each turn an item has one span of blocks, or one quad of floats.

    Its sums gather in shared memory, with a line of the group's items for each row, matrix and column.
    """
    m, n, *batch = task.dst.sizes
    has_spans = task.a.block > 1
    parts = ceil_div(task.a.sizes[0], SPAN if has_spans else 4)
    formula = kernel.row_by(task.column) if isinstance(task, GroupProduct) and task.column else None
    columns, team, rows, at_once, looks_ahead = _shares(task, kernel, parts, bool(formula))
    teams, turns, steps = kernel.items // team, ceil_div(parts, team), rows // at_once
    operands = task.weights
    each = len(operands) * columns  # sums for a row
    piece, band, *at = kernel.place(ceil_div(n, columns), ceil_div(m, teams * rows), *batch)
    matrix = matrix_of(task, at, kernel)
    left = kernel.now(matrix.start + piece * columns)
    member = kernel.now(ITEM % team)
    top = kernel.now(band * (teams * rows))
    partial = kernel.shared("partial", rows * each * kernel.items)
    in_bytes = task.precision == IN_BYTES
    way = (InBytes if in_bytes else InSpans if has_spans else InQuads)(kernel, task.a, team, columns)

    def weights(number: Expr) -> list[list[Half]]:
        """For a step of a turn."""
        part = minimum((number // steps if steps > 1 else number) * team + member, arg(parts - 1))
        first = top + ITEM // team + (number % steps * (at_once * teams) if steps > 1 else 0)
        places = [matrix.row(first + k * teams) for k in range(at_once)]
        return [way.weights(replace(matrix.a, operand=x), part, at) for at in places for x in operands]

    next_weights = kernel.ahead(weights) if looks_ahead else None

    def take_weights(number: Expr) -> list[list[Half]]:
        if next_weights:
            return next_weights.take(number, kernel.now(minimum(number + 1, arg(turns * steps - 1))))
        kernel.start_loads(values := weights(number))
        return values

    def quad_at(number: Expr, column: Value) -> list[Expr]:
        return formula.quad(number) if formula else quad(task.b, number, matrix.column(left + column))

    next_quads = kernel.ahead(lambda turn: [quad_at(*at) for at in way.places(turn)])
    row, column = ITEM // columns, ITEM % columns  # of the result that this item may finish
    loaded = loads_of_epilogue(task, matrix, top + row % (teams * rows), left + column)
    loaded = {load: kernel.exactly(value) for load, value in loaded.items()}
    if formula:
        kernel.work_out(formula)
    with kernel.repeat(turns, where(left < matrix.stop, arg(turns), 0)) as turn:
        part = kernel.now(turn * team + member)
        quads = next_quads.take(turn, kernel.now(minimum(turn + 1, arg(turns - 1))))
        early = take_weights(turn) if steps == 1 else None  # they arrive while the columns are staged
        terms = way.staged([[*map(kernel.exactly, each)] for each in quads])
        held = terms(0) if columns == 1 else None
        with nullcontext(0) if early else kernel.repeat(steps) as step:
            values = early or take_weights(kernel.now(turn * steps + step))
            for which in range(columns):
                factors = held or terms(which)
                for line, halves in enumerate(values):
                    place = ITEM + (step * at_once * each + line * columns + which) * kernel.items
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
