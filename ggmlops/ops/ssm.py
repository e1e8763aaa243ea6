"""State space models: SSM_SCAN, in which each token updates and then reads a head's state, and SSM_CONV."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_ne, require_type
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.samples import Maker, layouts, permuted, unlisted, windowed
from .leaves import new_tensor
from .matmul import divides

__all__ = ["ssm_conv", "ssm_scan"]

SNAPSHOTS = Param("K", 0, default=1, minimum=1)


def stepped(node: Tensor, state: Array, step: Callable[..., tuple[Array, Array]], *inputs: Array) -> Array:
    """Run `output, state = step(state, *token)` over inputs whose axes start with b and t."""
    batch, tokens = inputs[0].shape[:2]
    count = node.params.get("K", 1)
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


def dot_product(state: Array, vector: Array) -> Array:
    return np.asarray(state @ vector[..., None])[..., 0]


def outer_product(rows: Array, columns: Array) -> Array:
    return np.asarray(rows[..., :, None] * columns[..., None, :])


def mixed_types() -> Maker:
    """Makes views, in each float type by turns."""
    made: list[Tensor] = []

    def make(_: str, ne: Sequence[int]) -> Tensor:
        made.append(windowed(FLOATS[(len(made) + 1) % 3], ne))
        return made[-1]

    return make


# SSM_SCAN


def _infer_ssm(draft: Draft) -> Result:
    s, x, dt, a, b, c, ids = draft.src
    size, heads, tokens, batch = x.ne
    depth = s.ne[0]
    count = draft.params.K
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
        state = state * np.exp(dt * a[0, 0])[:, :, None] + outer_product(x * dt, b)
        return dot_product(state, c), state

    return stepped(node, s[ids.ravel()], step, x, np.logaddexp(0, dt[0, ..., None]), b, c)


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
    yield from (_mamba([5, 3, 2], 3, 2, make=make) for make in (mixed_types(), permuted))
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
        params=(SNAPSHOTS,),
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


def _infer_conv(draft: Draft) -> Result:
    sx, c = draft.src
    require(sx.ne[3] == 1, f"sx must have at most three axes, got {sx.layout}")
    require(c.ne[1:] == (sx.ne[1], 1, 1), f"c must have ne [taps,{sx.ne[1]}], got {c.layout}")
    require(0 < c.ne[0] <= sx.ne[0] + 1, f"c must have from 1 to {sx.ne[0] + 1} taps, got {c.layout}")
    return Result("f32", (sx.ne[1], sx.ne[0] - c.ne[0] + 1, sx.ne[2])[: max(sx.rank, 2)])


def _conv_reference(node: Tensor, sx: Array, c: Array) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(sx, c.shape[3], axis=3)
    return np.asarray(np.einsum("bsctk,ck->bstc", windows, c[0, 0]))


def _filter(taps: int, channels: int, tokens: int, sequences: int = 1) -> Tensor:
    sx = new_tensor("f32", [taps - 1 + tokens, channels, sequences])
    return ssm_conv(sx, new_tensor("f32", [taps, channels]))


def _conv_samples() -> Iterator[Tensor]:
    yield from (
        _filter(*sizes) for sizes in ((4, 33, 1, 2), (4, 132, 35), (1, 1, 260), (20, 9, 17), (4, 5, 0))
    )
    yield from (ssm_conv(sx, permuted("f32", [3, 10])) for sx in layouts("f32", (12, 10, 3, 1)))
    yield ssm_conv(windowed("f16", [20, 10, 2]), windowed("bf16", [3, 10]))


SSM_CONV = registry.add(
    Op(
        "SSM_CONV",
        "A short filter along the tokens of each channel, as in Mamba.",
        ("sx", "c"),
        _infer_conv,
        _conv_reference,
        _conv_samples,
        benchmarks=lambda: [_filter(4, 8192, tokens) for tokens in (1, 512)],
    )
)


def ssm_conv(sx: Tensor, c: Tensor) -> Tensor:
    """Filter `sx` `[taps-1+T,C,B]` with `c` `[taps,C]`: f32 `[C,T,B]`, `y[i,t] = Σ_k sx[t+k,i] * c[k,i]`."""
    return SSM_CONV(sx, c)
