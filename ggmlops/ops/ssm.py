"""Recurrent layers. Each head has a state matrix, which each token updates and then reads.

A result is f32: the outputs of all tokens, and then the states. In this file t is a token, b a sequence, h a
head, i a position in a key, and j a position in a value.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_ne, require_type
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.samples import Maker, permuted, unlisted, windowed
from .cumsum import unless_packed_f32
from .leaves import new_tensor
from .matmul import divides

__all__ = ["gated_delta_net", "gated_linear_attn", "rwkv_wkv6", "rwkv_wkv7", "ssm_scan"]

_SNAPSHOTS = Param("K", 0, default=1, minimum=1)


def _stepped(node: Tensor, state: Array, step: Callable[..., tuple[Array, Array]], *inputs: Array) -> Array:
    """Run `output, state = step(state, *token)` over inputs whose axes start with b and t."""
    (batch, tokens), count = inputs[0].shape[:2], node.params.get("K", 1)
    result = np.zeros(node.layout.count)
    outputs, states = np.split(result, [result.size - count * state.size])
    states = states.reshape(count, *state.shape)
    states[0] = state
    for t in range(tokens):
        output, state = step(state, *(each[:, t] for each in inputs))
        outputs.reshape(batch, tokens, -1)[:, t] = output.reshape(batch, -1)
        if (age := tokens - 1 - t) < count:
            states[age] = state
    return result.reshape(node.ne[::-1])


def _dot(state: Array, vector: Array) -> Array:
    return np.asarray(state @ vector[..., None])[..., 0]


def _outer(rows: Array, columns: Array) -> Array:
    return np.asarray(rows[..., :, None] * columns[..., None, :])


def _unit_rows(tensor: Tensor, random: np.random.Generator) -> Array:
    values = random.uniform(-1, 1, tensor.ne[::-1])
    return np.asarray(values / np.linalg.norm(values, axis=3, keepdims=True))


def _mixed_types() -> Maker:
    """Makes views, in each float type by turns."""
    made: list[Tensor] = []

    def make(_: str, ne: Sequence[int]) -> Tensor:
        made.append(windowed(FLOATS[(len(made) + 1) % 3], ne))
        return made[-1]

    return make


# SSM_SCAN


def _infer_ssm(draft: Draft) -> Result:
    s, x, dt, a, b, c, ids = draft.src
    (size, heads, tokens, batch), depth, count = x.ne, s.ne[0], draft.params.K
    for name, source in zip(SSM_SCAN.sources, draft.src, strict=True):
        require_type(name, source.type, ["i32"] if name == "ids" else FLOATS)
    require(depth > 0, f"s's rows must not be empty, got {s.layout}")
    require_ne("s", s, [depth, size, heads, s.ne[3]])
    require_ne("dt", dt, [heads, tokens, batch])
    require_ne("A", a, [1, heads], [depth, heads])
    require_ne("B", b, [depth, b.ne[1], tokens, batch])
    require_ne("C", c, b.ne)
    require_ne("ids", ids, [batch])
    require(divides(b.ne[1], heads), f"the groups of B {b.layout} must divide the {heads} heads")
    require(s.ne[3] > 0 or batch == 0, f"s must hold a state, got {s.layout}")
    return Result("f32", [size * heads * batch * (tokens + count * depth)])


def _outside(node: Tensor, index: int) -> str:
    return f"the id {index} is outside the {node.src[0].ne[3]} states of s"


def _ssm_reference(
    node: Tensor, s: Array, x: Array, dt: Array, a: Array, b: Array, c: Array, ids: Array
) -> Array:
    for index in (ids.min(), ids.max()):
        require(0 <= index < len(s), f"SSM_SCAN: {_outside(node, index)}")

    def step(state: Array, x: Array, dt: Array, b: Array, c: Array) -> tuple[Array, Array]:
        b, c = (each.repeat(x.shape[1] // each.shape[1], axis=1) for each in (b, c))
        state = state * np.exp(dt * a[0, 0])[:, :, None] + _outer(x * dt, b)
        return _dot(state, c), state

    return _stepped(node, s[ids.ravel()], step, x, np.logaddexp(0, dt[0, ..., None]), b, c)


def _draw_ssm(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    s, _, _, a, _, _, ids = node.src
    return {3: random.uniform(-1, -0.01, a.ne[::-1]), 6: random.integers(0, max(s.ne[3], 1), ids.ne[::-1])}


def _mamba(
    state: Sequence[int], tokens: int, batch: int = 1, groups: int = 1, K: int = 1, make: Maker = new_tensor
) -> Tensor:
    """Heads of one element have a decay for each element of their state, as in Mamba-1."""
    depth, size, heads = state
    shapes = [[*state, batch + 1], [size, heads, tokens, batch], [heads, tokens, batch]]
    shapes += [[depth if size == 1 else 1, heads], *[[depth, groups, tokens, batch]] * 2]
    s, x, dt, a, b, c = (make("f32", ne) for ne in shapes)
    return ssm_scan(s, x, dt, a, b, c, new_tensor("i32", [batch]), K)


def _ssm_samples() -> Iterator[Tensor]:
    yield from (_mamba([16, 1, 20], 5, 2, groups=2, K=K) for K in (1, 2))
    yield from (_mamba([36, 17, 4], tokens, 2, 2, K) for tokens, K in ((1, 1), (5, 3), (2, 4), (0, 2)))
    yield from (_mamba([5, 3, 2], 3, 2, make=make) for make in (_mixed_types(), permuted))
    yield from (_mamba([600, 2, 1], 2), _mamba([4, 2, 2], 3, 0))


def _ssm_beyond_ggml(node: Tensor) -> str | None:
    s, x, dt, a, b, c, _ = node.src
    if a.ne[0] > 1 and node.params.K > 1:
        return "ggml keeps no snapshots if A has a value for each element of the state"
    if not all(each.layout.is_contiguous for each in (s, dt, a)):
        return "ggml's s, dt and A must be contiguous"
    if any(each.layout.strides[:2] != (1, each.ne[0]) for each in (x, b, c)):
        return "ggml's x, B and C must be packed within a token"
    return None


SSM_SCAN = registry.add(
    Op(
        "SSM_SCAN",
        "Mamba's selective scan.",
        ("s", "x", "dt", "A", "B", "C", "ids"),
        _infer_ssm,
        _ssm_reference,
        _ssm_samples,
        params=(_SNAPSHOTS,),
        types=(*FLOATS, "i32"),
        draw=_draw_ssm,
        unread=lambda node, s, *rest: {0: unlisted(len(s), rest[-1].ravel())[:, None, None, None]},
        beyond_ggml=_ssm_beyond_ggml,
        benchmarks=lambda: [*(_mamba([128, 64, 48], n) for n in (1, 512)), _mamba([16, 1, 3072], 512)],
        fault=_outside,
    )
)


def ssm_scan(
    s: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, ids: Tensor, K: int = 1
) -> Tensor:
    """Mamba's scan over `x` `[P,H,T,N]`. Sequence n starts from the state `ids[n]` of `s` `[D,P,H,any]`.

    With d = softplus(dt), each token does `S[i,j] = S[i,j] * exp(d * A[i]) + B[i] * x[j] * d` and gives
    `y[j] = Σ_i S[i,j] * C[i]`. `dt` is `[H,T,N]`, and `A` is `[D,H]` or `[1,H]`. `B` and `C` are `[D,G,T,N]`:
    neighbouring heads share a group. The flat result is y `[P,H,T,N]`, and then `K` states `[D,P,H,N]`: the
    final one, the one a token earlier, and so on, with zeros once the tokens run out.
    """
    return SSM_SCAN(s, x, dt, A, B, C, ids, K=K)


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
        (size, heads, tokens, _), batch = draft.src[0].ne, draft.src[-1].ne[1]
        shapes = {"tf": [size, heads], "state": [size * size * heads, batch]}
        for each, source in zip(names, draft.src, strict=True):
            require_ne(each, source, shapes.get(each, [size, heads, tokens]))
        require(
            divides(batch, tokens) or tokens == 0, f"{batch} sequences cannot share {tokens} tokens equally"
        )
        return Result("f32", [size * heads, tokens + size * batch])

    def reference(node: Tensor, *arrays: Array) -> Array:
        (size, heads, tokens, _), batch = node.src[0].ne, node.src[-1].ne[1]
        inputs = [np.broadcast_to(each, arrays[0].shape) for each in arrays[:-1]]
        inputs = [each.reshape(batch, tokens // batch, heads, size) for each in inputs]
        state = arrays[-1].reshape(batch, heads, size, size)
        return _stepped(node, state, lambda *values: step(node, *values), *inputs)

    def sample(size: int, heads: int, tokens: int, batch: int = 1, make: Maker = new_tensor) -> Tensor:
        shapes = {"tf": [size, heads], "state": [size * size * heads, batch]}
        return op(
            *(make("f32", shapes.get(each, [size, heads, tokens * batch])) for each in names), **defaults
        )

    def samples() -> Iterator[Tensor]:
        yield from (sample(*sizes) for sizes in ((64, 2, 3), (20, 2, 5, 2), (20, 1, 1), (4, 2, 0), (4, 0, 2)))
        yield from (sample(5, 3, 2, 2, make) for make in (_mixed_types(), permuted))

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
    new = _outer(k, v)
    return _dot((state + tf[..., None] * new).swapaxes(2, 3), r), state * td[..., None] + new


def _gla(node: Tensor, state: Array, k: Array, v: Array, q: Array, g: Array) -> tuple[Array, Array]:
    state = state * g[..., None] + _outer(k, v)
    return _dot(state.swapaxes(2, 3), q * node.params.scale), state


def _wkv7(node: Tensor, state: Array, *token: Array) -> tuple[Array, Array]:
    r, w, k, v, a, b = token
    state = state * w[:, :, None] + _outer(v, k) + _outer(_dot(state, a), b)
    return _dot(state, r), state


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
        state += _outer((v - _dot(state, k)) * beta, k)
        return _dot(state, q) / math.sqrt(size), state

    return _stepped(node, state, step, v, q, k, g, beta)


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
    yield from (_delta([5, 2, 3, 2], (2, 2), 5, make=make) for make in (_mixed_types(), permuted))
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
        params=(_SNAPSHOTS,),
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
