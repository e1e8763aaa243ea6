"""Transposed convolutions: CONV_TRANSPOSE_1D and CONV_TRANSPOSE_2D."""

from collections.abc import Iterator, Sequence

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.gradients import gradient_of, shaped, wide
from .common.samples import layouts, permuted, sources, windowed
from .common.sliding import CHANNELS_LAST, last_axes, summed_back
from .conv import kernel_gradient
from .im2col import transposed_length
from .leaves import new_tensor
from .matmul import rounded_to_weights

__all__ = ["conv_transpose_1d", "conv_transpose_2d_p0"]


def _infer_transposed(draft: Draft) -> Result:
    a, b = draft.src
    stride = draft.params.stride
    require(a.ne[3] == b.ne[2], f"the kernel a must have ne [KW,KH,OC,{b.ne[2]}], got {a.layout}")
    require(min(a.ne[:2]) >= 1, f"the kernel a is empty: {a.layout}")
    width, height = (n and (n - 1) * stride + taps for n, taps in zip(b.ne[:2], a.ne[:2], strict=True))
    return Result("f32", (width, height, a.ne[2], b.ne[3])[: max(b.rank, 3)])


def _reference_transposed(node: Tensor, a: Array, b: Array) -> Array:
    result = np.zeros(node.ne[::-1])
    stride = node.params.stride
    height, width = b.shape[2:]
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


def _infer_1d(draft: Draft) -> Result:
    a, b = draft.src
    require(b.ne[3] == 1, f"b must have ne [L,IC,N], got {b.layout}")
    require(a.ne[2:] == (b.ne[1], 1), f"the kernel a must have ne [K,OC,{b.ne[1]}], got {a.layout}")
    length = transposed_length(b.ne[0], a.ne[0], *draft.params.values())
    return Result("f32", (length, a.ne[1], b.ne[2])[: max(b.rank, 2)])


def _reference_1d(node: Tensor, a: Array, b: Array) -> Array:
    taps = a.shape[3:]
    positions = b.shape[3:]
    steps = list(node.params.values())
    return summed_back(node.ne[::-1], taps, positions, steps, lambda tap: a[0][last_axes(tap)].T @ b)


def _samples_1d() -> Iterator[Tensor]:
    a, b = new_tensor("f32", [5, 3, 9]), new_tensor("f32", [21, 9])
    yield from (conv_transpose_1d(a, b, *steps) for steps in ((1,), (2,), (7,), (2, 3, 3)))
    yield conv_transpose_1d(windowed("f16", [5, 3, 9]), permuted("f32", [21, 9, 2]), 2)
    yield conv_transpose_1d(new_tensor("bf16", [5, 3, 9]), windowed("bf16", [21, 9]), 2)
    for length, channels in ((1, 2), (65536, 2), (0, 2), (4, 0)):
        yield conv_transpose_1d(new_tensor("f32", [5, 2, channels]), new_tensor("f32", [length, channels]), 2)


def _beyond_ggml_1d(node: Tensor) -> str | None:
    is_plain = (node.params.p0, node.params.d0, node.ne[2]) == (0, 1, 1)
    return None if is_plain else "ggml's CONV_TRANSPOSE_1D has no padding, dilation or batch"


CONV_TRANSPOSE_1D = registry.add(
    Op(
        "CONV_TRANSPOSE_1D",
        "Each position of b [L,IC,N] stamps the kernels a [K,OC,IC], s0 apart: f32 [OL,OC,N].",
        ("a", "b"),
        _infer_1d,
        _reference_1d,
        _samples_1d,
        params=(
            Param("s0", 0, default=1, minimum=1),
            Param("p0", 1, default=0, minimum=0),
            Param("d0", 2, default=1, minimum=1),
        ),
        tolerance=5e-4,
        rounds=rounded_to_weights,
        beyond_ggml=_beyond_ggml_1d,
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


@gradient_of("CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D")
def _gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    """It is the adjoint of a convolution, whose images are its results."""
    a, b = node.src
    if node.op is CONV_TRANSPOSE_2D:
        kernel, given = wide(a), wide(b)
        steps = {"s0": node.params.stride, "s1": node.params.stride, "p0": 0, "p1": 0, "d0": 1, "d1": 1}
    else:
        kernel, given, dy = (shaped(wide(each), each.ne[0], 1, *each.ne[1:3]) for each in (a, b, dy))
        steps = {**node.params, "s1": 1, "p1": 0, "d1": 1}
    of_kernels = kernel_gradient(kernel, dy, given, **steps)
    return shaped(of_kernels, *a.ne), shaped(ops.conv_2d_direct(kernel, dy, **steps), *b.ne)
