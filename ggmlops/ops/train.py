"""The cross-entropy loss and its gradient, and the optimisers' steps, which change weights in place."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require, require_type
from ..core.tensor import Tensor
from ..core.types import Array
from .common.backward import infer_gradient, pairs, require_same_shape
from .common.gradients import gradient_of, wide
from .common.samples import ORDINARY, few_sources, permuted, windowed
from .leaves import new_tensor, tensor
from .view import view_1d

__all__ = ["cross_entropy_loss", "cross_entropy_loss_back", "opt_step_adamw", "opt_step_sgd"]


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


def _log_soft_max(logits: Array) -> Array:
    shifted = logits - logits.max(3, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(3, keepdims=True)))


def _reference_loss(node: Tensor, logits: Array, labels: Array) -> Array:
    terms = np.where(labels == 0, 0, -labels * _log_soft_max(logits))
    return np.asarray(terms.sum(keepdims=True) / np.prod(logits.shape[:3]))


def _draw_logits(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    shape = node.src[-1].ne[::-1]
    last = len(node.src) - 1
    labels = random.random(shape) ** 4 + 1e-6
    return {last - 1: random.uniform(-10, 10, shape), last: labels / labels.sum(3, keepdims=True)}


def _loss_sources() -> Iterator[tuple[Tensor, Tensor]]:
    yield from ((logits, labels) for labels, logits in pairs())
    yield tensor([[200, 0, -np.inf], [-300, -301, -302]]), tensor([[0.0, 1, 0], [0, 0, 1]])


def _vocabulary() -> tuple[Tensor, Tensor]:
    return new_tensor("f32", [49152, 256]), new_tensor("f32", [49152, 256])


def _infer_loss(draft: Draft) -> Result:
    return Result(infer_gradient(draft).type, ())


CROSS_ENTROPY_LOSS = registry.add(
    Op(
        "CROSS_ENTROPY_LOSS",
        "The mean over all rows of -sum(b * log(softmax(a))).",
        ("a", "b"),
        _infer_loss,
        _reference_loss,
        lambda: [cross_entropy_loss(*each) for each in _loss_sources()],
        draw=_draw_logits,
        unbounded=(0,),
        terms=lambda node, logits, labels: np.abs(labels).sum(3).mean(),  # a logarithm of about 1
        benchmarks=lambda: [cross_entropy_loss(*_vocabulary())],
    )
)


def cross_entropy_loss(a: Tensor, b: Tensor) -> Tensor:
    """The mean loss of the rows of logits `a` against probabilities `b`, with no axes.

    A class of probability 0 adds nothing, even if its logit is -inf.
    """
    return CROSS_ENTROPY_LOSS(a, b)


def _infer_loss_back(draft: Draft) -> Result:
    a, b, c = draft.src
    require(a.layout.count == 1, f"a must be one number, the loss's gradient, got {a.layout}")
    require_same_shape(b=b, c=c)
    return Result.like(b)


CROSS_ENTROPY_LOSS_BACK = registry.add(
    Op(
        "CROSS_ENTROPY_LOSS_BACK",
        "CROSS_ENTROPY_LOSS's gradient: a * (softmax(b) - c) / rows.",
        ("a", "b", "c"),
        _infer_loss_back,
        lambda node, a, b, c: a * (np.exp(_log_soft_max(b)) - c) / np.prod(b.shape[:3]),
        lambda: [cross_entropy_loss_back(new_tensor("f32", [1]), *each) for each in _loss_sources()],
        draw=_draw_logits,
        unbounded=(1,),
        benchmarks=lambda: [cross_entropy_loss_back(new_tensor("f32", [1]), *_vocabulary())],
    )
)


def cross_entropy_loss_back(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The gradient of the logits `b`, from the loss's gradient `a`. Each row of labels `c` must sum to 1."""
    return CROSS_ENTROPY_LOSS_BACK(a, b, c)


@gradient_of("CROSS_ENTROPY_LOSS")
def _loss_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    """The backward op takes rows of labels that sum to 1. One of zeros, as for padding, has no gradient."""
    logits, labels = map(wide, node.src)
    sums = ops.sum_rows(labels)
    shares = labels / (sums + (1 - ops.step(ops.abs(sums))))
    finite = ops.clamp(logits, -3e38, np.inf)  # a padding row may be wholly masked
    return cross_entropy_loss_back(dy, finite, shares) * sums, None
