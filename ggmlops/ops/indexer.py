"""LIGHTNING_INDEXER: the scores by which a sparse attention chooses its keys."""

from collections.abc import Iterator

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_type
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED, Array
from .common.samples import permuted, windowed
from .leaves import new_tensor
from .matmul import divides

__all__ = ["lightning_indexer"]


def _infer_indexer(draft: Draft) -> Result:
    q, k, weights, mask = draft.src
    for name, source in (("q", q), ("weights", weights), ("mask", mask)):
        require_type(name, source.type, FLOATS)
    size, heads, tokens, streams = q.ne
    keys = k.ne[2]
    require(k.ne == (size, 1, keys, streams), f"k must have ne [{size},1,N,{streams}], got {k.layout}")
    wanted = (heads, tokens, 1, streams)
    require(weights.ne == wanted, f"weights must have ne {list(wanted)}, got {weights.layout}")
    fits = mask.ne[:3] == (keys, tokens, 1) and divides(mask.ne[3], streams)
    require(fits, f"mask must have ne [{keys},{tokens},1,S], where S divides {streams}, got {mask.layout}")
    return Result("f32", (keys, tokens, 1, streams))


def _reference_indexer(node: Tensor, q: Array, k: Array, weights: Array, mask: Array) -> Array:
    result = np.tile(mask, (len(q) // len(mask), 1, 1, 1))
    for stream, token in np.ndindex(q.shape[:2]):
        scores = np.maximum(k[stream, :, 0] @ q[stream, token].T, 0)
        row = result[stream, 0, token]
        row += np.where(row == -np.inf, 0, scores @ weights[stream, 0, token])  # a masked key may be NaN
    return result


def _indexer(k: Tensor, heads: int, tokens: int, masks: int = 1, type: str = "f32") -> Tensor:
    size, _, keys, streams = k.ne
    make = new_tensor if type == "f32" else windowed
    q, weights = make(type, [size, heads, tokens, streams]), make(type, [heads, tokens, 1, streams])
    return lightning_indexer(q, k, weights, make("f16", [keys, tokens, 1, masks]))


def _indexer_samples() -> Iterator[Tensor]:
    yield from (_indexer(new_tensor(type, [64, 1, 37, 4]), 5, 3, 2) for type in ("f32", "f16", "q8_0"))
    yield _indexer(permuted("bf16", [33, 1, 21, 2], (2, 1, 0, 3)), 4, 1, type="bf16")
    for size, keys, heads in ((2, 65536, 16), (0, 4, 2), (4, 0, 2), (4, 4, 0)):
        yield _indexer(new_tensor("f32", [size, 1, keys]), heads, 3)


def _unless_ggmls_types(node: Tensor) -> str | None:
    q, _, weights, mask = node.src
    is_usual = (q.type, weights.type, mask.type) == ("f32", "f32", "f16")
    return None if is_usual else "ggml's q and weights are f32, and its mask is f16"


LIGHTNING_INDEXER = registry.add(
    Op(
        "LIGHTNING_INDEXER",
        "A score for each key and token: the weighted sum over heads of relu(q . k), plus the mask.",
        ("q", "k", "weights", "mask"),
        _infer_indexer,
        _reference_indexer,
        _indexer_samples,
        types=FLOATS + QUANTISED,
        tolerance=1e-6,
        rounds=lambda node: {0: "f32" if node.src[1].type in ("f32", "bf16") else "f16"},
        beyond_ggml=_unless_ggmls_types,
        benchmarks=lambda: [_indexer(new_tensor("f16", [128, 1, 4096]), 64, tokens) for tokens in (1, 64)],
    )
)


def lightning_indexer(q: Tensor, k: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """DeepSeek's scores for sparse attention: `mask[n,t] + sum of weights[h,t] * relu(q[:,h,t] . k[:,0,n])`.

    `q` `[D,H,T,S]`, `k` `[D,1,N,S]`, `weights` `[H,T,1,S]` and `mask` `[N,T,1,S]`, which is tiled over S,
    give f32 `[N,T,1,S]`. If `k` is f16 or quantised, a kernel may round both to f16's precision.
    """
    return LIGHTNING_INDEXER(q, k, weights, mask)
