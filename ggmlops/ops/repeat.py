"""REPEAT, and its gradient REPEAT_BACK."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require
from ..core.layout import four
from ..core.tensor import Tensor
from ..core.types import PLAIN, Array
from .common.gradients import gradient_of, untiled
from .common.samples import layouts, sources
from .leaves import new_tensor, tensor
from .view import ne_of

__all__ = ["repeat", "repeat_4d", "repeat_back"]


def tiles(small: Sequence[int], large: Sequence[int]) -> bool:
    """Whether a whole number of `small` fills `large` on every axis. This is ggml's broadcasting."""
    if 0 in small:
        return 0 in large
    return all(n % m == 0 for m, n in zip(four(small), four(large), strict=True))


def tiled(small: Array, shape: Sequence[int]) -> Array:
    return np.tile(small, [n // m for m, n in zip(small.shape, shape, strict=True)])


def _infer_repeat(draft: Draft) -> Result:
    (a,) = draft.src
    ne = draft.wanted_ne()
    require(tiles(a.ne, ne), f"ne={list(ne)} must be a multiple of a's {list(a.ne)} on every axis")
    return Result(a.type, ne)


def _repeat_samples() -> Iterator[Tensor]:
    for a in sources(PLAIN):
        yield repeat(a, [2 * a.ne[0], a.ne[1], 3 * a.ne[2], a.ne[3]])
    yield repeat(new_tensor("f32", [3, 2, 2, 2]), [9, 4, 6, 4])
    yield repeat(new_tensor("f32", [1, 7]), [40, 7, 2])
    yield repeat(new_tensor("f32", [1]), [5, 4])


REPEAT = registry.add(
    Op(
        "REPEAT",
        "Tile a tensor to a larger shape.",
        ("a",),
        _infer_repeat,
        lambda node, a: tiled(a, node.ne[::-1]),
        _repeat_samples,
        types=PLAIN,
        tolerance=0,
        benchmarks=lambda: [repeat(new_tensor("f32", [2048, 2048]), [4096, 4096, 2])],
    )
)


def repeat(a: Tensor, b: Tensor | Sequence[int]) -> Tensor:
    """Tile `a` to the shape of `b`, a tensor or an `ne` list."""
    return REPEAT(a, ne=ne_of(b))


def repeat_4d(a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int) -> Tensor:
    """Tile `a` to the given sizes."""
    return REPEAT(a, ne=[ne0, ne1, ne2, ne3])


def _infer_repeat_back(draft: Draft) -> Result:
    (a,) = draft.src
    ne = draft.wanted_ne()
    require(tiles(ne, a.ne), f"ne={list(ne)} must divide a's {list(a.ne)} on every axis")
    return Result(a.type, ne)


def _reference_repeat_back(node: Tensor, a: Array) -> Array:
    split = [size for n, m in zip(a.shape, node.ne[::-1], strict=True) for size in (n // m, m)]
    return np.asarray(a.reshape(split).sum(axis=(0, 2, 4, 6)))


def _repeat_back_samples() -> Iterator[Tensor]:
    for a in sources(PLAIN, (10, 6, 4, 3)):
        yield repeat_back(a, [n // 2 if n % 2 == 0 else n for n in a.ne])
        yield repeat_back(a, [1, *a.ne[1:]])
    for a in layouts("f32", (70, 67, 3, 2)):
        yield from (repeat_back(a, ne) for ne in ([70], [70, 67], [1, 1, 3], [1], a.ne))
    yield repeat_back(tensor(np.arange(164.0).reshape(2, 82)), [41, 2])  # 41 * (1 / 41) < 1 in f32
    yield repeat_back(new_tensor("f32", [100003]), [1])
    yield repeat_back(new_tensor("f16", [3, 4099]), [3])
    yield repeat_back(new_tensor("f32", [4, 0]), [4, 2])  # a sum of nothing


REPEAT_BACK = registry.add(
    Op(
        "REPEAT_BACK",
        "Sum the tiles of a tensor: REPEAT's gradient.",
        ("a",),
        _infer_repeat_back,
        _reference_repeat_back,
        _repeat_back_samples,
        types=PLAIN,
        benchmarks=lambda: [  # the gradients of a bias and of a position embedding
            repeat_back(new_tensor("f32", [768, 4096, 8]), ne) for ne in ([768], [768, 4096])
        ],
    )
)


def repeat_back(a: Tensor, b: Tensor | Sequence[int]) -> Tensor:
    """Sum the tiles of `a` that have the shape of `b`, a tensor or an `ne` list. Integers wrap round."""
    return REPEAT_BACK(a, ne=ne_of(b))


gradient_of("REPEAT")(lambda node, dy: [untiled(dy, node.src[0].ne)])
gradient_of("REPEAT_BACK")(lambda node, dy: [repeat(dy, node.src[0].ne)])
