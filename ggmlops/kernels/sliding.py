"""The sliding window family: each element of the result reads a neighbourhood."""

from collections.abc import Callable, Sequence

from ..graph import Tensor
from .expr import COLUMN, INDEX, Expr, Value, arg, fma, fold
from .tasks import Map, Strided, lowers, views

_UNROLLED_TAPS = 5  # a small window stays in registers for the whole row


def in_memory_order(dst: Strided) -> tuple[list[int], list[Expr]]:
    """A task's sizes, with columns along the result's fastest axis, and the index on each of its axes."""
    order = sorted(range(len(dst.sizes)), key=lambda axis: (dst.sizes[axis] == 1, dst.strides[axis]))
    return [dst.sizes[axis] for axis in order], [INDEX[order.index(axis)] for axis in range(len(order))]


def tap(position: Expr, k: Expr, stride: int, pad: int, dilation: int) -> Expr:
    """Where tap `k` of the window at `position` lies in the source."""
    return position * (1 if stride == 1 else arg(stride)) + (k * arg(dilation) - arg(pad))


def interior(n: int, taps: int, stride: int, pad: int, dilation: int) -> range:
    """The positions whose windows lie wholly inside a source of `n` elements."""
    return range(-(-pad // stride), (n - 1 + pad - (taps - 1) * dilation) // stride + 1)


def leaving_axes(image: Strided, taps: Sequence[int], steps: Sequence[int]) -> list[int]:
    """The axes on which some window reaches outside the image."""
    pads, dilations = steps[2:4], steps[4:6]
    return [axis for axis in (0, 1) if pads[axis] or (taps[axis] - 1) * dilations[axis] >= image.sizes[axis]]


def over_window(taps: Sequence[int], initial: Value, step: Callable[[Expr, Expr, Expr], Expr]) -> Expr:
    """Fold `step(total, x, y)` over a window of two axes."""
    across, down = (n if max(taps) <= _UNROLLED_TAPS else arg(n) for n in taps)
    return fold(down, initial, lambda above, y: fold(across, above, lambda total, x: step(total, x, y)))


@lowers("CONV_2D_DW")
def conv_2d_dw(node: Tensor) -> list[Map]:
    (dst, kernel, image), (s0, s1, p0, p1, d0, d1) = views(node), node.params.values()
    sizes, (x, y, channel, batch) = in_memory_order(dst)
    padded = leaving_axes(image, kernel.sizes, list(node.params.values()))

    def step(total: Expr, kx: Expr, ky: Expr) -> Expr:
        index = [tap(x, kx, s0, p0, d0), tap(y, ky, s1, p1, d1), channel, batch]
        pixel = image.load(index, image.contains(index, padded))
        return fma(pixel, kernel.load([kx, ky, 0, channel]), total)

    store = dst.store([x, y, channel, batch], over_window(kernel.sizes[:2], 0.0, step))
    axis = 1 if y is COLUMN else 0
    inside = interior(image.sizes[axis], kernel.sizes[axis], *list(node.params.values())[axis::2])
    return [Map(sizes, store, interior=inside if axis in padded and (x, y)[axis] is COLUMN else None)]


@lowers("SSM_CONV")
def ssm_conv(node: Tensor) -> list[Map]:
    dst, sx, weights = views(node)
    (channel, token, sequence), taps = INDEX[:3], weights.sizes[0]
    sx = sx.with_axes([sx.axes[1], sx.axes[0], sx.axes[2]])

    def step(total: Expr, k: Expr) -> Expr:
        return fma(sx.load([channel, token + k, sequence]), weights.load([k, channel]), total)

    total = fold(taps if taps <= _UNROLLED_TAPS else arg(taps), 0.0, step)
    return [Map(dst.sizes[:3], dst.store(INDEX[:3], total))]
