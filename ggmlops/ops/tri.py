"""Elements kept, moved or zeroed by their position: DIAG, TRI and ROLL."""

from collections.abc import Iterator

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, PLAIN, Array
from .binary import infer_unary
from .common.samples import ORDINARY, few_sources, layouts, windowed
from .leaves import new_tensor

__all__ = ["diag", "roll", "tri"]

TRIANGLES = {"upper_diag": 0, "upper": 1, "lower_diag": 2, "lower": 3}
SHIFTS = tuple(f"shift{axis}" for axis in range(4))


def _infer_diag(draft: Draft) -> Result:
    (a,) = draft.src
    require(a.ne[1] == 1, f"a must have ne[1] = 1, got {a.layout}")
    return Result(a.type, (a.ne[0], a.ne[0], *a.ne[2 : a.rank]))


def _diag_samples() -> Iterator[Tensor]:
    yield from (diag(a) for a in layouts("f32", (10, 1, 4, 3)))
    yield from (
        diag(new_tensor("f32", ne)) for ne in ([0], [1], [33], [260], [2, 1, 65536], [2, 1, 1, 65536])
    )
    yield from (diag(windowed(type, (10, 1, 4, 3))) for type in ("f16", "bf16", "i32"))


DIAG = registry.add(
    Op(
        "DIAG",
        "Square matrices with a's rows as their diagonals.",
        ("a",),
        _infer_diag,
        lambda node, a: np.where(np.eye(node.ne[0], dtype=bool), a, np.zeros((), a.dtype)),
        _diag_samples,
        types=PLAIN,
        tolerance=0,
        benchmarks=lambda: [diag(new_tensor("f32", [64, 1, 64, 32]))],
    )
)


def diag(a: Tensor) -> Tensor:
    """`[N,1,I,J]` as the diagonals of `[N,N,I,J]`, with zeros elsewhere."""
    return DIAG(a)


def _reference_tri(node: Tensor, a: Array) -> Array:
    gap = 0 if node.params.triangle.endswith("diag") else 1
    return np.triu(a, gap) if node.params.triangle.startswith("upper") else np.tril(a, -gap)


def _tri_samples() -> Iterator[Tensor]:
    yield from (tri(a, "lower_diag") for a in few_sources())
    yield from (tri(new_tensor("f32", [35, 35, 3, 2]), type) for type in TRIANGLES)
    yield tri(new_tensor("i32", [4, 4]), "upper")


def _tri_beyond_ggml(node: Tensor) -> str | None:
    a = node.src[0].layout
    fits = a.type in FLOATS and a.is_contiguous and a.ne[0] == a.ne[1]
    return None if fits else f"ggml's TRI needs contiguous square matrices of floats, not {a}"


TRI = registry.add(
    Op(
        "TRI",
        "One triangle of each matrix, with zeros elsewhere.",
        ("a",),
        infer_unary,
        _reference_tri,
        _tri_samples,
        params=(Param("triangle", 0, "enum", "upper_diag", TRIANGLES),),
        types=PLAIN,
        tolerance=0,
        beyond_ggml=_tri_beyond_ggml,
        benchmarks=lambda: [tri(new_tensor("f32", [64, 64, 64, 32]), "lower")],
    )
)


def tri(a: Tensor, type: str) -> Tensor:
    """Keep the "upper" or "lower" triangle; "upper_diag" and "lower_diag" keep the diagonal too."""
    return TRI(a, triangle=type)


def _roll_samples() -> Iterator[Tensor]:
    yield from (roll(a, 1, -1, 1, -1) for a in few_sources())
    a = new_tensor("f32", ORDINARY)
    yield from (roll(a, *shifts) for shifts in ([0], [-9], [0, 4], [3, -2, 1, -1], [-23, 5, 9, 3]))
    yield roll(new_tensor("i8", ORDINARY), 3)


def _roll_beyond_ggml(node: Tensor) -> str | None:
    if node.src[0].layout.strides[0] != 1:
        return f"ggml's ROLL needs packed rows, not {node.src[0].layout}"
    is_short = all(abs(node.params[name]) < n for name, n in zip(SHIFTS, node.ne, strict=True))
    return None if is_short else "ggml's ROLL needs each shift to be shorter than its axis"


ROLL = registry.add(
    Op(
        "ROLL",
        "a, shifted along each axis; what leaves at one end enters at the other.",
        ("a",),
        infer_unary,
        lambda node, a: np.roll(a, list(node.params.values()), (3, 2, 1, 0)),
        _roll_samples,
        params=tuple(Param(name, word, default=0) for word, name in enumerate(SHIFTS)),
        types=PLAIN,
        tolerance=0,
        beyond_ggml=_roll_beyond_ggml,
        benchmarks=lambda: [
            roll(new_tensor("f32", [192, 96, 96, 8]), 0, -6, -6),
            roll(new_tensor("f32", [750, 375, 16]), 4),
        ],
    )
)


def roll(a: Tensor, shift0: int = 0, shift1: int = 0, shift2: int = 0, shift3: int = 0) -> Tensor:
    """`y[i] = a[(i - shift) mod n]` on each axis."""
    return ROLL(a, shift0=shift0, shift1=shift1, shift2=shift2, shift3=shift3)
