"""What the ops share that take a gradient back through another op."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...core.descriptors import Draft, Op, Result, registry, require
from ...core.tensor import Tensor
from ...core.types import Array
from ..leaves import new_tensor, tensor
from .samples import ORDINARY, few_sources, huge, windowed


def require_same_shape(**tensors: Tensor) -> None:
    (first, model), *others = tensors.items()
    for name, other in others:
        require(other.ne == model.ne, f"{first} {model.layout} and {name} {other.layout} must have one shape")


def infer_gradient(draft: Draft) -> Result:
    a, b = draft.src
    require_same_shape(a=a, b=b)
    require(draft.params.get("eps", 0) >= 0, f"eps must not be negative, got {draft.params.get('eps')}")
    return Result.like(a)


def pairs() -> Iterator[tuple[Tensor, Tensor]]:
    yield from ((new_tensor(b.type, b.ne), b) for b in few_sources())
    yield windowed("f32", ORDINARY), new_tensor("f16", ORDINARY)


def backward_op(
    name: str, reference: Callable[..., Array], size: Sequence[int], usual: dict[str, Any], **more: Any
) -> Op:
    """`usual` are the parameters of its samples."""

    def samples() -> Iterator[Tensor]:
        yield from (op(a, b, **usual) for a, b in pairs())
        if name == "RMS_NORM_BACK":
            yield op(tensor(np.cos(np.arange(1560)).reshape(3, 1, -1) * 1e6), huge(), **usual)
        if op.has_inplace:
            yield op(new_tensor("f32", [5000, 3]), new_tensor("f32", [5000, 3]), in_place=True)

    role = "result" if name == "SOFT_MAX_BACK" else "source"
    op = Op(
        name,
        f"{name.removesuffix('_BACK')}'s gradient, from that of its result in a and from its {role} in b.",
        ("a", "b"),
        infer_gradient,
        reference,
        samples,
        benchmarks=lambda: [op(new_tensor("f32", size), new_tensor("f32", size), **usual)],
        **more,
    )
    return registry.add(op)
