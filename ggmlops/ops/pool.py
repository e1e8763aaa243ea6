"""Pooling, and its gradient."""

import math
import numbers
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require
from ..core.params import Param, Params
from ..core.tensor import Tensor
from ..core.types import Array
from .common.gradients import gradient_of
from .common.samples import few_sources, permuted, windowed
from .common.sliding import CHANNELS_LAST, summed_back, under_all_taps
from .leaves import new_tensor, tensor

__all__ = ["pool_1d", "pool_2d", "pool_2d_back"]

POOLS = {"max": 0, "avg": 1}
_LOWEST = float(np.finfo(np.float32).min)


def _params(rank: int) -> tuple[Param, ...]:
    kinds = (("k", 2, 1), ("s", 2, 1), ("p", 0, 0))
    return (
        Param("op", 0, "enum", default="max", choices=POOLS),
        *(
            Param(f"{name}{axis}", 1 + rank * k + axis, default=default, minimum=least)
            for (k, (name, default, least)), axis in product(enumerate(kinds), range(rank))
        ),
    )


def _count(image: Tensor, params: Params, axis: int, overhang: bool = False) -> int:
    """Windows on an axis. A pad of p + 0.5 is recorded as p, and lets the last overhang by one element."""
    n = image.ne[axis]
    taps, stride, pad = (params[f"{name}{axis}"] for name in "ksp")
    return int(n and max((n + 2 * pad + overhang - taps) // stride + 1, 0))


def _pooled_ne(image: Tensor, params: Params, wanted: Sequence[int]) -> tuple[int, ...]:
    rank = len(params) // 3
    ne = list(image.ne)
    for axis in range(rank):
        longer = _count(image, params, axis, overhang=rank == 2)
        ne[axis] = longer if longer in wanted[axis : axis + 1] else _count(image, params, axis)
        padded = image.ne[axis] + 2 * params[f"p{axis}"]
        fits = ne[axis] or not image.ne[axis]
        require(fits, f"the window spans {params[f'k{axis}']} on axis {axis}, the padded input {padded}")
    return tuple(ne)


def _infer(draft: Draft) -> Result:
    (a,) = draft.src
    rank = len(draft.params) // 3
    return Result("f32", _pooled_ne(a, draft.params, draft.ne or ())[: max(a.rank, rank)])


def _sliding(node: Tensor) -> tuple[list[int], list[int]]:
    """The taps, and the steps as a convolution has them."""
    _, *values = node.params.values()
    rank = len(node.params) // 3
    return values[:rank], [*values[rank:], *[1] * rank]


def _seen(node: Tensor, a: Array, positions: Sequence[int], padding: float) -> Array:
    """What each tap sees, on a new first axis."""
    taps, steps = _sliding(node)
    return under_all_taps(a, taps, positions, steps, padding)


def _reference(node: Tensor, a: Array) -> Array:
    if node.params.op == "max":
        return np.asarray(_seen(node, a, node.ne, _LOWEST).max(0, initial=_LOWEST))
    counted = _seen(node, np.ones_like(a), node.ne, padding="k1" in node.params).sum(0)
    return np.asarray(_seen(node, a, node.ne, 0).sum(0) / np.maximum(counted, 1))


def _samples_1d() -> Iterator[Tensor]:
    yield from (pool_1d(a, "avg", 3, 2, 1) for a in few_sources())
    a = new_tensor("f32", [75, 3])
    for op in POOLS:
        yield from (pool_1d(a, op, *steps) for steps in ((2, 2, 0), (9, 1, 11), (75, 1, 0)))


POOL_1D = registry.add(
    Op(
        "POOL_1D",
        "The largest element or the mean of each window along a's rows, as f32. Padding is not counted.",
        ("a",),
        _infer,
        _reference,
        _samples_1d,
        params=_params(1),
        benchmarks=lambda: [pool_1d(new_tensor("f32", [1500, 1280, 4]), "avg", 2, 2)],
    )
)


def pool_1d(a: Tensor, op: str, k0: int, s0: int, p0: int = 0) -> Tensor:
    """The "max" or the "avg" of each window of `k0` elements in a row, `s0` apart, as f32.

    The padding `p0` counts for neither. A window of padding alone gives the lowest finite f32, or 0.
    """
    return POOL_1D(a, op=op, k0=k0, s0=s0, p0=p0)


def _calls_2d() -> Iterator[tuple[Any, ...]]:
    planes = new_tensor("f32", [41, 9, 3, 2])
    for op in POOLS:
        yield from ((planes, op, *steps) for steps in ((3, 3, 2, 2, 1, 1), (2, 2, 1, 1, 0.5, 0.5)))
        yield windowed("f16", [41, 9, 3]), op, 7, 2, 3, 4, 8, 0
    yield permuted("bf16", [7, 7, 19, 2], CHANNELS_LAST), "avg", 7, 7, 7, 7, 0, 0
    for ne in ([4, 4, 65536], [4, 4, 0]):
        yield new_tensor("f32", ne), "max", 3, 3, 2, 2, 1, 1
    yield tensor(np.arange(54).reshape(6, 9) % 2, "f32"), "max", 3, 3, 2, 2, 1, 1  # ties


def _samples_2d() -> Iterator[Tensor]:
    yield from (pool_2d(*call) for call in _calls_2d())
    yield pool_2d(new_tensor("f32", [512, 512]), "avg", 512, 512, 1, 1, 0, 0)  # a long sum


def _benchmark_calls() -> list[tuple[Any, ...]]:
    a = new_tensor("f32", [112, 112, 64, 8])
    return [(a, "max", 3, 3, 2, 2, 1, 1), (a, "avg", 2, 2, 2, 2, 0, 0)]


POOL_2D = registry.add(
    Op(
        "POOL_2D",
        "The largest element or the mean of each window in a's planes, as f32. A mean counts padding as 0.",
        ("a",),
        _infer,
        _reference,
        _samples_2d,
        params=_params(2),
        benchmarks=lambda: [pool_2d(*call) for call in _benchmark_calls()],
    )
)


def _recorded(builder: str, op: str, *numbers_given: Any) -> dict[str, Any]:
    *steps, p0, p1 = numbers_given
    for name, pad in (("p0", p0), ("p1", p1)):
        is_valid = isinstance(pad, numbers.Real) and not pad < 0 and pad < math.inf
        require(is_valid, f"{builder}: {name} must be a number of at least 0, got {pad!r}")
    return {"op": op, **dict(zip(("k0", "k1", "s0", "s1"), steps, strict=True)), "p0": int(p0), "p1": int(p1)}


def pool_2d(a: Tensor, op: str, k0: int, k1: int, s0: int, s1: int, p0: float = 0, p1: float = 0) -> Tensor:
    """The "max" or the "avg" of each window of `k0` x `k1` elements in a plane, as f32.

    `s` is the stride and `p` the padding; a pad of 0.5 is one element at the far end alone. A mean counts
    padding as zeros. A maximum is at least the lowest finite f32, and is NaN if any element is.
    """
    params = _recorded("pool_2d", op, k0, k1, s0, s1, p0, p1)
    roomy = POOL_2D(a, **params | {"p0": params["p0"] + 1, "p1": params["p1"] + 1})  # checks the rest
    whole = Params(roomy.op.params, params)
    return POOL_2D(a, ne=[_count(a, whole, axis, p % 1 >= 0.5) for axis, p in enumerate((p0, p1))], **params)


def _infer_back(draft: Draft) -> Result:
    a, af = draft.src
    ne = _pooled_ne(af, draft.params, a.ne)
    require(a.ne == ne, f"the gradient a must have the pooled ne={list(ne)}, got {a.layout}")
    return Result.like(af, "f32")


def _reference_back(node: Tensor, a: Array, af: Array) -> Array:
    taps, steps = _sliding(node)
    positions = node.src[0].ne
    if node.params.op == "avg":
        return summed_back(af.shape, taps, positions, steps, lambda tap: a / math.prod(taps))
    seen = _seen(node, af, positions, -np.inf)
    winners = np.where(seen.max(0) == -np.inf, -1, seen.argmax(0))
    return summed_back(
        af.shape, taps, positions, steps, lambda tap: np.where(winners == tap[0] * taps[0] + tap[1], a, 0)
    )


def _gradient(af: Tensor, *settings: Any) -> Tensor:
    return pool_2d_back(new_tensor(af.type, pool_2d(af, *settings).ne), af, *settings)


POOL_2D_BACK = registry.add(
    Op(
        "POOL_2D_BACK",
        "The gradient of POOL_2D's source af, from the gradient a of its result, as f32.",
        ("a", "af"),
        _infer_back,
        _reference_back,
        lambda: (_gradient(*call) for call in _calls_2d()),
        params=_params(2),
        benchmarks=lambda: [_gradient(*call) for call in _benchmark_calls()],
        touches=lambda node: {1: 0} if node.params.op == "avg" else {},
    )
)


def pool_2d_back(
    a: Tensor, af: Tensor, op: str, k0: int, k1: int, s0: int, s1: int, p0: float = 0, p1: float = 0
) -> Tensor:
    """The gradient of `af`, given the gradient `a` of `pool_2d(af, ...)`. A tie goes to the first."""
    return POOL_2D_BACK(a, af, **_recorded("pool_2d_back", op, k0, k1, s0, s1, p0, p1))


gradient_of("POOL_2D")(lambda node, dy: [POOL_2D_BACK(dy, node.src[0], **node.params)])


@gradient_of("POOL_1D")
def _gradient_1d(node: Tensor, dy: Tensor) -> SourceGradients:
    (a,) = node.src
    settings = {**node.params, "k1": 1, "s1": 1, "p1": 0}
    if node.params.op == "avg":  # POOL_2D counts the padding
        dy /= ops.clamp(POOL_2D(ops.repeat(tensor(1.0), [a.ne[0]]), **settings), 1 / node.params.k0, 1)
    return [POOL_2D_BACK(dy, a, **settings)]
