"""Segment Anything's ops: attention windows and relative positions."""

from collections.abc import Iterator

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require, unless_packed
from ..core.integers import ceil_div
from ..core.layout import four
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.gradients import gradient_of, packed, shaped, untiled
from .common.samples import layouts, sources
from .copy import cast, cont_4d
from .leaves import new_tensor, tensor
from .pad import pad
from .rows import get_rows
from .view import part, permute, reshape

__all__ = ["add_rel_pos", "add_rel_pos_inplace", "get_rel_pos", "win_part", "win_unpart", "win_unpart_ext"]

_SAM_BATCHES = (("f32", 1), ("f16", 32))
_MOST_INDICES = 2**24  # in the table that GET_REL_POS's rewrite builds, even just to explain a refusal


def _window_beyond_ggml(image: Tensor) -> str | None:
    if image.ne[3] != 1:
        return f"ggml's window ops take one image, not a batch of {image.ne[3]}"
    return None if image.type == "f32" else f"ggml's window ops take f32, not {image.type}"


def _infer_win_part(draft: Draft) -> Result:
    (a,) = draft.src
    w = draft.params.w
    channels, width, height, batch = a.ne
    nx, ny = ceil_div(width, w), ceil_div(height, w)
    return Result(a.type, [channels, w, w, nx * ny * batch], derived={"nx": nx, "ny": ny})


def _reference_win_part(node: Tensor, a: Array) -> Array:
    nx, ny, w = node.params.values()
    batch, height, width, channels = a.shape
    padded = np.pad(a, [(0, 0), (0, ny * w - height), (0, nx * w - width), (0, 0)])
    return padded.reshape(batch, ny, w, nx, w, channels).swapaxes(2, 3).reshape(-1, w, w, channels)


def _rewrite_win_part(node: Tensor) -> Tensor:
    (a,) = node.src
    nx, ny, w = node.params.values()
    channels, width, height, batch = a.ne
    padded = pad(a, 0, nx * w - width, ny * w - height) if width % w or height % w else packed(a)
    return cont_4d(permute(reshape(padded, [channels * w, nx, w, ny * batch]), 0, 2, 1, 3), *node.ne)


def _win_part_samples() -> Iterator[Tensor]:
    yield from (win_part(a, 3) for a in sources(FLOATS))
    yield from (win_part(a, 2) for a in layouts("f32", (6, 5, 4, 1)))
    yield from (win_part(new_tensor("f32", [24, 8, 8]), w) for w in (1, 4, 14))


WIN_PART = registry.add(
    Op(
        "WIN_PART",
        "Cut images [C,W,H,B] into windows [C,w,w,nx*ny*B], padded with zeros.",
        ("a",),
        _infer_win_part,
        _reference_win_part,
        _win_part_samples,
        params=(Param("nx", 0, default=0), Param("ny", 1, default=0), Param("w", 2, minimum=1)),
        tolerance=0,
        rewrite=_rewrite_win_part,
        beyond_ggml=lambda node: _window_beyond_ggml(node.src[0]),
        benchmarks=lambda: [win_part(new_tensor(t, [768, 64, 64, b]), 14) for t, b in _SAM_BATCHES],
    )
)


def win_part(a: Tensor, w: int) -> Tensor:
    """Cut `[C,W,H,B]` into `w` × `w` windows. Window (px, py) of image b is number `(b*ny + py)*nx + px`."""
    return WIN_PART(a, w=w)


def _infer_win_unpart(draft: Draft) -> Result:
    (a,) = draft.src
    w = draft.params.w
    ne = draft.wanted_ne()
    _, width, height, batch = four(ne)
    count = ceil_div(width, w) * ceil_div(height, w) * batch
    require(
        a.ne[1:] == (w, w, count),
        f"w0={width}, h0={height}, b0={batch}, w={w} need a of ne [C,{w},{w},{count}], got {a.layout}",
    )
    return Result(a.type, [a.ne[0], *ne[1:]])


def _reference_win_unpart(node: Tensor, a: Array) -> Array:
    channels, width, height, batch = node.ne
    w = node.params.w
    nx, ny = ceil_div(width, w), ceil_div(height, w)
    whole = a.reshape(batch, ny, nx, w, w, channels).swapaxes(2, 3).reshape(batch, ny * w, nx * w, channels)
    return whole[:, :height, :width]


def _rewrite_win_unpart(node: Tensor) -> Tensor:
    channels, width, height, batch = node.ne
    w = node.params.w
    nx, ny = ceil_div(width, w), ceil_div(height, w)
    by_window = reshape(packed(node.src[0]), [channels * w, w, nx, ny * batch])
    whole = cont_4d(permute(by_window, 0, 2, 1, 3), channels, nx * w, ny * w, batch)
    return part(part(whole, 1, 0, width), 2, 0, height)


