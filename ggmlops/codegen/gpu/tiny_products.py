"""A batch of tiny products, with an item for each sum. In mmvq or mmq each would take a whole group."""

import math
from dataclasses import replace

from ..matmul import PRODUCT, SECOND_PRODUCT, MatMul
from .printer import GroupPrinter
from .products import finish, matrix_of

_FEW_SUMS, _FEW_TERMS = 64, 32  # of a matrix
_MANY_MATRICES = 256  # more groups than a large GPU runs at once


def is_tiny(task: MatMul) -> bool:
    m, n, *batch = task.dst.sizes
    is_small = m * n <= _FEW_SUMS and task.a.sizes[0] <= _FEW_TERMS
    is_plain = task.a.block == task.b.block == 1 and not task.routes
    return is_small and is_plain and math.prod(batch) > _MANY_MATRICES


def tiny_products(task: MatMul, kernel: GroupPrinter) -> None:
    with kernel.item_for_each(task.dst.sizes) as (row, column, *batch):
        matrix = matrix_of(task, batch, kernel)
        sums = [kernel.cell() for _ in task.weights]
        with kernel.repeat(task.a.sizes[0]) as k:
            term = task.b.load([k, column, *batch])
            for operand, cell in zip(task.weights, sums, strict=True):
                weight = replace(task.a, operand=operand).load([k, row, *matrix.of_a])
                kernel.set(cell, kernel.get(cell) + weight * term)
        totals = dict(zip((PRODUCT, SECOND_PRODUCT), map(kernel.get, sums), strict=False))
        finish(task, kernel, matrix, row, column, totals)
