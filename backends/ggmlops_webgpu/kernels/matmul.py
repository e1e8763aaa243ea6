"""Products. Both kernels read weights of any type where they lie, through the type's formula.

With few columns, mmvq is a Map in which some lanes share each row of `a`. With many, it is mmq.wgsl.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ggmlops.codegen.expr import INDEX, RUN, Expr, arg, lift, variable, where
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.quantised import row_dot
from ggmlops.codegen.strided import Strided
from ggmlops.core.integers import ceil_div

from . import map
from .printer import GROUPS_ACROSS, Program, WgslPrinter, text_of

_FEW_COLUMNS = 4
_TILE, _DEPTH = 64, 16  # as in mmq.wgsl


class _Pair(NamedTuple):
    """What one matrix of the result takes: a matrix of `a`, and a range of the rows of `b`."""

    a: Strided
    matrix: Sequence[Expr]
    start: Expr
    stop: Expr


def _pair(task: MatMul, batch: Sequence[Expr]) -> _Pair:
    if not (routes := task.routes):
        shares = (n // own for n, own in zip(task.b.sizes[2:], task.a.sizes[2:], strict=True))
        matrix = [at // arg(share) for at, share in zip(batch, shares, strict=True)]
        return _Pair(task.a, matrix, lift(0), arg(task.dst.sizes[1]))
    table = routes.table.with_axes(
        [(3, 1), (task.dst.sizes[2], 3), (task.dst.sizes[3], 3 * task.dst.sizes[2])]
    )
    number, start, stop = (table.load([field, *batch]) for field in range(3))
    chosen = number - arg(routes.first)
    exists = (chosen >= 0) & (chosen < arg(routes.matrices))
    a = task.a.with_axes([*task.a.axes[:2], (routes.matrices, routes.step)])
    return _Pair(a, [where(exists, chosen, 0)], start, where(exists, stop, start))


def mmvq(task: MatMul) -> Program:
    row, column, *batch = INDEX[1:5]
    pair = _pair(task, batch)
    column += pair.start
    exists = column < pair.stop if task.routes else None
    width, total = row_dot(
        pair.a, [row, *pair.matrix], lambda k: task.b.load([k, column, *batch], exists), exists
    )
    return map.program(Map((width, *task.dst.sizes), task.dst.store([row, column, *batch], total, exists)))


def mmq(task: MatMul) -> Program:
    k, m, n, *batch = (variable() for _ in range(5))
    total = variable("float")
    pair = _pair(task, batch)
    where_in = {"i2": batch[0], "i3": batch[1]}
    functions = {
        "from_a": ({"k": k, "m": m, **where_in}, pair.a.load([k, m, *pair.matrix])),
        "from_b": ({"k": k, "n": n, **where_in}, task.b.load([k, n, *batch])),
        "first_column": (where_in, pair.start),
        "end_of_columns": (where_in, pair.stop),
        "put": ({"m": m, "n": n, **where_in, "total": total}, task.dst.store([m, n, *batch], total)),
    }
    printer = WgslPrinter(Map((1,), *(formula for _, formula in functions.values())))
    rows, columns, count, images = task.dst.sizes
    depth = task.a.sizes[0]
    groups = ceil_div(rows, _TILE) * ceil_div(columns, _TILE) * count * images
    sizes = {"depth": depth, "rows": rows, "columns": columns, "count": count, "groups": groups}
    parts = [f"fn {name}() -> i32 {{ return {printer.number(size)}; }}" for name, size in sizes.items()]
    parts += [printer.function(name, *each) for name, each in functions.items()]
    printer.loop_turns = ceil_div(depth, _DEPTH) * (_DEPTH + 7) + 30
    constants = f"const RUN = {RUN}; const ACROSS = {GROUPS_ACROSS}u;"
    return printer.program("\n".join([constants, *parts, text_of("mmq.wgsl")]), groups)


def program(task: MatMul) -> Program:
    is_thin = task.dst.sizes[1] <= _FEW_COLUMNS and task.a.strides[0] == 1
    return mmvq(task) if is_thin else mmq(task)
