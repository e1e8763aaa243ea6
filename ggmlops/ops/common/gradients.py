"""What the rules for gradients share. Each stands beside its op, and builds f32 nodes from other ops."""

from collections.abc import Callable, Sequence

from ... import ops
from ...core.descriptors import Gradient, registry
from ...core.layout import four
from ...core.tensor import Tensor
from ..leaves import tensor


def gradient_of(names: str) -> Callable[[Gradient], Gradient]:
    """For the ops, with spaces between. A rule uses other families' ops, so it comes after its descriptor."""

    def give(rule: Gradient) -> Gradient:
        for name in names.split():
            object.__setattr__(registry[name], "gradient", rule)
        return rule

    return give


def wide(x: Tensor) -> Tensor:
    return x if x.type == "f32" else ops.cast(x, "f32")


def packed(x: Tensor) -> Tensor:
    return x if x.layout.is_contiguous else ops.cont(x)


def shaped(x: Tensor, *ne: int) -> Tensor:
    return x if x.ne == four(ne) else ops.reshape(packed(x), ne)


def zeros(ne: Sequence[int]) -> Tensor:
    return ops.repeat(tensor(0.0), ne)


def untiled(dy: Tensor, ne: Sequence[int]) -> Tensor:
    """The gradient of what was tiled from these sizes."""
    return dy if dy.ne == four(ne) else ops.repeat_back(dy, ne)


def ungrouped(dy: Tensor, ne: Sequence[int]) -> Tensor:
    """The gradient of matrices that neighbours shared, on the two outer axes."""
    for axis in (2, 3):
        if (count := ne[axis]) != dy.ne[axis]:
            size = dy.ne[0] * dy.ne[1] * (dy.ne[2] if axis == 3 else 1)
            groups = shaped(dy, size, dy.ne[axis] // count, count, dy.ne[3] if axis == 2 else 1)
            dy = shaped(
                ops.repeat_back(groups, [size, 1, *groups.ne[2:]]), *dy.ne[:axis], count, *dy.ne[axis + 1 :]
            )
    return dy
