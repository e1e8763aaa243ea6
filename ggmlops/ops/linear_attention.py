"""RWKV, gated linear attention and the gated delta net. Each token updates and then reads a head's state."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_ne, unless_packed_f32
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import Array
from .common.samples import Maker, permuted
from .leaves import new_tensor
from .matmul import divides
from .ssm import SNAPSHOTS, dot_product, mixed_types, outer_product, stepped

__all__ = ["gated_delta_net", "gated_linear_attn", "rwkv_wkv6", "rwkv_wkv7"]


def _unit_rows(tensor: Tensor, random: np.random.Generator) -> Array:
    values = random.uniform(-1, 1, tensor.ne[::-1])
    return np.asarray(values / np.linalg.norm(values, axis=3, keepdims=True))


# RWKV_WKV6, RWKV_WKV7 and GATED_LINEAR_ATTN, whose sequences share the axis of tokens


def _shared_axis_op(
    name: str,
    summary: str,
    sources: str,
    step: Callable[..., tuple[Array, Array]],
    draw: Callable[[Tensor, np.random.Generator], dict[int, Array]],
    **defaults: Any,
) -> Op:
    """`step` takes the node, the state, and a token of each other source. Only "tf" has no tokens."""
    names = sources.split()

    def infer(draft: Draft) -> Result:
        size, heads, tokens, _ = draft.src[0].ne
        batch = draft.src[-1].ne[1]
        shapes = {"tf": [size, heads], "state": [size * size * heads, batch]}
        for each, source in zip(names, draft.src, strict=True):
            require_ne(each, source, shapes.get(each, [size, heads, tokens]))
        require(
            divides(batch, tokens) or tokens == 0, f"{batch} sequences cannot share {tokens} tokens equally"
        )
        return Result("f32", [size * heads, tokens + size * batch])

    def reference(node: Tensor, *arrays: Array) -> Array:
        size, heads, tokens, _ = node.src[0].ne
        batch = node.src[-1].ne[1]
        inputs = [np.broadcast_to(each, arrays[0].shape) for each in arrays[:-1]]
        inputs = [each.reshape(batch, tokens // batch, heads, size) for each in inputs]
        state = arrays[-1].reshape(batch, heads, size, size)
        return stepped(node, state, lambda *values: step(node, *values), *inputs)

    def sample(size: int, heads: int, tokens: int, batch: int = 1, make: Maker = new_tensor) -> Tensor:
        shapes = {"tf": [size, heads], "state": [size * size * heads, batch]}
        return op(
            *(make("f32", shapes.get(each, [size, heads, tokens * batch])) for each in names), **defaults
        )

    def samples() -> Iterator[Tensor]:
        yield from (sample(*sizes) for sizes in ((64, 2, 3), (20, 2, 5, 2), (20, 1, 1), (4, 2, 0), (4, 0, 2)))
        yield from (sample(5, 3, 2, 2, make) for make in (mixed_types(), permuted))

    def beyond_ggml(node: Tensor) -> str | None:
        return (
            None
            if all(each.layout.is_contiguous for each in node.src)
            else "ggml's sources must be contiguous"
        )

    options: dict[str, Any] = {"draw": draw, "beyond_ggml": beyond_ggml}
    options["params"] = tuple(Param(each, word, "float", 1) for word, each in enumerate(defaults))
    options["benchmarks"] = lambda: [sample(64, 32, tokens) for tokens in (1, 512)]
    op = Op(name, summary, tuple(names), infer, reference, samples, **options)
    return registry.add(op)


def _decays(slot: int) -> Callable[[Tensor, np.random.Generator], dict[int, Array]]:
    return lambda node, random: {slot: random.uniform(0.5, 1, node.src[slot].ne[::-1])}


def _wkv6(
    node: Tensor, state: Array, k: Array, v: Array, r: Array, tf: Array, td: Array
) -> tuple[Array, Array]:
    new = outer_product(k, v)
    return dot_product((state + tf[..., None] * new).swapaxes(2, 3), r), state * td[..., None] + new


def _gla(node: Tensor, state: Array, k: Array, v: Array, q: Array, g: Array) -> tuple[Array, Array]:
    state = state * g[..., None] + outer_product(k, v)
    return dot_product(state.swapaxes(2, 3), q * node.params.scale), state


def _wkv7(node: Tensor, state: Array, *token: Array) -> tuple[Array, Array]:
    r, w, k, v, a, b = token
    state = state * w[:, :, None] + outer_product(v, k) + outer_product(dot_product(state, a), b)
    return dot_product(state, r), state


def _draw_wkv7(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    """As in the model, a and b take a part of one direction out of the state."""
    direction = _unit_rows(node.src[4], random)
    return _decays(1)(node, random) | {4: -direction, 5: direction * random.random(direction.shape)}


RWKV_WKV6 = _shared_axis_op("RWKV_WKV6", "RWKV-6's time mixing.", "k v r tf td state", _wkv6, _decays(4))
RWKV_WKV7 = _shared_axis_op("RWKV_WKV7", "RWKV-7's time mixing.", "r w k v a b state", _wkv7, _draw_wkv7)
GATED_LINEAR_ATTN = _shared_axis_op(
    "GATED_LINEAR_ATTN",
    "Linear attention whose state decays.",
    "k v q g state",
    _gla,
    _decays(3),
    scale=0.125,
)


def rwkv_wkv6(k: Tensor, v: Tensor, r: Tensor, tf: Tensor, td: Tensor, state: Tensor) -> Tensor:
    """RWKV-6 over `k`, `v`, `r` and `td` `[D,H,T]`, with `tf` `[D,H]`, from `state` `[D*D*H,N]`.

    The N sequences have T/N tokens each. Each token gives `y[j] = Σ_i r[i] * (S[j,i] + tf[i] * k[i] * v[j])`
    and then does `S[j,i] = S[j,i] * td[i] + k[i] * v[j]`. The result `[D*H,T+D*N]` is y, then the new state.
    """
    return RWKV_WKV6(k, v, r, tf, td, state)


def rwkv_wkv7(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> Tensor:
    """RWKV-7, with shapes as in `rwkv_wkv6`.

    Each token does `S[i,j] = S[i,j] * w[i] + k[i] * v[j] + b[i] * Σ_m a[m] * S[m,j]` and then gives
    `y[j] = Σ_i r[i] * S[i,j]`.
    """
    return RWKV_WKV7(r, w, k, v, a, b, state)


def gated_linear_attn(k: Tensor, v: Tensor, q: Tensor, g: Tensor, state: Tensor, scale: float) -> Tensor:
    """Gated linear attention, with shapes as in `rwkv_wkv6`.

    Each token does `S[j,i] = S[j,i] * g[i] + k[i] * v[j]` and then gives `y[j] = scale * Σ_i q[i] * S[j,i]`.
    """
    return GATED_LINEAR_ATTN(k, v, q, g, state, scale=scale)


# GATED_DELTA_NET


def _infer_delta(draft: Draft) -> Result:
    q, k, v, g, beta, state = draft.src
    size, heads, tokens, batch = v.ne
    for name, source in (("q", q), ("k", k)):
        require_ne(name, source, [size, source.ne[1], tokens, source.ne[3]])
        fits = divides(source.ne[1], heads) and divides(source.ne[3], batch)
        require(fits, f"ne[1] and ne[3] of {name} {source.layout} must divide those of v {v.layout}")
    require_ne("g", g, [1, heads, tokens, batch], v.ne)
    require_ne("beta", beta, [1, heads, tokens, batch])
    require_ne("state", state, [size, size, heads, batch])
    return Result("f32", [size * heads, (tokens + draft.params.K * size) * batch])


def _delta_reference(
    node: Tensor, q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array
) -> Array:
    batch, _, heads, size = v.shape

    def step(state: Array, v: Array, q: Array, k: Array, g: Array, beta: Array) -> tuple[Array, Array]:
        q, k = (
            np.tile(each.repeat(batch // len(each), 0), (1, heads // each.shape[1], 1)) for each in (q, k)
        )
        state = state * np.exp(g)[:, :, None]
        state += outer_product((v - dot_product(state, k)) * beta, k)
        return dot_product(state, q) / math.sqrt(size), state

    return stepped(node, state, step, v, q, k, g, beta)


def _draw_delta(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    _, k, _, g, beta, _ = node.src
    return {1: _unit_rows(k, random), 3: random.uniform(-0.5, 0, g.ne[::-1]), 4: random.random(beta.ne[::-1])}


def _delta(
    ne: Sequence[int], keys: Sequence[int] = (1, 1), gates: int = 1, K: int = 1, make: Maker = new_tensor
) -> Tensor:
    """`keys` is the heads and the sequences of q and k."""
    size, heads, tokens, batch = ne
    shapes = [*[[size, keys[0], tokens, keys[1]]] * 2, ne, [gates, *ne[1:]], [1, *ne[1:]]]
    q, k, v, g, beta, state = (make("f32", each) for each in (*shapes, [size, size, heads, batch]))
    return gated_delta_net(q, k, v, g, beta, state, K)


def _delta_samples() -> Iterator[Tensor]:
    yield from (_delta([20, 4, 3, 4], keys=(2, 2), gates=gates) for gates in (1, 20))
    yield from (_delta([20, 2, tokens, 2], K=3) for tokens in (0, 2, 3, 5))
    yield from (_delta([5, 2, 3, 2], (2, 2), 5, make=make) for make in (mixed_types(), permuted))
    yield from (_delta([128, 1, 1, 1]), _delta([4, 2, 3, 0]))


def _delta_beyond_ggml(node: Tensor) -> str | None:
    if any(each.type != "f32" or each.layout.strides[0] != 1 for each in node.src[:3]):
        return "ggml's q, k and v must have packed rows of f32"
    return unless_packed_f32(*node.src[3:])


GATED_DELTA_NET = registry.add(
    Op(
        "GATED_DELTA_NET",
        "Linear attention with the gated delta rule.",
        ("q", "k", "v", "g", "beta", "state"),
        _infer_delta,
        _delta_reference,
        _delta_samples,
        params=(SNAPSHOTS,),
        draw=_draw_delta,
        beyond_ggml=_delta_beyond_ggml,
        benchmarks=lambda: [_delta([128, 32, tokens, 1], keys=(16, 1)) for tokens in (1, 512)],
    )
)


def gated_delta_net(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, K: int = 1
) -> Tensor:
    """The gated delta rule over `v` `[D,H,T,N]`, from `state` `[D,D,H,N]`.

    Each token decays the state, `S[i,j] *= exp(g[i])`, corrects it,
    `S[i,j] += k[i] * beta * (v[j] - Σ_m k[m] * S[m,j])`, and gives `y[j] = Σ_i q[i] * S[i,j] / sqrt(D)`.
    `g` is `[D,H,T,N]` or, like `beta`, `[1,H,T,N]`. `q` and `k` may have fewer heads, which are tiled, and
    fewer sequences, which neighbours share. The result `[D*H,(T+K*D)*N]` is y, and then `K` states: the final
    one, the one a token earlier, and so on, with zeros once the tokens run out.
    """
    return GATED_DELTA_NET(q, k, v, g, beta, state, K=K)
