"""LIGHTNING_INDEXER: a product scores every key for every head, and a formula sums the heads."""

import math

from ..codegen.expr import INDEX, Expr, arg, fma, fold, maximum, where
from ..codegen.map import Map
from ..codegen.scratch import Steps
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED
from ..runtime.task import Task
from .matmul import IN_F32, Decoding, product
from .table import lowers


def _sum_heads(dst: Strided, scores: Strided, weights: Strided, mask: Strided) -> Map:
    key, token, _, stream = INDEX[:4]

    def add(total: Expr, head: Expr) -> Expr:
        score = maximum(0.0, scores.load([key, head, token, stream]))
        return fma(score, weights.load([head, token, 0, stream]), total)

    bias = mask.load([key, token, 0, stream % arg(mask.sizes[3])])
    heads = scores.sizes[1]
    total = fold(arg(heads) if heads else 0, 0.0, add)
    # A masked key may hold anything, even NaN.
    return Map(dst.sizes, dst.store(INDEX, where(bias.equals(-math.inf), bias, total + bias)))


@lowers("LIGHTNING_INDEXER", FLOATS + QUANTISED)
def lightning_indexer(node: Tensor, how: Decoding = IN_F32, takes_blocks: bool = False) -> list[Task]:
    """With `takes_blocks`, the backend's MatMul takes these quantised keys."""
    dst, q, k, weights, mask = views(node)
    tasks = Steps()
    keys, tokens, _, streams = dst.sizes
    size, heads = q.sizes[:2]
    k = k.with_axes([k.axes[axis] for axis in (0, 2, 1, 3)])
    if k.operand.type in QUANTISED and size and not takes_blocks:
        k = tasks.copied(k, how.type)
    precision = "f16" if k.operand.type == "f16" else "f32"  # bf16 is too coarse for the queries
    band = max(how.panel // max(keys * heads * streams, 1), 1)  # the scores are many times the result
    for first in range(0, tokens, band):
        count = min(band, tokens - first)
        scores = Strided.scratch("f32", [keys, heads, count, streams], tasks.taken)
        if heads:
            tasks.append(product(scores, k, q.part(2, first, count), precision))
        out, gains, bias = (each.part(1, first, count) for each in (dst, weights, mask))
        tasks.append(_sum_heads(out, scores, gains, bias))
    return tasks