def _win_unpart_samples() -> Iterator[Tensor]:
    for image in sources(FLOATS):
        yield win_unpart_ext(new_tensor(image.type, win_part(image, 3).ne), *image.ne[1:], 3)
    yield from (win_unpart(a, 5, 4, 2) for a in layouts("f32", (6, 2, 2, 6)))
    yield from (win_unpart_ext(a, 7, 4, 2, 3) for a in layouts("f16", (16, 3, 3, 12)))


WIN_UNPART = registry.add(
    Op(
        "WIN_UNPART",
        "Join windows into images and crop them: WIN_PART's inverse.",
        ("a",),
        _infer_win_unpart,
        _reference_win_unpart,
        _win_unpart_samples,
        params=(Param("w", 0, minimum=1),),
        tolerance=0,
        rewrite=_rewrite_win_unpart,
        beyond_ggml=_window_beyond_ggml,
        benchmarks=lambda: [
            win_unpart_ext(new_tensor(t, [768, 14, 14, 25 * b]), 64, 64, b, 14) for t, b in _SAM_BATCHES
        ],
    )
)


def win_unpart(a: Tensor, w0: int, h0: int, w: int) -> Tensor:
    """Join `w` × `w` windows into one image `[C,w0,h0]`."""
    return WIN_UNPART(a, ne=[1, w0, h0], w=w)


def win_unpart_ext(a: Tensor, w0: int, h0: int, b0: int, w: int) -> Tensor:
    """Join `w` × `w` windows into `b0` images: `[C,w0,h0,b0]`."""
    return WIN_UNPART(a, ne=[1, w0, h0, b0], w=w)


def _infer_get_rel_pos(draft: Draft) -> Result:
    (a,) = draft.src
    _, kh, qh, _ = four(draft.wanted_ne())
    require(min(qh, kh) >= 1, f"qh and kh must be at least 1, got qh={qh}, kh={kh}")
    rows = 2 * max(qh, kh) - 1
    require(a.ne[1:] == (rows, 1, 1), f"qh={qh}, kh={kh} need a table a of ne [C,{rows}], got {a.layout}")
    return Result(a.type, [a.ne[0], kh, qh])


def rel_pos_rows(qh: int, kh: int) -> Array:
    """The table row of each query and key. Segment Anything does this in f32, and its rounding shows."""
    sq, sk = max(kh / qh, 1.0), max(qh / kh, 1.0)
    queries = np.arange(qh, dtype=np.float32)[:, None] * np.float32(sq)
    keys = np.arange(kh, dtype=np.float32) * np.float32(sk)
    return np.asarray((queries - keys) + np.float32((kh - 1) * sk)).astype(np.int32)


def _rewrite_get_rel_pos(node: Tensor) -> Tensor | None:
    _, kh, qh, _ = node.ne
    if qh * kh > _MOST_INDICES:
        return None
    rows = reshape(get_rows(node.src[0], tensor(rel_pos_rows(qh, kh).ravel())), node.ne)
    return rows if rows.type == node.type else cast(rows, node.type)


def _get_rel_pos_samples() -> Iterator[Tensor]:
    for type in FLOATS:
        yield from (get_rel_pos(a, 7, 7) for a in layouts(type, (12, 13, 1, 1)))
    for qh, kh in ((1, 1), (8, 6), (6, 8), (1, 5), (5, 1), (64, 23), (13, 59)):
        yield get_rel_pos(new_tensor("f32", [5, 2 * max(qh, kh) - 1]), qh, kh)
    yield from (get_rel_pos(new_tensor("f16", [c, 3]), 2, 2) for c in (0, 33, 2049, 65536))
    yield get_rel_pos(new_tensor("f32", [2, 2 * 65536 - 1]), 65536, 1)


GET_REL_POS = registry.add(
    Op(
        "GET_REL_POS",
        "The row of a table for each pair of query and key positions: [C,kh,qh].",
        ("a",),
        _infer_get_rel_pos,
        lambda node, a: a[0, 0][rel_pos_rows(node.ne[2], node.ne[1])][None],
        _get_rel_pos_samples,
        tolerance=0,
        rewrite=_rewrite_get_rel_pos,
        beyond_ggml=lambda node: None if node.ne[1] == node.ne[2] else "ggml's GET_REL_POS needs qh == kh",
        benchmarks=lambda: [get_rel_pos(new_tensor("f16", [64, 127]), 64, 64)],
    )
)


