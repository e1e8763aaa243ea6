"""Copies and conversions, between any layouts."""

from collections.abc import Sequence

from ..codegen.elementwise import copy
from ..codegen.gpu.dequantise import Dequantise
from ..codegen.gpu.quantise import Quantise
from ..codegen.map import Map
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS, PLAIN, QUANTISED
from ..runtime.task import Task
from .table import lowers

_MANY_ELEMENTS = 2**18  # fewer would leave most of a GPU idle, at up to a block to an item


@lowers("CONCAT", PLAIN + QUANTISED)
def concat(node: Tensor) -> list[Map]:
    dst, a, b = views(node)
    axis = node.params.dim
    parts = ((a, 0), (b, a.sizes[axis]))
    return [copy(dst.part(axis, start, src.sizes[axis]), src) for src, start in parts if src.sizes[axis]]


@lowers("CPY CONT DUP", PLAIN + QUANTISED)
def copy_in_order(node: Tensor) -> list[Map]:
    dst, src, *_ = views(node)
    if dst.operand.type == src.operand.type:
        dst = dst.bits
        src = src.bits
    if dst.block > 1 or src.block > 1:
        if dst.sizes == src.sizes and 1 in (dst.block, src.block):
            return [copy(dst, src)]
        values = [Strided.scratch("f32", tensor.sizes) for tensor in (src, dst)]
        return [copy(values[0], src), copy(dst, values[1])]
    if shared := _common_axes(dst, src):
        return [copy(*shared)]
    # No set of axes describes both, as with rows of 6 into rows of 10: go through a packed copy.
    packed = [Strided.scratch(dst.operand.type, tensor.sizes) for tensor in (src, dst)]
    return [copy(packed[0], src), copy(dst, packed[1])]


def in_groups(node: Tensor) -> Sequence[Task]:
    """For a backend that has the kernels of `codegen.gpu`, where a Map is slow with the bytes of blocks."""
    dst, src, *_ = views(node)
    source, count = node.parents[0], node.layout.count
    is_packed = node.layout.is_contiguous and source.layout.is_contiguous
    in_words = dst.is_aligned and node.layout.nbytes % 4 == 0
    if is_packed and in_words and count >= _MANY_ELEMENTS:
        row = src.with_axes([(count, 1)])
        if dst.block > 1 and source.type in FLOATS:
            return [Quantise(dst.operand, row)]
        if node.type in FLOATS and src.block > 1:
            return [Dequantise(dst.operand, row)]
    return copy_in_order(node)


def _common_axes(first: Strided, second: Strided) -> tuple[Strided, Strided] | None:
    """Both with the same sizes, each keeping its logical order."""
    remaining = _runs(first), _runs(second)
    shared: tuple[list[tuple[int, int]], ...] = ([], [])
    while remaining[0]:
        size = min(runs[0][0] for runs in remaining)
        for runs, axes in zip(remaining, shared, strict=True):
            n, step = runs.pop(0)
            if n % size:
                return None
            axes.append((size, step))
            if n > size:
                runs.insert(0, (n // size, step * size))
    return first.with_axes(shared[0]), second.with_axes(shared[1])


def _runs(tensor: Strided) -> list[tuple[int, int]]:
    """The axes, with neighbours joined where one stride describes both."""
    runs: list[tuple[int, int]] = []
    for n, step in tensor.axes:
        if runs and step == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * n, runs[-1][1])
        elif n != 1:
            runs.append((n, step))
    return runs
