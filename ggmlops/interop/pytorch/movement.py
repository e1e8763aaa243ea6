"""Rules that join, pad and pick elements. Views need none."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from ... import ops
from ...core.descriptors import require
from .elementwise import add, affine, converted, less, where
from .folding import broadcast, each_row, known
from .table import rule
from .values import EXACT_INTEGERS, Computed, Constant, Value, inverse, memory_order

rule("view.default _unsafe_view view_copy.default")(lambda x, shape: x.reshape(*shape))
rule("view_as")(lambda x, other: x.reshape(*other.shape))
rule("unsafe_chunk")(lambda x, count, axis: x.viewed(lambda data: data.chunk(count, axis)))
rule("sym_size.int")(lambda x, axis: x.shape[axis])


def _alike(*values: Value) -> list[Value]:
    """Integers that are only moved stay i32."""
    is_i32 = all(x.kind == "int" and (not isinstance(x, Computed) or x.base.type == "i32") for x in values)
    return [each.stored_as("i32" if is_i32 else "f32") for each in values]


@rule("cat concat concatenate")
def cat(values: Sequence[Value], axis: int) -> Value:
    values = _alike(*(each for each in values if each.count))
    if len(values) == 1:
        return values[0]
    axis %= values[0].rank
    order = memory_order(
        max(values, key=lambda each: (isinstance(each, Computed) and not each.is_expanded, each.count))
    )
    parts = [each.permute(order) for each in values]
    place = order.index(axis)
    shape = [*parts[0].shape[:place], sum(each.shape[axis] for each in values), *parts[0].shape[place + 1 :]]
    if len(shape) > 4:
        parts, place = [each.reshape(math.prod(shape[:place]), -1) for each in parts], 1
    tensors = [each.tensor() for each in parts]
    while len(tensors) > 1:  # in pairs, so that many parts are not copied again and again
        pairs = (tensors[first : first + 2] for first in range(0, len(tensors), 2))
        tensors = [reduce(partial(ops.concat, dim=parts[0].rank - 1 - place), pair) for pair in pairs]
    return Computed.of(tensors[0], shape).permute(inverse(order))


@rule("stack")
def stack(values: Sequence[Value], axis: int) -> Value:
    return cat([each.viewed(lambda x: x.unsqueeze(axis)) for each in values], axis)


@rule("repeat")
def repeat(x: Value, times: Sequence[int]) -> Value:
    sizes = list(zip(times, (*[1] * (len(times) - x.rank), *x.shape), strict=True))
    spread = x.reshape(*(each for _, n in sizes for each in (1, n)))
    return spread.expand(*(each for pair in sizes for each in pair)).reshape(*map(math.prod, sizes))


@rule("roll")
def roll(x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    if not axes:
        return roll(x.reshape(-1), shifts, [0]).reshape(*x.shape)
    if x.rank > 4:
        for shift, axis in zip(shifts, axes, strict=True):
            three = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
            x = roll(three, [shift], [1]).reshape(*x.shape)
        return x
    totals = [0] * 4
    for shift, axis in zip(shifts, axes, strict=True):
        place = x.rank - 1 - axis % x.rank
        totals[place] = (totals[place] + shift) % x.shape[axis]
    return Computed.of(ops.roll(x.floats().tensor(), *totals), x.shape)


@rule("pad")
def pad(x: Value, pads: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    sides = {
        x.rank - 1 - k: (left, right)
        for k, (left, right) in enumerate(zip(pads[::2], pads[1::2], strict=True))
    }
    require(mode == "constant" or min(pads, default=0) >= 0 or max(pads) <= 0, "it crops and extends at once")
    for axis, (left, right) in sides.items():
        require(x.shape[axis] + min(left, 0) + min(right, 0) > 0, "it crops a whole axis")
        x = x.narrow(axis, max(-left, 0), x.shape[axis] + min(left, 0) + min(right, 0))
    sides = {
        axis: (max(left, 0), max(right, 0)) for axis, (left, right) in sides.items() if max(left, right) > 0
    }
    if sides and (mode == "circular" or (mode == "constant" and not value)):
        return _padded(ops.pad_ext_circular if mode == "circular" else ops.pad_ext, x.floats(), sides)
    filling = converted(Constant(torch.tensor(value or 0.0)), x.kind)
    for axis, (left, right) in sides.items():
        if mode == "reflect":
            x = each_row(partial(ops.pad_reflect_1d, p0=left, p1=right), x, [axis])
            continue
        first, last = (x.narrow(axis, at, 1) if mode == "replicate" else filling for at in (0, -1))
        before, after = ((*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (left, right))
        x = cat([first.expand(*before), x, last.expand(*after)], axis)
    return x


def _padded(builder: Callable[..., Any], x: Value, sides: dict[int, tuple[int, int]]) -> Value:
    shape = [n + sum(sides.get(axis, ())) for axis, n in enumerate(x.shape)]
    if x.rank <= 4:
        pads = [each for axis in reversed(range(x.rank)) for each in sides.get(axis, (0, 0))]
        return Computed.of(builder(x.tensor(), *pads), shape)
    for axis, both in sides.items():
        three = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
        x = _padded(builder, three, {1: both}).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return x


rule("constant_pad_nd")(lambda x, pads, value: pad(x, pads, "constant", value))
rule("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(pad, mode="reflect"))
rule("replication_pad1d replication_pad2d replication_pad3d")(partial(pad, mode="replicate"))


def _rows(table: Value, indices: Value) -> Value:
    """`table[indices]`, for indices that are not negative."""
    flat = table.reshape(table.shape[0], -1)
    if not (isinstance(flat, Constant) and flat.kind == "float" and flat.data.dtype != torch.float64):
        (flat,) = _alike(flat)
    picked = ops.get_rows(flat.tensor(), indices.stored_as("i32").reshape(-1).tensor())
    return Computed.of(picked, (*indices.shape, *table.shape[1:]))


rule("embedding")(lambda table, indices, *_: _rows(table, indices))


@rule("index_select")
def index_select(x: Value, axis: int, indices: Value) -> Value:
    if not x.rank:
        return _rows(x.reshape(1), indices).reshape()
    return _rows(x.moved(axis, 0), indices.reshape(-1)).moved(0, axis)


@rule("flip")
def flip(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank else ():
        x = index_select(x, axis, Constant(torch.arange(x.shape[axis]).flip(0)))
    return x


@rule("index.Tensor _unsafe_index")
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    picks = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.kind == "int" for each in picks.values()), "the size of what a mask picks is not known")
    sizes = [x.shape[axis] for axis in picks]
    require(math.prod(sizes) <= EXACT_INTEGERS, "it picks among more than 2**24 places")
    places: Value = Constant(torch.tensor(0))
    if all(isinstance(each, Constant) for each in picks.values()):
        every = torch.arange(math.prod(sizes)).reshape(sizes)
        places = Constant(every[tuple(each.data for each in picks.values() if isinstance(each, Constant))])
    else:
        for n, each in zip(sizes, picks.values(), strict=True):
            counted = add(each, affine(less(each, 0), n))  # from the end, if it is negative
            if len(picks) > 1:  # one out of range must not pass for another axis's
                counted = _rows(Constant(torch.arange(float(n))), counted)
            places = add(counted, places, n) if isinstance(places, Computed) else counted
    others = [axis for axis in range(x.rank) if axis not in picks]
    picked = _rows(x.permute([*picks, *others]).reshape(-1, *(x.shape[axis] for axis in others)), places)
    before = min(picks) if max(picks) - min(picks) < len(picks) else 0
    count = len(broadcast(*picks.values()))
    return picked.permute([*range(count, count + before), *range(count), *range(count + before, picked.rank)])


@rule("gather")
def gather(x: Value, axis: int, indices: Value, sparse_grad: bool = False) -> Value:
    shape = indices.shape
    x, indices = (each if each.rank else each.reshape(1) for each in (x, indices))
    for other in set(range(x.rank)) - {axis % x.rank}:
        x = x.narrow(other, 0, indices.shape[other])
    (table,), picks = _alike(x.moved(axis, -1)), indices.stored_as("i32").moved(axis, -1)
    picked = ops.get_rows(
        table.reshape(-1, x.shape[axis], 1).tensor(), picks.reshape(-1, picks.shape[-1]).tensor()
    )
    return Computed.of(picked, picks.shape).moved(-1, axis).reshape(*shape)


@rule("slice_scatter")
def slice_scatter(
    x: Value, source: Value, axis: int, start: int | None, stop: int | None, step: int
) -> Value:
    if step != 1:
        return _overwritten(x, source, lambda a, b: a.slice_scatter(b, axis, start, stop, step))
    first, last, _ = slice(start, stop).indices(n := x.shape[axis])
    last = max(first, last)
    return cat([x.narrow(axis, 0, first), converted(source, x.kind), x.narrow(axis, last, n - last)], axis)


@rule("select_scatter")
def select_scatter(x: Value, source: Value, axis: int, at: int) -> Value:
    at %= x.shape[axis]
    return slice_scatter(x, source.viewed(lambda data: data.unsqueeze(axis % x.rank)), axis, at, at + 1, 1)


@rule("index_put")
def index_put(x: Value, indices: Sequence[Value | None], source: Value, accumulates: bool) -> Value:
    require(not accumulates, "it adds to the elements that it picks")
    if len(indices) == 1 and (mask := indices[0]) and mask.kind == "bool" and source.count == 1:
        return where(mask.reshape(*mask.shape, *[1] * (x.rank - mask.rank)), source.reshape(), x)
    require(not any(isinstance(each, Computed) for each in indices), "its indices are not constant")
    return _overwritten(x, source, lambda a, b: torch.ops.aten.index_put(a, list(map(known, indices)), b))


def _overwritten(
    x: Value, source: Value, scatter: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> Value:
    """PyTorch scatters the elements' numbers, which then pick them."""
    old, new = torch.arange(x.count + source.count).split([x.count, source.count])
    places = scatter(old.reshape(x.shape), new.reshape(source.shape))
    return _rows(cat([x.reshape(-1), source.reshape(-1)], 0), Constant(places))


def _triangle(keep: Callable[[torch.Tensor, int], torch.Tensor], x: Value, diagonal: int) -> Value:
    return where(Constant(keep(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal)), x, 0)


rule("tril")(partial(_triangle, torch.tril))
rule("triu")(partial(_triangle, torch.triu))
