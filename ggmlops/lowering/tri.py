"""Diagonals, triangles and triangular systems."""

from ..codegen.expr import COLUMN, INDEX, ROW, arg, over_row, real, where
from ..codegen.map import Map
from ..codegen.scan import STEP, Scan, state
from ..codegen.strided import views
from ..core.tensor import Tensor
from ..core.types import FLOATS, PLAIN
from .table import lowers


@lowers("DIAG", PLAIN)
def diag(node: Tensor) -> list[Map]:
    dst, src = (each.bits for each in views(node))
    return [Map(dst.sizes, dst.store(INDEX, where(COLUMN.equals(ROW), src.load([ROW, 0, *INDEX[2:]]), 0)))]


@lowers("TRI", PLAIN, triangle=("upper_diag", "upper", "lower_diag", "lower"))
def tri(node: Tensor) -> list[Map]:
    dst, src = (each.bits for each in views(node))
    triangle = node.params.triangle
    gap = arg(not triangle.endswith("diag"))
    is_kept = ROW + gap <= COLUMN if triangle.startswith("upper") else ROW - gap >= COLUMN
    return [Map(dst.sizes, dst.store(INDEX, where(is_kept, src.load(INDEX), 0)))]


@lowers("SOLVE_TRI", (*FLOATS, "i32"), right=(False, True), upper=(False, True), uni=(False, True))
def solve_tri(node: Tensor) -> list[Map]:
    """Substitution. A row of state is the unknowns for one right-hand side, and each step finds one."""
    x, a, b = views(node)
    if node.params.right:
        x = x.transposed
        a = a.transposed
        b = b.transposed
    sides, n, *batch = b.sizes
    outer = INDEX[2:4]
    is_backward = node.params.upper != node.params.right
    unknown = arg(n - 1) - STEP if is_backward else STEP
    is_known = unknown < COLUMN if is_backward else unknown > COLUMN
    known = over_row("sum", where(is_known, a.load([COLUMN, unknown, *outer]) * state(), 0))
    value = b.load([ROW, unknown, *outer]) - known
    if not node.params.uni:
        value /= a.load([unknown, unknown, *outer])
    updated = where(COLUMN.equals(unknown), value, state())
    store = x.store([ROW, unknown, *outer], value)
    return [Scan((n, sides, *batch), n, real(0), updated, real(0), lambda _: store)]
