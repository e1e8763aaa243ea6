"""Gated linear units: an activation of one half, the gate, times the other half."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.gradients import gradient_of, wide
from .common.samples import ORDINARY, extremes, few_sources, layouts, sources, spread
from .leaves import new_tensor
from .unary import Builder, logistic, member, sub_op, through
from .view import part

# fmt: off
__all__ = [
    "geglu", "geglu_erf", "geglu_erf_split", "geglu_erf_swapped", "geglu_quick", "geglu_quick_split",
    "geglu_quick_swapped", "geglu_split", "geglu_swapped", "glu", "glu_split",
    "reglu", "reglu_split", "reglu_swapped",
    "swiglu", "swiglu_clamp", "swiglu_oai", "swiglu_split", "swiglu_swapped",
]
# fmt: on

_ACTIVATIONS: dict[str, str] = {}


class SplitBuilder(Protocol):
    def __call__(self, a: Tensor, b: Tensor) -> Tensor: ...


def _infer(draft: Draft) -> Result:
    a = draft.src[0]
    b = (*draft.src, None)[1]
    if b is None:
        return Result(a.type, (a.ne[0] // 2, *a.ne[1 : max(a.rank, 1)]))
    require((a.type, a.ne) == (b.type, b.ne), f"a {a.layout} and b {b.layout} must have one type and shape")
    return Result(a.type, a.ne[: max(a.rank, b.rank)])


def _beyond_ggml(node: Tensor) -> str | None:
    for source in node.parents:
        n0, n1, n2, n3 = source.ne
        s0, s1, s2, s3 = source.layout.strides
        if (n0 != 1 and s0 != 1) or (n2 != 1 and s2 != n1 * s1) or (n3 != 1 and s3 != n2 * n1 * s1):
            return f"ggml's GLU needs contiguous rows at even steps, not {source.layout}"
    return None


def _on_halves(function: Callable[..., Array], node: Tensor, a: Array, b: Array | None = None) -> Array:
    """`function(node, gate, value)`."""
    if b is not None:
        return function(node, a, b)
    first, second = a[..., : node.ne[0]], a[..., node.ne[0] : 2 * node.ne[0]]
    return function(node, second, first) if node.params.swapped else function(node, first, second)


def _op(
    name: str,
    number: int,
    summary: str,
    function: Callable[[Tensor, Array, Array], Array],
    params: tuple[Param, ...] = (),
    example: Mapping[str, Any] = {},
    terms: Callable[[Tensor, Array, Array], Array] | None = None,
) -> Op:
    def samples() -> Iterator[Tensor]:
        is_typical = name == "SWIGLU"  # it stands for the family: each layout is one more compile
        yield op(extremes(), extremes(), **example)
        for a in sources(FLOATS) if is_typical else few_sources():
            yield op(a, **example) if not params else op(a, new_tensor(a.type, a.ne), **example)
        a = new_tensor("f32", ORDINARY)
        yield from (
            op(a, b, **example) for b in (layouts("f32") if is_typical else [new_tensor("f32", a.ne)])
        )
        if not params:
            yield from (op(new_tensor("f32", [n, 3]), swapped=True) for n in (64, 67))

    op = Op(
        name,
        summary,
        ("a", "b?"),
        _infer,
        partial(_on_halves, function),
        samples,
        params=(sub_op(name, number), Param("swapped", 1, "bool", default=False), *params),
        draw=lambda node, random: {index: spread(each, random) for index, each in enumerate(node.src)},
        unbounded=(0, 1),
        terms=partial(_on_halves, terms) if terms else None,
        beyond_ggml=_beyond_ggml,
        benchmarks=lambda: [op(new_tensor("f32", [14336, 512]), new_tensor("f32", [14336, 512]), **example)],
        group="GLU",
    )
    return registry.add(op)


def _times_value(of_gate: Callable[..., Array]) -> Callable[[Tensor, Array, Array], Array]:
    return lambda node, gate, value: of_gate(node, gate) * value


def _unit(name: str, number: int, activation: str) -> tuple[Builder, Builder, SplitBuilder]:
    """Register the op, and give its three builders."""
    _ACTIVATIONS[name] = activation
    activate = registry[activation].reference
    formula = f"{activation}(gate) * value"
    assert activate is not None
    terms = registry[activation].terms
    op = _op(
        name, number, f"{formula}.", _times_value(activate), terms=_times_value(terms) if terms else None
    )

    def halves(a: Tensor) -> Tensor:
        return op(a)

    def swapped(a: Tensor) -> Tensor:
        return op(a, swapped=True)

    def split(a: Tensor, b: Tensor) -> Tensor:
        return op(a, b)

    for builder, suffix, meaning in (
        (halves, "", "the first half of each row is the gate"),
        (swapped, "_swapped", "the second half of each row is the gate"),
        (split, "_split", "`a` is the gate"),
    ):
        builder.__name__ = builder.__qualname__ = name.lower() + suffix
        builder.__doc__ = f"`{formula}`, where {meaning}."
    return halves, swapped, split


reglu, reglu_swapped, reglu_split = _unit("REGLU", 0, "relu")
geglu, geglu_swapped, geglu_split = _unit("GEGLU", 1, "gelu")
swiglu, swiglu_swapped, swiglu_split = _unit("SWIGLU", 2, "silu")
geglu_erf, geglu_erf_swapped, geglu_erf_split = _unit("GEGLU_ERF", 4, "gelu_erf")
geglu_quick, geglu_quick_swapped, geglu_quick_split = _unit("GEGLU_QUICK", 5, "gelu_quick")


def glu(a: Tensor, op: str, swapped: bool = False) -> Tensor:
    """The sub-op of GLU that has this name, such as "swiglu", on the two halves of each row."""
    return member("GLU", op)(a, swapped=swapped)


def glu_split(a: Tensor, b: Tensor, op: str) -> Tensor:
    """The sub-op of GLU that has this name, with the gate `a` and the value `b`."""
    return member("GLU", op)(a, b)


def _limited(gate: Array, value: Array, limit: float, alpha: float = 1, bias: float = 0) -> Array:
    gate = np.minimum(gate, limit)
    value = np.where(value < -limit, -limit, np.minimum(value, limit))
    return np.asarray(through(gate, logistic(alpha * gate)) * (value + bias))


_LIMIT = Param("limit", 3, "float", default=0)
SWIGLU_OAI = _op(
    "SWIGLU_OAI",
    3,
    "g * sigmoid(alpha * g) * (v + 1), with the gate g and the size of the value v at most limit.",
    lambda node, gate, value: _limited(gate, value, node.params.limit, node.params.alpha, 1),
    params=(Param("alpha", 2, "float", default=0), _LIMIT),
    example={"alpha": 1.702, "limit": 2},
)
SWIGLU_CLAMP = _op(
    "SWIGLU_CLAMP",
    6,
    "silu(gate) * value, with the gate and the size of the value at most limit.",
    lambda node, gate, value: _limited(gate, value, node.params.limit),
    params=(_LIMIT,),
    example={"limit": 2},
)


def swiglu_oai(a: Tensor, b: Tensor | None, alpha: float, limit: float) -> Tensor:
    """`g * sigmoid(alpha * g) * (v + 1)`, with `g = min(a, limit)` and `v = clamp(b, -limit, limit)`."""
    return SWIGLU_OAI(a, b, alpha=alpha, limit=limit)


def swiglu_clamp(a: Tensor, b: Tensor | None, limit: float) -> Tensor:
    """`silu(min(a, limit)) * clamp(b, -limit, limit)`."""
    return SWIGLU_CLAMP(a, b, limit=limit)


def _spelt_out(node: Tensor, gate: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of the result, in other ops."""
    if "limit" not in node.params:
        return registry[_ACTIVATIONS[node.op.name]](gate), value
    limit, alpha = node.params.limit, node.params.get("alpha", 1)
    gate, value = ops.clamp(gate, -np.inf, limit), ops.clamp(value, -limit, limit)
    if not alpha:
        return gate * 0.5, value + 1
    return ops.silu(gate * alpha) * (1 / alpha), value + (node.op is SWIGLU_OAI)


def _back_to(source: Tensor, result: Tensor, dy: Tensor) -> Tensor:
    """Through a chain of ops of one source."""
    while result is not source:
        assert result.op.gradient
        (through,) = result.op.gradient(result, dy)
        assert isinstance(through, Tensor)
        result, dy = result.src[0], through
    return dy


@gradient_of("REGLU GEGLU SWIGLU GEGLU_ERF GEGLU_QUICK SWIGLU_OAI SWIGLU_CLAMP")
def _gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    given = [wide(each) for each in node.parents]
    is_swapped = len(given) == 1 and node.params.swapped
    if len(given) == 1:
        given = [part(given[0], 0, half * node.ne[0], node.ne[0]) for half in (is_swapped, not is_swapped)]
    gate, value = _spelt_out(node, *given)
    both = [_back_to(given[0], gate, dy * value), _back_to(given[1], value, dy * gate)]
    if len(node.parents) == 2:
        return both
    joined = ops.concat(both[is_swapped], both[not is_swapped], 0)
    return [ops.pad(joined, 1) if node.src[0].ne[0] % 2 else joined]
