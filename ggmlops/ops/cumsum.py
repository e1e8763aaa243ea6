"""CUMSUM: running sums along rows."""

from collections.abc import Iterator

import numpy as np

from .. import ops
from ..core.descriptors import Op, Result, SourceGradients, registry
from ..core.tensor import Tensor
from .common.gradients import gradient_of, shaped
from .common.samples import permuted, windowed
from .leaves import new_tensor, tensor

__all__ = ["cumsum"]


def _cumsum_samples() -> Iterator[Tensor]:
    shapes = ([10, 5, 4, 3], [33, 3, 2], [256, 2], [5001, 2], [2, 65536], [0, 3])
    yield from (cumsum(new_tensor("f32", ne)) for ne in shapes)
    yield from map(cumsum, (permuted("f32", [33, 3]), windowed("f16", [33, 3, 2]), windowed("bf16", [10, 5])))


CUMSUM = registry.add(
    Op(
        "CUMSUM",
        "The running sum along each row.",
        ("a",),
        lambda draft: Result.like(draft.src[0]),
        lambda node, a: a.cumsum(axis=3),
        _cumsum_samples,
        beyond_ggml=lambda node: None if node.type == "f32" else f"ggml takes f32, not {node.type}",
        benchmarks=lambda: [
            cumsum(new_tensor("f32", ne)) for ne in ([151936], [151936, 64], [2048, 16, 5, 4])
        ],
    )
)


def cumsum(a: Tensor) -> Tensor:
    """Each element plus all those before it in its row. The sums are f32, and are rounded once."""
    return CUMSUM(a)


@gradient_of("CUMSUM")
def _gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    """The running sum from the end. The total less the sum from the start would lose small entries."""
    width = dy.ne[0]
    backwards = tensor(np.arange(width, dtype=np.int32)[::-1])

    def flipped(rows: Tensor) -> Tensor:
        return ops.transpose(ops.get_rows(ops.transpose(rows), backwards))

    return [shaped(flipped(cumsum(flipped(shaped(dy, width, dy.layout.count // width)))), *dy.ne)]
