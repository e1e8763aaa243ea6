"""Ops that add overlapping windows up: the adjoints of IM2COL and of a convolution."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, unless_packed
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import Array
from .common.samples import permuted, windowed
from .common.sliding import last_axes, summed_back
from .im2col import IM2COL
from .leaves import new_tensor
from .matmul import rounded_to_weights

__all__ = ["col2im_1d", "conv_transpose_1d", "im2col_back"]


def _length(n: int, taps: int, stride: int, pad: int, dilation: int = 1) -> int:
    require(taps >= 1, "the kernel is empty")
    whole = n and (n - 1) * stride + (taps - 1) * dilation + 1
    require(whole > 2 * pad or not n, f"p0={pad} crops all {whole} elements of the result")
    return max(whole - 2 * pad, 0)


def _infer_back(draft: Draft) -> Result:
    (a, b), ne = draft.src, draft.wanted_ne()
    rows = IM2COL.infer(Draft((b, new_tensor("f32", ne)), draft.params)).ne
    require(a.ne == (*rows, 1, 1)[:4], f"the gradient a must have IM2COL's ne={list(rows)}, got {a.layout}")
    return Result("f32", ne)


def _reference_back(node: Tensor, a: Array, b: Array) -> Array:
    *steps, is_2d = node.params.values()
    rank = 1 + is_2d
    taps, positions, shape = node.src[1].ne[:rank], node.src[0].ne[1:], node.ne[: rank + 2][::-1]
    patches = np.moveaxis(a.reshape(shape[0], *positions[:rank][::-1], shape[1], *taps[::-1]), rank + 1, 1)
    steps = steps if is_2d else steps[::2]
    return summed_back(shape, taps, positions, steps, lambda tap: patches[last_axes(tap)]).reshape(
        node.ne[::-1]
    )


def _gradient(
    taps: Sequence[int], ne: Sequence[int], *steps: Any, make: Any = new_tensor, type: str = "f32"
) -> Tensor:
    kernel = new_tensor("f16", [*taps, ne[len(taps)]])
    params: dict[str, Any] = dict(
        zip((param.name for param in IM2COL.params), (*steps, len(taps) == 2), strict=True)
    )
    rows = IM2COL(kernel, new_tensor("f32", ne), **params)
    return im2col_back(make(type, rows.ne), kernel, ne, **params)


def _back_samples() -> Iterator[Tensor]:
    images = (37, 9, 3, 2)
    yield from (_gradient((3, 2), images, *steps) for steps in ((1, 1, 1, 1, 1, 1), (3, 2, 4, 0, 2, 3)))
    yield _gradient((9, 8), images, 8, 8, 0, 0, 1, 1, make=windowed, type="f16")
    yield _gradient((3,), (40, 5, 2, 1), 2, 0, 3, 0, 1, 0, make=permuted, type="bf16")
    yield from (_gradient((3, 2), ne, 1, 1, 1, 1, 1, 1) for ne in ((2, 2, 2, 65536), (4, 4, 0, 1)))


IM2COL_BACK = registry.add(
    Op(
        "IM2COL_BACK",
        "The gradient of IM2COL's images, from the gradient a of its rows. b gives the kernel's shape.",
        ("a", "b"),
        _infer_back,
        _reference_back,
        _back_samples,
        params=IM2COL.params,
        benchmarks=lambda: [
            _gradient((3, 3), ne, 1, 1, 1, 1, 1, 1) for ne in ((64, 64, 256, 1), (56, 56, 64, 32))
        ],
    )
)


def im2col_back(
    a: Tensor, b: Tensor, ne: Sequence[int], s0: int, s1: int, p0: int, p1: int, d0: int, d1: int, is_2D: bool
) -> Tensor:
    """The f32 gradient of images of the sizes `ne`, given the gradient `a` of `im2col(b, images, ...)`."""
    steps: dict[str, Any] = {"s0": s0, "s1": s1, "p0": p0, "p1": p1, "d0": d0, "d1": d1}
    return IM2COL_BACK(a, b, ne=ne, is_2D=is_2D, **steps)


def _infer_columns(draft: Draft) -> Result:
    (a,), (stride, channels, pad) = draft.src, draft.params.values()
    require(
        a.ne[0] % channels == 0 and a.ne[2:] == (1, 1), f"a must have ne [K*{channels},T], got {a.layout}"
    )
    return Result(a.type, (_length(a.ne[1], a.ne[0] // channels, stride, pad), channels))


def _reference_columns(node: Tensor, a: Array) -> Array:
    stride, channels, pad = node.params.values()
    by_tap = a.reshape(a.shape[2], channels, -1).T
    return summed_back(node.ne[::-1], [len(by_tap)], [a.shape[2]], (stride, pad, 1), lambda tap: by_tap[tap])


def _column_samples() -> Iterator[Tensor]:
    a = new_tensor("f32", [48, 21])
    yield from (col2im_1d(a, *steps) for steps in ((8, 3, 4), (3, 8, 1), (1, 16, 0), (5, 24, 0)))
    yield col2im_1d(windowed("f16", [48, 21]), 2, 12, 1)
    yield col2im_1d(permuted("bf16", [48, 21]), 2, 12, 1)
    yield from (col2im_1d(new_tensor("f32", ne), 3, ne[0] // 6) for ne in ([6 * 65536, 2], [12, 0]))


COL2IM_1D = registry.add(
    Op(
        "COL2IM_1D",
        "Add the windows in a [K*oc,T] up, s0 apart, and crop p0 at both ends: [(T-1)*s0 + K - 2*p0, oc].",
        ("a",),
        _infer_columns,
        _reference_columns,
        _column_samples,
        params=(
            Param("s0", 0, default=1, minimum=1),
            Param("oc", 1, default=1, minimum=1),
            Param("p0", 2, default=0, minimum=0),
        ),
        beyond_ggml=unless_packed,
        benchmarks=lambda: [col2im_1d(new_tensor("f32", [16 * 384, 2048]), 8, 384, 4)],
    )
)


def col2im_1d(a: Tensor, s0: int, oc: int, p0: int = 0) -> Tensor:
    """Add up the windows of `oc` channels in `a` `[K*oc,T]`, `s0` apart: `[(T-1)*s0 + K - 2*p0, oc]`.

    After a matrix product, this completes a transposed convolution.
    """
    return COL2IM_1D(a, s0=s0, oc=oc, p0=p0)


def _infer_transposed(draft: Draft) -> Result:
    a, b = draft.src
    require(b.ne[3] == 1, f"b must have ne [L,IC,N], got {b.layout}")
    require(a.ne[2:] == (b.ne[1], 1), f"the kernel a must have ne [K,OC,{b.ne[1]}], got {a.layout}")
    length = _length(b.ne[0], a.ne[0], *draft.params.values())
    return Result("f32", (length, a.ne[1], b.ne[2])[: max(b.rank, 2)])


def _reference_transposed(node: Tensor, a: Array, b: Array) -> Array:
    taps, positions, steps = a.shape[3:], b.shape[3:], list(node.params.values())
    return summed_back(node.ne[::-1], taps, positions, steps, lambda tap: a[0][last_axes(tap)].T @ b)


def _transposed_samples() -> Iterator[Tensor]:
    a, b = new_tensor("f32", [5, 3, 9]), new_tensor("f32", [21, 9])
    yield from (conv_transpose_1d(a, b, *steps) for steps in ((1,), (2,), (7,), (2, 3, 3)))
    yield conv_transpose_1d(windowed("f16", [5, 3, 9]), permuted("f32", [21, 9, 2]), 2)
    yield conv_transpose_1d(new_tensor("bf16", [5, 3, 9]), windowed("bf16", [21, 9]), 2)
    for length, channels in ((1, 2), (65536, 2), (0, 2), (4, 0)):
        yield conv_transpose_1d(new_tensor("f32", [5, 2, channels]), new_tensor("f32", [length, channels]), 2)


def _beyond_ggml(node: Tensor) -> str | None:
    is_plain = (node.params.p0, node.params.d0, node.ne[2]) == (0, 1, 1)
    return None if is_plain else "ggml's CONV_TRANSPOSE_1D has no padding, dilation or batch"


CONV_TRANSPOSE_1D = registry.add(
    Op(
        "CONV_TRANSPOSE_1D",
        "Each position of b [L,IC,N] stamps the kernels a [K,OC,IC], s0 apart: f32 [OL,OC,N].",
        ("a", "b"),
        _infer_transposed,
        _reference_transposed,
        _transposed_samples,
        params=(
            Param("s0", 0, default=1, minimum=1),
            Param("p0", 1, default=0, minimum=0),
            Param("d0", 2, default=1, minimum=1),
        ),
        tolerance=5e-4,
        rounds=rounded_to_weights,
        beyond_ggml=_beyond_ggml,
        benchmarks=lambda: [
            conv_transpose_1d(new_tensor("f32", [16, 256, 512]), new_tensor("f32", [750, 512]), 8)
        ],
    )
)


def conv_transpose_1d(a: Tensor, b: Tensor, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """Transposed convolution of `b` `[L,IC,N]` with `a` `[K,OC,IC]`.

    The result is f32 `[(L-1)*s0 + (K-1)*d0 + 1 - 2*p0, OC, N]`. If `a` is f16 or bf16, `b` may be rounded to
    that type.
    """
    return CONV_TRANSPOSE_1D(a, b, s0=s0, p0=p0, d0=d0)
