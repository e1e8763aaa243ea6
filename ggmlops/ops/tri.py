"""Diagonals and triangles: DIAG, TRI and SOLVE_TRI."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require, unless_packed_f32
from ..core.params import Param, flag
from ..core.tensor import Tensor
from ..core.types import FLOATS, PLAIN, Array
from .common.gradients import gradient_of, packed
from .common.samples import few_sources, layouts, permuted, windowed
from .leaves import new_tensor
from .unary import infer_unary
from .view import by_strides

__all__ = ["diag", "solve_tri", "tri"]

TRIANGLES = {"upper_diag": 0, "upper": 1, "lower_diag": 2, "lower": 3}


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


def _infer_solve(draft: Draft) -> Result:
    a, b = draft.src
    axis = 0 if draft.params.right else 1
    require(a.ne[0] == a.ne[1], f"a must be square, got {a.layout}")
    require(b.ne[axis] == a.ne[0], f"ne[{axis}] of b {b.layout} must be the size of a {a.layout}")
    require(a.ne[2:] == b.ne[2:], f"a {a.layout} and b {b.layout} must have the same ne[2] and ne[3]")
    return Result.like(b, "f32")


def _solve_reference(node: Tensor, a: Array, b: Array) -> Array:
    a = np.triu(a) if node.params.upper else np.tril(a)
    if node.params.uni:
        a = np.where(np.eye(a.shape[3], dtype=bool), 1, a)
    if node.params.right:
        return np.linalg.solve(a.swapaxes(2, 3), b.swapaxes(2, 3)).swapaxes(2, 3)
    return np.linalg.solve(a, b)


def _draw_triangle(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    """A well-conditioned matrix. The other triangle has noise too, which must not count."""
    shape = node.src[0].ne[::-1]
    n = node.src[0].ne[0]
    diagonal = random.uniform(1, 2, shape) * random.choice([-1, 1], shape)
    return {0: np.where(np.eye(n, dtype=bool), diagonal, random.uniform(-1, 1, shape) / max(n, 1) ** 0.5)}


def _other_triangle(node: Tensor, a: Array, b: Array) -> dict[int, Array]:
    is_read = np.tri(a.shape[3], k=-1 if node.params.uni else 0, dtype=bool)
    return {0: ~(is_read.T if node.params.upper else is_read)}


def _system(n: int, columns: int, *batch: int) -> Tensor:
    return solve_tri(new_tensor("f32", [n, n, *batch]), new_tensor("f32", [columns, n, *batch]))


def _solve_samples() -> Iterator[Tensor]:
    yield from (_system(*sizes) for sizes in ((1, 1), (10, 3, 2, 2), (33, 35), (0, 3), (600, 2)))
    yield solve_tri(windowed("f16", [6, 6, 2]), permuted("bf16", [5, 6, 2]))
    a = new_tensor("f32", [6, 6])
    for left, lower in product((True, False), repeat=2):
        yield solve_tri(a, new_tensor("f32", [5, 6] if left else [6, 5]), left, lower, uni=left != lower)


def _solve_beyond_ggml(node: Tensor) -> str | None:
    if any(node.params.values()):
        return "ggml solves only with left=True, lower=True and uni=False"
    return unless_packed_f32(*node.src)


SOLVE_TRI = registry.add(
    Op(
        "SOLVE_TRI",
        "The solution of a triangular system.",
        ("a", "b"),
        _infer_solve,
        _solve_reference,
        _solve_samples,
        # ggml builds only the form in which all three are 0.
        params=tuple(Param(name, word, "bool", False) for word, name in enumerate(("right", "upper", "uni"))),
        draw=_draw_triangle,
        unread=_other_triangle,
        beyond_ggml=_solve_beyond_ggml,
        benchmarks=lambda: [_system(64, 64, 8, 32)],
    )
)


def solve_tri(a: Tensor, b: Tensor, left: bool = True, lower: bool = True, uni: bool = False) -> Tensor:
    """The f32 `x` for which `a @ x = b` in NumPy's terms, or `x @ a = b` unless `left`.

    Only the lower triangle of `a` counts, or the upper unless `lower`. With `uni` its diagonal is taken as 1.
    """
    left, lower = flag(left, "SOLVE_TRI: left"), flag(lower, "SOLVE_TRI: lower")
    return SOLVE_TRI(a, b, right=not left, upper=not lower, uni=uni)


gradient_of("TRI")(lambda node, dy: [TRI(dy, **node.params)])


@gradient_of("DIAG")
def _diag_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    n = node.ne[0]
    return [by_strides(packed(dy), node.src[0].ne, [n + 1, n * n, n * n, n * n * node.ne[2]])]
