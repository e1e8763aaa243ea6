"""The gather family: addresses that come from a tensor of indices."""

from ..codegen.expr import COLUMN, INDEX, ROW, Expr, arg
from ..codegen.functions import clamp
from ..codegen.quantised import OUTER, by_spans, encoded, in_lanes
from ..codegen.strided import FAULT, Map, Operand, Strided, lowers, views
from ..core.tensor import Tensor
from ..runtime.backend import FAULT_BYTES

_RECORD = Strided(Operand(FAULT, "i32", FAULT_BYTES // 4), (FAULT_BYTES // 4,), (1,))


def checked(index: Expr, count: int) -> tuple[Expr, list[Expr]]:
    """Whether an index lies below `count`, and the stores that report one that does not. See `Op.fault`."""
    limit = arg(count)
    is_outside = (index < 0) | (index >= limit)
    report = [
        _RECORD.store([0], 1, is_outside),
        _RECORD.store([1], clamp(index, -(2**31), 2**31 - 1), is_outside),
    ]
    return (index >= 0) & (index < limit), report


@lowers("GET_ROWS")
def get_rows(node: Tensor) -> list[Map]:
    dst, table, indices = views(node)
    if table.block > 1:
        return [_decode_rows(dst, table, indices)]
    if dst.operand.type == table.operand.type:
        dst, table = dst.bits, table.bits
    row = indices.load(INDEX[1:4])
    exists, report = checked(row, table.sizes[1])
    return [Map(dst.sizes, dst.store(INDEX, table.load([COLUMN, row, *INDEX[2:4]], exists)), *report)]


def _decode_rows(dst: Strided, table: Strided, indices: Strided) -> Map:
    row = indices.load(OUTER)
    exists, report = checked(row, table.sizes[1])
    values = in_lanes(table, ROW, [row, *OUTER[1:]], exists)
    return Map(by_spans(dst.sizes), *(dst.store([at, *OUTER], value) for at, value in values), *report)


@lowers("SET_ROWS")
def set_rows(node: Tensor) -> list[Map]:
    dst, src, indices, _ = views(node)
    if 0 in src.sizes:
        return []
    if dst.operand.type == src.operand.type:
        dst, src = dst.bits, src.bits
    position = OUTER if dst.block > 1 else INDEX[1:4]
    tiled = [at % arg(n) if n > 1 else 0 for at, n in zip(position[1:], indices.sizes[1:], strict=False)]
    row = indices.load([position[0], *tiled])
    (exists, report), target = checked(row, dst.sizes[1]), [row, *position[1:]]
    if dst.block > 1:
        stores = encoded(dst, target, lambda column: src.load([column, *position]), exists)
        return [Map(by_spans(src.sizes), *stores, *report)]
    return [Map(src.sizes, dst.store([COLUMN, *target], src.load(INDEX), exists), *report)]
