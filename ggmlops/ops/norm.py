"""The ops that normalise rows or groups: NORM, RMS_NORM, L2_NORM, GROUP_NORM and RMS_NORM_BACK."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import ops
from ..core.descriptors import ROUNDED_ONCE, Draft, Op, Result, SourceGradients, registry, require
from ..core.integers import ceil_div
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.backward import backward_op
from .common.gradients import gradient_of, shaped, wide
from .common.samples import ORDINARY, few_sources, huge, sources, windowed
from .leaves import new_tensor, tensor
from .view import part

__all__ = [
    "group_norm",
    "group_norm_inplace",
    "l2_norm",
    "l2_norm_inplace",
    "norm",
    "norm_inplace",
    "rms_norm",
    "rms_norm_back",
    "rms_norm_inplace",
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
    size = ceil_div(node.ne[2], node.params.n_groups)
    axes = (1, 2, 3)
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


def _rms(node: Tensor, x: Array) -> Array:
    return np.asarray(np.sqrt(np.square(x).mean(3, keepdims=True) + node.params.eps))


def _reference_rms_norm_back(node: Tensor, dy: Array, x: Array) -> Array:
    rms = _rms(node, x)
    return np.asarray(dy / rms - x * (x * dy).mean(3, keepdims=True) / rms**3)


RMS_NORM_BACK = backward_op(
    "RMS_NORM_BACK",
    _reference_rms_norm_back,
    [4096, 4096],
    {"eps": 0.01},
    terms=lambda node, dy, x: np.abs(dy) / _rms(node, x),
    params=(Param("eps", 0, "float", 0),),
)


def rms_norm_back(a: Tensor, b: Tensor, eps: float) -> Tensor:
    """The gradient of `b`, from the gradient `a` of `rms_norm(b, eps)`."""
    return RMS_NORM_BACK(a, b, eps=eps)


gradient_of("RMS_NORM")(lambda node, dy: [rms_norm_back(dy, wide(node.src[0]), node.params.eps)])


def _norm_back(dy: Tensor, x: Tensor, eps: float) -> Tensor:
    """NORM is RMS_NORM of the centred row."""
    of_centred = rms_norm_back(dy, x - ops.mean(x), eps)
    return of_centred - ops.mean(of_centred)


gradient_of("NORM")(lambda node, dy: [_norm_back(dy, wide(node.src[0]), node.params.eps)])


@gradient_of("GROUP_NORM")
def _group_norm_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    width, height, channels, batch = node.ne
    size = ceil_div(channels, node.params.n_groups)
    whole = channels // size * size
    pieces = []
    for start, count, each in ((0, whole, size), (whole, channels - whole, channels - whole)):
        if count:
            rows = (
                shaped(part(x, 2, start, count), width * height * each, count // each, batch)
                for x in (dy, wide(node.src[0]))
            )
            pieces.append(
                shaped(_norm_back(next(rows), next(rows), node.params.eps), width, height, count, batch)
            )
    return [ops.concat(pieces[0], pieces[1], 2) if len(pieces) > 1 else pieces[0]]


@gradient_of("L2_NORM")
def _l2_norm_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    length, y, eps = ops.sqrt(ops.sum_rows(ops.sqr(wide(node.src[0])))), wide(node), node.params.eps
    along = ops.sum_rows(y * dy) * ops.step(length - eps)
    return [(dy - y * along) / ops.clamp(length, eps, np.inf)]
