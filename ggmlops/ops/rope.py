"""Rotary position embeddings: ROPE, and its gradient ROPE_BACK."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_type
from ..core.layout import four, sizes
from ..core.params import Param, flag
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.gradients import gradient_of
from .common.samples import permuted, windowed
from .leaves import new_tensor

__all__ = [
    "rope",
    "rope_ext",
    "rope_ext_back",
    "rope_ext_inplace",
    "rope_inplace",
    "rope_multi",
    "rope_multi_back",
    "rope_multi_inplace",
]

ROPE_MODES = {"normal": 0, "neox": 2, "mrope": 8, "vision": 24, "imrope": 40}
SECTIONED = ("mrope", "vision", "imrope")  # the modes in which a token has four positions
SECTIONS = tuple(f"section{k}" for k in range(4))
_PARAMS = (
    Param("n_dims", 1, minimum=2),
    Param("mode", 2, "enum", "normal", ROPE_MODES),
    Param("no_trunc", 3, "bool", False),
    Param("n_ctx_orig", 4, default=0, minimum=0),
    Param("freq_base", 5, "float", 10000),
    Param("freq_scale", 6, "float", 1),
    Param("ext_factor", 7, "float", 0),
    Param("attn_factor", 8, "float", 1),
    Param("beta_fast", 9, "float", 0),
    Param("beta_slow", 10, "float", 0),
    *(Param(name, word, default=0, minimum=0) for word, name in enumerate(SECTIONS, 11)),
    Param("offset", 15, default=0, minimum=0),
)


def _infer(draft: Draft) -> Result:
    a, b, c = (*draft.src, None)[:3]
    p = draft.params
    assert a and b
    require_type("a", a.type, FLOATS)
    require_type("b", b.type, ["i32"])
    count = a.ne[2] * (4 if p.mode in SECTIONED else 1)
    require(b.ne == four([count]), f"a {a.layout} needs {count} positions in mode {p.mode}, got b {b.layout}")
    require(p.n_dims % 2 == p.offset % 2 == 0, f"n_dims={p.n_dims} and offset={p.offset} must be even")
    require(p.offset + p.n_dims <= a.ne[0], f"n_dims={p.n_dims} from offset={p.offset} exceeds a {a.layout}")
    if p.mode == "vision":
        require(2 * p.n_dims == a.ne[0], f"mode vision needs n_dims={p.n_dims} to be half of ne[0]={a.ne[0]}")
        require(p.offset == 0, f"mode vision takes no offset, got {p.offset}")
    if c:
        pairs = p.n_dims if p.mode == "vision" else p.n_dims // 2
        require_type("c", c.type, FLOATS)
        require(c.ne[0] >= pairs and c.ne[1:] == (1, 1, 1), f"c must have {pairs} factors, got {c.layout}")
    for name in ("freq_base", "freq_scale", *(("beta_fast", "beta_slow") if p.ext_factor else ())):
        require(0 < p[name] < np.inf, f"{name} must be positive and finite, got {p[name]:g}")
    require(not p.ext_factor or p.freq_base != 1, "ext_factor needs a freq_base other than 1")
    if p.mode not in SECTIONED:
        return Result(a.type, a.ne[: a.rank], derived=dict.fromkeys(SECTIONS, 0))
    sections = [p[name] for name in SECTIONS]
    require(any(sections[:3]), f"mode {p.mode} needs sections, got {sections}; see rope_multi")
    require(sum(sections) <= a.ne[0], f"sections {sections} exceed ne[0]={a.ne[0]}")
    return Result.like(a)


def _angles(node: Tensor, b: Array, c: Array | None) -> Array:
    """For each token and pair."""
    p = node.params
    sections = np.array([node.params[name] for name in SECTIONS])
    pair = power = np.arange(p.n_dims if p.mode == "vision" else p.n_dims // 2)
    which = np.zeros_like(pair)
    if p.mode in SECTIONED:
        place = pair % sections.sum()
        ends = sections.cumsum()
        which = np.searchsorted(ends, place, "right")
        if p.mode == "imrope":
            which = np.where(place // 3 < sections[place % 3], place % 3, 3)
        if p.mode == "vision":
            power = place - (ends - sections)[which]
    plain = b.reshape(-1, node.ne[2])[which].T * p.freq_base ** (-2 * power / p.n_dims)
    plain /= 1 if c is None else c.ravel()[pair]
    kept = 0
    if p.ext_factor:
        wavelengths = p.n_ctx_orig / np.array([p.beta_fast, p.beta_slow])
        low, high = np.log(wavelengths / (2 * np.pi)) / np.log(p.freq_base) * p.n_dims / 2
        low, high = (low, high) if p.no_trunc else (np.floor(low), np.ceil(high))
        low = max(low, 0)
        high = min(high, p.n_dims - 1)
        kept = p.ext_factor * (1 - np.clip((pair - low) / max(high - low, 0.001), 0, 1))
    return np.asarray(plain * kept + plain * p.freq_scale * (1 - kept))


def _reference(node: Tensor, a: Array, b: Array, c: Array | None = None) -> Array:
    p = node.params
    angles = _angles(node, b, c)
    gain = p.attn_factor * (1 - np.log(p.freq_scale) / 10 if p.ext_factor else 1)
    pair = np.arange(angles.shape[1])
    first, second = p.offset + np.array(
        (2 * pair, 2 * pair + 1) if p.mode == "normal" else (pair, pair + pair.size)
    )
    turn = gain * np.exp((1j if node.op is ROPE else -1j) * angles)
    rotated = (a[..., first] + 1j * a[..., second]) * turn[:, None]
    result = a.copy()
    result[..., first], result[..., second] = rotated.real, rotated.imag
    return result


def _draw(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    # The error of ggml's f32 angles grows with the position. It tips an occasional bf16 to its neighbour,
    # and in a small tensor one such step outweighs the tolerance.
    context = 8 if node.type == "bf16" and node.layout.count < 2**14 else 512
    drawn: dict[int, Array] = {1: random.integers(context, size=node.src[1].ne[::-1])}
    if len(node.src) > 2:
        drawn[2] = random.uniform(0.9, 4, node.src[2].ne[::-1])
    return drawn


def _node(op: Op, a: Tensor, n_dims: int, mode: str, c: Tensor | None = None, **params: Any) -> Tensor:
    positions = new_tensor("i32", [a.ne[2] * (4 if mode in SECTIONED else 1)])
    return _build(op, a, positions, c, n_dims=n_dims, mode=mode, **params)


def _samples(name: str) -> Iterator[Tensor]:
    node = partial(_node, registry[name])
    ne = (36, 5, 4, 3)
    a, factors = new_tensor("f32", ne), new_tensor("f32", [18])
    yarn = {"freq_scale": 0.25, "ext_factor": 0.75, "attn_factor": 1.5, "beta_fast": 32, "beta_slow": 1}
    for mode in ("normal", "neox"):
        yield from (node(each, 36, mode) for each in (a, windowed("f16", ne), permuted("bf16", ne)))
        yield node(a, 20, mode, offset=6)
        yield from (node(new_tensor("f32", [n, 3, 2, 2]), n // 2 * 2, mode) for n in (33, 132, 4098))
        yield from (node(new_tensor("f32", shape), 4, mode) for shape in ((4, 2, 65536, 2), (4, 3, 0, 2)))
        if name == "ROPE":
            yield node(windowed("f32", ne), 20, mode, offset=2, in_place=True)
    yield node(a, 36, "neox", factors, n_ctx_orig=4096, **yarn)
    yield node(a, 36, "neox", factors, n_ctx_orig=4096, truncate=False, **yarn)
    yield node(a, 36, "neox", factors, freq_base=5e5, **yarn)
    for mode in SECTIONED:
        yield from (node(a, 18, mode, sections=each) for each in ([4, 2, 2, 1], [3, 2, 0, 0]))
    yield _build(
        registry[name], a, windowed("i32", [4]), windowed("f16", [20]), n_dims=36, mode="neox", freq_scale=2
    )


def _benchmarks(name: str) -> Iterator[Tensor]:
    for mode in ("normal", "neox"):
        for ne in ([64, 9, 1], [64, 9, 512], [128, 32, 2048]):
            yield _node(registry[name], new_tensor("f32", ne), ne[0], mode)


def _beyond_ggml(node: Tensor) -> str | None:
    types = [c.type for c in node.src[2:] if c.type != "f32"]
    return f"ggml takes frequency factors in f32, not {types[0]}" if types else None


def _op(name: str, summary: str) -> Op:
    op = Op(
        name,
        summary,
        ("a", "b", "c?"),
        _infer,
        _reference,
        partial(_samples, name),
        params=_PARAMS,
        types=(*FLOATS, "i32"),
        draw=_draw,
        beyond_ggml=_beyond_ggml,
        benchmarks=partial(_benchmarks, name),
        has_inplace=True,
    )
    return registry.add(op)


ROPE = _op("ROPE", "Pairs of each head's elements, rotated by angles that grow with the position in b.")
ROPE_BACK = _op("ROPE_BACK", "ROPE's gradient: the opposite rotation.")


def _build(
    op: Op,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    sections: Sequence[int] = (0,),
    truncate: bool = True,
    **params: Any,
) -> Tensor:
    """A node from a builder's arguments by name."""
    lengths: dict[str, Any] = dict(zip(SECTIONS, sizes(sections, f"{op.name}: sections"), strict=False))
    return op(a, b, c, no_trunc=not flag(truncate, f"{op.name}: truncate"), **lengths, **params)


