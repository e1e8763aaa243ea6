"""Kernel families that all backends share.

A lowering turns a node into tasks. Most tasks are a `Map`: a formula for each element, written once in
the small language of `expr`, which each backend prints into its own template. Sizes and strides are
arguments of the kernel, so only types and layouts cause a compile.
"""

from . import (
    convolution,
    cumulative,
    elementwise,
    experts,
    gather,
    normalisation,
    parts,
    pooling,
    positional,
    products,
    recurrent,
    reduction,
    remap,
    resizing,
    rotary,
    scoring,
    sliding,
    sorting,
    streams,
    training,
)
from .tasks import LOWERINGS

__all__ = [
    "LOWERINGS",
    "convolution",
    "cumulative",
    "elementwise",
    "experts",
    "gather",
    "normalisation",
    "parts",
    "pooling",
    "positional",
    "products",
    "recurrent",
    "reduction",
    "remap",
    "resizing",
    "rotary",
    "scoring",
    "sliding",
    "sorting",
    "streams",
    "training",
]
