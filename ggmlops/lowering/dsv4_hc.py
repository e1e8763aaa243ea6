"""DeepSeek V4's hyper-connections."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from ..codegen.expr import (
    COLUMN,
    INDEX,
    ROW,
    Expr,
    arg,
    fma,
    fold_several,
    lift,
    long_sum,
    maximum,
    minimum,
    real,
)
from ..codegen.functions import exp, sigmoid
from ..codegen.map import Map
from ..codegen.strided import views
from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import FLOATS
from ..ops.dsv4_hc import STREAMS
from .table import lowers

# A matrix is a flat list. These are its places along axis 0, and along axis 1.
_ACROSS = [range(k * STREAMS, (k + 1) * STREAMS) for k in range(STREAMS)]
_DOWN = [range(k, STREAMS**2, STREAMS) for k in range(STREAMS)]
_ROUNDS = 24  # within which no factor leaves the range of f32


def _normalised(matrix: Sequence[Expr], lines: Sequence[range], eps: Expr | int) -> list[Expr]:
    result = list(matrix)
    for line in lines:
        scale = 1 / (reduce(add, (matrix[k] for k in line)) + eps)
        for k in line:
            result[k] = matrix[k] * scale
    return result


def _balanced(matrix: Sequence[Expr], rounds: Expr, eps: Expr) -> list[Expr]:
    """Normalised both ways in each round. Only the lines' factors change meanwhile, which is less work."""

    def renewed(own: Sequence[Expr], lines: Sequence[range], others: Sequence[Expr]) -> list[Expr]:
        sums = [
            reduce(
                lambda total, k: fma(matrix[line[k]], others[k], total),
                range(1, STREAMS),
                matrix[line[0]] * others[0],
            )
            for line in lines
        ]
        return [factor / fma(factor, total, eps) for factor, total in zip(own, sums, strict=True)]

    def step(factors: Sequence[Expr], _: Expr) -> list[Expr]:
        across = renewed(factors[:STREAMS], _ACROSS, factors[STREAMS:])
        return [*across, *renewed(factors[STREAMS:], _DOWN, across)]

    factors = fold_several(rounds, [lift(1.0)] * (2 * STREAMS), step)
    return [x * factors[k // STREAMS] * factors[STREAMS + k % STREAMS] for k, x in enumerate(matrix)]


@lowers("DSV4_HC_COMB", FLOATS)
def comb(node: Tensor) -> list[Map]:
    """A token is a column, and its whole matrix stays in registers."""
    dst, mixes, scale, base = views(node)
    eps = real(node.params.eps)
    places = range(2 * STREAMS, mixes.sizes[0])
    logits = [fma(mixes.load([k, COLUMN]), scale.load([2]), base.load([k])) for k in places]
    tops = [reduce(maximum, (logits[k] for k in line)) for line in _ACROSS]
    weights = _normalised([exp(logit - tops[k // STREAMS]) for k, logit in enumerate(logits)], _ACROSS, 0)
    rounds = node.params.n_iter - 1
    matrix = fold_several(
        arg(ceil_div(rounds, _ROUNDS)),
        _normalised([weight + eps for weight in weights], _DOWN, eps),
        lambda matrix, k: _balanced(matrix, minimum(arg(rounds) - k * _ROUNDS, _ROUNDS), eps),
    )
    stores = [dst.store([k % STREAMS, k // STREAMS, COLUMN], value) for k, value in enumerate(matrix)]
    return [Map([node.ne[2]], *stores)]


@lowers("DSV4_HC_PRE", FLOATS, gated=(False, True))
def pre(node: Tensor) -> list[Map]:
    dst, x, weights = views(node)

    def add_stream(so_far: Expr, k: Expr) -> Expr:
        weight = sigmoid(weights.load([COLUMN, k, ROW])) if node.params.gated else weights.load([k, ROW])
        return fma(x.load([COLUMN, k, ROW]), weight, so_far)

    value = long_sum(arg(x.sizes[1]), x.sizes[1], add_stream) * real(node.params.scale)
    return [Map(dst.sizes[:2], dst.store(INDEX[:2], value))]


@lowers("DSV4_HC_POST", FLOATS)
def post(node: Tensor) -> list[Map]:
    dst, x, residual, weights, *mixing = views(node)
    width, streams, tokens, _ = node.ne

    def store(stream: Expr | int, token: Expr, count: Expr | int) -> Expr:
        def add_stream(so_far: Expr, k: Expr) -> Expr:
            return fma(residual.load([COLUMN, k, token]), mixing[0].load([stream, k, token]), so_far)

        index = [COLUMN, stream, token]
        spread = x.load([COLUMN, token]) * weights.load([stream, token])
        return dst.store(
            index, long_sum(count, streams, add_stream, spread) if mixing else spread + residual.load(index)
        )

    if streams == STREAMS:  # all at once, so that each source is read once
        return [Map([width, tokens], *(store(stream, ROW, streams) for stream in range(streams)))]
    return [Map([width, streams, tokens], store(ROW, INDEX[2], arg(streams)))]
