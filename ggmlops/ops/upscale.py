"""Resizing images."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require
from ..core.layout import four, integer, sizes
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.gradients import gradient_of, packed, shaped
from .common.samples import sources
from .leaves import new_tensor, tensor

__all__ = ["interpolate", "upscale"]

MODES = {"nearest": 0, "bilinear": 1, "bicubic": 2}


def _infer(draft: Draft) -> Result:
    (a,) = draft.src
    ne = draft.wanted_ne()
    params = draft.params
    require(not params.antialias or params.mode == "bilinear", f"antialias needs bilinear, not {params.mode}")
    require(a.layout.count or 0 in ne, f"the empty a, {a.layout}, cannot fill ne={list(ne)}")
    return Result(a.type, ne)


def _cubic(distance: Array, a: float = -0.75) -> Array:
    """Keys' cubic convolution kernel, with PyTorch's constant."""
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _resized(a: Array, size: int, mode: str, align_corners: bool = False, antialias: bool = False) -> Array:
    """`a` with another size on its last axis."""
    n = a.shape[-1]
    index = np.arange(size)
    step = Fraction(n - 1, size - 1) if align_corners and min(n, size) > 1 else Fraction(n, size)
    if mode == "nearest":
        return a[..., index * step.numerator // step.denominator]
    start = 0 if align_corners else step.numerator - step.denominator
    centres = (2 * index * step.numerator + start) / (2 * step.denominator)  # exact where they are whole
    radius = 2 if mode == "bicubic" else max(float(step), 1) if antialias else 1
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-int(radius), int(radius) + 2)
    distances = np.abs(taps - centres[:, None])
    weights = _cubic(distances) if mode == "bicubic" else np.maximum(1 - distances / radius, 0)
    if antialias:  # the filter ends at the edge, where the others repeat the last pixel
        weights *= (taps >= 0) & (taps < n)
        weights /= weights.sum(axis=1, keepdims=True)
    return np.asarray(np.where(weights != 0, a[..., taps.clip(0, n - 1)] * weights, 0).sum(axis=-1))


def _reference(node: Tensor, a: Array) -> Array:
    for axis, size in enumerate(node.ne):
        options: Any = node.params if axis < 2 else {"mode": "nearest"}
        a = _resized(a.swapaxes(3 - axis, 3), size, **options).swapaxes(3 - axis, 3)
    return a


def _samples() -> Iterator[Tensor]:
    yield from (upscale(a, 2, "bilinear") for a in sources(FLOATS))
    a = new_tensor("f32", [23, 10, 3, 2])
    for mode, antialias in (*((mode, False) for mode in MODES), ("bilinear", True)):
        for ne in ((50, 17, 5, 3), (7, 4, 2, 1)):
            yield interpolate(a, *ne, mode, antialias=antialias)
            yield interpolate(a, *ne, mode, antialias=antialias, align_corners=True)
    yield from (interpolate(a, *ne, 3, 2, "bilinear", align_corners=True) for ne in ((23, 31), (1, 1)))
    yield interpolate(a, 23, 10, 7, 1, "bicubic")
    yield from (interpolate(a, *ne, 3, 2, "bicubic") for ne in ((46, 20), (9, 25)))  # taps that repeat
    yield interpolate(new_tensor("f32", [1, 1]), 5, 4, 1, 1, "bicubic", align_corners=True)
    yield interpolate(new_tensor("f32", [65537, 2]), 65539, 2, 1, 1, "bilinear")  # positions past 32 bits


def _beyond_ggml(node: Tensor) -> str | None:
    return None if node.type == "f32" else f"ggml's UPSCALE takes f32, not {node.type}"


UPSCALE = registry.add(
    Op(
        "UPSCALE",
        "Resize: axes 0 and 1 by the mode, axes 2 and 3 by the nearest element.",
        ("a",),
        _infer,
        _reference,
        _samples,
        params=(
            Param("mode", 0, "enum", default="nearest", choices=MODES, bits=range(8)),
            Param("align_corners", 0, "bool", default=False, bits=range(8, 9)),
            Param("antialias", 0, "bool", default=False, bits=range(9, 10)),
        ),
        beyond_ggml=_beyond_ggml,
        benchmarks=lambda: [upscale(new_tensor("f32", [512, 512, 16]), 2, mode) for mode in MODES],
    )
)


def interpolate(
    a: Tensor,
    ne0: int,
    ne1: int,
    ne2: int,
    ne3: int,
    mode: str = "nearest",
    *,
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """Resize `a`. Axes 0 and 1 go by `mode`: "nearest", "bilinear" or "bicubic". Axes 2 and 3 go by nearest.

    `align_corners` maps the first and last pixels' centres onto each other, not the image's edges.
    `antialias` widens the bilinear filter when shrinking. Positions are exact fractions, where ggml rounds
    them to f32. The rank is `a`'s, or more if an axis that `a` lacks gets a size other than 1.
    """
    ne = [*sizes([ne0, ne1, ne2, ne3], "UPSCALE: ne")]
    while isinstance(a, Tensor) and len(ne) > max(a.rank, 2) and ne[-1] == 1:
        ne.pop()
    return UPSCALE(a, ne=ne, mode=mode, align_corners=align_corners, antialias=antialias)


def upscale(a: Tensor, scale_factor: int, mode: str = "nearest") -> Tensor:
    """`interpolate` to `scale_factor` times the width and the height."""
    factor = integer(scale_factor, "UPSCALE: scale_factor")
    require(factor >= 1, f"UPSCALE: scale_factor must be at least 1, got {factor}")
    width, height, *outer = a.ne if isinstance(a, Tensor) else four([])  # the op names what `a` is
    return interpolate(a, width * factor, height * factor, outer[0], outer[1], mode)


_MOST_WEIGHTS = 2**26


@gradient_of("UPSCALE")
def _gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    """On each axis it is a matrix, whose rows are what it makes of one element each."""
    for axis, (n, size) in enumerate(zip(node.src[0].ne, node.ne, strict=True)):
        options: Any = node.params if axis < 2 else {"mode": "nearest"}
        order = [axis if each == 0 else 0 if each == axis else each for each in range(4)]
        if n == size:
            continue
        rows = packed(ops.permute(dy, *order))
        if options["mode"] == "nearest" and not options.get("align_corners") and size % n == 0:
            summed = shaped(
                ops.sum_rows(shaped(rows, size // n, rows.layout.count * n // size)), n, *rows.ne[1:]
            )
        else:
            require(n * size <= _MOST_WEIGHTS, f"resizing {n} to {size} takes more than 2**26 weights")
            summed = ops.mul_mat(tensor(_resized(np.eye(n), size, **options)), rows)
        dy = ops.permute(summed, *order)
    return [dy]
