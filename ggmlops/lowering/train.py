"""Gradients, the cross-entropy loss and the optimisers' steps."""

import math
from collections.abc import Sequence

from ..codegen.elementwise import elementwise, simplify
from ..codegen.expr import (
    COLUMN,
    INDEX,
    ROW,
    Expr,
    arg,
    fma,
    long_sum,
    minimum,
    over_row,
    real,
    to_float,
    top_number,
    where,
)
from ..codegen.functions import LARGEST, clamp, exp, fabs, log, sqrt
from ..codegen.squares import squares_of
from ..codegen.strided import Map, Strided, lowers, views
from ..core.arrays import aligned
from ..core.tensor import Tensor
from .norm import by_rows
from .reduce import stretched, total
from .rows import checked

# GET_ROWS_BACK compares all pairs of indices within a batch, and each batch is a launch.
_SMALLEST_BATCH, _MOST_BATCHES = 256, 64


@lowers("SILU_BACK SIGMOID_BACK")
def activation_back(node: Tensor) -> list[Map]:
    def formula(dy: Expr, x: Expr) -> Expr:
        small = exp(-fabs(x))
        larger = 1 / (small + 1)  # of sigmoid(x) and sigmoid(-x)
        slope = small * larger * larger
        if node.op.name == "SILU_BACK":
            slope = fma(clamp(x, -LARGEST, LARGEST), slope, where(x < 0, small * larger, larger))
        return dy * slope

    dst, *sources = views(node)
    return [elementwise(dst, sources, formula)]


@lowers("RMS_NORM_BACK")
def rms_norm_back(node: Tensor) -> list[Map]:
    dst, *sources = by_rows(views(node))
    (dy, x), count = (each.load(INDEX) for each in sources), real(node.ne[0])
    found = squares_of(x, eps := real(node.params.eps))
    x, square = x * found.factor, found.mean(count, eps)
    along_x = over_row("sum", x * dy) / count / square
    return [Map(dst.sizes, dst.store(INDEX, fma(x, -along_x, dy) * (1 / sqrt(square)) * found.factor))]


@lowers("SOFT_MAX_BACK")
def soft_max_back(node: Tensor) -> list[Map]:
    dst, *sources = by_rows(views(node))
    dy, y = (each.load(INDEX) for each in sources)
    return [Map(dst.sizes, dst.store(INDEX, (dy - over_row("sum", y * dy)) * y * real(node.params.scale)))]


@lowers("CROSS_ENTROPY_LOSS")
def cross_entropy_loss(node: Tensor) -> list[Map]:
    (dst, *sources), rows = views(node), math.prod(node.src[0].ne[1:])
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


@lowers("CROSS_ENTROPY_LOSS_BACK")
def cross_entropy_loss_back(node: Tensor) -> list[Map]:
    dst, gradient, *sources = views(node)
    dst, *sources = by_rows([dst, *sources])
    logit, label = (each.load(INDEX) for each in sources)
    weight, share = exp(logit - top_number(logit)), gradient.load([]) / real(math.prod(node.ne[1:]))
    return [Map(dst.sizes, dst.store(INDEX, fma(weight, 1 / over_row("sum", weight), -label) * share))]


@lowers("GET_ROWS_BACK")
def get_rows_back(node: Tensor) -> list[Map]:
    """With no atomics: in each batch of rows, the first with a given index adds up all that have it."""
    dst, src, indices = views(node)
    tasks, count = [elementwise(dst, [], lambda: 0.0)], indices.sizes[0]
    if count == 0:
        return tasks
    batch = min(count, max(_SMALLEST_BATCH, -(-count // _MOST_BATCHES)))
    notes = Strided.scratch("i32", [count, 3])
    order, starts, lengths = (notes.part(1, k, 1) for k in range(3))
    tasks.append(_sort_batches(indices, batch, node.ne[1], [order, starts, lengths]))

    def add_row(so_far: Expr, k: Expr) -> Expr:
        exists = k < length
        value = src.load([COLUMN, order.load([starts.load([row]) + k], exists)], exists)
        return so_far + (value if value.kind == "float" else to_float(value))

    for first in range(0, count, batch):
        row = ROW + arg(first)
        length, place = lengths.load([row]), [COLUMN, indices.load([row])]
        summed = long_sum(length, batch, add_row, dst.load(place, length > 0))
        tasks.append(Map([node.ne[0], min(batch, count - first)], dst.store(place, summed, length > 0)))
    return tasks


def _sort_batches(indices: Strided, batch: int, limit: int, notes: Sequence[Strided]) -> Map:
    """Order each batch's rows by index, by counting. The first row with an index notes where its run lies."""
    (order, starts, lengths), count = notes, indices.sizes[0]
    first = ROW - ROW % arg(batch)
    exists = minimum(arg(count) - first, arg(batch)) > COLUMN
    mine, other = indices.load([ROW]), indices.load([first + COLUMN], exists)
    smaller, equal, earlier = (
        over_row("sum", where(exists & test, 1, 0))
        for test in (other < mine, other.equals(mine), other.equals(mine) & (first + COLUMN < ROW))
    )
    is_valid, report = checked(mine, limit)
    return Map(
        [batch, count],
        order.store([first + smaller + earlier], ROW),
        starts.store([ROW], first + smaller),
        lengths.store([ROW], where(is_valid & earlier.equals(0), equal, 0)),
        *report,
    )


@lowers("OPT_STEP_SGD")
def sgd(node: Tensor) -> list[Map]:
    dst, _, gradient, settings = views(node)
    alpha, decay = (settings.load([k]) for k in range(2))
    return [elementwise(dst, [dst, gradient], lambda w, g: fma(-alpha, fma(decay, w, g), w))]


@lowers("OPT_STEP_ADAMW")
def adamw(node: Tensor) -> list[Map]:
    dst, _, *others, settings = views(node)
    alpha, beta1, beta2, eps, decay, unbias1, unbias2 = (settings.load([k]) for k in range(7))
    dst, _, first, second = tensors = simplify([dst, *others])
    w, g, m, v = (each.load(INDEX) for each in tensors)
    m, v = fma(beta1, m, (1 - beta1) * g), fma(beta2, v, (1 - beta2) * g * g)
    w = fma(-alpha, fma(decay, w, m * unbias1 / (sqrt(v * unbias2) + eps)), w)
    return [Map(dst.sizes, dst.store(INDEX, w), first.store(INDEX, m), second.store(INDEX, v))]
