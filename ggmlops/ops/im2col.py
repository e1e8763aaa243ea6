"""Between images and their patches: IM2COL and IM2COL_3D, and the adjoints IM2COL_BACK and COL2IM_1D.

In IM2COL_3D, channels and the batch share the fourth axis, with channels fastest.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from .. import ops
from ..core.descriptors import (
    Draft,
    Op,
    Result,
    SourceGradients,
    registry,
    require,
    require_type,
    unless_packed,
)
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.gradients import gradient_of, shaped, zeros
from .common.samples import layouts, permuted, sources, windowed
from .common.sliding import CHANNELS_LAST, last_axes, output_size, summed_back, under_each_tap
from .leaves import new_tensor

__all__ = ["col2im_1d", "im2col", "im2col_3d", "im2col_back"]

STEPS_3D = tuple(
    Param(f"{name}{axis}", 3 * k + axis, default=least, minimum=least)
    for k, (name, least) in enumerate((("s", 1), ("p", 0), ("d", 1)))
    for axis in range(3)
)
SAME_3D = (1,) * 9
UNEVEN_3D = (2, 1, 3, 0, 2, 1, 1, 2, 1)


def _infer(draft: Draft) -> Result:
    a, b = draft.src
    s0, s1, p0, p1, d0, d1, is_2d = draft.params.values()
    type = draft.type or b.type
    channels = 2 if is_2d else 1
    require_type("dst_type", type, FLOATS)
    require(
        a.ne[channels] == b.ne[channels],
        f"the kernel a {a.layout} and b {b.layout} must have the same channels, ne[{channels}]",
    )
    taps = math.prod(a.ne[: channels + 1])
    width = output_size(0, b.ne[0], a.ne[0], s0, p0, d0)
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


def transposed_length(n: int, taps: int, stride: int, pad: int, dilation: int = 1) -> int:
    require(taps >= 1, "the kernel is empty")
    whole = n and (n - 1) * stride + (taps - 1) * dilation + 1
    require(whole > 2 * pad or not n, f"p0={pad} crops all {whole} elements of the result")
    return max(whole - 2 * pad, 0)


def _infer_back(draft: Draft) -> Result:
    a, b = draft.src
    ne = draft.wanted_ne()
    rows = IM2COL.infer(Draft((b, new_tensor("f32", ne)), draft.params)).ne
    require(a.ne == (*rows, 1, 1)[:4], f"the gradient a must have IM2COL's ne={list(rows)}, got {a.layout}")
    return Result("f32", ne)


def _reference_back(node: Tensor, a: Array, b: Array) -> Array:
    *steps, is_2d = node.params.values()
    rank = 1 + is_2d
    taps = node.src[1].ne[:rank]
    positions = node.src[0].ne[1:]
    shape = node.ne[: rank + 2][::-1]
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
    (a,) = draft.src
    stride, channels, pad = draft.params.values()
    require(
        a.ne[0] % channels == 0 and a.ne[2:] == (1, 1), f"a must have ne [K*{channels},T], got {a.layout}"
    )
    return Result(a.type, (transposed_length(a.ne[1], a.ne[0] // channels, stride, pad), channels))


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


def steps_by_name(*steps: int) -> dict[str, Any]:
    return {param.name: value for param, value in zip(STEPS_3D, steps, strict=True)}


def positions_3d(draft: Draft, least_taps: int = 1) -> list[int]:
    a, b = draft.src
    steps = list(draft.params.values())[:9]
    return [output_size(axis, b.ne[axis], a.ne[axis], *steps[axis::3], least=least_taps) for axis in range(3)]


def _infer_3d(draft: Draft) -> Result:
    a, b = draft.src
    channels = draft.params.IC
    width, height, depth = positions_3d(draft)
    require_type("dst_type", type := draft.type or b.type, FLOATS)
    return Result(type, (math.prod(a.ne[:3]) * channels, width, height, depth * (b.ne[3] // channels)))


def _reference_3d(node: Tensor, a: Array, b: Array) -> Array:
    *steps, channels = node.params.values()
    batch = len(b) // channels
    volumes = b[: batch * channels].reshape(batch, channels, *b.shape[1:])
    positions = (*node.ne[1:3], node.ne[3] // batch)
    return unfolded(volumes, node.src[0].ne[:3], positions, steps).reshape(node.ne[::-1])


def volumes() -> Iterator[tuple[Sequence[int], Tensor, Sequence[int]]]:
    """Taps, volumes of three channels, and steps."""
    packed = new_tensor("f32", [21, 5, 4, 6])
    yield from (((3, 2, 3), packed, steps) for steps in (SAME_3D, UNEVEN_3D))
    yield (9, 1, 2), windowed("f16", [21, 5, 4, 3]), UNEVEN_3D
    yield (2, 2, 2), permuted("bf16", [6, 5, 4, 6], (3, 0, 1, 2)), SAME_3D
    yield (1, 1, 1), packed, (1, 1, 1, 0, 0, 0, 1, 1, 1)
    yield (3, 2, 3), new_tensor("f32", [21, 5, 4, 0]), SAME_3D


def _patches_3d(taps: Sequence[int], b: Tensor, steps: Sequence[int], channels: int = 3) -> Tensor:
    a = new_tensor("f16", [*taps, channels])
    rest: list[Any] = [*steps, b.type if channels == 3 else "f16"]
    return im2col_3d(a, b, channels, *rest)


IM2COL_3D = registry.add(
    Op(
        "IM2COL_3D",
        "Each window of b [W,H,D,IC*N] as one row: [KW*KH*KD*IC,OW,OH,OD*N]. a gives only its shape.",
        ("a", "b"),
        _infer_3d,
        _reference_3d,
        lambda: (_patches_3d(*each) for each in volumes()),
        params=(*STEPS_3D, Param("IC", 9, default=1, minimum=1)),
        tolerance=0,
        benchmarks=lambda: [
            _patches_3d((3, 3, 3), new_tensor("f32", [*plane, 4, 96]), SAME_3D, 96)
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
    return IM2COL_3D(a, b, type=dst_type, IC=IC, **steps_by_name(s0, s1, s2, p0, p1, p2, d0, d1, d2))


@gradient_of("IM2COL")
def _im2col_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    kernel, images = node.src
    return 0, IM2COL_BACK(dy, kernel, ne=images.ne, **node.params)


@gradient_of("COL2IM_1D")
def _col2im_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    stride, channels, pad = node.params.values()
    return [
        im2col(zeros([node.src[0].ne[0] // channels, channels]), dy, stride, 0, pad, 0, 1, 0, False, "f32")
    ]


def volumes_gradient(node: Tensor, dy: Tensor) -> Tensor:
    """The elements' numbers go through IM2COL_3D, and say where each gradient belongs."""
    kernel, given = node.src
    count = given.layout.count
    require(count < 2**24, "its volumes have 2**24 elements or more")
    numbers = IM2COL_3D(kernel, shaped(ops.arange(1, count + 1), *given.ne), **node.params)  # 0 is padding
    places = shaped(ops.cast(numbers, "i32"), numbers.layout.count)
    sums = ops.get_rows_back(shaped(dy, 1, places.ne[0]), places, [1, count + 1])
    return shaped(ops.view_1d(sums, count, 4), *given.ne)


gradient_of("IM2COL_3D")(lambda node, dy: [0, volumes_gradient(node, dy)])
