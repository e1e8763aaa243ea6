"""FLASH_ATTN_EXT, as an Attention task.

K and V are first decoded or gathered into scratch where the kernels cannot read them as they are.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import or_

from ..codegen.access import all_of
from ..codegen.attention import Attention
from ..codegen.blocks import LANES, SPAN
from ..codegen.elementwise import zeros
from ..codegen.expr import COLUMN, INDEX, ROW, Expr, arg, fold, maximum, over_row, where
from ..codegen.gpu.attention import in_splits
from ..codegen.indices import checked
from ..codegen.map import Map
from ..codegen.quantised import in_lanes
from ..codegen.strided import Strided, optional_view, views
from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED
from ..runtime.task import Task, scratch_end
from .matmul import IN_F32, Decoding
from .table import lowers

_CHUNK = 128  # keys that are staged, or left out, together
# A kernel reads only those of its blocks of keys that the mask leaves something of. None is longer than this.
_LONGEST_BLOCK = 512
_FEW_QUERIES = 64  # rows of the mask; with more, the staging costs little beside the attention


def staged(
    k: Strided,
    v: Strided,
    mask: Strided | None,
    rows: Strided | None,
    type: str,
    is_read_in_place: Callable[[Strided], bool],
) -> tuple[list[Map], list[Strided]]:
    """The tasks, and then K and V as the kernel reads them. `type` is what a quantised one is decoded to."""
    tasks: list[Map] = []
    results = []
    seen = None
    for source in (k, v):
        is_quantised = source.operand.type in QUANTISED
        if not rows and (not is_quantised or is_read_in_place(source)):
            results.append(source)
            continue
        size, keys, heads, batch = source.sizes
        keys, batch = rows.sizes[:2] if rows else (keys, batch)
        if not tasks and mask and keys > _LONGEST_BLOCK and math.prod(mask.sizes[1:]) <= _FEW_QUERIES:
            seen = Strided.scratch("i32", [ceil_div(keys, _CHUNK)])
            tasks.append(_survey(seen, mask))
        kept = type if is_quantised else source.operand.type
        results.append(Strided.scratch(kept, [size, keys, heads, batch], scratch_end(tasks)))
        tasks.append(_stage(results[-1], source, rows, seen))
    return tasks, results


def _survey(seen: Strided, mask: Strided) -> Map:
    """For each chunk of keys, whether any query may attend to one of them."""
    keys, queries, heads, batch = mask.sizes
    key = ROW * _CHUNK + COLUMN
    by_query = arg(queries)
    by_head = arg(heads)
    exists = key < arg(keys)

    def look(found: Expr, row: Expr) -> Expr:
        plane = row // by_query
        bias = mask.load([key, row % by_query, plane % by_head, plane // by_head], exists)
        return maximum(found, where(bias.equals(-math.inf), 0, where(exists, 1, 0)))

    found = over_row("max", fold(arg(queries * heads * batch), 0, look))
    return Map((_CHUNK, seen.sizes[0]), seen.store([ROW], found))


def _stage(dst: Strided, src: Strided, rows: Strided | None, seen: Strided | None) -> Map:
    size, keys, *outer = dst.sizes
    chunk, *plane = INDEX[2:5]
    spans = size // SPAN if src.block > 1 else 1
    chunks = ceil_div(keys, _CHUNK)
    key = chunk * _CHUNK + (ROW // spans if spans > 1 else ROW)
    exists = key < arg(keys) if keys % _CHUNK else None
    row = key
    readable = exists
    report = list[Expr]()
    if rows:
        row = rows.load([key, plane[1]], exists)
        is_inside, report = checked(maximum(row, 0), src.sizes[1])  # a negative row is padding, and gives 0
        readable = all_of([exists, is_inside, row >= 0])
    origin = [row, plane[0]] if rows else [row, *plane]
    if src.block > 1:
        values = in_lanes(src, ROW % spans, origin, readable)
    else:
        values = [(COLUMN, src.load([COLUMN, *origin], readable))]
    stores = [dst.store([position, key, *plane], value, exists) for position, value in values]
    sizes = (LANES if src.block > 1 else size, min(keys, _CHUNK) * spans, chunks, *outer)
    return Map(sizes, *stores, *report, only_if=_is_within_reach(seen, chunk) if seen else None)


def _is_within_reach(seen: Strided, chunk: Expr) -> Expr:
    reach = _LONGEST_BLOCK // _CHUNK
    count = arg(seen.sizes[0])
    neighbours = [chunk + distance for distance in range(-reach, reach + 1)]
    return reduce(or_, (seen.load([each], (each >= 0) & (each < count)) for each in neighbours)) > 0


@lowers("FLASH_ATTN_EXT", (*FLOATS, *QUANTISED, "i32"), prec_acc=("default", "f32", "bf16", "f16"))
def flash_attn_ext(
    node: Tensor, how: Decoding = IN_F32, is_read_in_place: Callable[[Strided], bool] = lambda source: False
) -> list[Task]:
    """The last task is the attention, unless there are no keys."""
    dst, q, k, v, *_ = views(node)
    mask, sinks, rows = (optional_view(node, slot) for slot in (3, 4, 5))
    if (rows.sizes[0] if rows else k.sizes[1]) == 0:
        return [zeros(dst)]
    staging, (k, v) = staged(k, v, mask, rows, how.type, is_read_in_place)
    by_query = dst.with_axes([dst.axes[axis] for axis in (0, 2, 1, 3)])
    precision = k.operand.type if k.operand.type == v.operand.type else "f32"
    numbers = node.params.scale, node.params.max_bias, node.params.logit_softcap
    return [*staging, Attention(by_query, q, k, v, mask, sinks, *numbers, precision)]


def in_groups(node: Tensor) -> list[Task]:
    """By the kernel of `codegen.gpu`."""
    *staging, task = flash_attn_ext(node)
    return [*staging, *(in_splits(task, scratch_end(staging)) if isinstance(task, Attention) else [task])]
