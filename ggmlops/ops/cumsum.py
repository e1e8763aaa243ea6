"""Ops in which each element depends on those before it: running sums, triangular systems, causal filters."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require
from ..core.params import Param, flag
from ..core.tensor import Tensor
from ..core.types import Array
from .common.samples import layouts, permuted, windowed
from .leaves import new_tensor

__all__ = ["cumsum", "solve_tri", "ssm_conv"]


def unless_packed_f32(*tensors: Tensor) -> str | None:
    """For `beyond_ggml`."""
    unfit = [each for each in tensors if each.type != "f32" or not each.layout.is_contiguous]
    return f"ggml takes contiguous f32 here, not {unfit[0].layout}" if unfit else None


def _cumsum_samples() -> Iterator[Tensor]:
    shapes = ([10, 5, 4, 3], [33, 3, 2], [256, 2], [5001, 2], [2, 65536], [0, 3])
    yield from (cumsum(new_tensor("f32", ne)) for ne in shapes)
    yield from map(cumsum, (permuted("f32", [33, 3]), windowed("f16", [33, 3, 2]), windowed("bf16", [10, 5])))


CUMSUM = registry.add(
    Op(
        "CUMSUM",
        "The running sum along each row.",
        ("a",),
        lambda draft: Result.like(draft.src[0]),
        lambda node, a: a.cumsum(axis=3),
        _cumsum_samples,
        beyond_ggml=lambda node: None if node.type == "f32" else f"ggml takes f32, not {node.type}",
        benchmarks=lambda: [
            cumsum(new_tensor("f32", ne)) for ne in ([151936], [151936, 64], [2048, 16, 5, 4])
        ],
    )
)


def cumsum(a: Tensor) -> Tensor:
    """Each element plus all those before it in its row. The sums are f32, and are rounded once."""
    return CUMSUM(a)


def _infer_solve(draft: Draft) -> Result:
    (a, b), axis = draft.src, 0 if draft.params.right else 1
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
    shape, n = node.src[0].ne[::-1], node.src[0].ne[0]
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
