"""Convolutions that are one node each."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, TYPES, Array
from .common.samples import layouts, permuted, sources
from .common.sliding import CHANNELS_LAST, correlated, output_size, under_each_tap
from .leaves import new_tensor
from .matmul import rounded_to_weights

__all__ = ["conv_2d_direct", "conv_2d_dw_direct", "conv_transpose_2d_p0"]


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
    result = np.zeros(node.ne[::-1])
    for (y, x), seen in under_each_tap(b, node.src[0].ne[:2], node.ne, list(node.params.values())):
        result += seen * a[:, 0, y, x, None, None]
    return result


def _depthwise_samples() -> Iterator[Tensor]:
    for b in sources(FLOATS):
        yield conv_2d_dw_direct(new_tensor(b.type, [3, 2, 1, b.ne[2]]), b, 1, 1, 1, 1)
    channels_last = permuted("f32", [17, 12, 19, 2], CHANNELS_LAST)
    images = (new_tensor("f32", [37, 12, 19, 2]), channels_last)
    kernels = (*layouts("f32", (3, 3, 1, 19)), permuted("f16", [5, 2, 1, 19], (3, 2, 0, 1)))
    yield from (conv_2d_dw_direct(a, b) for a, b in product(kernels, images))
    for b, steps in product(images, ((2, 3, 1, 2, 1, 1), (1, 2, 4, 0, 3, 2))):
        yield conv_2d_dw_direct(kernels[0], b, *steps)
    yield conv_2d_dw_direct(kernels[0], new_tensor("f32", [2, 2, 19]), 2, 3)  # the window overhangs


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


def _infer_dense(draft: Draft) -> Result:
    (a, b), (s0, s1, p0, p1, d0, d1) = draft.src, draft.params.values()
    require(a.ne[2] == b.ne[2], f"the kernel a must have ne [KW,KH,{b.ne[2]},OC], got {a.layout}")
    width = output_size(0, b.ne[0], a.ne[0], s0, p0, d0)
    height = output_size(1, b.ne[1], a.ne[1], s1, p1, d1)
    return Result(b.type, (width, height, a.ne[3], b.ne[3])[: max(b.rank, 3)])


def _reference_dense(node: Tensor, a: Array, b: Array) -> Array:
    return correlated(a, b, node.ne[:2], list(node.params.values()))


def _dense(type: str, kernel: Sequence[int], image: Sequence[int], *steps: int) -> Tensor:
    return conv_2d_direct(new_tensor(type, kernel), new_tensor("f32", image), *steps)


def _dense_samples() -> Iterator[Tensor]:
    for b in sources(FLOATS):
        yield conv_2d_direct(new_tensor(b.type, [3, 2, b.ne[2], 2]), b, 1, 1, 1, 1)
    images = (new_tensor("f32", [21, 12, 9, 2]), permuted("f32", [21, 12, 9, 2], CHANNELS_LAST))
    kernels = (*layouts("f32", (3, 2, 9, 5)), new_tensor("f16", [3, 3, 9, 17]))
    kernels += tuple(new_tensor(type, [1, 1, 9, 5]) for type in ("f32", "bf16"))
    yield from (conv_2d_direct(a, b) for a, b in product(kernels, images))
    for b, steps in product(images, ((2, 3, 1, 2, 1, 1), (1, 2, 4, 0, 3, 2))):
        yield conv_2d_direct(kernels[0], b, *steps)
    yield _dense("f32", [1, 1, 9, 5], [21, 12, 9], 2, 1, 0, 1)
    yield _dense("f16", [16, 16, 3, 10], [48, 32, 3], 16, 16)
    yield _dense("f32", [9, 2, 3, 4], [30, 5, 3, 2], 4, 1, 3, 1)
    yield _dense("f32", [3, 3, 2, 4], [2, 2, 2], 2, 3)  # the window overhangs
    yield _dense("f32", [3, 3, 0, 2], [5, 4, 0])
    yield _dense("f32", [7, 7, 5, 2], [201, 190, 5, 2], 1, 1, 3, 3)  # patches for more than one band


CONV_2D = registry.add(
    Op(
        "CONV_2D",
        "Correlate the images b [W,H,IC,N] with the kernels a [KW,KH,IC,OC]: [OW,OH,OC,N].",
        ("a", "b"),
        _infer_dense,
        _reference_dense,
        _dense_samples,
        params=(
            *(Param(f"s{axis}", axis, default=1, minimum=1) for axis in (0, 1)),
            *(Param(f"p{axis}", 2 + axis, default=0, minimum=0) for axis in (0, 1)),
            *(Param(f"d{axis}", 4 + axis, default=1, minimum=1) for axis in (0, 1)),
        ),
        tolerance=5e-4,
        rounds=rounded_to_weights,
        benchmarks=lambda: [
            _dense("f32", [16, 16, 3, 768], [1024, 1024, 3], 16, 16),
            *(_dense(type, [3, 3, 256, 256], [64, 64, 256], 1, 1, 1, 1) for type in ("f32", "f16")),
        ],
    )
)


def conv_2d_direct(
    a: Tensor, b: Tensor, s0: int = 1, s1: int = 1, p0: int = 0, p1: int = 0, d0: int = 1, d1: int = 1
) -> Tensor:
    """Convolve the images `b` `[W,H,IC,N]` with the kernels `a` `[KW,KH,IC,OC]`: `[OW,OH,OC,N]`.

    `s` is the stride, `p` the zero padding and `d` the dilation. The kernel is not flipped. The result has
    the type of `b`. If `a` is f16 or bf16, `b` may be rounded to that type; sums are f32.
    """
    return CONV_2D(a, b, s0=s0, s1=s1, p0=p0, p1=p1, d0=d0, d1=d1)


def _infer_transposed(draft: Draft) -> Result:
    (a, b), stride = draft.src, draft.params.stride
    require(a.ne[3] == b.ne[2], f"the kernel a must have ne [KW,KH,OC,{b.ne[2]}], got {a.layout}")
    require(min(a.ne[:2]) >= 1, f"the kernel a is empty: {a.layout}")
    width, height = (n and (n - 1) * stride + taps for n, taps in zip(b.ne[:2], a.ne[:2], strict=True))
    return Result("f32", (width, height, a.ne[2], b.ne[3])[: max(b.rank, 3)])


def _reference_transposed(node: Tensor, a: Array, b: Array) -> Array:
    result, stride, (height, width) = np.zeros(node.ne[::-1]), node.params.stride, b.shape[2:]
    for y, x in np.ndindex(a.shape[2:]):
        stamped = result[:, :, y::stride, x::stride][:, :, :height, :width]
        stamped += np.einsum("nchw,co->nohw", b, a[:, :, y, x], optimize=True)
    return result


def _transposed(type: str, kernel: Sequence[int], image: Sequence[int], stride: int) -> Tensor:
    return conv_transpose_2d_p0(new_tensor(type, kernel), new_tensor("f32", image), stride)


def _transposed_samples() -> Iterator[Tensor]:
    yield from (conv_transpose_2d_p0(new_tensor(b.type, [3, 2, 2, b.ne[2]]), b, 2) for b in sources(FLOATS))
    image = permuted("f32", [19, 6, 9, 2], CHANNELS_LAST)
    yield from (conv_transpose_2d_p0(a, image, 2) for a in layouts("f32", (2, 2, 5, 9)))
    yield from (_transposed("f16", [3, 2, 5, 9], [19, 6, 9], stride) for stride in (1, 3, 4))
    yield _transposed("f32", [7, 6, 2, 3], [5, 4, 3], 1)
    yield _transposed("f32", [2, 2, 3, 0], [5, 4, 0], 2)


CONV_TRANSPOSE_2D = registry.add(
    Op(
        "CONV_TRANSPOSE_2D",
        "Each pixel of b [W,H,IC,N] stamps the kernels a [KW,KH,OC,IC], stride apart: f32 [OW,OH,OC,N].",
        ("a", "b"),
        _infer_transposed,
        _reference_transposed,
        _transposed_samples,
        params=(Param("stride", 0, default=1, minimum=1),),
        tolerance=5e-4,
        rounds=rounded_to_weights,
        benchmarks=lambda: [_transposed("f32", [2, 2, 64, 256], [64, 64, 256], 2)],
    )
)


def conv_transpose_2d_p0(a: Tensor, b: Tensor, stride: int) -> Tensor:
    """Transposed convolution of `b` `[W,H,IC,N]` with `a` `[KW,KH,OC,IC]`, with no padding.

    The result is f32 `[(W-1)*stride + KW, (H-1)*stride + KH, OC, N]`.
    """
    return CONV_TRANSPOSE_2D(a, b, stride=stride)
