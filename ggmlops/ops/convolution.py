"""Convolutions."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from ..descriptors import Draft, Op, Result, registry, require
from ..graph import Tensor
from ..leaves import new_tensor
from ..params import Param
from ..types import FLOATS, TYPES, Array
from .sampling import layouts, permuted, sources

__all__ = ["conv_2d_dw_direct"]


def output_size(axis: int, n: int, taps: int, stride: int, pad: int, dilation: int) -> int:
    reach = dilation * (taps - 1) + 1
    require(taps >= 1, f"the kernel is empty on axis {axis}")
    if n == 0 and reach > 2 * pad:
        return 0
    require(reach <= n + 2 * pad, f"the kernel spans {reach} on axis {axis}, the padded input {n + 2 * pad}")
    return (n + 2 * pad - reach) // stride + 1


def _infer_depthwise(draft: Draft) -> Result:
    (a, b), (s0, s1, p0, p1, d0, d1) = draft.src, draft.params.values()
    channels, size = b.ne[2], TYPES[b.type].size
    require(a.ne[2:] == (1, channels), f"the kernel a must have ne [KW,KH,1,{channels}], got {a.layout}")
    width = output_size(0, b.ne[0], a.ne[0], s0, p0, d0)
    height = output_size(1, b.ne[1], a.ne[1], s1, p1, d1)
    ne = (width, height, *b.ne[2 : b.rank])
    if b.nb[1] > b.nb[0] > b.nb[2] == size:  # channels last stay last
        pixel = channels * size
        return Result(b.type, ne, [pixel, width * pixel, size, width * height * pixel])
    return Result(b.type, ne)


def _reference_depthwise(node: Tensor, a: Array, b: Array) -> Array:
    s0, s1, p0, p1, d0, d1 = node.params.values()
    padded = np.pad(b, [(0, 0), (0, 0), (p1, p1), (p0, p0)])
    result = np.zeros(node.ne[::-1])
    for y, x in np.ndindex(a.shape[2:]):
        seen = padded[:, :, y * d1 :: s1, x * d0 :: s0][:, :, : node.ne[1], : node.ne[0]]
        result += seen * a[:, 0, y, x, None, None]
    return result


def _depthwise_samples() -> Iterator[Tensor]:
    for b in sources(FLOATS):
        yield conv_2d_dw_direct(new_tensor(b.type, [3, 2, 1, b.ne[2]]), b, 1, 1, 1, 1)
    channels_last = permuted("f32", [17, 12, 19, 2], (2, 0, 1, 3))
    images = (new_tensor("f32", [37, 12, 19, 2]), channels_last)
    kernels = (*layouts("f32", (3, 3, 1, 19)), permuted("f16", [5, 2, 1, 19], (3, 2, 0, 1)))
    yield from (conv_2d_dw_direct(a, b) for a, b in product(kernels, images))
    for b, steps in product(images, ((2, 3, 1, 2, 1, 1), (1, 2, 4, 0, 3, 2))):
        yield conv_2d_dw_direct(kernels[0], b, *steps)


CONV_2D_DW = registry.add(
    Op(
        "CONV_2D_DW",
        "Correlate each channel of b [W,H,C,N] with its own kernel in a [KW,KH,1,C].",
        ("a", "b"),
        _infer_depthwise,
        _reference_depthwise,
        _depthwise_samples,
        params=(
            *(Param(f"stride{axis}", axis, default=1, minimum=1) for axis in (0, 1)),
            *(Param(f"pad{axis}", 2 + axis, default=0, minimum=0) for axis in (0, 1)),
            *(Param(f"dilation{axis}", 4 + axis, default=1, minimum=1) for axis in (0, 1)),
        ),
        benchmarks=lambda: [
            conv_2d_dw_direct(
                new_tensor("f32", [3, 3, 1, 128]), new_tensor("f32", [512, 512, 128]), 1, 1, 1, 1
            )
        ],
    )
)


def conv_2d_dw_direct(
    a: Tensor,
    b: Tensor,
    stride0: int = 1,
    stride1: int = 1,
    pad0: int = 0,
    pad1: int = 0,
    dilation0: int = 1,
    dilation1: int = 1,
) -> Tensor:
    """Depthwise convolution of the images `b` `[W,H,C,N]` with the kernels `a` `[KW,KH,1,C]`.

    The kernel is not flipped. If the channels of `b` are fastest in memory, so are the result's.
    """
    return CONV_2D_DW(
        a, b, stride0=stride0, stride1=stride1, pad0=pad0, pad1=pad1, dilation0=dilation0, dilation1=dilation1
    )
