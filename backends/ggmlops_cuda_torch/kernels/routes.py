"""The routes of a product: which matrix and which rows a program works on."""

from typing import Any

import triton.language as tl

from ggmlops.codegen.matmul import MatMul
from ggmlops.runtime.backend import Call

from ..compiler import jit, typed


def arguments(task: MatMul, call: Call) -> tuple[Any, ...]:
    """For `follow`."""
    if (routes := task.routes) is None:
        return (0,)
    return typed(routes.table.operand, call), routes.first, routes.matrices, routes.step


@jit
def follow(routes: tl.tuple, number: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The offset in `a`, and the start and the stop of the rows."""
    table, first, matrices, step = routes
    matrix = tl.load(table + 3 * number) - first
    exists = (matrix >= 0) & (matrix < matrices)
    start, stop = tl.load(table + 3 * number + 1), tl.load(table + 3 * number + 2)
    return tl.where(exists, matrix, 0).to(tl.int64) * step, start, tl.where(exists, stop, start)
