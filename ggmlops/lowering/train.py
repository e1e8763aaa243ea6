"""The cross-entropy loss and the optimisers' steps."""

import math

from ..codegen.elementwise import by_rows, elementwise, simplify
from ..codegen.expr import INDEX, fma, over_row, real, top_number, where
from ..codegen.functions import exp, log, sqrt
from ..codegen.map import Map
from ..codegen.strided import Strided, views
from ..core.arrays import aligned
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .reduce import stretched, total
from .table import lowers


@lowers("CROSS_ENTROPY_LOSS", FLOATS)
def cross_entropy_loss(node: Tensor) -> list[Map]:
    dst, *sources = views(node)
    rows = math.prod(node.src[0].ne[1:])
    if 0 in sources[0].sizes:
        return [elementwise(dst, [], lambda: 0.0 if rows else math.nan)]
    losses = Strided.scratch("f32", [1, *sources[0].sizes[1:]])
    *sources, by_row = by_rows([*sources, losses])
    logit, label = (each.load(INDEX) for each in sources)
    shifted = logit - top_number(logit)
    surprise = log(over_row("sum", exp(shifted))) - shifted
    loss = over_row("sum", where(label.equals(0), 0, label * surprise))
    mean = total(stretched(dst, losses.sizes), losses, divisor=rows, offset=aligned(4 * rows))
    return [Map(sources[0].sizes, by_row.store([0, *INDEX[1:]], loss)), *mean]


@lowers("CROSS_ENTROPY_LOSS_BACK", FLOATS)
def cross_entropy_loss_back(node: Tensor) -> list[Map]:
    dst, gradient, *sources = views(node)
    dst, *sources = by_rows([dst, *sources])
    logit, label = (each.load(INDEX) for each in sources)
    weight = exp(logit - top_number(logit))
    share = gradient.load([]) / real(math.prod(node.ne[1:]))
    return [Map(dst.sizes, dst.store(INDEX, fma(weight, 1 / over_row("sum", weight), -label) * share))]


@lowers("OPT_STEP_SGD", FLOATS)
def sgd(node: Tensor) -> list[Map]:
    dst, _, gradient, settings = views(node)
    alpha, decay = (settings.load([k]) for k in range(2))
    return [elementwise(dst, [dst, gradient], lambda w, g: fma(-alpha, fma(decay, w, g), w))]


@lowers("OPT_STEP_ADAMW", FLOATS)
def adamw(node: Tensor) -> list[Map]:
    dst, _, *others, settings = views(node)
    alpha, beta1, beta2, eps, decay, unbias1, unbias2 = (settings.load([k]) for k in range(7))
    dst, _, first, second = tensors = simplify([dst, *others])
    w, g, m, v = (each.load(INDEX) for each in tensors)
    m, v = fma(beta1, m, (1 - beta1) * g), fma(beta2, v, (1 - beta2) * g * g)
    w = fma(-alpha, fma(decay, w, m * unbias1 / (sqrt(v * unbias2) + eps)), w)
    return [Map(dst.sizes, dst.store(INDEX, w), first.store(INDEX, m), second.store(INDEX, v))]
