"""Gradients of activations, norms and GET_ROWS."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...core.descriptors import Draft, Op, Result, registry, require, require_type
from ...core.params import Param
from ...core.tensor import Tensor
from ...core.types import Array
from ..leaves import new_tensor, tensor
from ..rows import GET_ROWS
from ..unary import spread
from .samples import ORDINARY, few_sources, huge, layouts, windowed

__all__ = [
    "get_rows_back",
    "rms_norm_back",
    "sigmoid_back",
    "silu_back",
    "soft_max_ext_back",
    "soft_max_ext_back_inplace",
]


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


def _gradient(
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


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _reference_silu_back(node: Tensor, dy: Array, x: Array) -> Array:
    return np.asarray(dy * _sigmoid(x) * (1 + x.clip(-1000, 1000) * _sigmoid(-x)))


def _rms(node: Tensor, x: Array) -> Array:
    return np.asarray(np.sqrt(np.square(x).mean(3, keepdims=True) + node.params.eps))


def _reference_rms_norm_back(node: Tensor, dy: Array, x: Array) -> Array:
    rms = _rms(node, x)
    return np.asarray(dy / rms - x * (x * dy).mean(3, keepdims=True) / rms**3)


def _draw_arguments(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    return {1: spread(node.src[1], random)}


SILU_BACK = _gradient(
    "SILU_BACK", _reference_silu_back, [1536, 8192], {}, draw=_draw_arguments, unbounded=(1,)
)
SIGMOID_BACK = _gradient(
    "SIGMOID_BACK",
    lambda node, dy, x: dy * _sigmoid(x) * _sigmoid(-x),
    [1536, 8192],
    {},
    draw=_draw_arguments,
    unbounded=(1,),
)
RMS_NORM_BACK = _gradient(
    "RMS_NORM_BACK",
    _reference_rms_norm_back,
    [4096, 4096],
    {"eps": 0.01},
    terms=lambda node, dy, x: np.abs(dy) / _rms(node, x),
    params=(Param("eps", 0, "float", 0),),
)
SOFT_MAX_BACK = _gradient(
    "SOFT_MAX_BACK",
    lambda node, dy, y: node.params.scale * y * (dy - (y * dy).sum(3, keepdims=True)),
    [1024, 1024, 12],
    {"scale": 0.125},
    params=(Param("scale", 0, "float", 1), Param("max_bias", 1, "float", 0)),
    has_inplace=True,
)


def silu_back(a: Tensor, b: Tensor) -> Tensor:
    """The gradient `a`, times the slope of `silu` at `b`."""
    return SILU_BACK(a, b)


def sigmoid_back(a: Tensor, b: Tensor) -> Tensor:
    """The gradient `a`, times the slope of `sigmoid` at `b`."""
    return SIGMOID_BACK(a, b)


def rms_norm_back(a: Tensor, b: Tensor, eps: float) -> Tensor:
    """The gradient of `b`, from the gradient `a` of `rms_norm(b, eps)`."""
    return RMS_NORM_BACK(a, b, eps=eps)


def soft_max_ext_back(a: Tensor, b: Tensor, scale: float = 1, max_bias: float = 0) -> Tensor:
    """The gradient of the scores, from `soft_max_ext`'s result `b` and its gradient `a`.

    `max_bias` scales only the mask, so it has no effect here.
    """
    return SOFT_MAX_BACK(a, b, scale=scale, max_bias=max_bias)


def soft_max_ext_back_inplace(a: Tensor, b: Tensor, scale: float = 1, max_bias: float = 0) -> Tensor:
    """`soft_max_ext_back`, written into `a`."""
    return SOFT_MAX_BACK(a, b, scale=scale, max_bias=max_bias, in_place=True)


def _infer_rows_back(draft: Draft) -> Result:
    (a, b), ne = draft.src, draft.wanted_ne()
    require_type("b", b.type, ["i32"])
    require(a.ne[2:] == (1, 1), f"a must be a matrix, got {a.layout}")
    fits = b.ne[1:] == (1, 1, 1) and b.ne[0] <= a.ne[1]
    require(fits, f"b must be a vector of at most {a.ne[1]} indices, one for each row of a, got {b.layout}")
    width, rows, *rest = (*ne, 1)
    require(
        width == a.ne[0] and set(rest) <= {1}, f"c must be a matrix with rows of {a.ne[0]}, got ne={list(ne)}"
    )
    require(rows or not b.ne[0], "c has no rows for b to name")
    return Result("f32", [width, rows])


def _outside(node: Tensor, index: int) -> str:
    return f"the index {index} is outside the {node.ne[1]} rows of c"


def _reference_rows_back(node: Tensor, a: Array, b: Array) -> Array:
    for index in (b.min(initial=0), b.max(initial=0)):
        require(0 <= index < node.ne[1], f"GET_ROWS_BACK: {_outside(node, index)}")
    result = np.zeros(node.ne[::-1])
    np.add.at(result[0, 0], b.ravel(), a[0, 0, : b.size])
    return result


def _scattered(a: Tensor, rows: int) -> Tensor:
    return get_rows_back(a, new_tensor("i32", [a.ne[1]]), [a.ne[0], rows])


def _rows_back_samples() -> Iterator[Tensor]:
    yield from (_scattered(a, 5) for a in layouts("f32", (35, 9, 1, 1)))
    for width, count, rows in (
        (1, 4, 70000),
        (2049, 3, 1),
        (3, 700, 9),
        (3, 65536, 999),
        (4, 0, 3),
        (0, 2, 3),
    ):
        yield _scattered(new_tensor("f32", [width, count]), rows)
    yield from (_scattered(new_tensor(type, [64, 6]), 4) for type in ("f16", "bf16", "i32", "q8_0"))
    yield get_rows_back(new_tensor("f32", [35, 9]), windowed("i32", [4]), [35, 3])


GET_ROWS_BACK = registry.add(
    Op(
        "GET_ROWS_BACK",
        "GET_ROWS's gradient: each row is the sum of the rows of a whose index in b names it.",
        ("a", "b"),
        _infer_rows_back,
        _reference_rows_back,
        _rows_back_samples,
        types=GET_ROWS.types,
        draw=lambda node, random: {1: random.integers(node.ne[1], size=node.src[1].ne[::-1])},
        benchmarks=lambda: [_scattered(new_tensor("f32", [576, 2048]), 49152)],
        fault=_outside,
    )
)


def get_rows_back(a: Tensor, b: Tensor, c: Tensor | Sequence[int]) -> Tensor:
    """The gradient of the table `c` in `get_rows(c, b)`, from that of the result in `a`.

    `c` gives only the shape, so a list of sizes works too. Rows with equal indices are added in a fixed
    order. An index outside `c` is an error, as in `get_rows`.
    """
    return GET_ROWS_BACK(a, b, ne=c.ne if isinstance(c, Tensor) else c)
