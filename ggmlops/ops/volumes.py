"""Convolutions over three axes. Channels and the batch share the fourth, with channels fastest."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.descriptors import Draft, Op, Result, registry, require, require_type
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.samples import permuted, windowed
from .common.sliding import correlated, output_size
from .im2col import patch_type, require_tensors, times_filters, unfolded
from .leaves import new_tensor
from .matmul import rounded_to_weights
from .view import reshape

__all__ = ["conv_3d", "conv_3d_direct", "im2col_3d"]

_STEPS = tuple(
    Param(f"{name}{axis}", 3 * k + axis, default=least, minimum=least)
    for k, (name, least) in enumerate((("s", 1), ("p", 0), ("d", 1)))
    for axis in range(3)
)
_SAME, _UNEVEN = (1,) * 9, (2, 1, 3, 0, 2, 1, 1, 2, 1)


def _named(*steps: int) -> dict[str, Any]:
    return {param.name: value for param, value in zip(_STEPS, steps, strict=True)}


def _positions(draft: Draft, least_taps: int = 1) -> list[int]:
    (a, b), steps = draft.src, list(draft.params.values())[:9]
    return [output_size(axis, b.ne[axis], a.ne[axis], *steps[axis::3], least=least_taps) for axis in range(3)]


def _infer_patches(draft: Draft) -> Result:
    (a, b), channels, (width, height, depth) = draft.src, draft.params.IC, _positions(draft)
    require_type("dst_type", type := draft.type or b.type, FLOATS)
    return Result(type, (math.prod(a.ne[:3]) * channels, width, height, depth * (b.ne[3] // channels)))


def _reference_patches(node: Tensor, a: Array, b: Array) -> Array:
    *steps, channels = node.params.values()
    batch = len(b) // channels
    volumes = b[: batch * channels].reshape(batch, channels, *b.shape[1:])
    positions = (*node.ne[1:3], node.ne[3] // batch)
    return unfolded(volumes, node.src[0].ne[:3], positions, steps).reshape(node.ne[::-1])


def _volumes() -> Iterator[tuple[Sequence[int], Tensor, Sequence[int]]]:
    """Taps, volumes of three channels, and steps."""
    packed = new_tensor("f32", [21, 5, 4, 6])
    yield from (((3, 2, 3), packed, steps) for steps in (_SAME, _UNEVEN))
    yield (9, 1, 2), windowed("f16", [21, 5, 4, 3]), _UNEVEN
    yield (2, 2, 2), permuted("bf16", [6, 5, 4, 6], (3, 0, 1, 2)), _SAME
    yield (1, 1, 1), packed, (1, 1, 1, 0, 0, 0, 1, 1, 1)
    yield (3, 2, 3), new_tensor("f32", [21, 5, 4, 0]), _SAME


def _patches(taps: Sequence[int], b: Tensor, steps: Sequence[int], channels: int = 3) -> Tensor:
    a = new_tensor("f16", [*taps, channels])
    rest: list[Any] = [*steps, b.type if channels == 3 else "f16"]
    return im2col_3d(a, b, channels, *rest)


IM2COL_3D = registry.add(
    Op(
        "IM2COL_3D",
        "Each window of b [W,H,D,IC*N] as one row: [KW*KH*KD*IC,OW,OH,OD*N]. a gives only its shape.",
        ("a", "b"),
        _infer_patches,
        _reference_patches,
        lambda: (_patches(*each) for each in _volumes()),
        params=(*_STEPS, Param("IC", 9, default=1, minimum=1)),
        tolerance=0,
        benchmarks=lambda: [
            _patches((3, 3, 3), new_tensor("f32", [*plane, 4, 96]), _SAME, 96)
            for plane in ((52, 30), (104, 60))
        ],
    )
)


def im2col_3d(
    a: Tensor, b: Tensor, IC: int,
    s0: int, s1: int, s2: int, p0: int, p1: int, p2: int, d0: int, d1: int, d2: int, dst_type: str,
) -> Tensor:  # fmt: skip
    """Each window that `a` `[KW,KH,KD]` sees in `b` `[W,H,D,IC*N]`, as a row: `[KW*KH*KD*IC,OW,OH,OD*N]`.

    `s` is the stride, `p` the zero padding and `d` the dilation. As in ggml, N is rounded down.
    """
    return IM2COL_3D(a, b, type=dst_type, IC=IC, **_named(s0, s1, s2, p0, p1, p2, d0, d1, d2))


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
    (filters, spare), (batch, left) = divmod(a.ne[3], IC), divmod(b.ne[3], IC)
    require(not spare and not left, f"conv_3d: IC={IC} must divide ne[3] of a {a.layout} and b {b.layout}")
    width, height, depth = *patches.ne[1:3], output_size(2, b.ne[2], a.ne[2], s2, p2, d2)
    return reshape(times_filters(patches, a, filters, batch), [width, height, depth, filters * batch])


def _infer_direct(draft: Draft) -> Result:
    (a, b), (*_, c, n, oc) = draft.src, draft.params.values()
    require(a.ne[3] == c * oc, f"ne[3] of the kernel a must be c*oc = {c * oc}, got {a.layout}")
    require(b.ne[3] == c * n, f"ne[3] of b must be c*n = {c * n}, got {b.layout}")
    return Result("f32", (*_positions(draft, least_taps=0), oc * n))


def _reference_direct(node: Tensor, a: Array, b: Array) -> Array:
    *steps, c, n, oc = node.params.values()
    kernels, volumes = a.reshape(oc, c, *a.shape[1:]), b.reshape(n, c, *b.shape[1:])
    return correlated(kernels, volumes, node.ne[:3], steps).reshape(node.ne[::-1])


def _direct(taps: Sequence[int], b: Tensor, steps: Sequence[Any], c: int = 3, oc: int = 5) -> Tensor:
    return conv_3d_direct(new_tensor(b.type, [*taps, c * oc]), b, *steps, c, b.ne[3] // c, oc)  # type: ignore[call-arg]


def _direct_samples() -> Iterator[Tensor]:
    yield from (_direct(*each) for each in _volumes())
    yield _direct((0, 1, 1), new_tensor("f32", [2, 2, 2, 3]), _SAME)  # a sum of nothing


CONV_3D = registry.add(
    Op(
        "CONV_3D",
        "Correlate the volumes b [W,H,D,c*n] with the kernels a [KW,KH,KD,c*oc]: f32 [OW,OH,OD,oc*n].",
        ("a", "b"),
        _infer_direct,
        _reference_direct,
        _direct_samples,
        params=(
            *_STEPS,
            *(Param(name, 9 + k, default=1, minimum=0) for k, name in enumerate(("c", "n", "oc"))),
        ),
        tolerance=5e-4,
        rounds=rounded_to_weights,
        benchmarks=lambda: [_direct((3, 3, 3), new_tensor("f32", [52, 30, 4, 96]), _SAME, 96, 96)],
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
    return CONV_3D(a, b, c=c, n=n, oc=oc, **_named(s0, s1, s2, p0, p1, p2, d0, d1, d2))
