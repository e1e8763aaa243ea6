"""The routes of a product: which matrix and which rows a program works on."""

from typing import Any

import triton.language as tl

from ggmlops.codegen.matmul import MatMul
from ggmlops.runtime.backend import Call

from ..compiler import jit, typed
from .access import hidden, revealed


def arguments(task: MatMul, call: Call) -> tuple[Any, ...]:
    """For `follow`."""
    if (routes := task.routes) is None:
        return (0,)
    return (
        typed(routes.table.operand, call),
        routes.first,
        routes.matrices,
        routes.step,
        hidden(*table_steps(task)),
    )


def table_steps(task: MatMul) -> tuple[int, ...]:
    """Through the table, from head to head and from image to image."""
    assert task.routes
    return (3, 3 * task.dst.sizes[2]) if task.routes.has_rows else task.routes.table.moves[1:3]


@jit
def follow(routes: tl.tuple, head: tl.tensor, image: tl.tensor, HAS_ROWS: tl.constexpr) -> tl.tuple:
    """The offset in `a`, and the start and the stop of the rows."""
    table, first, matrices, step, steps = routes
    head_step, image_step = revealed(steps)
    table += head * head_step + image * image_step
    matrix = tl.load(table) - first
    exists = (matrix >= 0) & (matrix < matrices)
    start = tl.cast(0, tl.int32)
    stop = tl.cast(1, tl.int32)
    if HAS_ROWS:
        start = tl.load(table + 1)
        stop = tl.where(exists, tl.load(table + 2), start)
    return tl.where(exists, matrix, 0).to(tl.int64) * step, start, stop
