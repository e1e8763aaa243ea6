"""Rules for convolutions, pooling and resizing."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from ... import ops
from ...core.descriptors import require
from ...core.integers import ceil_div
from .elementwise import add, affine, div
from .movement import cat, flip, index_select, pad
from .products import as_weights, linear
from .reductions import mean
from .table import rule
from .values import Computed, Constant, Value

Sizes = Sequence[int]


def _each(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _as_planes(*lists: Sizes, fill: Sequence[int]) -> list[int]:
    """ggml's order: each list's last axis, then the one before, which a signal does not have."""
    return [n for sizes, absent in zip(lists, fill, strict=True) for n in (*sizes[::-1], absent)[:2]]


def _padded(x: Value, sides: Sequence[tuple[int, int]], value: float = 0) -> Value:
    return pad(x, [n for both in sides[::-1] for n in both], "constant", value)


def _correlated(
    x: Value, kernels: Value, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Value:
    batch, channels, *sizes = x.shape
    filters, _, *taps = kernels.shape
    steps = zip(sizes, taps, stride, padding, dilation, strict=True)
    shape = batch, filters, *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in steps)
    is_depthwise = 1 < groups == channels == filters and len(taps) < 3
    if groups > 1 and not is_depthwise:
        parts = zip(
            *(
                each.viewed(partial(torch.chunk, chunks=groups, dim=axis))
                for each, axis in ((x, 1), (kernels, 0))
            ),
            strict=True,
        )
        return cat([_correlated(a, b, stride, padding, dilation, 1) for a, b in parts], 1)
    if len(taps) == 3:
        a, b = as_weights(kernels).reshape(-1, *taps), x.floats().reshape(-1, *sizes)
        numbers = *stride[::-1], *padding[::-1], *dilation[::-1], channels, batch, filters
        return Computed.of(ops.conv_3d_direct(a.tensor(), b.tensor(), *numbers), shape)
    a, b = (kernels.floats(), x.floats().packed()) if is_depthwise else (as_weights(kernels), x.floats())
    planes = [each.reshape(*each.shape[:2], -1, each.shape[-1]).tensor() for each in (a, b)]
    builder = ops.conv_2d_dw_direct if is_depthwise else ops.conv_2d_direct
    return Computed.of(
        builder(planes[0], planes[1], *_as_planes(stride, padding, dilation, fill=(1, 0, 1))), shape
    )


def _stamped(x: Value, kernels: Value, stride: Sizes, dilation: Sizes, groups: int) -> Value:
    """A transposed convolution, with nothing cropped."""
    batch, channels, *sizes = x.shape
    _, filters, *taps = kernels.shape
    reaches = [d * (k - 1) for k, d in zip(taps, dilation, strict=True)]
    if groups == 1 and set(dilation) == {1} and len(set(stride)) == 1 and len(taps) < 3:
        builder = ops.conv_transpose_1d if len(taps) == 1 else ops.conv_transpose_2d_p0
        lengths = [(n - 1) * stride[0] + k for n, k in zip(sizes, taps, strict=True)]
        return Computed.of(
            builder(as_weights(kernels).tensor(), x.floats().tensor(), stride[0]), (batch, filters, *lengths)
        )
    for axis, step in enumerate(stride, 2):  # zeros between the elements make it a plain convolution
        spaced = pad(x.reshape(math.prod(x.shape[:axis]), x.shape[axis], 1, -1), [0, 0, 0, step - 1])
        x = spaced.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    x = _padded(x, [(reach, reach - step + 1) for reach, step in zip(reaches, stride, strict=True)])
    turned = kernels.reshape(groups, -1, filters, *taps).moved(1, 2).reshape(-1, channels // groups, *taps)
    axes = list(range(2, x.rank))
    turned = (
        turned.viewed(lambda data: data.flip(axes)) if isinstance(turned, Constant) else flip(turned, axes)
    )
    return _correlated(x, turned, [1] * len(taps), [0] * len(taps), dilation, groups)


@rule("convolution")
def convolution(
    x: Value,
    kernels: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    is_transposed: bool,
    extra: Sizes,
    groups: int,
) -> Value:
    require(x.kind == "float", "a convolution of integers would not be exact")
    rank = kernels.rank - 2
    images = x if x.rank == kernels.rank else x.reshape(1, *x.shape)
    stride, dilation = _each(stride, rank), _each(dilation, rank)
    if isinstance(padding, str):
        reaches = [
            d * (k - 1) * (padding == "same") for k, d in zip(kernels.shape[2:], dilation, strict=True)
        ]
        images, padding = (
            _padded(images, [(0, reach % 2) for reach in reaches]),
            [reach // 2 for reach in reaches],
        )
    padding = _each(padding, rank)
    if is_transposed:
        crops = [(-p, more - p) for p, more in zip(padding, _each(extra, rank), strict=True)]
        result = _padded(_stamped(images, kernels, stride, dilation, groups), crops)
    else:
        result = _correlated(images, kernels, stride, padding, dilation, groups)
    result = add(result, bias.reshape(-1, *[1] * rank)) if bias else result
    return result.reshape(*result.shape[-x.rank :])


@rule("conv1d conv2d conv3d")
def conv(
    x: Value,
    kernels: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Value:
    return convolution(x, kernels, bias, stride, padding, dilation, False, [0], groups)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(
    x: Value,
    kernels: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    extra: Sizes,
    groups: int,
    dilation: Sizes,
) -> Value:
    return convolution(x, kernels, bias, stride, padding, dilation, True, extra, groups)


def _pooled(
    op: str, rank: int, x: Value, taps: Sizes, stride: Sizes, padding: Sizes, rounds_up: bool
) -> Value:
    """A mean counts all padding as zeros."""
    taps, stride, padding = (_each(each, rank) for each in (taps, stride or taps, padding))
    counts, beyond = [], []
    for n, k, s, p in zip(x.shape[-rank:], taps, stride, padding, strict=True):
        counts.append(
            min(ceil_div(n + 2 * p - k, s) + 1, ceil_div(n + p, s)) if rounds_up else (n + 2 * p - k) // s + 1
        )
        beyond.append((0, max((counts[-1] - 1) * s + k - n - 2 * p, 0)))
    planes = _padded(x.floats(), beyond, -math.inf if op == "max" else 0)
    planes = planes if rank == 2 else planes.reshape(*planes.shape[:-1], 1, -1)
    pooled = ops.pool_2d(planes.in_four(2).tensor(), op, *_as_planes(taps, stride, padding, fill=(1, 1, 0)))
    return Computed.of(pooled, (*x.shape[:-rank], *counts))


def _max_pool(
    rank: int, x: Value, taps: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, rounds_up: bool
) -> Value:
    require(set(dilation) == {1}, "ggml's pooling has no dilation")
    return _pooled("max", rank, x, taps, stride, padding, rounds_up)


def _avg_pool(
    rank: int,
    x: Value,
    taps: Sizes,
    stride: Sizes,
    padding: Sizes,
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Value:
    means = _pooled("avg", rank, x, taps, stride, padding, rounds_up)
    if divisor:
        return affine(means, math.prod(_each(taps, rank)) / divisor)
    ones = torch.ones(1, *[1] * (2 - rank), *x.shape[-rank:])
    flat = [
        [absent] * (2 - rank) + _each(each, rank)
        for each, absent in ((taps, 1), (stride or taps, 1), (padding, 0))
    ]
    ours, theirs = (
        torch.ops.aten.avg_pool2d(ones, *flat, rounds_up, counts_padding, each)
        for each in (math.prod(flat[0]), None)
    )
    shares = (ours / theirs).reshape(means.shape[-rank:])  # of each window, that PyTorch's mean counts
    return means if torch.allclose(shares, torch.ones(())) else div(means, Constant(shares))


def _adaptive_mean(x: Value, counts: Sizes) -> Value:
    rank = len(counts)
    if set(counts) == {1}:
        return mean(x, range(-rank, 0), True)
    if rank < 3 and not any(n % count for n, count in zip(x.shape[-rank:], counts, strict=True)):
        taps = [n // count for n, count in zip(x.shape[-rank:], counts, strict=True)]
        return _pooled("avg", rank, x, taps, taps, [0], False)
    for axis, count in enumerate(counts, -rank):
        windows = torch.adaptive_avg_pool1d(torch.eye(x.shape[axis]), count).T
        x = linear(x.moved(axis, -1), Constant(windows), None).moved(-1, axis)
    return x


for _rank in (1, 2):
    rule(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d")(_adaptive_mean)


def _new_sizes(x: Value, sizes: Sizes | None, factors: Sequence[float] | None) -> list[int]:
    return list(
        sizes or (math.floor(n * factor) for n, factor in zip(x.shape[2:], factors or (), strict=True))
    )


def _resized(x: Value, sizes: Sizes, mode: str, **flags: bool) -> Value:
    planes = x.floats().reshape(*x.shape[:2], -1, x.shape[-1]).tensor()
    width, height = _as_planes(sizes, fill=[1])
    return Computed.of(
        ops.interpolate(planes, width, height, *planes.ne[2:], mode, **flags), (*x.shape[:2], *sizes)
    )


def _nearest(
    pick: torch._ops.OpOverload, x: Value, given: Sizes | None, factors: Sequence[float] | None
) -> Value:
    """PyTorch rounds its positions in f32, so it says which elements it takes."""
    sizes = _new_sizes(x, given, factors)
    places = []
    for axis, n in enumerate(x.shape[2:]):
        ramp = torch.arange(float(n)).reshape(-1, *[1] * (len(sizes) - 1 - axis)).expand(1, 1, *x.shape[2:])
        places.append(pick(ramp, given, factors)[0, 0].movedim(axis, 0).reshape(sizes[axis], -1)[:, 0].long())
    exact = [torch.arange(size) * n // size for n, size in zip(x.shape[2:], sizes, strict=True)]
    if len(sizes) < 3 and all(map(torch.equal, places, exact)):
        return _resized(x, sizes, "nearest")
    for axis, each in enumerate(places, 2):
        x = index_select(x, axis, Constant(each))
    return x


def _smooth(
    mode: str, antialias: bool, x: Value, given: Sizes | None, aligns: bool, factors: Sequence[float] | None
) -> Value:
    sizes = _new_sizes(x, given, factors)
    is_whole = aligns or not factors or [n * f for n, f in zip(x.shape[2:], factors, strict=True)] == sizes
    require(is_whole, "ggml resizes by the ratio of the sizes; give a size, or recompute_scale_factor=True")
    require(not (antialias and aligns), "PyTorch aligns an antialiasing filter in another way")
    return _resized(x, sizes, mode, align_corners=aligns, antialias=antialias)


for _name in (
    f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)
):
    rule(f"{_name}.vec")(partial(_nearest, getattr(torch.ops.aten, _name).vec))
rule("upsample_linear1d.vec upsample_bilinear2d.vec")(partial(_smooth, "bilinear", False))
rule("_upsample_bilinear2d_aa.vec")(partial(_smooth, "bilinear", True))
rule("upsample_bicubic2d.vec")(partial(_smooth, "bicubic", False))
