"""LIGHTNING_INDEXER: a product scores every key for every head, and a formula sums the heads."""

import math
from operator import mul

from ..codegen.expr import COLUMN, INDEX, Expr, arg, fma, fold, maximum, over_row, where
from ..codegen.map import Map
from ..codegen.scratch import Steps
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED
from ..runtime.task import Task
from .matmul import IN_F32, Decoding, product
from .table import lowers


def _sum_heads(dst: Strided, scores: Strided, weights: Strided, mask: Strided, as_rows: bool) -> Map:
    """If `as_rows`, a result's heads are a row of the task, which several work items share."""
    key, token, _, stream = place = INDEX[1:5] if as_rows else INDEX[:4]

    def factors(head: Expr) -> tuple[Expr, Expr]:
        return maximum(0.0, scores.load([key, head, token, stream])), weights.load([head, token, 0, stream])

    bias = mask.load([key, token, 0, stream % arg(mask.sizes[3])])
    heads = scores.sizes[1]
    if as_rows:
        total = over_row("sum", mul(*factors(COLUMN)))
    else:
        total = fold(arg(heads) if heads else 0, 0.0, lambda total, head: fma(*factors(head), total))
    # A masked key may hold anything, even NaN.
    result = where(bias.equals(-math.inf), bias, total + bias)
    return Map((heads, *dst.sizes) if as_rows else dst.sizes, dst.store(place, result))


@lowers("LIGHTNING_INDEXER", FLOATS + QUANTISED)
def lightning_indexer(
    node: Tensor, how: Decoding = IN_F32, takes_blocks: bool = False, few_results: int = 0
) -> list[Task]:
    """With `takes_blocks`, the backend's MatMul takes these quantised keys. `few_results` leave it idle."""
    dst, q, k, weights, mask = views(node)
    tasks = Steps()
    keys, tokens, _, streams = dst.sizes
    size, heads = q.sizes[:2]
    k = k.with_axes([k.axes[axis] for axis in (0, 2, 1, 3)])
    if k.operand.type in QUANTISED and size and not takes_blocks:
        k = tasks.copied(k, how.type)
    precision = "f16" if k.operand.type == "f16" else "f32"  # bf16 is too coarse for the queries
    band = max(how.panel // max(keys * heads * streams, 1), 1)  # the scores are many times the result
    as_rows = heads > 1 and node.layout.count <= few_results
    for first in range(0, tokens, band):
        count = min(band, tokens - first)
        sizes = [heads, keys] if as_rows else [keys, heads]
        scores = Strided.scratch("f32", [*sizes, count, streams], tasks.taken)
        scores = scores.transposed if as_rows else scores
        if heads:
            tasks.append(product(scores, k, q.part(2, first, count), precision))
        out, gains, bias = (each.part(1, first, count) for each in (dst, weights, mask))
        tasks.append(_sum_heads(out, scores, gains, bias, as_rows))
    return tasks
