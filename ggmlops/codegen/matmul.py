"""The MatMul task, which each backend writes by hand."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..runtime.task import Operand
from .expr import INDEX, variable
from .map import Map
from .strided import Strided

PRODUCT, SECOND_PRODUCT = (variable("float", *INDEX[:4]) for _ in range(2))


class Routes(NamedTuple):
    """Lets data choose the matrix of `a` for each matrix of the result, and which rows of `b` meet it.

    `table` is packed i32, with three numbers for each (i, j): the matrix, and the start and the stop of the
    rows. `a` is the matrix numbered `first`, and the others follow it `step` apart. A route to none of those
    `matrices` does nothing. The second size of `b` and `dst` is only the most rows that a route may have.

    A table may instead have one number for each, at any strides: the matrix that the one row meets. If that
    is none of them, the sums are of any, and the product's epilogue must discard them.
    """

    table: Strided
    first: int
    matrices: int
    step: int

    @property
    def has_rows(self) -> bool:
        return self.table.sizes[0] > 1


@dataclass(frozen=True)
class MatMul:
    """`dst[m,n,i,j] = sum over k of a[k,m,i',j'] * b[k,n,i,j]`, summed in f32, at any strides.

    Neighbouring matrices of `b` share one of `a`: i' = i // (b's size / a's size), and j' likewise.
    No size is 0.
    """

    dst: Strided
    a: Strided
    b: Strided
    precision: str = "f32"  # both operands may be rounded to this type
    # Set by fusion, if a backend asks for it: what to do with each PRODUCT instead of storing it in `dst`.
    epilogue: Map | None = None
    routes: Routes | None = None
    # Set by fusion: a second matrix, laid out as `a`, whose sums with `b` reach `epilogue` as SECOND_PRODUCT.
    second_a: Operand | None = None

    def __hash__(self) -> int:
        return hash((self.dst.sizes, self.a.strides, self.epilogue))  # enough, and quick for a planner

    @property
    def flops(self) -> int:
        return (4 if self.second_a else 2) * math.prod(self.dst.sizes) * self.a.sizes[0]

    @property
    def weights(self) -> list[Operand]:
        """That of `a`, and any `second_a`."""
        return [self.a.operand, *filter(None, [self.second_a])]

    @property
    def all_columns(self) -> Strided:
        """Of `b`. Routes to bands pick theirs from all of a packed operand."""
        if not self.routes:
            return self.b
        k = self.b.sizes[0]
        return self.b.with_axes([(k, 1), (self.b.operand.size // k, k), (1, 0), (1, 0)])

    @cached_property
    def epilogue_or_store(self) -> Map:
        return self.epilogue or Map(self.dst.sizes, self.dst.store(INDEX, PRODUCT))

    @cached_property
    def operands(self) -> list[Operand]:
        table = [self.routes.table.operand] if self.routes else []
        second = [self.second_a] if self.second_a else []
        return [*self.epilogue_or_store.operands, self.a.operand, self.b.operand, *table, *second]
