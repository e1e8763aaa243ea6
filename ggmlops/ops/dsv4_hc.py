"""DeepSeek V4's hyper-connections, which keep several residual streams for each token."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_ne
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import Array
from .common.samples import Maker, permuted, windowed
from .leaves import new_tensor

__all__ = ["dsv4_hc_comb", "dsv4_hc_post", "dsv4_hc_pre", "dsv4_hc_pre_gated"]

STREAMS = 4  # in DSV4_HC_COMB; the other two take any number
MIXES = (2 + STREAMS) * STREAMS  # for each token: two weights a stream, and then a matrix

_KINDS: tuple[tuple[Maker, str], ...] = ((new_tensor, "f32"), (windowed, "f16"), (permuted, "bf16"))
# Width, streams and tokens.
_SIZES = ((1, 4, 1), (33, 1, 2), (260, 5, 3), (2049, 2, 1), (2, 2, 65536), (4, 4, 0))


def _streams(name: str, tensor: Tensor) -> tuple[int, int, int]:
    fits = tensor.ne[1] > 0 and tensor.ne[3] == 1
    require(fits, f"{name} must have ne [width, streams, tokens] with a stream or more, got {tensor.layout}")
    return tensor.ne[:3]


def _beyond_ggml(node: Tensor) -> str | None:
    types = [source.type for source in node.parents if source.type != "f32"]
    return f"ggml's {node.op.name} takes f32 only, not {types[0]}" if types else None


def _infer_comb(draft: Draft) -> Result:
    mixes, scale, base = draft.src
    require_ne("mixes", mixes, [MIXES, mixes.ne[1]])
    require_ne("scale", scale, [max(scale.ne[0], 3)])
    require_ne("base", base, [MIXES])
    return Result("f32", [STREAMS, STREAMS, mixes.ne[1]])


def _reference_comb(node: Tensor, mixes: Array, scale: Array, base: Array) -> Array:
    logits = (mixes * scale.flat[2] + base)[..., 2 * STREAMS :].reshape(node.ne[::-1])
    weights = np.exp(logits - logits.max(3, keepdims=True))
    eps = node.params.eps
    weights = weights / weights.sum(3, keepdims=True) + eps
    for axis in ([2, 3] * node.params.n_iter)[:-1]:
        weights /= weights.sum(axis, keepdims=True) + eps
    return np.asarray(weights)


def _draw_comb(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    """With an eps of 0 the logits must stay small, for a column whose weights all underflow is 0 / 0."""
    drawn: dict[int, Array] = {1: random.uniform(1, 4, node.src[1].ne[::-1])}
    for index in () if node.params.eps else (0, 2):
        drawn[index] = random.random(node.src[index].ne[::-1], np.float32) * 2 - 1
    return drawn


def _comb(tokens: int, n_iter: int, eps: float = 1e-6, make: Maker = new_tensor, type: str = "f32") -> Tensor:
    return dsv4_hc_comb(make(type, [MIXES, tokens]), make(type, [3]), make(type, [MIXES]), eps, n_iter)


def _comb_samples() -> Iterator[Tensor]:
    yield from (_comb(tokens, 20) for tokens in (0, 1, 35))
    yield from (_comb(65536, 1), _comb(35, 3, 0.1), _comb(35, 2, 0, windowed, "f16"))


DSV4_HC_COMB = registry.add(
    Op(
        "DSV4_HC_COMB",
        "For each token a 4 by 4 matrix that mixes the streams. Its rows and columns sum to about 1.",
        ("mixes", "scale", "base"),
        _infer_comb,
        _reference_comb,
        _comb_samples,
        params=(Param("eps", 0, "float", default=0), Param("n_iter", 1, default=1, minimum=1)),
        draw=_draw_comb,
        beyond_ggml=_beyond_ggml,
        benchmarks=lambda: [_comb(tokens, 20) for tokens in (1, 512)],
    )
)


def dsv4_hc_comb(mixes: Tensor, scale: Tensor, base: Tensor, eps: float, n_iter: int) -> Tensor:
    """The last 16 of each row of `mixes * scale[2] + base` `[24,T]`, as mixing weights `[4,4,T]` in f32.

    A softmax along axis 0 has `eps` added. Then axes 1 and 0 in turn are divided by their sums plus `eps`,
    until axis 1 has had `n_iter` turns.
    """
    return DSV4_HC_COMB(mixes, scale, base, eps=eps, n_iter=n_iter)


def _infer_pre(draft: Draft) -> Result:
    x, weights = draft.src
    width, streams, tokens = _streams("x", x)
    require_ne("weights", weights, [*[width] * draft.params.gated, streams, tokens])
    return Result("f32", [width, tokens])


def _reference_pre(node: Tensor, x: Array, weights: Array) -> Array:
    weights = 1 / (1 + np.exp(-weights)) if node.params.gated else weights[0, ..., None]
    return np.asarray(node.params.scale * (x * weights).sum(2)[None])


def _pre(ne: Sequence[int], gated: bool, make: Maker = new_tensor, type: str = "f32") -> Tensor:
    x = make(type, ne)
    return dsv4_hc_pre_gated(x, make(type, ne), 0.25) if gated else dsv4_hc_pre(x, make(type, ne[1:]))


def _pre_samples() -> Iterator[Tensor]:
    for gated in (False, True):
        yield from (_pre((35, 4, 3), gated, *kind) for kind in _KINDS)
        yield from (_pre(ne, gated) for ne in _SIZES)


DSV4_HC_PRE = registry.add(
    Op(
        "DSV4_HC_PRE",
        "The weighted sum of each token's streams; if gated, the weights are sigmoids, one for each element.",
        ("x", "weights"),
        _infer_pre,
        _reference_pre,
        _pre_samples,
        params=(Param("scale", 0, "float", default=1), Param("gated", 1, "bool", default=False)),
        beyond_ggml=_beyond_ggml,
        benchmarks=lambda: [_pre((4096, 4, 512), gated) for gated in (False, True)],
    )
)


def dsv4_hc_pre(x: Tensor, weights: Tensor) -> Tensor:
    """The streams `x` `[C,S,T]` times `weights` `[S,T]`, summed to `[C,T]` in f32."""
    return DSV4_HC_PRE(x, weights)


def dsv4_hc_pre_gated(x: Tensor, gate: Tensor, scale: float) -> Tensor:
    """`scale * x * sigmoid(gate)`, both `[C,S,T]`, summed to `[C,T]` in f32."""
    return DSV4_HC_PRE(x, gate, scale=scale, gated=True)


def _infer_post(draft: Draft) -> Result:
    x, residual, post, comb = (*draft.src, None)[:4]
    assert x and residual and post
    width, streams, tokens = _streams("residual", residual)
    require_ne("x", x, [width, tokens])
    require_ne("post", post, [streams, tokens])
    if comb:
        require_ne("comb", comb, [streams, streams, tokens])
    return Result("f32", [width, streams, tokens])


def _reference_post(node: Tensor, x: Array, residual: Array, post: Array, comb: Array | None = None) -> Array:
    mixed = residual if comb is None else comb.swapaxes(2, 3) @ residual
    return np.asarray(x[0, :, :, None] * post[0, ..., None] + mixed)


def _post(ne: Sequence[int], mixes: bool, make: Maker = new_tensor, type: str = "f32") -> Tensor:
    comb = make(type, [ne[1], *ne[1:]]) if mixes else None
    return dsv4_hc_post(make(type, ne[::2]), make(type, ne), make(type, ne[1:]), comb)


def _post_samples() -> Iterator[Tensor]:
    yield from (_post((35, 4, 3), True, *kind) for kind in _KINDS)
    yield from (_post(ne, mixes) for ne in _SIZES for mixes in (False, True))


DSV4_HC_POST = registry.add(
    Op(
        "DSV4_HC_POST",
        "A layer's output x, spread over the streams by post, plus the residual streams mixed by comb.",
        ("x", "residual", "post", "comb?"),
        _infer_post,
        _reference_post,
        _post_samples,
        beyond_ggml=_beyond_ggml,
        benchmarks=lambda: [_post((4096, 4, 512), True)],
    )
)


def dsv4_hc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None = None) -> Tensor:
    """`y[c,d,t] = x[c,t] * post[d,t] + sum(residual[c,s,t] * comb[d,s,t] for each s)`, in f32.

    Without `comb` each stream keeps its own residual.
    """
    return DSV4_HC_POST(x, residual, post, comb)
