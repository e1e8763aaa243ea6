"""The ops that scale each row by a reduction of it."""

import math
from collections.abc import Sequence

from ..graph import Tensor
from .elementwise import simplify
from .expr import COLUMN, INDEX, Expr, arg, fma, maximum, over_row, real, to_float, where
from .functions import LARGEST, exp, sqrt
from .tasks import Map, Strided, lowers, views


def by_rows(tensors: Sequence[Strided]) -> list[Strided]:
    """The same rows, numbered by the fewest axes."""
    outer = simplify([tensor.with_axes(tensor.axes[1:]) for tensor in tensors])
    return [each.with_axes([each.axes[0], *rows.axes]) for each, rows in zip(tensors, outer, strict=True)]


@lowers("NORM RMS_NORM")
def norm(node: Tensor) -> list[Map]:
    dst, src = by_rows(views(node))
    x, count = src.load(INDEX), real(node.ne[0])
    if node.op.name == "NORM":
        x = x - src.load([0, *INDEX[1:]])  # or a mean far from zero would round the spread away
        x = x - over_row("sum", x) / count
    scale = 1 / sqrt(over_row("sum", x * x) / count + real(node.params.eps))
    return [Map(dst.sizes, dst.store(INDEX, x * scale))]


def alibi_slope(head: Expr, heads: int, max_bias: float) -> Expr:
    """What a head multiplies its mask by."""
    whole = 1 << (heads.bit_length() - 1)
    steps = where(head < arg(whole), to_float(head) + 1, to_float(head - arg(whole)) + 0.5)
    return exp(steps * real(-max_bias / whole * math.log(2)))


@lowers("SOFT_MAX")
def soft_max(node: Tensor) -> list[Map]:
    dst, src, *_ = by_rows(views(node)) if len(node.src) == 1 else views(node)
    mask, sinks = (
        Strided.of(slot, each) if each else None for slot, each in enumerate((*node.src, None, None)[1:3], 1)
    )
    row, head, batch = INDEX[1:4]
    score = src.load(INDEX) * real(node.params.scale)
    if mask:
        bias = mask.load([COLUMN, row, head % arg(mask.sizes[2]), batch % arg(mask.sizes[3])])
        if node.params.max_bias > 0:
            score = fma(bias, alibi_slope(head, node.ne[2], node.params.max_bias), score)
        else:
            score = score + bias
    sink = sinks.load([head]) if sinks else None
    # A finite top gives a wholly masked row the weights 0, not NaN.
    top = maximum(over_row("max", score), -LARGEST if sink is None else maximum(sink, -LARGEST))
    weight = exp(score - top)
    total = over_row("sum", weight) + (0 if sink is None else exp(sink - top))
    return [Map(dst.sizes, dst.store(INDEX, weight * (1 / where(total.equals(0), 1, total))))]
