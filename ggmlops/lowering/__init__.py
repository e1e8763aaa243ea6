"""Kernel families that all backends share.

A lowering turns a node into tasks. Most tasks are a `Map`: a formula for each element, written once in
the small language of `expr`, which each backend prints into its own template. Sizes and strides are
arguments of the kernel, so only types and layouts cause a compile.
"""

from ..codegen import elementwise, sliding
from ..codegen.strided import LOWERINGS
from . import (
    cumsum,
    dsv4_hc,
    fill,
    im2col,
    indexer,
    matmul,
    moe,
    norm,
    pad,
    pool,
    reduce,
    rope,
    rows,
    set,
    sort,
    ssm,
    train,
    upscale,
)

__all__ = [
    "LOWERINGS",
    "cumsum",
    "dsv4_hc",
    "elementwise",
    "fill",
    "im2col",
    "indexer",
    "matmul",
    "moe",
    "norm",
    "pad",
    "pool",
    "reduce",
    "rope",
    "rows",
    "set",
    "sliding",
    "sort",
    "ssm",
    "train",
    "upscale",
]