def rope(a: Tensor, b: Tensor, n_dims: int, mode: str = "normal", *, offset: int = 0) -> Tensor:
    """Rotate `n_dims` elements, from `offset` on, of each head in `a` `[D,H,T,B]`; the others are kept.

    Pair k of token t turns by `b[t] * 10000 ** (-2k / n_dims)`, an angle computed in f32. A pair is two
    neighbours in mode "normal", and two elements `n_dims / 2` apart in mode "neox".
    """
    return _build(ROPE, **locals())


def rope_inplace(a: Tensor, b: Tensor, n_dims: int, mode: str = "normal", *, offset: int = 0) -> Tensor:
    """`rope`, written into `a`."""
    return _build(ROPE, **locals(), in_place=True)


def rope_ext(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    n_dims: int,
    mode: str = "normal",
    n_ctx_orig: int = 0,
    freq_base: float = 10000,
    freq_scale: float = 1,
    ext_factor: float = 0,
    attn_factor: float = 1,
    beta_fast: float = 0,
    beta_slow: float = 0,
    *,
    offset: int = 0,
    truncate: bool = True,
) -> Tensor:
    """`rope` with the base `freq_base`, and each angle times `freq_scale` and divided by its pair's `c`.

    The rotated elements are multiplied by `attn_factor`. An `ext_factor` other than 0 turns on YaRN: pairs
    that make more than `beta_fast` turns in `n_ctx_orig` positions are spared `freq_scale`, and those down
    to `beta_slow` turns are spared in part. `truncate` rounds these two bounds outward to whole pairs.
    """
    return _build(ROPE, **locals())


