"""ggml's ops on Values. Axes are taken in the order of memory, and folded where there are more than four."""

from collections.abc import Callable, Sequence

import torch

from ...core.tensor import Tensor
from .values import Computed, Constant, Value, inverse, memory_order, merged


def broadcast(*values: Value) -> tuple[int, ...]:
    shapes = {each.shape for each in values}
    return shapes.pop() if len(shapes) == 1 else tuple(torch.broadcast_shapes(*shapes))


def each_element(function: Callable[..., Tensor], *values: Value, tiles: bool = False) -> Value:
    """If the function `tiles` its later sources, as ADD does, they are not repeated for it."""
    whole = broadcast(*values)
    values = tuple(each.floats().expand(*whole).unexpanded() for each in values)
    shape = broadcast(*values)  # an axis that only repeats in all of them is computed once
    values = tuple(each.expand(*shape) for each in values)
    leads = [each for each in values if isinstance(each, Computed) and not each.is_expanded]
    # If one must be turned, the plain order wins, so that a residual stream is turned only once.
    order = min(map(memory_order, leads), key=lambda x: x != sorted(x), default=list(range(len(shape))))
    turned = [each.permute(order) for each in values]
    if leads and values[0] is leads[0] and memory_order(leads[0]) != order:
        turned[0] = leads[0].permute(order).packed()  # ggml's CPU needs the first source's rows packed
    sizes = turned[0].shape
    folded = list(sizes)
    for index, each in enumerate(turned if len(sizes) > 4 else ()):
        if len(folded := merged(sizes, *(other.strides for other in turned))) > 4:
            turned[index] = each.packed() if isinstance(each, Computed) else each.reshape(-1).reshape(*sizes)
    if len(folded) > 4:
        folded = merged(sizes, *(each.strides for each in turned))
    first, *others = (each.reshape(*folded) for each in turned)
    result = function(first.tensor(), *((each.unexpanded() if tiles else each).tensor() for each in others))
    return Computed.of(result, sizes).permute(inverse(order)).expand(*whole)


def each_row(function: Callable[[Tensor], Tensor], x: Value, axes: Sequence[int]) -> Value:
    """The axes together are a row. If the function changes its length, the last of them takes that."""
    x = x.floats()
    order = [*memory_order(x, [axis for axis in range(x.rank) if axis not in axes]), *axes]
    turned = x.permute(order)
    outer = turned.shape[: x.rank - len(axes)]
    rows = turned.reshape(*outer, -1)
    if rows.shape[-1] > 1 and rows.strides[-1] != 1:
        rows = rows.packed()
    result = function(rows.in_four(1).tensor())
    is_alike = result.layout.count == x.count
    shape = (
        turned.shape
        if is_alike
        else (*outer, *[1] * (len(axes) - 1), result.layout.count * rows.shape[-1] // x.count)
    )
    return Computed.of(result, shape).permute(inverse(order))


def known(value: Value | None) -> torch.Tensor | None:
    return value.data if isinstance(value, Constant) else None
