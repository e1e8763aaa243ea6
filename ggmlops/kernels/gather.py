"""The gather family: addresses that come from a tensor of indices."""

from ..backend import FAULT_BYTES
from ..graph import Tensor
from .expr import COLUMN, INDEX, Expr, arg
from .tasks import FAULT, Map, Operand, Strided, lowers, views

_RECORD = Strided(Operand(FAULT, "i32", FAULT_BYTES // 4), (FAULT_BYTES // 4,), (1,))


def checked(index: Expr, count: int) -> tuple[Expr, list[Expr]]:
    """Whether an index lies below `count`, and the stores that report one that does not. See `Op.fault`."""
    limit = arg(count)
    is_outside = (index < 0) | (index >= limit)
    report = [_RECORD.store([0], 1, is_outside), _RECORD.store([1], index, is_outside)]
    return (index >= 0) & (index < limit), report


@lowers("GET_ROWS")
def get_rows(node: Tensor) -> list[Map]:
    dst, table, indices = views(node)
    if dst.operand.type == table.operand.type:
        dst, table = dst.bits, table.bits
    row = indices.load(INDEX[1:4])
    exists, report = checked(row, table.sizes[1])
    return [Map(dst.sizes, dst.store(INDEX, table.load([COLUMN, row, *INDEX[2:4]], exists)), *report)]
