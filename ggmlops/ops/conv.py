"""Convolutions: those that are one node each, and those that ggml builds from IM2COL and a product.

In those over three axes, channels and the batch share the fourth, with channels fastest.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, TYPES, Array
from .common.gradients import gradient_of, shaped, untiled, wide
from .common.samples import layouts, permuted, sources
from .common.sliding import CHANNELS_LAST, correlated, output_size, under_each_tap
from .copy import cont
from .im2col import (
    IM2COL_3D,
    SAME_3D,
    STEPS_3D,
    im2col,
    im2col_3d,
    positions_3d,
    steps_by_name,
    volumes,
    volumes_gradient,
)
from .leaves import new_tensor
from .matmul import mul_mat, rounded_to_weights
from .view import part, permute, reshape

__all__ = [
    "conv_1d",
    "conv_1d_dw",
    "conv_1d_dw_ph",
    "conv_1d_ph",
    "conv_2d",
    "conv_2d_direct",
    "conv_2d_dw",
    "conv_2d_dw_direct",
    "conv_2d_s1_ph",
    "conv_2d_sk_p0",
    "conv_3d",
    "conv_3d_direct",
]


def _infer_depthwise(draft: Draft) -> Result:
    a, b = draft.src
    s0, s1, p0, p1, d0, d1 = draft.params.values()
    channels = b.ne[2]
    size = TYPES[b.type].size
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
    a, b = draft.src
    s0, s1, p0, p1, d0, d1 = draft.params.values()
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


def require_tensors(builder: str, *given: object) -> None:
    for name, each in zip("ab", given, strict=True):
        got = type(each).__name__
        require(isinstance(each, Tensor), f"{builder}: {name} must be a Tensor, got a {got}; see gg.tensor")


def patch_type(a: Tensor, b: Tensor) -> str:
    """One that holds every pixel. ggml rounds them to f16, where 1e5 is infinite."""
    return "f16" if a.type == b.type == "f16" else "f32"


def times_filters(patches: Tensor, a: Tensor, filters: int, batch: int) -> Tensor:
    """Every patch times every filter, packed: [an image's patches, filters, batch]."""
    taps = patches.ne[0]
    count = math.prod(patches.ne[1:])
    rows = reshape(patches, [taps, count])
    weights = reshape(a, [taps, filters])
    each = count // max(batch, 1)
    if (a.type, patches.type) == ("f16", "f32"):  # ggml multiplies these two types in this order only
        return cont(permute(reshape(mul_mat(weights, rows), [filters, each, batch]), 1, 0, 2, 3))
    return cont(permute(reshape(mul_mat(rows, weights), [each, batch, filters]), 0, 2, 1, 3))


def conv_1d(a: Tensor, b: Tensor, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """Convolve `b` `[L,IC,N]` with `a` `[K,IC,OC]`, by IM2COL and MUL_MAT: f32 `[OL,OC,N]`."""
    require_tensors("conv_1d", a, b)
    patches = im2col(a, b, s0, 0, p0, 0, d0, 0, False, patch_type(a, b))
    _, length, batch, _ = patches.ne
    filters = a.ne[2]
    return reshape(
        times_filters(patches, a, filters, batch), [length, filters, batch][: min(max(b.rank, 2), 3)]
    )


def conv_1d_ph(a: Tensor, b: Tensor, s: int = 1, d: int = 1) -> Tensor:
    """`conv_1d`, padded by half the kernel."""
    require_tensors("conv_1d_ph", a, b)
    return conv_1d(a, b, s, a.ne[0] // 2, d)


def conv_1d_dw(a: Tensor, b: Tensor, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """Convolve each channel of `b` `[L,C,N]` with its own kernel in `a` `[K,1,C]`: f32 `[OL,C,N]`."""
    require_tensors("conv_1d_dw", a, b)
    length, channels, batch, _ = b.ne
    require(a.ne[1:] == (1, channels, 1), f"conv_1d_dw: a must have ne [K,1,{channels}], got {a.layout}")
    signals = reshape(b, [length, 1, channels * batch])
    patches = im2col(a, signals, s0, 0, p0, 0, d0, 0, False, patch_type(a, b))
    products = mul_mat(a, reshape(patches, [*patches.ne[:2], channels, batch]))
    return reshape(products, [patches.ne[1], *b.ne[1 : b.rank]])


def conv_1d_dw_ph(a: Tensor, b: Tensor, s0: int = 1, d0: int = 1) -> Tensor:
    """`conv_1d_dw`, padded by half the kernel."""
    require_tensors("conv_1d_dw_ph", a, b)
    return conv_1d_dw(a, b, s0, a.ne[0] // 2, d0)


def conv_2d(
    a: Tensor, b: Tensor, s0: int = 1, s1: int = 1, p0: int = 0, p1: int = 0, d0: int = 1, d1: int = 1
) -> Tensor:
    """Convolve `b` `[W,H,IC,N]` with `a` `[KW,KH,IC,OC]`, by IM2COL and MUL_MAT: f32 `[OW,OH,OC,N]`.

    `conv_2d_direct` is one node.
    """
    require_tensors("conv_2d", a, b)
    patches = im2col(a, b, s0, s1, p0, p1, d0, d1, True, patch_type(a, b))
    _, width, height, batch = patches.ne
    filters = a.ne[3]
    return reshape(
        times_filters(patches, a, filters, batch), [width, height, filters, batch][: max(b.rank, 3)]
    )


def conv_2d_sk_p0(a: Tensor, b: Tensor) -> Tensor:
    """`conv_2d` with the kernel's size as the stride, and no padding: a patch embedding."""
    require_tensors("conv_2d_sk_p0", a, b)
    return conv_2d(a, b, *a.ne[:2])


def conv_2d_s1_ph(a: Tensor, b: Tensor) -> Tensor:
    """`conv_2d` with stride 1, padded by half the kernel."""
    require_tensors("conv_2d_s1_ph", a, b)
    return conv_2d(a, b, 1, 1, a.ne[0] // 2, a.ne[1] // 2)


def conv_2d_dw(
    a: Tensor, b: Tensor, s0: int = 1, s1: int = 1, p0: int = 0, p1: int = 0, d0: int = 1, d1: int = 1
) -> Tensor:
    """Convolve each channel of `b` `[W,H,C,N]` with its own kernel in `a` `[KW,KH,1,C]`, as f32.

    `conv_2d_dw_direct` is one node.
    """
    require_tensors("conv_2d_dw", a, b)
    channels, batch = b.ne[2:]
    require(a.ne[2] * a.ne[3] == channels, f"conv_2d_dw: a must have ne [KW,KH,1,{channels}], got {a.layout}")
    kernels, planes = reshape(a, [*a.ne[:2], 1, channels]), reshape(b, [*b.ne[:2], 1, channels * batch])
    patches = im2col(kernels, planes, s0, s1, p0, p1, d0, d1, True, patch_type(a, b))
    taps, width, height, _ = patches.ne
    by_channel = reshape(patches, [taps, width * height, channels, batch])
    return reshape(mul_mat(reshape(a, [taps, 1, channels]), by_channel), [width, height, *b.ne[2 : b.rank]])


def conv_3d(
    a: Tensor, b: Tensor, IC: int,
    s0: int = 1, s1: int = 1, s2: int = 1, p0: int = 0, p1: int = 0, p2: int = 0,
    d0: int = 1, d1: int = 1, d2: int = 1,
) -> Tensor:  # fmt: skip
    """Convolve `b` `[W,H,D,IC*N]` with `a` `[KW,KH,KD,IC*OC]`, by IM2COL_3D and MUL_MAT: `[OW,OH,OD,OC*N]`.

    `conv_3d_direct` is one node.
    """
    require_tensors("conv_3d", a, b)
    patches = im2col_3d(a, b, IC, s0, s1, s2, p0, p1, p2, d0, d1, d2, patch_type(a, b))
    filters, spare = divmod(a.ne[3], IC)
    batch, left = divmod(b.ne[3], IC)
    require(not spare and not left, f"conv_3d: IC={IC} must divide ne[3] of a {a.layout} and b {b.layout}")
    width, height, depth = *patches.ne[1:3], output_size(2, b.ne[2], a.ne[2], s2, p2, d2)
    return reshape(times_filters(patches, a, filters, batch), [width, height, depth, filters * batch])


def _infer_direct(draft: Draft) -> Result:
    a, b = draft.src
    *_, c, n, oc = draft.params.values()
    require(a.ne[3] == c * oc, f"ne[3] of the kernel a must be c*oc = {c * oc}, got {a.layout}")
    require(b.ne[3] == c * n, f"ne[3] of b must be c*n = {c * n}, got {b.layout}")
    return Result("f32", (*positions_3d(draft, least_taps=0), oc * n))


def _reference_direct(node: Tensor, a: Array, b: Array) -> Array:
    *steps, c, n, oc = node.params.values()
    kernels, volumes = a.reshape(oc, c, *a.shape[1:]), b.reshape(n, c, *b.shape[1:])
    return correlated(kernels, volumes, node.ne[:3], steps).reshape(node.ne[::-1])


def _direct(taps: Sequence[int], b: Tensor, steps: Sequence[Any], c: int = 3, oc: int = 5) -> Tensor:
    return conv_3d_direct(new_tensor(b.type, [*taps, c * oc]), b, *steps, c, b.ne[3] // c, oc)  # type: ignore[call-arg]


def _direct_samples() -> Iterator[Tensor]:
    yield from (_direct(*each) for each in volumes())
    yield _direct((0, 1, 1), new_tensor("f32", [2, 2, 2, 3]), SAME_3D)  # a sum of nothing


CONV_3D = registry.add(
    Op(
        "CONV_3D",
        "Correlate the volumes b [W,H,D,c*n] with the kernels a [KW,KH,KD,c*oc]: f32 [OW,OH,OD,oc*n].",
        ("a", "b"),
        _infer_direct,
        _reference_direct,
        _direct_samples,
        params=(
            *STEPS_3D,
            *(Param(name, 9 + k, default=1, minimum=0) for k, name in enumerate(("c", "n", "oc"))),
        ),
        tolerance=5e-4,
        rounds=rounded_to_weights,
        benchmarks=lambda: [_direct((3, 3, 3), new_tensor("f32", [52, 30, 4, 96]), SAME_3D, 96, 96)],
    )
)


def conv_3d_direct(
    a: Tensor, b: Tensor,
    s0: int, s1: int, s2: int, p0: int, p1: int, p2: int, d0: int, d1: int, d2: int, c: int, n: int, oc: int,
) -> Tensor:  # fmt: skip
    """Convolve `n` volumes of `c` channels, `b` `[W,H,D,c*n]`, with `a` `[KW,KH,KD,c*oc]`.

    The result is f32 `[OW,OH,OD,oc*n]`. `s` is the stride, `p` the zero padding and `d` the dilation. If `a`
    is f16 or bf16, `b` may be rounded to that type.
    """
    return CONV_3D(a, b, c=c, n=n, oc=oc, **steps_by_name(s0, s1, s2, p0, p1, p2, d0, d1, d2))


def kernel_gradient(kernel: Tensor, images: Tensor, dy: Tensor, **steps: Any) -> Tensor:
    """In a dense convolution of planes."""
    width, height, filters, batch = dy.ne
    patches = im2col(kernel, images, is_2D=True, dst_type="f32", **steps)
    by_image = (
        shaped(patches, patches.ne[0], width * height, batch),
        shaped(dy, width * height, filters, batch),
    )
    return shaped(
        untiled(ops.out_prod(by_image[0], ops.transpose(by_image[1])), [patches.ne[0], filters]), *kernel.ne
    )


def _steps(node: Tensor) -> dict[str, Any]:
    return dict(zip(("s0", "s1", "p0", "p1", "d0", "d1"), node.params.values(), strict=True))


@gradient_of("CONV_2D")
def _dense_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    a, b = node.src
    width, height, filters, batch = dy.ne
    taps = a.layout.count // filters
    of_patches = ops.out_prod(shaped(wide(a), taps, filters), shaped(dy, width * height, filters, batch))
    of_images = ops.im2col_back(
        shaped(of_patches, taps, width, height, batch), a, b.ne, is_2D=True, **_steps(node)
    )
    return lambda: kernel_gradient(a, b, dy, **_steps(node)), of_images


@gradient_of("CONV_2D_DW")
def _depthwise_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    a, b = node.src
    width, height, channels, batch = dy.ne
    taps, count = a.ne[0] * a.ne[1], width * height
    one, planes = part(a, 3, 0, 1), shaped(b, *b.ne[:2], 1, channels * batch)
    patches = shaped(
        im2col(one, planes, is_2D=True, dst_type="f32", **_steps(node)), taps, count, channels, batch
    )
    of_kernels = untiled(ops.out_prod(patches, shaped(dy, 1, count, channels, batch)), [taps, 1, channels])
    of_patches = ops.out_prod(shaped(wide(a), taps, 1, channels), shaped(dy, count, 1, channels, batch))
    of_patches = shaped(of_patches, taps, width, height, channels * batch)
    return shaped(of_kernels, *a.ne), shaped(
        ops.im2col_back(of_patches, one, planes.ne, is_2D=True, **_steps(node)), *b.ne
    )


@gradient_of("CONV_3D")
def _volumes_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    a, b = node.src
    *steps, channels, batch, filters = node.params.values()
    patches = IM2COL_3D(a, b, type="f32", IC=channels, **steps_by_name(*steps))
    taps, count = patches.ne[0], math.prod(dy.ne[:3])
    dy = shaped(dy, count, filters, batch)
    of_kernels = untiled(
        ops.out_prod(shaped(patches, taps, count, batch), ops.transpose(dy)), [taps, filters]
    )
    return shaped(of_kernels, *a.ne), volumes_gradient(
        patches, ops.out_prod(shaped(wide(a), taps, filters), dy)
    )
