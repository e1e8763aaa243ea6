"""What the attention kernels share."""

import math
from typing import Any

import numpy as np
import triton.language as tl

from ggmlops.codegen.attention import Attention

from ..compiler import jit
from .access import converted, hidden

LOG2_E = tl.constexpr(math.log2(math.e))
# A finite start for a maximum, so that a wholly masked row gives 0 and not NaN.
LOWEST = tl.constexpr(float(np.finfo(np.float32).min))
# The largest weight is this power of two and not 1, so that small ones stay within f16's range.
LIFT = tl.constexpr(14)


def numbers(task: Attention) -> list[Any]:
    """A kernel's arguments `widths`, `sizes`, `groups`, `steps`, `scale`, `max_bias` and `softcap`."""
    k_width, queries, heads, images = task.q.sizes
    v_width, keys = task.v.sizes[:2]
    groups = [hidden(heads // each.sizes[2], images // each.sizes[3]) for each in (task.k, task.v)]
    mask_planes, mask_steps = (task.mask.sizes[2:], task.mask.moves) if task.mask else ((1, 1), (0,) * 4)
    steps = [each.moves for each in (task.dst, task.q, task.k, task.v)]
    return [
        (k_width, v_width),
        hidden(queries, keys, heads),
        (*groups, hidden(*mask_planes)),
        (*steps, mask_steps, task.sinks.strides[0] if task.sinks else 0),
        *map(float, (task.scale, max(task.max_bias, 0), task.softcap)),
    ]


@jit
def narrowed_queries(q: tl.tensor, scale: tl.tensor, OPERAND: tl.constexpr) -> tl.tuple:
    """The rows as OPERAND, each scaled into f16's range if it needs that; and the scale of their scores."""
    if tl.float16 == OPERAND and q.dtype != tl.float16:
        wide = converted(q, tl.float32)
        exponent = tl.maximum(tl.max(wide.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1) >> 23, 15)[:, None]
        q = wide * ((268 - exponent) << 23).to(tl.float32, bitcast=True)
        scale *= ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    return converted(q, OPERAND), scale


@jit
def scaled(
    products: tl.tensor, scale: tl.tensor, softcap: tl.tensor, HAS_CAP: tl.constexpr, UNIT: tl.constexpr = 1.0
) -> tl.tensor:
    """Scores times UNIT. With LOG2_E they suit the exponential that a GPU has, but a large mask overflows."""
    if HAS_CAP:
        products = _tanh(products * (scale / softcap))
        scale = softcap
    return products * (scale * UNIT)


@jit
def exp(scores: tl.tensor, UNIT: tl.constexpr = 1.0) -> tl.tensor:
    return tl.exp2(scores * (LOG2_E / UNIT))


@jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@jit
def mask_factor(head: tl.tensor, heads: tl.tensor, max_bias: tl.tensor) -> tl.tensor:
    """ALiBi's slope, which is 1 without it."""
    whole = tl.exp2(tl.floor(tl.log2(tl.cast(heads, tl.float32) + 0.5)))
    return tl.exp2(-max_bias / whole * tl.where(head < whole, head + 1.0, head - whole + 0.5))


@jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the quotient would cancel, so the series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.02, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
