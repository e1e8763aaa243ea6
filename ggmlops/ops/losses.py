"""The cross-entropy loss, and its gradient."""

from collections.abc import Iterator

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require
from ..core.tensor import Tensor
from ..core.types import Array
from .common.backward import infer_gradient, pairs, require_same_shape
from .leaves import new_tensor, tensor

__all__ = ["cross_entropy_loss", "cross_entropy_loss_back"]


def _log_soft_max(logits: Array) -> Array:
    shifted = logits - logits.max(3, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(3, keepdims=True)))


def _reference_loss(node: Tensor, logits: Array, labels: Array) -> Array:
    terms = np.where(labels == 0, 0, -labels * _log_soft_max(logits))
    return np.asarray(terms.sum(keepdims=True) / np.prod(logits.shape[:3]))


def _draw_logits(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    shape, last = node.src[-1].ne[::-1], len(node.src) - 1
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
