"""SOFT_MAX and its gradient."""

import math

from ..codegen.attention import alibi_slope
from ..codegen.elementwise import by_rows
from ..codegen.expr import COLUMN, INDEX, arg, fma, maximum, over_row, real, top_number, where
from ..codegen.functions import LARGEST, exp
from ..codegen.map import Map
from ..codegen.strided import optional_view, views
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .table import lowers


@lowers("SOFT_MAX", FLOATS)
def soft_max(node: Tensor) -> list[Map]:
    dst, src, *_ = by_rows(views(node)) if len(node.src) == 1 else views(node)
    mask, sinks = optional_view(node, 1), optional_view(node, 2)
    row, head, batch = INDEX[1:4]
    score = src.load(INDEX) * real(node.params.scale)
    if mask:
        bias = mask.load([COLUMN, row, head % arg(mask.sizes[2]), batch % arg(mask.sizes[3])])
        if node.params.max_bias > 0:
            score = fma(bias, alibi_slope(head, node.ne[2], node.params.max_bias), score)
        else:
            score = score + bias
        score = where(bias.equals(-math.inf), bias, score)  # even if it was NaN
    sink = sinks.load([head]) if sinks else None
    # A finite top gives a wholly masked row the weights 0, not NaN.
    top = maximum(top_number(score), -LARGEST if sink is None else maximum(sink, -LARGEST))
    weight = exp(score - top)
    total = over_row("sum", weight) + (0 if sink is None else exp(sink - top))
    return [Map(dst.sizes, dst.store(INDEX, weight * (1 / where(total.equals(0), 1, total))))]


@lowers("SOFT_MAX_BACK", FLOATS)
def soft_max_back(node: Tensor) -> list[Map]:
    dst, *sources = by_rows(views(node))
    dy, y = (each.load(INDEX) for each in sources)
    factor = y * real(node.params.scale)  # first, or the product could overflow where the result does not
    return [Map(dst.sizes, dst.store(INDEX, (dy - over_row("sum", y * dy)) * factor))]
