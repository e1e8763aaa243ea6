"""What mmvq and mmq share: their task, the matrices that a group takes, and the storing of its sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...runtime.task import Operand
from ..expr import INDEX, RUN, Expr, arg, lift, maximum, minimum, restated, where
from ..map import Map
from ..matmul import MatMul
from ..strided import Strided
from .printer import GroupPrinter

_FEW_COLUMNS = 12
_FEW_ROWS = 2**15
IN_BYTES = "q8"  # the precision of a product that uses integer dot products
LONG_SUM = 16 * RUN  # a longer one goes in runs, which takes twice the registers


@dataclass(frozen=True)
class GroupProduct(MatMul):
    """One that is left to these kernels, on a backend that has others too."""

    column: Map | None = None  # set by fusion: the formula of the one column, which is then not in memory
    packed: Strided | None = None  # many columns again, in bytes

    __hash__ = MatMul.__hash__

    @property
    def row(self) -> Strided | None:
        """Each group would work it out, so they must be few."""
        is_short = self.dst.sizes[1:] == (1, 1, 1) and self.dst.sizes[0] <= _FEW_ROWS and is_thin(self)
        return self.b if is_short and self.a.block > 1 and not self.column else None

    def row_by(self, formula: Map) -> "GroupProduct":
        return replace(self, column=formula)

    @property
    def operands(self) -> list[Operand]:
        sources = self.column.operands if self.column else [self.b.operand]
        tables = filter(None, [self.packed, self.routes and self.routes.table])
        others = [self.second_a, *(each.operand for each in tables)]
        return [*self.epilogue_or_store.operands, self.a.operand, *sources, *filter(None, others)]


def is_thin(task: MatMul) -> bool:
    return task.dst.sizes[1] <= _FEW_COLUMNS and task.a.strides[0] == 1


def can_pair(task: MatMul) -> bool:
    return task.dst.sizes[1] == 1 and is_thin(task) and not task.routes


class Matrix(NamedTuple):
    """What one matrix of the result takes: a matrix of `a`, and a range of the rows of `b`."""

    a: Strided
    of_a: Sequence[Expr]
    batch: Sequence[Expr]
    start: Expr
    stop: Expr

    def row(self, number: Expr) -> list[Expr]:
        """Rows beyond the end repeat the last, and so do columns."""
        return [minimum(number, arg(self.a.sizes[1] - 1)), *self.of_a]

    def column(self, number: Expr) -> list[Expr]:
        return [minimum(number, self.stop - 1), *self.batch]


def repeated(kernel: GroupPrinter, source: Strided, at: Sequence[Expr], sizes: Sequence[int]) -> list[Expr]:
    """Which matrix of the source serves one of so many heads and images."""
    shares = (n // own for n, own in zip(sizes, source.sizes[2:], strict=True))
    return [kernel.now(x // arg(share) if share > 1 else x) for x, share in zip(at, shares, strict=True)]


def matrix_of(task: MatMul, batch: Sequence[Expr], kernel: GroupPrinter) -> Matrix:
    if not (routes := task.routes):
        of_a = repeated(kernel, task.a, batch, task.b.sizes[2:])
        return Matrix(task.a, of_a, batch, lift(0), arg(task.dst.sizes[1]))
    heads, images = task.dst.sizes[2:]
    table = routes.table.with_axes([(3, 1), (heads, 3), (images, 3 * heads)])
    number, start, stop = (kernel.now(table.load([field, *batch])) for field in range(3))
    chosen = number - arg(routes.first)
    exists = (chosen >= 0) & (chosen < arg(routes.matrices))
    a = task.a.with_axes([*task.a.axes[:2], (routes.matrices, routes.step)])
    return Matrix(a, [where(exists, chosen, 0)], batch, start, where(exists, stop, start))


def loads_of_epilogue(task: MatMul, matrix: Matrix, row: Expr, column: Expr) -> dict[Expr, Expr]:
    """Those that need no sum, each with its value at a place. They may start before `finish`."""
    loads = [each for each in task.epilogue_or_store.loads if each.free <= set(INDEX)]
    place = minimum(row, arg(task.dst.sizes[0] - 1)), maximum(matrix.column(column)[0], 0), *matrix.batch
    return dict(zip(loads, restated(loads, dict(zip(INDEX, place, strict=False))), strict=True))


def finish(
    task: MatMul, kernel: GroupPrinter, matrix: Matrix, row: Expr, column: Expr, known: Mapping[Expr, Expr]
) -> None:
    """At a place within the result. `known` has the sums, and any loads that were made before."""
    place = dict(zip(INDEX, (row, column, *matrix.batch), strict=False))
    kernel.finish(task.epilogue_or_store.stores, {**place, **known})
