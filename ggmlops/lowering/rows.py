"""Rows whose addresses come from a tensor of indices."""

from collections.abc import Sequence

from ..codegen.elementwise import elementwise
from ..codegen.expr import COLUMN, INDEX, ROW, Expr, arg, long_sum, minimum, over_row, to_float, where
from ..codegen.indices import checked
from ..codegen.map import Map
from ..codegen.quantised import OUTER, by_spans, encoded, in_lanes
from ..codegen.strided import Strided, views
from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import PLAIN, QUANTISED, WRITTEN
from ..ops.rows import GET_ROWS_BACK
from .table import lowers

# GET_ROWS_BACK compares all pairs of indices within a batch, and each batch is a launch.
_SMALLEST_BATCH, _MOST_BATCHES = 256, 64


@lowers("GET_ROWS", PLAIN + QUANTISED)
def get_rows(node: Tensor) -> list[Map]:
    dst, table, indices = views(node)
    if table.block > 1:
        return [_decode_rows(dst, table, indices)]
    if dst.operand.type == table.operand.type:
        dst = dst.bits
        table = table.bits
    row = indices.load(INDEX[1:4])
    exists, report = checked(row, table.sizes[1])
    return [Map(dst.sizes, dst.store(INDEX, table.load([COLUMN, row, *INDEX[2:4]], exists)), *report)]


def _decode_rows(dst: Strided, table: Strided, indices: Strided) -> Map:
    row = indices.load(OUTER)
    exists, report = checked(row, table.sizes[1])
    values = in_lanes(table, ROW, [row, *OUTER[1:]], exists)
    return Map(by_spans(dst.sizes), *(dst.store([at, *OUTER], value) for at, value in values), *report)


@lowers("SET_ROWS", PLAIN + WRITTEN)
def set_rows(node: Tensor) -> list[Map]:
    dst, src, indices, _ = views(node)
    if 0 in src.sizes:
        return []
    if dst.operand.type == src.operand.type:
        dst = dst.bits
        src = src.bits
    position = OUTER if dst.block > 1 else INDEX[1:4]
    tiled = [at % arg(n) if n > 1 else 0 for at, n in zip(position[1:], indices.sizes[1:], strict=False)]
    row = indices.load([position[0], *tiled])
    exists, report = checked(row, dst.sizes[1])
    target = [row, *position[1:]]
    if dst.block > 1:
        stores = encoded(dst, target, lambda column: src.load([column, *position]), exists)
        return [Map(by_spans(src.sizes), *stores, *report)]
    return [Map(src.sizes, dst.store([COLUMN, *target], src.load(INDEX), exists), *report)]


@lowers("GET_ROWS_BACK", GET_ROWS_BACK.types)
def get_rows_back(node: Tensor) -> list[Map]:
    """With no atomics: in each batch of rows, the first with a given index adds up all that have it."""
    dst, src, indices = views(node)
    tasks = [elementwise(dst, [], lambda: 0.0)]
    count = indices.sizes[0]
    if count == 0:
        return tasks
    batch = min(count, max(_SMALLEST_BATCH, ceil_div(count, _MOST_BATCHES)))
    notes = Strided.scratch("i32", [count, 3])
    order, starts, lengths = (notes.part(1, k, 1) for k in range(3))
    tasks.append(_sort_batches(indices, batch, node.ne[1], [order, starts, lengths]))

    def add_row(so_far: Expr, k: Expr) -> Expr:
        exists = k < length
        value = src.load([COLUMN, order.load([starts.load([row]) + k], exists)], exists)
        return so_far + (value if value.kind == "float" else to_float(value))

    for first in range(0, count, batch):
        row = ROW + arg(first)
        length = lengths.load([row])
        place = [COLUMN, indices.load([row])]
        summed = long_sum(length, batch, add_row, dst.load(place, length > 0))
        tasks.append(Map([node.ne[0], min(batch, count - first)], dst.store(place, summed, length > 0)))
    return tasks


def _sort_batches(indices: Strided, batch: int, limit: int, notes: Sequence[Strided]) -> Map:
    """Order each batch's rows by index, by counting. The first row with an index notes where its run lies."""
    order, starts, lengths = notes
    count = indices.sizes[0]
    first = ROW - ROW % arg(batch)
    exists = minimum(arg(count) - first, arg(batch)) > COLUMN
    mine, other = indices.load([ROW]), indices.load([first + COLUMN], exists)
    smaller, equal, earlier = (
        over_row("sum", where(exists & test, 1, 0))
        for test in (other < mine, other.equals(mine), other.equals(mine) & (first + COLUMN < ROW))
    )
    is_valid, report = checked(mine, limit)
    return Map(
        [batch, count],
        order.store([first + smaller + earlier], ROW),
        starts.store([ROW], first + smaller),
        lengths.store([ROW], where(is_valid & earlier.equals(0), equal, 0)),
        *report,
    )
