"""SOFT_MAX, and its gradient SOFT_MAX_BACK."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.backward import backward_op
from .common.gradients import gradient_of, shaped, untiled, wide
from .common.samples import ORDINARY, layouts, sources, spread, windowed
from .leaves import new_tensor, tensor
from .matmul import divides
from .repeat import tiled

__all__ = [
    "soft_max",
    "soft_max_ext",
    "soft_max_ext_back",
    "soft_max_ext_back_inplace",
    "soft_max_ext_inplace",
    "soft_max_inplace",
]


def _infer_soft_max(draft: Draft) -> Result:
    a, mask, sinks = (*draft.src, None, None)[:3]
    assert a
    keys, queries, heads, batch = a.ne
    if mask:
        fits = mask.ne[0] == keys and mask.ne[1] >= queries
        require(fits, f"mask must have ne [{keys},{queries} or more], got {mask.layout}")
        fits = divides(mask.ne[2], heads) and divides(mask.ne[3], batch)
        require(fits, f"ne[2] and ne[3] of mask {mask.layout} must divide those of a {a.layout}")
    require(mask or draft.params.max_bias <= 0, f"max_bias={draft.params.max_bias:g} needs a mask")
    if sinks:
        require(sinks.ne == (heads, 1, 1, 1), f"sinks must have ne [{heads}], got {sinks.layout}")
    return Result.like(a)


def _alibi_slopes(heads: int, max_bias: float) -> Array:
    """What each head multiplies its mask by."""
    if max_bias <= 0:
        return np.ones(heads)
    whole = 2 ** int(math.log2(heads))
    head = np.arange(heads)
    return np.asarray(2.0 ** (-max_bias / whole * np.where(head < whole, head + 1, head - whole + 0.5)))


def soft_max_of(scores: Array, mask: Array | None, sinks: Array | None, max_bias: float) -> Array:
    """For the references. It may change `scores`."""
    _, heads, queries, _ = scores.shape
    if mask is not None and scores.size:
        bias = tiled(mask[:, :, :queries], scores.shape)
        np.copyto(scores, 0, where=bias == -np.inf)  # what is masked may be NaN
        scores += _alibi_slopes(heads, max_bias)[:, None, None] * bias
    sink = -np.inf if sinks is None else sinks.reshape(heads, 1, 1)
    top = np.maximum(scores.max(axis=3, keepdims=True, initial=-np.inf), sink)
    top[top == -np.inf] = 0
    weights = np.exp(scores - top)
    total = weights.sum(axis=3, keepdims=True) + np.exp(sink - top)
    weights /= np.where(total == 0, 1, total)
    return np.asarray(weights)


def _reference_soft_max(node: Tensor, a: Array, mask: Any = None, sinks: Any = None) -> Array:
    return soft_max_of(a * node.params.scale, mask, sinks, node.params.max_bias)


def _draw_scores(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    drawn = {index: spread(source, random) for index, source in enumerate(node.src) if source}
    if 1 in drawn:  # holes in the mask, but no row without a key: ggml would give NaN there
        drawn[1][..., 1:][random.random(drawn[1].shape)[..., 1:] < 0.2] = -np.inf
    return drawn


def _soft_max_samples() -> Iterator[Tensor]:
    yield from (soft_max(a) for a in sources(FLOATS))
    yield from (soft_max_inplace(a) for a in (windowed("f32", ORDINARY), new_tensor("f32", [5000, 3])))
    yield soft_max(tensor(np.eye(2, 1024, 1000) * 200))  # one score outweighs all
    a, mask, sinks = (
        new_tensor("f32", [35, 5, 6, 4]),
        new_tensor("f16", [35, 8, 3, 2]),
        new_tensor("f32", [6]),
    )
    yield from (soft_max_ext(a, each, 0.5) for each in layouts("f32", (35, 5, 1, 1)))
    yield from (soft_max_ext(a, mask, 2, max_bias) for max_bias in (0, 8))
    yield soft_max_ext_inplace(a, mask, -1, 8, sinks=sinks)
    yield soft_max_ext(a, None, 0.1, sinks=sinks)
    yield soft_max_ext(new_tensor("bf16", a.ne), windowed("bf16", mask.ne), 1, sinks=windowed("f16", [6]))
    yield soft_max_ext(new_tensor("f32", [4100, 2, 2]), new_tensor("f16", [4100, 2]), 1)
    yield soft_max_ext(new_tensor("f32", [2, 2]), tensor([[0, -np.inf], [-np.inf, -np.inf]]), 1)


def _soft_max_beyond_ggml(node: Tensor) -> str | None:
    for name, source, types in zip(
        ("a", "mask", "sinks"), node.src, (FLOATS, FLOATS[:2], FLOATS[:1]), strict=False
    ):
        if source and source.type not in types:
            return f"ggml's SOFT_MAX takes {name} in {' or '.join(types)}, not {source.type}"
        if source and name != "sinks" and not source.layout.is_contiguous:
            return f"ggml's SOFT_MAX needs {name} contiguous, not {source.layout}"
    return None


SOFT_MAX = registry.add(
    Op(
        "SOFT_MAX",
        "softmax(scale * a + mask) along each row. A wholly masked row gives 0.",
        ("a", "mask?", "sinks?"),
        _infer_soft_max,
        _reference_soft_max,
        _soft_max_samples,
        params=(Param("scale", 0, "float", default=1), Param("max_bias", 1, "float", default=0)),
        draw=_draw_scores,
        unbounded=(0, 2),
        beyond_ggml=_soft_max_beyond_ggml,
        benchmarks=lambda: [
            soft_max(new_tensor("f32", [196, 196, 300])),
            soft_max_ext(new_tensor("f32", [4096, 512, 12]), new_tensor("f16", [4096, 512]), 0.125),
        ],
        has_inplace=True,
    )
)


def soft_max(a: Tensor) -> Tensor:
    """`exp(x) / sum(exp(x))` along each row."""
    return SOFT_MAX(a)


def soft_max_inplace(a: Tensor) -> Tensor:
    """`soft_max`, written into `a`."""
    return SOFT_MAX(a, in_place=True)


def soft_max_ext(
    a: Tensor, mask: Tensor | None, scale: float, max_bias: float = 0, *, sinks: Tensor | None = None
) -> Tensor:
    """`soft_max(scale * a + mask)` for scores `[N,Q,H,B]`. A wholly masked row gives 0.

    `mask` `[N,Q]` is tiled over heads and batches. `max_bias` scales each head's mask by its ALiBi slope,
    and `sinks` `[H]` adds a score to each row's sum.
    """
    return SOFT_MAX(a, mask, sinks, scale=scale, max_bias=max_bias)


def soft_max_ext_inplace(
    a: Tensor, mask: Tensor | None, scale: float, max_bias: float = 0, *, sinks: Tensor | None = None
) -> Tensor:
    """`soft_max_ext`, written into `a`."""
    return SOFT_MAX(a, mask, sinks, scale=scale, max_bias=max_bias, in_place=True)


SOFT_MAX_BACK = backward_op(
    "SOFT_MAX_BACK",
    lambda node, dy, y: node.params.scale * y * (dy - (y * dy).sum(3, keepdims=True)),
    [1024, 1024, 12],
    {"scale": 0.125},
    params=(Param("scale", 0, "float", 1), Param("max_bias", 1, "float", 0)),
    has_inplace=True,
)


def soft_max_ext_back(a: Tensor, b: Tensor, scale: float = 1, max_bias: float = 0) -> Tensor:
    """The gradient of the scores, from `soft_max_ext`'s result `b` and its gradient `a`.

    `max_bias` scales only the mask, so it has no effect here.
    """
    return SOFT_MAX_BACK(a, b, scale=scale, max_bias=max_bias)


def soft_max_ext_back_inplace(a: Tensor, b: Tensor, scale: float = 1, max_bias: float = 0) -> Tensor:
    """`soft_max_ext_back`, written into `a`."""
    return SOFT_MAX_BACK(a, b, scale=scale, max_bias=max_bias, in_place=True)


def mask_gradient(of_scores: Tensor, mask: Tensor, max_bias: float) -> Tensor:
    """For as many rows as the scores have."""
    if max_bias > 0:
        of_scores *= tensor(_alibi_slopes(of_scores.ne[2], max_bias)[:, None, None])
    return untiled(of_scores, [*of_scores.ne[:2], *mask.ne[2:]])


def sinks_gradient(weights: Tensor, dy: Tensor) -> Tensor:
    """A sink has the weight that its row lacks."""
    heads = weights.ne[2]
    return shaped(untiled((ops.sum_rows(weights) - 1) * ops.sum_rows(weights * dy), [1, 1, heads]), heads)


@gradient_of("SOFT_MAX")
def _gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    y = wide(node)

    def of_mask() -> Tensor:
        mask = node.src[1]
        return ops.pad(
            mask_gradient(soft_max_ext_back(dy, y), mask, node.params.max_bias), 0, mask.ne[1] - y.ne[1]
        )

    return soft_max_ext_back(dy, y, node.params.scale), of_mask, lambda: sinks_gradient(y, dy)
