"""IM2COL, and the convolutions that ggml builds from it and a matrix product."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_type
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.samples import layouts, permuted, sources
from .common.sliding import CHANNELS_LAST, last_axes, output_size, under_each_tap
from .copy import cont
from .leaves import new_tensor
from .matmul import mul_mat
from .view import permute, reshape

__all__ = [
    "conv_1d",
    "conv_1d_dw",
    "conv_1d_dw_ph",
    "conv_1d_ph",
    "conv_2d",
    "conv_2d_dw",
    "conv_2d_s1_ph",
    "conv_2d_sk_p0",
    "im2col",
]


def _infer(draft: Draft) -> Result:
    (a, b), (s0, s1, p0, p1, d0, d1, is_2d) = draft.src, draft.params.values()
    type, channels = draft.type or b.type, 2 if is_2d else 1
    require_type("dst_type", type, FLOATS)
    require(
        a.ne[channels] == b.ne[channels],
        f"the kernel a {a.layout} and b {b.layout} must have the same channels, ne[{channels}]",
    )
    taps, width = math.prod(a.ne[: channels + 1]), output_size(0, b.ne[0], a.ne[0], s0, p0, d0)
    if not is_2d:
        require(b.ne[3] == 1, f"without is_2D, b must have ne [L,IC,N], got {b.layout}")
        return Result(type, (taps, width, b.ne[2])[: max(b.rank, 2)])
    require(min(s1, d1) >= 1, f"with is_2D, s1 and d1 must be at least 1, got s1={s1}, d1={d1}")
    height = output_size(1, b.ne[1], a.ne[1], s1, p1, d1)
    return Result(type, (taps, width, height, b.ne[3])[: max(b.rank, 3)])


def unfolded(images: Array, taps: Sequence[int], positions: Sequence[int], steps: Sequence[int]) -> Array:
    """For the references: an array (N, C, ...) as (N, positions..., C, taps...)."""
    result = np.empty((len(images), *positions[::-1], images.shape[1], *taps[::-1]), images.dtype)
    for tap, seen in under_each_tap(images, taps, positions, steps):
        result[last_axes(tap)] = np.moveaxis(seen, 1, -1)
    return result


def _reference(node: Tensor, a: Array, b: Array) -> Array:
    *steps, is_2d = node.params.values()
    rank, images, steps = (2, b, steps) if is_2d else (1, b[0], steps[::2])
    return unfolded(images, node.src[0].ne[:rank], node.ne[1 : rank + 1], steps).reshape(node.ne[::-1])


def _patches(taps: tuple[int, int], b: Tensor, *steps: int, type: str = "f32") -> Tensor:
    s0, s1, p0, p1, d0, d1 = steps
    return im2col(new_tensor("f16", [*taps, b.ne[2]]), b, s0, s1, p0, p1, d0, d1, True, type)


def _samples() -> Iterator[Tensor]:
    yield from (_patches((3, 2), b, 1, 1, 1, 1, 1, 1, type=b.type) for b in sources(FLOATS))
    images = (new_tensor("f32", [37, 12, 9, 2]), permuted("f32", [37, 12, 9, 2], CHANNELS_LAST))
    for b, taps in product(images, ((1, 1), (3, 3), (9, 2))):
        yield _patches(taps, b, 2, 3, 1, 2, 1, 1, type="f16")
        yield _patches(taps, b, 3, 2, 4, 0, 3, 2)
    yield _patches((16, 16), new_tensor("f32", [48, 32, 3]), 16, 16, 0, 0, 1, 1, type="bf16")
    yield _patches((2, 2), new_tensor("f32", [0, 3, 2]), 1, 1, 2, 0, 1, 1)  # padding alone
    for b, taps_across in product(layouts("f32", (40, 5, 2, 1)), (3, 8)):
        yield im2col(new_tensor("f32", [taps_across, 5]), b, 2, 0, 3, 0, 2, 0, False, "f16")


IM2COL = registry.add(
    Op(
        "IM2COL",
        "Each window of b [W,H,IC,N] as one row: [KW*KH*IC,OW,OH,N]. The kernel a gives only its shape.",
        ("a", "b"),
        _infer,
        _reference,
        _samples,
        params=(
            *(Param(f"s{axis}", axis, default=1, minimum=1 - axis) for axis in (0, 1)),
            *(Param(f"p{axis}", 2 + axis, default=0, minimum=0) for axis in (0, 1)),
            *(Param(f"d{axis}", 4 + axis, default=1, minimum=1 - axis) for axis in (0, 1)),
            Param("is_2D", 6, "bool", default=True),
        ),
        tolerance=0,
        benchmarks=lambda: [
            _patches((16, 16), new_tensor("f32", [1024, 1024, 3]), 16, 16, 0, 0, 1, 1, type="f16"),
            _patches((3, 3), new_tensor("f32", [64, 64, 256]), 1, 1, 1, 1, 1, 1, type="f16"),
            _patches((3, 3), new_tensor("f32", [256, 256, 128]), 1, 1, 1, 1, 1, 1, type="f16"),
        ],
    )
)


def im2col(
    a: Tensor, b: Tensor, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int, is_2D: bool, dst_type: str
) -> Tensor:
    """Each window that the kernel `a` `[KW,KH,IC]` sees in `b` `[W,H,IC,N]`, as a row: `[KW*KH*IC,OW,OH,N]`.

    `s` is the stride, `p` the zero padding and `d` the dilation. Without `is_2D`, `a` `[K,IC]` and `b`
    `[L,IC,N]` give `[K*IC,OL,N]`, and `s1`, `p1` and `d1` mean nothing.
    """
    steps: dict[str, Any] = {"s0": s0, "s1": s1, "p0": p0, "p1": p1, "d0": d0, "d1": d1}
    return IM2COL(a, b, type=dst_type, is_2D=is_2D, **steps)


def require_tensors(builder: str, *given: object) -> None:
    for name, each in zip("ab", given, strict=True):
        got = type(each).__name__
        require(isinstance(each, Tensor), f"{builder}: {name} must be a Tensor, got a {got}; see gg.tensor")


def patch_type(a: Tensor, b: Tensor) -> str:
    """One that holds every pixel. ggml rounds them to f16, where 1e5 is infinite."""
    return "f16" if a.type == b.type == "f16" else "f32"


def times_filters(patches: Tensor, a: Tensor, filters: int, batch: int) -> Tensor:
    """Every patch times every filter, packed: [an image's patches, filters, batch]."""
    taps, count = patches.ne[0], math.prod(patches.ne[1:])
    rows, weights, each = reshape(patches, [taps, count]), reshape(a, [taps, filters]), count // max(batch, 1)
    if (a.type, patches.type) == ("f16", "f32"):  # ggml multiplies these two types in this order only
        return cont(permute(reshape(mul_mat(weights, rows), [filters, each, batch]), 1, 0, 2, 3))
    return cont(permute(reshape(mul_mat(rows, weights), [each, batch, filters]), 0, 2, 1, 3))


def conv_1d(a: Tensor, b: Tensor, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """Convolve `b` `[L,IC,N]` with `a` `[K,IC,OC]`, by IM2COL and MUL_MAT: f32 `[OL,OC,N]`."""
    require_tensors("conv_1d", a, b)
    patches = im2col(a, b, s0, 0, p0, 0, d0, 0, False, patch_type(a, b))
    (_, length, batch, _), filters = patches.ne, a.ne[2]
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
    (_, width, height, batch), filters = patches.ne, a.ne[3]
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
