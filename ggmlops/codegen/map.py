"""The Map task: a formula for each position in a box."""

import math
from collections.abc import Sequence

from ..runtime.task import Operand
from .expr import Expr


class Map:
    """Stores for each position in a box. Axis 0 is the column, and the others number the rows."""

    def __init__(
        self, sizes: Sequence[int], *stores: Expr, interior: range | None = None, only_if: Expr | None = None
    ) -> None:
        self.sizes = (*sizes, 1, 1)[: max(len(sizes), 2)]
        self.stores = stores
        self.interior = interior  # columns that need none of the formula's `near_edges` care
        # Of the axes after the row, in a task that reduces no rows: planes where it is false may be left out.
        self.only_if = only_if
        seen: dict[Expr, None] = {}
        pending = [*stores] if only_if is None else [*stores, only_if]
        while pending:
            if (expr := pending.pop()) not in seen:
                seen[expr] = None
                pending += expr.args
        accesses = [expr for expr in seen if expr.op in ("load", "store")]
        self.operands: list[Operand] = list(dict.fromkeys(expr.detail.operand for expr in accesses))
        self.loads = [expr for expr in accesses if expr.op == "load"]
        self.transposed = [expr for expr in accesses if expr.detail.pitch is not None]
        self.reductions = [expr for expr in seen if expr.op in ("over_row", "running_sum")]
        self.scans_rows = any(expr.op == "running_sum" for expr in self.reductions)
        self.reduces_rows = bool(self.reductions)
        self.has_folds = any(expr.op == "fold" for expr in seen)
        self.has_loops = self.reduces_rows or self.has_folds
        self.weight = len(seen) + 64 * sum(expr.op == "fold" for expr in seen)  # rough work for an element
        self.rows = math.prod(self.sizes[1:])
        self.elements = self.rows * self.sizes[0]
        largest = max([self.elements, *(operand.size for operand in self.operands)])
        # The margin is for the lanes that a tile holds beyond the edge.
        self.needs_64_bits = largest > 2**31 - 2**20 or any(each.type == "i64" for each in self.operands)
