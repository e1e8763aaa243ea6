"""Steps of optimisers, which change their weights in place: OPT_STEP_SGD and OPT_STEP_ADAMW."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_type
from ..core.tensor import Tensor
from ..core.types import Array
from .common.backward import require_same_shape
from .common.samples import ORDINARY, few_sources, permuted, windowed
from .leaves import new_tensor
from .view import view_1d

__all__ = ["opt_step_adamw", "opt_step_sgd"]


def _step(
    name: str, summary: str, sources: tuple[str, ...], settings: int, reference: Callable[..., Any]
) -> Op:
    """The sources are the weights, their gradient, any state, and a vector of so many settings."""

    def infer(draft: Draft) -> Result:
        a, *_, vector = draft.src
        require_same_shape(**dict(zip(sources[:-1], draft.src, strict=False)))
        require_type(sources[-1], vector.type, ["f32"])
        require(
            vector.ne == (settings, 1, 1, 1), f"{sources[-1]} must have ne [{settings}], got {vector.layout}"
        )
        is_written = any(vector.overlaps(each) for each in (a, *draft.src[2:-1]))
        require(not is_written, f"{sources[-1]} must not share memory with what the step writes")
        return Result.like(a)

    def on(a: Tensor, like: Callable[..., Tensor] = new_tensor, type: str | None = None) -> Tensor:
        return op(a, *(like(type or a.type, a.ne) for _ in sources[2:]), new_tensor("f32", [settings]))

    def samples() -> Iterator[Tensor]:
        yield from map(on, few_sources())
        yield on(new_tensor("f32", ORDINARY), windowed)
        yield on(new_tensor("bf16", ORDINARY), permuted, "f32")
        shared = new_tensor("f32", [200])
        yield op(
            *(view_1d(shared, 35, 160 * k) for k in range(len(sources) - 1)), windowed("f32", [settings])
        )

    def draw(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
        squares = {3: random.random(node.ne[::-1])} if op.updates else {}
        return squares | {len(sources) - 1: random.uniform(0.1, 0.9, settings)}

    op = Op(
        name,
        summary,
        sources,
        infer,
        reference,
        samples,
        draw=draw,
        benchmarks=lambda: [on(new_tensor("f32", [4096, 2048]))],
        writes=0,
        updates=tuple(range(2, len(sources) - 1)),
    )
    return registry.add(op)


def _reference_sgd(node: Tensor, a: Array, grad: Array, settings: Array) -> Array:
    alpha, decay = settings.ravel()
    return np.asarray(a - alpha * (grad + decay * a))


def _reference_adamw(
    node: Tensor, a: Array, grad: Array, m: Array, v: Array, settings: Array
) -> tuple[Array, ...]:
    alpha, beta1, beta2, eps, decay, unbias1, unbias2 = settings.ravel()
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad**2
    return a - alpha * (m * unbias1 / (np.sqrt(v * unbias2) + eps) + decay * a), m, v


OPT_STEP_SGD = _step(
    "OPT_STEP_SGD",
    "A step of gradient descent with weight decay, written into a.",
    ("a", "grad", "sgd_params"),
    2,
    _reference_sgd,
)
OPT_STEP_ADAMW = _step(
    "OPT_STEP_ADAMW",
    "A step of AdamW, written into a and into the moments m and v.",
    ("a", "grad", "m", "v", "adamw_params"),
    7,
    _reference_adamw,
)


def opt_step_sgd(a: Tensor, grad: Tensor, sgd_params: Tensor) -> Tensor:
    """`a * (1 - alpha * wd) - alpha * grad`, written into `a`. `sgd_params` holds alpha and wd."""
    return OPT_STEP_SGD(a, grad, sgd_params)


def opt_step_adamw(a: Tensor, grad: Tensor, m: Tensor, v: Tensor, adamw_params: Tensor) -> Tensor:
    """A step of AdamW, which writes the weights `a` and the moments `m` and `v`, and returns `a`.

    `adamw_params` holds alpha, beta1, beta2, eps, wd, `1 / (1 - beta1 ** t)` and `1 / (1 - beta2 ** t)` for
    step t. Make `a`, `m` and `v` with `gg.tensor`, so that they last from run to run.
    """
    return OPT_STEP_ADAMW(a, grad, m, v, adamw_params)
