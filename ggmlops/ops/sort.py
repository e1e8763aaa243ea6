"""Sorts and selections along rows.

All use one order. -0 equals +0, NaN is above +inf and equals every other NaN, and of equal values the one
with the lowest index comes first, whichever way the sort goes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_type
from ..core.layout import integer
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.samples import layouts, permuted, windowed
from .leaves import new_tensor, tensor
from .matmul import divides
from .repeat import tiled
from .view import VIEW

__all__ = ["argmax", "argsort", "argsort_top_k", "top_k", "top_k_mask"]


def _in_order(a: Array, order: str) -> Array:
    values = a.astype(np.float64)
    sign = 1 if order == "asc" else -1
    is_nan = np.isnan(values)
    return np.lexsort((sign * np.where(is_nan, 0, values), sign * is_nan), axis=3)


def _indices(a: Tensor, ne: tuple[int, ...]) -> Result:
    require(a.ne[0] < 2**31, f"a's rows are too long for i32 indices: {a.layout}")
    return Result("i32", ne)


def _draw_ties(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    """About two of each value in a row."""
    ne = node.src[0].ne
    reach = ne[0] // 4 + 1
    return {0: random.integers(-reach, reach, ne[::-1], endpoint=True) / reach}


def _special(type: str) -> Tensor:
    values = [0.0, -np.inf, -0.0, np.nan, 6e-8, np.inf, -np.nan, -1, 0.0, -6e-8, np.inf, 1]
    return tensor(np.array([values, [-np.inf] * 12, [-0.0, 0.0] * 6]), type)


def _rows(*outer: int) -> Iterator[Tensor]:
    yield from layouts("f32", (10, 5, *outer))
    yield from (
        new_tensor("f32", ne) for ne in ([33, 3], [260, 3], [2049, 2], [20000, 2], [3, 65536], [4, 0])
    )
    yield from (windowed(type, (150, 2)) for type in FLOATS[1:])
    yield from map(_special, FLOATS)


def _infer_argmax(draft: Draft) -> Result:
    (a,) = draft.src
    require(a.ne[2:] == (1, 1), f"a must be a matrix, got {a.layout}")
    require(a.ne[0] > 0 or a.ne[1] == 0, f"a's rows must not be empty, got {a.layout}")
    return _indices(a, a.ne[1 : min(a.rank, 2)])


ARGMAX = registry.add(
    Op(
        "ARGMAX",
        "The index of each row's largest element.",
        ("a",),
        _infer_argmax,
        lambda node, a: _in_order(a, "desc")[..., 0][None],
        lambda: (argmax(a) for a in (*_rows(), new_tensor("f32", [1]))),
        tolerance=0,
        draw=_draw_ties,
        unbounded=(0,),
        benchmarks=lambda: [argmax(new_tensor("f32", [151936, rows])) for rows in (1, 64)],
    )
)


def argmax(a: Tensor) -> Tensor:
    """The index of the largest element in each row of a matrix: i32 `[ne1]`.

    The lowest index wins a tie, and NaN counts as larger than any number.
    """
    return ARGMAX(a)


def _argsort_samples() -> Iterator[Tensor]:
    yield from (argsort(a) for a in _rows(4, 3))
    yield from (
        argsort(a, "desc") for a in (new_tensor("f32", [1]), new_tensor("f32", [260, 3]), _special("f32"))
    )
    yield argsort_top_k(new_tensor("f32", [10, 5, 4, 3]), 3).src[0]


ARGSORT = registry.add(
    Op(
        "ARGSORT",
        "The indices that sort each row.",
        ("a",),
        lambda draft: _indices(draft.src[0], draft.src[0].shape[::-1]),
        lambda node, a: _in_order(a, node.params.order),
        _argsort_samples,
        params=(Param("order", 0, "enum", default="asc", choices={"asc": 0, "desc": 1}),),
        tolerance=0,
        draw=_draw_ties,
        unbounded=(0,),
        benchmarks=lambda: [argsort(new_tensor("f32", ne), "desc") for ne in ([128, 512], [151936])],
    )
)


def argsort(a: Tensor, order: str = "asc") -> Tensor:
    """The i32 indices that put each row in `order`, "asc" or "desc".

    The sort is stable both ways. -0 equals +0, and NaN counts as larger than any number.
    """
    return ARGSORT(a, order=order)


def _first(a: Tensor, k: int) -> tuple[int, ...]:
    require(0 <= integer(k, "k") <= a.ne[0], f"k must be from 0 to ne[0] of {a.layout}, got {k}")
    return (k, *a.ne[1 : a.rank])


def argsort_top_k(a: Tensor, k: int) -> Tensor:
    """What `top_k` gives, as a view of a whole descending sort."""
    order = argsort(a, "desc")
    return VIEW(order, ne=_first(order, k), nb=order.nb)


def _top_k_samples() -> Iterator[Tensor]:
    yield from (top_k(a, 3) for a in _rows(4, 3))
    yield from (top_k(new_tensor("f32", [1035, 1, 2]), k) for k in (0, 1, 100, 1035))
    yield top_k(tensor(np.arange(700.0)), 40)  # each element displaces an earlier one


TOP_K = registry.add(
    Op(
        "TOP_K",
        "The indices of each row's k largest elements, the largest first.",
        ("a",),
        lambda draft: _indices(draft.src[0], _first(draft.src[0], draft.wanted_ne()[0])),
        lambda node, a: _in_order(a, "desc")[..., : node.ne[0]],
        _top_k_samples,
        tolerance=0,
        draw=_draw_ties,
        unbounded=(0,),
        benchmarks=lambda: [
            top_k(new_tensor("f32", ne), k)
            for ne, k in (([151936], 40), ([256, 512], 8), ([32768, 32], 2048))
        ],
    )
)


def top_k(a: Tensor, k: int) -> Tensor:
    """The i32 indices of the `k` largest elements of each row: the first `k` of `argsort(a, "desc")`."""
    require(integer(k, "TOP_K: k") >= 0, f"TOP_K: k must be at least 0, got {k}")
    return TOP_K(a, ne=[k])


def _infer_mask(draft: Draft) -> Result:
    mask, picks, score, blocks, extra = (*draft.src, None, None, None)[:5]
    assert mask and picks
    for name, source in zip(("mask", "top_k", "score", "blocks", "extra"), draft.src, strict=False):
        if source:
            require_type(name, source.type, FLOATS if name in ("mask", "score") else ["i32"])
    fits = all(map(divides, mask.ne[1:], picks.ne[1:]))
    require(fits, f"the rows of mask {mask.layout} must tile those of top_k {picks.layout}")
    for name, source in (("score", score), ("extra", extra)):
        if source:
            fits = source.ne[1:] == picks.ne[1:]
            require(fits, f"{name} {source.layout} must have the rows of top_k {picks.layout}")
    if blocks:
        require(blocks.ne[2:] == (1, 1), f"blocks must be a matrix, got {blocks.layout}")
    if blocks and score:
        fits = blocks.ne[1] == score.ne[0]
        require(fits, f"blocks {blocks.layout} must have a row for each column of score {score.layout}")
    return Result(mask.type, (mask.ne[0], *picks.ne[1:])[: max(mask.rank, picks.rank)])


def _pick_count(node: Tensor) -> int:
    score, blocks = (*node.src, None, None)[2:4]
    return int(blocks.ne[1] if blocks else (score or node).ne[0])


def _mask_reference(
    node: Tensor, mask: Array, picks: Array, score: Any = None, blocks: Any = None, extra: Any = None
) -> Array:
    keep = np.zeros(node.ne[::-1], bool)
    for row in np.ndindex(keep.shape[:3]):
        live = picks[row][(picks[row] >= 0) & (picks[row] < _pick_count(node))]
        if score is not None:
            live = live[score[row][live].astype(np.float32) > -np.inf]
        cells = live if blocks is None else blocks[0, 0, live].ravel()
        if extra is not None:
            cells = np.concatenate([cells, extra[row]])
        keep[row][cells[(cells >= 0) & (cells < node.ne[0])]] = True
    return np.where(keep, tiled(mask, keep.shape).astype(np.float32), -np.inf)


def _draw_picks(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    """A few picks and cells are out of range, and a quarter of the scores are -inf."""
    drawn: dict[int, Array] = {}
    for slot, source in enumerate(node.src):
        if source and source.type == "i32":
            drawn[slot] = random.integers(
                -2, 2 + (_pick_count(node) if slot == 1 else node.ne[0]), source.ne[::-1]
            )
        elif source and slot == 2:
            drawn[slot] = random.choice([-np.inf, -1, 0, 1], source.ne[::-1])
    return drawn


def _mask_samples() -> Iterator[Tensor]:
    picks, extra = new_tensor("i32", [6, 4, 2, 3]), new_tensor("i32", [3, 4, 2, 3])
    score, blocks = new_tensor("f32", [9, 4, 2, 3]), new_tensor("i32", [4, 9])
    yield from (top_k_mask(new_tensor(type, [33, 2, 1, 3]), picks, score, blocks, extra) for type in FLOATS)
    mask = new_tensor("f32", [33, 4, 2, 3])
    yield from (
        top_k_mask(mask, picks, *rest) for rest in ((), (score,), (None, blocks), (None, None, extra))
    )
    views = [windowed(each.type, each.ne) for each in (picks, score, blocks, extra)]
    yield top_k_mask(permuted("f32", mask.ne), *views)
    yield from (top_k_mask(new_tensor(type, [96, 2, 1, 3]), picks, score, blocks, extra) for type in FLOATS)
    yield top_k_mask(mask, new_tensor("i32", [0, 4, 2, 3]))
    yield top_k_mask(mask, picks, None, new_tensor("i32", [4, 0]))


def _mask_beyond_ggml(node: Tensor) -> str | None:
    mask = node.src[0]
    score = (*node.src, None)[2]
    if mask.type == "bf16" or mask.layout.strides[0] != 1:
        return f"ggml's mask must have packed rows of f32 or f16, not {mask.layout}"
    return f"ggml's score must be f32, not {score.type}" if score and score.type != "f32" else None


def _mask_benchmarks() -> Iterator[Tensor]:
    mask, blocks = new_tensor("f16", [32768, 512]), new_tensor("i32", [4, 8192])
    yield top_k_mask(mask, new_tensor("i32", [2048, 512]))
    yield top_k_mask(mask, new_tensor("i32", [512, 512]), new_tensor("f32", [8192, 512]), blocks)


TOP_K_MASK = registry.add(
    Op(
        "TOP_K_MASK",
        "An attention mask with -inf in all but the picked cells.",
        ("mask", "top_k", "score?", "blocks?", "extra?"),
        _infer_mask,
        _mask_reference,
        _mask_samples,
        types=(*FLOATS, "i32"),
        tolerance=0,
        draw=_draw_picks,
        beyond_ggml=_mask_beyond_ggml,
        benchmarks=_mask_benchmarks,
    )
)


def top_k_mask(
    mask: Tensor,
    top_k: Tensor,
    score: Tensor | None = None,
    blocks: Tensor | None = None,
    extra: Tensor | None = None,
) -> Tensor:
    """For each row of picks in `top_k`, the row of `mask` with -inf in every cell that is not kept.

    `mask` is tiled over those rows. A pick keeps the cell of that number, or with `blocks` `[size,picks]`
    all the cells in that row of `blocks`. With `score`, a pick counts only if its score is above -inf.
    `extra` lists further cells for each row. Picks and cells out of range are skipped, so -1 pads a list.
    """
    return TOP_K_MASK(mask, top_k, score, blocks, extra)
