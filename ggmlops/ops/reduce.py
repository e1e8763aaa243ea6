"""Sums: SUM, SUM_ROWS, MEAN and COUNT_EQUAL."""

from collections.abc import Callable, Iterator

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, registry, require
from ..core.tensor import Tensor
from ..core.types import INTEGERS, Array
from .common.gradients import gradient_of
from .common.samples import ORDINARY, SHAPES, few_sources, layouts, windowed
from .leaves import new_tensor

__all__ = ["count_equal", "mean", "sum", "sum_rows"]


def _draw_terms(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    # Off centre, so that a sum is not by chance as small as its rounding errors.
    return {0: random.uniform(-0.8, 1.2, node.src[0].ne[::-1])}


def _sum(
    name: str, summary: str, infer: Callable[[Tensor], Result], reference: Callable[[Array], Array]
) -> Op:
    def samples() -> Iterator[Tensor]:
        yield from map(op, few_sources())
        yield from (op(windowed("f32", [35, 5, 4, 3])), op(new_tensor("f32", [16385, 3])))

    op = Op(
        name,
        summary,
        ("a",),
        lambda draft: infer(draft.src[0]),
        lambda node, a: reference(a),
        samples,
        draw=_draw_terms,
        unbounded=(0,),
        benchmarks=lambda: [op(new_tensor("f32", ne)) for ne in ([4096, 8192], [8, 2048])],
    )
    return registry.add(op)


def _one_a_row(a: Tensor, type: str) -> Result:
    return Result(type, (1, *a.ne[1:])[: a.rank])


SUM = _sum("SUM", "The sum of all elements.", lambda a: Result(a.type, ()), lambda a: a.sum(keepdims=True))
SUM_ROWS = _sum(
    "SUM_ROWS", "The sum of each row.", lambda a: _one_a_row(a, a.type), lambda a: a.sum(3, keepdims=True)
)
MEAN = _sum(
    "MEAN",
    "The mean of each row, in f32.",
    lambda a: _one_a_row(a, "f32"),
    lambda a: a.sum(3, keepdims=True) / a.shape[3],
)


def sum(a: Tensor) -> Tensor:
    """The sum of all elements, with no axes. It is accumulated in f32."""
    return SUM(a)


def sum_rows(a: Tensor) -> Tensor:
    """`[N,I,J,K]` summed to `[1,I,J,K]`. It is accumulated in f32."""
    return SUM_ROWS(a)


def mean(a: Tensor) -> Tensor:
    """`[N,I,J,K]` averaged to `[1,I,J,K]` in f32. An empty row gives NaN."""
    return MEAN(a)


def _infer_count(draft: Draft) -> Result:
    a, b = draft.src
    require(a.ne == b.ne, f"a {a.layout} and b {b.layout} must have one shape")
    return Result("i64", ())


def _count_samples() -> Iterator[Tensor]:
    yield from (count_equal(a, new_tensor("i32", ORDINARY)) for a in layouts("i32"))
    yield from (count_equal(new_tensor("i32", ne), new_tensor("i32", ne)) for ne in SHAPES)
    yield count_equal(new_tensor("i8", [35]), new_tensor("i64", [35]))


COUNT_EQUAL = registry.add(
    Op(
        "COUNT_EQUAL",
        "In how many places a and b are equal, as an i64.",
        ("a", "b"),
        _infer_count,
        lambda node, a, b: (a == b).sum(keepdims=True),
        _count_samples,
        types=INTEGERS,
        tolerance=0,
        draw=lambda node, random: {k: random.integers(-2, 2, node.src[k].ne[::-1]) for k in range(2)},
        benchmarks=lambda: [  # MNIST's labels, and the pixels of 16 of SAM's masks
            count_equal(new_tensor("i32", ne), new_tensor("i32", ne)) for ne in ([60000], [1024, 1024, 16])
        ],
    )
)


def count_equal(a: Tensor, b: Tensor) -> Tensor:
    """In how many places two tensors of integers agree: an i64 with no axes."""
    return COUNT_EQUAL(a, b)


gradient_of("SUM SUM_ROWS")(lambda node, dy: [ops.repeat(dy, node.src[0].ne)])
gradient_of("MEAN")(lambda node, dy: [ops.repeat(dy * (1 / node.src[0].ne[0]), node.src[0].ne)])