def rope_ext_inplace(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    n_dims: int,
    mode: str = "normal",
    n_ctx_orig: int = 0,
    freq_base: float = 10000,
    freq_scale: float = 1,
    ext_factor: float = 0,
    attn_factor: float = 1,
    beta_fast: float = 0,
    beta_slow: float = 0,
    *,
    offset: int = 0,
    truncate: bool = True,
) -> Tensor:
    """`rope_ext`, written into `a`."""
    return _build(ROPE, **locals(), in_place=True)


def rope_ext_back(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    n_dims: int,
    mode: str = "normal",
    n_ctx_orig: int = 0,
    freq_base: float = 10000,
    freq_scale: float = 1,
    ext_factor: float = 0,
    attn_factor: float = 1,
    beta_fast: float = 0,
    beta_slow: float = 0,
    *,
    offset: int = 0,
    truncate: bool = True,
) -> Tensor:
    """The gradient of `rope_ext`'s source, from that of its result in `a`."""
    return _build(ROPE_BACK, **locals())


def rope_multi(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    n_dims: int,
    sections: Sequence[int],
    mode: str = "mrope",
    n_ctx_orig: int = 0,
    freq_base: float = 10000,
    freq_scale: float = 1,
    ext_factor: float = 0,
    attn_factor: float = 1,
    beta_fast: float = 0,
    beta_slow: float = 0,
    *,
    offset: int = 0,
    truncate: bool = True,
) -> Tensor:
    """`rope_ext` with four positions a token: `b` holds four runs of T. Pairs are as in mode "neox".

    `sections` counts the pairs that follow each position. They lie in a row in mode "mrope" and take turns
    in "imrope". "vision" rotates all `2 * n_dims` elements, and starts the frequencies anew in each section.
    """
    return _build(ROPE, **locals())


def rope_multi_inplace(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    n_dims: int,
    sections: Sequence[int],
    mode: str = "mrope",
    n_ctx_orig: int = 0,
    freq_base: float = 10000,
    freq_scale: float = 1,
    ext_factor: float = 0,
    attn_factor: float = 1,
    beta_fast: float = 0,
    beta_slow: float = 0,
    *,
    offset: int = 0,
    truncate: bool = True,
) -> Tensor:
    """`rope_multi`, written into `a`."""
    return _build(ROPE, **locals(), in_place=True)


def rope_multi_back(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    n_dims: int,
    sections: Sequence[int],
    mode: str = "mrope",
    n_ctx_orig: int = 0,
    freq_base: float = 10000,
    freq_scale: float = 1,
    ext_factor: float = 0,
    attn_factor: float = 1,
    beta_fast: float = 0,
    beta_slow: float = 0,
    *,
    offset: int = 0,
    truncate: bool = True,
) -> Tensor:
    """The gradient of `rope_multi`'s source, from that of its result in `a`."""
    return _build(ROPE_BACK, **locals())


gradient_of("ROPE")(lambda node, dy: [ROPE_BACK(dy, *node.src[1:], **node.params)])
gradient_of("ROPE_BACK")(lambda node, dy: [ROPE(dy, *node.src[1:], **node.params)])
