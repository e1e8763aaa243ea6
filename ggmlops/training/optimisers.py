"""An optimiser's step as effects, so that all of a training step is one replay."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from .. import ops
from ..core.descriptors import require
from ..core.graph import as_tensors, in_order
from ..core.tensor import Tensor
from ..ops.leaves import tensor
from .gradients import grad


@dataclass(frozen=True)
class Optimiser:
    """`gg.plan(loss, effects=optimiser.effects)` gives the loss, and then changes the weights."""

    gradients: list[Tensor]  # all the nodes of the loss and of the weights' gradients, in their order
    steps: list[Tensor]
    rate: Tensor  # `rate.assign(...)` changes it between steps
    state: dict[str, Tensor]  # all that must be saved beside the weights, to go on later

    @property
    def effects(self) -> list[Tensor]:
        """No weight changes before every gradient is there."""
        return [*self.gradients, *self.steps]


def sgd(loss: Tensor, weights: Tensor | Sequence[Tensor], rate: float, decay: float = 0) -> Optimiser:
    """Gradient descent on tensors with data."""
    _require_within(math.inf, rate=rate, decay=decay)
    changing = tensor(float(rate))
    settings = ops.concat(changing, tensor(float(decay)), 0)
    nodes = _steps(loss, weights, lambda _, each, gradient: ops.opt_step_sgd(each, gradient, settings))
    return Optimiser(*nodes, changing, {})


def adamw(
    loss: Tensor,
    weights: Tensor | Sequence[Tensor],
    rate: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    decay: float = 0,
) -> Optimiser:
    """AdamW on tensors with data. Its state is the count of steps, and two moments for each tensor."""
    _require_within(math.inf, rate=rate, eps=eps, decay=decay)
    _require_within(1, beta1=beta1, beta2=beta2)
    changing = tensor(float(rate))
    state = {"steps": tensor(0.0)}
    logarithms = tensor([math.log(beta) if beta else -math.inf for beta in (beta1, beta2)])
    unbiasing = -1 / ops.expm1(logarithms * ops.scale_bias_inplace(state["steps"], 1, 1))
    parts = changing, tensor([beta1, beta2, eps, decay], "f32"), unbiasing
    settings = reduce(partial(ops.concat, dim=0), parts)

    def step(number: int, each: Tensor, gradient: Tensor) -> Tensor:
        moments = {f"{name}.{number}": tensor(np.zeros(each.shape, np.float32)) for name in "mv"}
        state.update(moments)
        return ops.opt_step_adamw(each, gradient, moments[f"m.{number}"], moments[f"v.{number}"], settings)

    return Optimiser(*_steps(loss, weights, step), changing, state)


def _require_within(limit: float, **settings: float) -> None:
    for name, value in settings.items():
        is_within = isinstance(value, numbers.Real) and 0 <= float(value) < limit
        require(is_within, f"{name} must be a number from 0 to under {limit}, got {value!r}")


def _steps(
    loss: Tensor, weights: Tensor | Sequence[Tensor], step: Callable[[int, Tensor, Tensor], Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients, with the last layer's first to free its values, and the steps."""
    require(
        isinstance(loss, Tensor) and loss.layout.count == 1,
        f"loss must be a Tensor of one element, got {loss!r:.60}",
    )
    trained = as_tensors(weights, "weights")
    require(len(set(trained)) == len(trained), "weights has a tensor twice")
    for each in trained:
        # In 16 bits, small steps would be rounded away.
        require(
            each.store and each.type == "f32", f"{each!r} cannot be trained: make it with gg.tensor, in f32"
        )
    gradients = dict(zip(trained, grad(loss, trained), strict=True))
    first_reads = {
        source: None for node in in_order([loss]) for source in node.parents if source in gradients
    }
    steps = [step(number, each, gradients[each]) for number, each in enumerate(trained)]
    return _with_the_loss([gradients[each] for each in reversed(first_reads)], loss), steps


def _with_the_loss(gradients: Sequence[Tensor], loss: Tensor) -> list[Tensor]:
    """Their nodes, and each that only the loss needs as early as it can run.

    One term of a loss is then differentiated, and its values freed, before the next is computed.
    """
    order = in_order(gradients)
    turns = {node: turn for turn, node in enumerate(order)}
    for node in in_order([loss], order):
        turns[node] = max((turns[each] for each in node.parents), default=0)
    return [node for node in sorted(turns, key=turns.__getitem__) if node.computes]
