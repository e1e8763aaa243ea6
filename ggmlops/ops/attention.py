"""Attention."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require, require_type
from ..core.integers import ceil_div
from ..core.layout import Layout
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED, Array
from .common.gradients import gradient_of, ungrouped, wide, zeros
from .common.samples import layouts, permuted, unlisted, windowed
from .leaves import new_tensor, tensor
from .matmul import ACCUMULATORS, divides, shared_by_groups
from .repeat import tiled
from .softmax import mask_gradient, sinks_gradient, soft_max_of
from .view import part

__all__ = ["flash_attn_ext", "flash_attn_ext_rows"]


def _infer(draft: Draft) -> Result:
    q, k, v, mask, sinks, rows = (*draft.src, None, None, None)[:6]
    assert q and k and v
    _, queries, heads, batch = q.ne
    for name, source, types in (
        *(("k", k, FLOATS + QUANTISED), ("v", v, FLOATS + QUANTISED), ("kv_rows", rows, ("i32",))),
        *(("q", q, FLOATS), ("mask", mask, FLOATS), ("sinks", sinks, FLOATS)),
    ):
        if source:
            require_type(name, source.type, types)
    keys = rows.ne[0] if rows else k.ne[1]
    if rows:
        require(rows.ne[1:] == (batch, 1, 1), f"kv_rows must have ne [N,{batch}], got {rows.layout}")
        require(k.ne[3] == v.ne[3] == 1, f"with kv_rows, k {k.layout} and v {v.layout} must have ne[3] = 1")
        require(mask, "kv_rows needs a mask")
    require(k.ne[0] == q.ne[0], f"q {q.layout} and k {k.layout} must have the same ne[0]")
    require(q.ne[0] > 0, f"q's rows must not be empty, got {q.layout}")
    require(k.ne[1] == v.ne[1], f"k {k.layout} and v {v.layout} must have the same ne[1]")
    for name, source in (("k", k), ("v", v), ("mask", mask)):
        fits = not source or (divides(source.ne[2], heads) and divides(source.ne[3], batch))
        require(
            fits, f"ne[2] and ne[3] of {name} {source and source.layout} must divide those of q {q.layout}"
        )
    if mask:
        fits = mask.ne[0] == keys and mask.ne[1] >= queries
        require(fits, f"mask must have ne [{keys},{queries} or more], got {mask.layout}")
    require(mask or draft.params.max_bias <= 0, f"max_bias={draft.params.max_bias} needs a mask")
    if sinks:
        require(sinks.ne == (heads, 1, 1, 1), f"sinks must have ne [{heads}], got {sinks.layout}")
    return Result("f32", (v.ne[0], heads, queries, batch)[: max(q.rank, 3)])


def _outside(node: Tensor, index: int) -> str:
    return f"the index {index} is outside the {node.src[1].ne[1]} rows of k and v"


def _listed(node: Tensor, cache: Array, rows: Array) -> Array:
    last = rows.max(initial=-1)
    require(last < cache.shape[2], f"FLASH_ATTN_EXT: {_outside(node, last)}")
    padded = np.pad(cache[0], [(0, 0), (0, 1), (0, 0)])
    return padded[:, rows[0, 0].clip(-1)].swapaxes(0, 1)


def _reference(
    node: Tensor, q: Array, k: Array, v: Array, mask: Any = None, sinks: Any = None, rows: Any = None
) -> Array:
    if rows is not None:
        k, v = _listed(node, k, rows), _listed(node, v, rows)
    batch, heads, _, _ = q.shape
    softcap = node.params.logit_softcap
    scores = q @ shared_by_groups(k, (batch, heads)).swapaxes(2, 3) * node.params.scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    is_seen = _seen(mask, scores.shape)
    weights = soft_max_of(np.where(is_seen, scores, 0), mask, sinks, node.params.max_bias)
    return _weighted(weights, shared_by_groups(v, (batch, heads)), is_seen).swapaxes(1, 2)


def _seen(mask: Array | None, shape: tuple[int, ...]) -> Array:
    """For each score, whether its query sees its key."""
    if mask is None or 0 in shape:
        return np.broadcast_to(True, shape)
    return np.broadcast_to(tiled(mask[:, :, : shape[2]] != -np.inf, shape), shape)


def _weighted(weights: Array, v: Array, is_seen: Array) -> Array:
    """`weights @ v`, in which NaN or an infinity reaches only the queries that see its key."""
    if np.isfinite(v).all():
        return np.asarray(weights @ v)
    result = weights @ np.where(np.isfinite(v), v, 0)
    for value, is_there in ((np.nan, np.isnan(v)), (np.inf, v == np.inf), (-np.inf, v == -np.inf)):
        if is_there.any():
            result += np.where(is_seen.astype(np.float32) @ is_there.astype(np.float32), value, 0)
    return np.asarray(result)


def _unread(
    node: Tensor, q: Array, k: Array, v: Array, mask: Any = None, sinks: Any = None, rows: Any = None
) -> dict[int, Array]:
    """The keys that no query sees, and the mask's padding."""
    if mask is None:
        return {}
    batch, heads, queries, _ = q.shape
    is_seen = _seen(mask, (batch, heads, queries, mask.shape[3])).any(2)
    found = {3: (np.arange(mask.shape[2]) >= queries)[:, None]}
    for index, cache in ((1, k), (2, v)):
        batches, groups, keys, _ = cache.shape
        grouped = is_seen.reshape(batches, batch // batches, groups, heads // groups, mask.shape[3])
        shared = np.asarray(grouped.any(3))
        if rows is None:
            found[index] = ~np.asarray(shared.any(1))[..., None]
        else:
            listed = np.where(shared[0], rows[0, 0, :, None], -1).swapaxes(0, 1).reshape(groups, -1)
            found[index] = unlisted(keys, listed)[..., None]
    return found


def _rounds(node: Tensor) -> dict[int, str]:
    """Rounding a key's weight does to its terms what rounding its value does."""
    k, v = ("f16" if each.type in QUANTISED else each.type for each in node.src[1:3])
    return {0: k, 2: v}


def _draw_mask(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    """Noise with holes: single keys, whole blocks at the start and the end, and a whole row."""
    if len(node.src) < 4 or node.src[3] is None:
        return {}
    mask = random.uniform(-1, 1, node.src[3].ne[::-1])
    keys, queries = node.src[3].ne[:2]
    mask[random.random(mask.shape) < 0.1] = -np.inf
    mask[..., keys - keys // 3 :] = -np.inf
    mask[..., queries // 2 :, : keys // 3] = -np.inf
    mask[..., keys // 2 : keys // 2 + 1] = 0
    mask[..., 2:3, :] = -np.inf
    if limit := node.params.n_kv_max:
        mask[np.cumsum(np.isfinite(mask), axis=3) > limit] = -np.inf
    if len(node.src) < 6:
        return {3: mask}
    rows = random.integers(max(node.src[1].ne[1], 1), size=node.src[5].ne[::-1])
    rows[..., keys - keys // 4 :] = -1  # padding, among the masked keys
    return {3: mask, 5: rows}


def _attention(
    type: str = "f16",
    sizes: tuple[int, int] = (64, 64),
    queries: int = 35,
    keys: int = 200,
    heads: tuple[int, int] = (4, 2),
    batch: int = 1,
    mask: tuple[str, int, int] | None = ("f16", 1, 1),
    **options: Any,
) -> Tensor:
    q = new_tensor("f32", [sizes[0], queries, heads[0], batch])
    k, v = (new_tensor(type, [size, keys, heads[1], batch]) for size in sizes)
    masked = new_tensor(mask[0], [keys, queries, *mask[1:]]) if mask else None
    return flash_attn_ext(q, k, v, masked, 4 / math.sqrt(sizes[0]), **options)


def _samples() -> Iterator[Tensor]:
    for type in FLOATS:
        yield _attention(type)
        yield _attention(type, queries=1, keys=300, mask=None)
    yield from (_attention(sizes=sizes, queries=5) for sizes in ((16, 16), (40, 33), (192, 128), (576, 512)))
    yield from (_attention("f32", queries=n, keys=m, heads=(1, 1)) for n, m in ((1, 1), (132, 33), (3, 2049)))
    yield _attention("f32", queries=70, heads=(4, 4), batch=2, mask=("f32", 4, 2))
    yield _attention(heads=(6, 3), batch=4, mask=("f16", 2, 2), max_bias=8)
    yield _attention(logit_softcap=2, prec_acc="f32", n_kv_max=50)
    yield from (_attention(mask=mask, sinks=new_tensor("f32", [4])) for mask in (None, ("f16", 1, 1)))
    yield from (_attention(queries=n, keys=m) for n, m in ((0, 5), (5, 0)))
    q, k = new_tensor("f32", [24, 9, 4, 2]), new_tensor("f32", [24, 37, 2, 1])
    yield from (flash_attn_ext(each, k, k, None, 0.5) for each in layouts("f32", q.ne))
    yield from (flash_attn_ext(q, each, permuted("f32", k.ne), None, 0.5) for each in layouts("f32", k.ne))
    yield flash_attn_ext(new_tensor("f16", q.ne), k, windowed("f16", k.ne), windowed("f16", [37, 16]), 0.5)
    yield from (_attention("q8_0", queries=n, keys=m) for n, m in ((35, 70), (1, 2100)))
    q, mask = new_tensor("f32", [32, 3, 4, 2]), new_tensor("f16", [20, 3, 1, 2])
    k = windowed("q4_0", [32, 20, 2])
    v = permuted("f8_e4m3", [24, 20, 2])
    yield flash_attn_ext(q, k, v, mask, 0.5)
    k, v = new_tensor("f16", [32, 50, 2]), new_tensor("q8_0", [32, 50, 2])
    yield flash_attn_ext_rows(q, k, v, mask, new_tensor("i32", [20, 2]), 0.5)
    for queries in (1, 16):  # the lowest finite number masks nothing if all keys have it
        lowest = tensor(np.full((queries, 50), np.finfo(np.float32).min))
        yield flash_attn_ext(new_tensor("f32", [32, queries, 2]), k, k, lowest, 0.5)


def _beyond_ggml(node: Tensor) -> str | None:
    mask = node.src[3] if len(node.src) > 3 else None
    if mask and not (mask.type == "f16" and mask.layout.is_contiguous):
        return f"ggml's mask must be contiguous f16, not {mask.layout}"
    if len(node.src) < 6 and len({source.ne[3] for source in node.src[:3]}) > 1:
        return "ggml's q, k and v must have the same ne[3]"
    return None


FLASH_ATTN_EXT = registry.add(
    Op(
        "FLASH_ATTN_EXT",
        "softmax(scale * q.k + mask) . v, without the scores in memory.",
        ("q", "k", "v", "mask?", "sinks?", "kv_rows?"),
        _infer,
        _reference,
        _samples,
        params=(
            Param("scale", 0, "float", default=1),
            Param("max_bias", 1, "float", default=0),
            Param("logit_softcap", 2, "float", default=0),
            Param("prec_acc", 3, "enum", default="default", choices=ACCUMULATORS),
            Param("n_kv_max", 4, default=0, minimum=0),
        ),
        types=(*FLOATS, *QUANTISED, "i32"),
        tolerance=5e-4,
        fault=_outside,
        draw=_draw_mask,
        unread=_unread,
        rounds=_rounds,
        beyond_ggml=_beyond_ggml,
        benchmarks=lambda: [
            _attention("f16", queries=196, keys=196, heads=(12, 12), batch=25, mask=("f16", 12, 25)),
            _attention("f16", queries=4096, keys=4096, heads=(12, 12), mask=None),
        ],
    )
)


def flash_attn_ext(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    max_bias: float = 0,
    logit_softcap: float = 0,
    *,
    sinks: Tensor | None = None,
    prec_acc: str = "default",
    n_kv_max: int = 0,
) -> Tensor:
    """Attention of `q` `[D,Q,H,B]` over `k` `[D,N,Hk,B]` and `v` `[Dv,N,Hk,B]`: f32 `[Dv,H,Q,B]`.

    Neighbouring query heads share a key head. `mask` `[N,Q]` is added to the scores, and tiled over heads
    and batches. Blocks of keys that it sets wholly to -inf are not read, and a wholly masked row gives 0.
    `max_bias` scales each head's mask by its ALiBi slope, `logit_softcap` bounds the scores by a tanh, and
    `sinks` `[H]` adds a score that has no value. `n_kv_max` promises at most that many unmasked keys a row.
    If `k` and `v` are f16 or bf16, a kernel may round `q` and the weights to that type's precision, but not
    its range. They may be quantised, and then count as f16.
    """
    options: dict[str, Any] = {"prec_acc": prec_acc, "n_kv_max": n_kv_max, "logit_softcap": logit_softcap}
    return FLASH_ATTN_EXT(q, k, v, mask, sinks, scale=scale, max_bias=max_bias, **options)


def flash_attn_ext_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    kv_rows: Tensor,
    scale: float,
    max_bias: float = 0,
    logit_softcap: float = 0,
    *,
    sinks: Tensor | None = None,
    prec_acc: str = "default",
    n_kv_max: int = 0,
) -> Tensor:
    """`flash_attn_ext`, where each batch has its own list of rows of one `k` and `v` `[D,R,Hk]`.

    Column n of `mask` belongs to the row `kv_rows[n,b]`, an i32. A negative row is padding, whose mask must
    be -inf. A row beyond R reads nothing, and the plan raises a GraphError when its results are read.
    """
    require(kv_rows is not None, "FLASH_ATTN_EXT: kv_rows must be a Tensor, got None")
    options: dict[str, Any] = {"prec_acc": prec_acc, "n_kv_max": n_kv_max, "logit_softcap": logit_softcap}
    return FLASH_ATTN_EXT(q, k, v, mask, sinks, kv_rows, scale=scale, max_bias=max_bias, **options)


_SCORES_AT_ONCE = 2**20


class _Band(NamedTuple):
    """Some queries' share of the gradient. The weights are worked out again."""

    q: Tensor
    dy: Tensor
    weights: Tensor
    of_weights: Tensor
    of_scores: Tensor  # after the cap
    of_products: Tensor


def _bands(node: Tensor, dy: Tensor) -> Iterator[tuple[int, _Band]]:
    q, k, v = node.parents[:3]
    mask, sinks, rows = (*node.src, None, None, None)[3:6]
    require(not rows, "it has none with kv_rows")
    _, queries, heads, batch = q.ne
    scale, cap = node.params.scale, node.params.logit_softcap
    size = min(max(_SCORES_AT_ONCE // (k.ne[1] * heads * batch), 64), ceil_div(queries, 2))
    for start in range(0, queries, size):
        count = min(size, queries - start)
        asking, given = (part(each, 1, start, count) for each in (wide(q), ops.permute(dy, 0, 2, 1, 3)))
        scores = ops.mul_mat(k, asking, prec_src="f32")
        if cap:
            scores = ops.tanh(scores * (scale / cap))
        bias = mask and part(mask, 1, start, count)
        weights = ops.soft_max_ext(scores, bias, cap or scale, node.params.max_bias, sinks=sinks)
        of_weights = ops.mul_mat(v, given, prec_src="f32")
        of_products = ops.soft_max_ext_back(of_weights, weights, scale)
        of_products = of_products * (1 - ops.sqr(scores)) if cap else of_products
        yield (
            start,
            _Band(
                asking, given, weights, of_weights, ops.soft_max_ext_back(of_weights, weights), of_products
            ),
        )


@gradient_of("FLASH_ATTN_EXT")
def _gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    """Band by band. All three go into one tensor, so that a band's scores are done with before the next's."""
    q, k, v = node.src[:3]
    starts = [0, *accumulate(4 * each.layout.count for each in (q, k, v))]
    layouts = [Layout.of("f32", each.ne) for each in (q, k, v)]
    sums = zeros([starts[-1] // 4])
    for start, band in _bands(node, dy):
        parts = (
            ops.out_prod(k, ops.transpose(band.of_products)),
            ungrouped(ops.out_prod(band.q, band.of_products), k.ne),
            ungrouped(ops.out_prod(band.dy, band.weights), v.ne),
        )
        for each, layout, offset in zip(
            parts, layouts, (start * layouts[0].nb[1], *starts[1:3]), strict=True
        ):
            sums = ops.acc_inplace(sums, each, *layout.nb[1:], offset)

    def of_mask() -> Tensor:
        mask = node.src[3]
        rows = (mask_gradient(band.of_scores, mask, node.params.max_bias) for _, band in _bands(node, dy))
        return ops.pad(reduce(partial(ops.concat, dim=1), rows), 0, mask.ne[1] - q.ne[1])

    def of_sinks() -> Tensor:
        return reduce(
            ops.add, (sinks_gradient(band.weights, band.of_weights) for _, band in _bands(node, dy))
        )

    three = (
        ops.view_4d(sums, *layout.ne, *layout.nb[1:], at) for layout, at in zip(layouts, starts, strict=False)
    )
    return *three, of_mask, of_sinks