def get_rel_pos(a: Tensor, qh: int, kh: int) -> Tensor:
    """Look up `[C,kh,qh]` in the table `a` of `2*max(qh, kh) - 1` relative positions, in `a`'s type."""
    return GET_REL_POS(a, ne=[1, kh, qh])


def _infer_add_rel_pos(draft: Draft) -> Result:
    a, pw, ph = draft.src
    require(pw.ne[1:] == ph.ne[1:], f"pw {pw.layout} and ph {ph.layout} may differ only in ne[0]")
    needed = (pw.ne[0] * ph.ne[0], pw.ne[1] * pw.ne[2], pw.ne[3], 1)
    require(a.ne == needed, f"pw {pw.layout} and ph {ph.layout} need a of ne {list(needed)}, got {a.layout}")
    return Result.like(a)


def _reference_add_rel_pos(node: Tensor, a: Array, pw: Array, ph: Array) -> Array:
    return np.asarray(a + (ph[..., :, None] + pw[..., None, :]).reshape(a.shape))


def _add_rel_pos_beyond_ggml(node: Tensor) -> str | None:
    _, pw, ph = node.src
    if pw.ne != ph.ne:
        return "ggml's ADD_REL_POS needs as many keys across as down"
    return unless_packed(node) if pw.type == ph.type == "f32" else "ggml's ADD_REL_POS takes pw and ph in f32"


def _scores(type: str, kw: int, kh: int, qw: int, qh: int, batch: int) -> tuple[Tensor, Tensor, Tensor]:
    a = new_tensor(type, [kw * kh, qw * qh, batch])
    return a, new_tensor(type, [kw, qw, qh, batch]), new_tensor(type, [kh, qw, qh, batch])


def _add_rel_pos_samples() -> Iterator[Tensor]:
    for build in (add_rel_pos, add_rel_pos_inplace):
        yield from (build(*_scores(type, 7, 7, 3, 2, 2)) for type in FLOATS)
        for a, p in zip(layouts("f32", (25, 6, 2, 1)), layouts("f32", (5, 3, 2, 2)), strict=True):
            yield build(a, p, new_tensor("f32", p.ne))
    for sizes in (
        (33, 5, 2, 3, 2),
        (46, 46, 1, 2, 1),
        (1, 1, 1, 1, 65536),
        (2, 2, 65536, 1, 1),
        (3, 3, 2, 2, 0),
    ):
        yield add_rel_pos(*_scores("f32", *sizes))


ADD_REL_POS = registry.add(
    Op(
        "ADD_REL_POS",
        "Add a term for each key's column and one for its row to attention scores.",
        ("a", "pw", "ph"),
        _infer_add_rel_pos,
        _reference_add_rel_pos,
        _add_rel_pos_samples,
        params=(Param("inplace", 0, "bool", default=False),),
        beyond_ggml=_add_rel_pos_beyond_ggml,
        benchmarks=lambda: [
            add_rel_pos(*_scores("f32", 14, 14, 14, 14, 300)),
            add_rel_pos(*_scores("f32", 64, 64, 64, 64, 12)),
        ],
        has_inplace=True,
    )
)


def add_rel_pos(a: Tensor, pw: Tensor, ph: Tensor) -> Tensor:
    """`a[kh*Kw + kw, qh*Qw + qw, b] + ph[kh,qw,qh,b] + pw[kw,qw,qh,b]`."""
    return ADD_REL_POS(a, pw, ph)


def add_rel_pos_inplace(a: Tensor, pw: Tensor, ph: Tensor) -> Tensor:
    """`add_rel_pos`, written into `a`."""
    return ADD_REL_POS(a, pw, ph, inplace=True)


gradient_of("WIN_PART")(lambda node, dy: [WIN_UNPART(dy, ne=node.src[0].ne, w=node.params.w)])
gradient_of("WIN_UNPART")(lambda node, dy: [win_part(dy, node.params.w)])


@gradient_of("GET_REL_POS")
def _get_rel_pos_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    channels, kh, qh, _ = node.ne
    return [
        ops.get_rows_back(shaped(dy, channels, kh * qh), tensor(rel_pos_rows(qh, kh).ravel()), node.src[0])
    ]


@gradient_of("ADD_REL_POS")
def _add_rel_pos_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    _, pw, ph = node.src
    by_key = shaped(dy, pw.ne[0], ph.ne[0], dy.ne[1] * dy.ne[2])
    return (
        dy,
        shaped(untiled(by_key, [pw.ne[0], 1, by_key.ne[2]]), *pw.ne),
        shaped(ops.sum_rows(by_key), *ph.ne),
    )
