"""The ops that normalise rows or groups: NORM, RMS_NORM, L2_NORM, GROUP_NORM and SOFT_MAX."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..core.descriptors import ROUNDED_ONCE, Draft, Op, Result, registry, require
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.samples import ORDINARY, few_sources, huge, layouts, sources, windowed
from .leaves import new_tensor, tensor
from .matmul import divides
from .repeat import tiled
from .unary import spread

__all__ = [
    "group_norm",
    "group_norm_inplace",
    "l2_norm",
    "l2_norm_inplace",
    "norm",
    "norm_inplace",
    "rms_norm",
    "rms_norm_inplace",
    "soft_max",
    "soft_max_ext",
    "soft_max_ext_inplace",
    "soft_max_inplace",
]


def _infer_norm(draft: Draft) -> Result:
    require(draft.params.eps >= 0, f"eps must not be negative, got {draft.params.eps:g}")
    return Result.like(draft.src[0])


def _centring_terms(x: Array, mean: Array, axes: Any) -> Array:
    """A mean is a sum of terms as large as the deviation. Its own size costs only a few steps of f32."""
    deviation = np.sqrt(np.square(x - mean).mean(axes, keepdims=True))
    return np.broadcast_to(deviation + np.abs(mean) * ROUNDED_ONCE, x.shape)


def _norm(name: str, summary: str, centred: Callable[[Array], Array]) -> Op:
    def deviation(node: Tensor, a: Array) -> Array:
        return np.asarray(np.sqrt(np.square(centred(a)).mean(axis=3, keepdims=True) + node.params.eps))

    def samples() -> Iterator[Tensor]:
        yield from (op(a, eps=1e-6) for a in sources(FLOATS))
        yield from (op(new_tensor("f32", [64, 5]), eps=eps) for eps in (0, 0.1))
        yield from (
            op(a, eps=1e-5, in_place=True) for a in (windowed("f32", ORDINARY), new_tensor("f32", [5000, 3]))
        )
        far_from_zero = 1000.1 + np.arange(3)[:, None] * np.sin(np.arange(260)) / 100
        yield op(tensor(far_from_zero), eps=1e-6)
        yield op(huge(), eps=1e-6)

    op = Op(
        name,
        summary,
        ("a",),
        _infer_norm,
        lambda node, a: centred(a) / deviation(node, a),
        samples,
        terms=lambda node, a: _centring_terms(a, a - centred(a), 3) / deviation(node, a),
        params=(Param("eps", 0, "float", default=0),),
        benchmarks=lambda: [
            op(new_tensor(t, ne), eps=1e-6) for t, ne in (("f32", [768, 4096]), ("f16", [4096, 4096]))
        ],
        has_inplace=True,
    )
    return registry.add(op)


NORM = _norm("NORM", "Each row with mean 0 and variance 1.", lambda a: a - a.mean(axis=3, keepdims=True))
RMS_NORM = _norm("RMS_NORM", "Each row divided by its root mean square.", lambda a: a)


def norm(a: Tensor, eps: float) -> Tensor:
    """`(x - mean) / sqrt(variance + eps)` along each row: a layer norm with no weight and no bias."""
    return NORM(a, eps=eps)


def norm_inplace(a: Tensor, eps: float) -> Tensor:
    """`norm`, written into `a`."""
    return NORM(a, eps=eps, in_place=True)


def rms_norm(a: Tensor, eps: float) -> Tensor:
    """`x / sqrt(mean(x * x) + eps)` along each row."""
    return RMS_NORM(a, eps=eps)


def rms_norm_inplace(a: Tensor, eps: float) -> Tensor:
    """`rms_norm`, written into `a`."""
    return RMS_NORM(a, eps=eps, in_place=True)


def _l2_norm_samples() -> Iterator[Tensor]:
    yield from (l2_norm(a, 1e-6) for a in few_sources())
    yield from (l2_norm(new_tensor("f32", [64, 5]), eps) for eps in (0, 10))
    yield l2_norm_inplace(new_tensor("f32", [5000, 3]), 1e-6)
    yield l2_norm(huge(), 1e-6)


L2_NORM = registry.add(
    Op(
        "L2_NORM",
        "Each row divided by its length, or by eps if that is larger.",
        ("a",),
        _infer_norm,
        lambda node, a: a / np.maximum(np.linalg.norm(a, axis=3, keepdims=True), node.params.eps),
        _l2_norm_samples,
        params=(Param("eps", 0, "float", default=0),),
        benchmarks=lambda: [l2_norm(new_tensor("f32", [128, 16, 4096]), 1e-6)],
        has_inplace=True,
    )
)


def l2_norm(a: Tensor, eps: float) -> Tensor:
    """`x / max(sqrt(sum(x * x)), eps)` along each row."""
    return L2_NORM(a, eps=eps)


def l2_norm_inplace(a: Tensor, eps: float) -> Tensor:
    """`l2_norm`, written into `a`."""
    return L2_NORM(a, eps=eps, in_place=True)


def _over_groups(node: Tensor, a: Array, numerator: Callable[[Array, Array], Array]) -> Array:
    """`numerator(x, mean)` over the deviation, in each group."""
    size, axes = -(-node.ne[2] // node.params.n_groups), (1, 2, 3)
    groups = np.split(a, range(size, node.ne[2], size), axis=1)
    parts = [
        numerator(x, x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + node.params.eps)
        for x in groups
    ]
    return np.concatenate(parts, axis=1)


def _group_norm_samples() -> Iterator[Tensor]:
    yield from (group_norm(a, 2, 1e-6) for a in few_sources())
    yield from (group_norm(new_tensor("f32", [9, 4, 10, 2]), n_groups, 0.1) for n_groups in (1, 3, 6, 32))
    yield group_norm_inplace(new_tensor("f32", [50, 45, 3]), 2, 0)
    yield group_norm(tensor(1000.1 + np.sin(np.arange(9000) / 2000).reshape(2, 1, -1) / 100), 2, 0)
    yield group_norm(huge(), 3, 1e-6)


GROUP_NORM = registry.add(
    Op(
        "GROUP_NORM",
        "Each group of channels, in each image, with mean 0 and variance 1.",
        ("a",),
        _infer_norm,
        lambda node, a: _over_groups(node, a, np.subtract),
        _group_norm_samples,
        terms=lambda node, a: _over_groups(node, a, partial(_centring_terms, axes=(1, 2, 3))),
        params=(Param("n_groups", 0, default=1, minimum=1), Param("eps", 1, "float", default=0)),
        benchmarks=lambda: [
            group_norm(new_tensor("f32", ne), 32, 1e-6) for ne in ([64, 64, 320], [256, 256, 256])
        ],
        has_inplace=True,
    )
)


def group_norm(a: Tensor, n_groups: int, eps: float) -> Tensor:
    """`norm` over each run of `ceil(C / n_groups)` channels of `[W,H,C,B]`. The last run may be shorter."""
    return GROUP_NORM(a, n_groups=n_groups, eps=eps)


def group_norm_inplace(a: Tensor, n_groups: int, eps: float) -> Tensor:
    """`group_norm`, written into `a`."""
    return GROUP_NORM(a, n_groups=n_groups, eps=eps, in_place=True)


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
    whole, head = 2 ** int(math.log2(heads)), np.arange(heads)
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
