"""Tensors made from a few numbers: FILL, ARANGE and TIMESTEP_EMBEDDING."""

from collections.abc import Iterator

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.gradients import gradient_of
from .common.samples import few_sources, layouts, windowed
from .leaves import new_tensor
from .unary import infer_unary

__all__ = ["arange", "fill", "fill_inplace", "timestep_embedding"]


def _fill_samples() -> Iterator[Tensor]:
    yield from (fill(a, -1.3) for a in few_sources())
    yield from (fill(new_tensor("f16", [35]), c) for c in (-np.inf, 65520, 1e-7))
    yield from (fill_inplace(a, 2) for a in layouts("f32"))


def _fill_beyond_ggml(node: Tensor) -> str | None:
    a = node.src[0].layout
    return None if a.type != "bf16" and a.is_contiguous else f"ggml fills contiguous f32 or f16, not {a}"


FILL = registry.add(
    Op(
        "FILL",
        "The number c, in a's shape and type.",
        ("a",),
        infer_unary,
        lambda node, a: np.full(a.shape, node.params.c),
        _fill_samples,
        params=(Param("c", 0, "float", default=0),),
        tolerance=0,
        beyond_ggml=_fill_beyond_ggml,
        benchmarks=lambda: [fill(new_tensor("f32", [4096, 4096, 2]), -np.inf)],
        fills=True,
        has_inplace=True,
    )
)


def fill(a: Tensor, c: float) -> Tensor:
    """`c` everywhere, in the shape and type of `a`. An input that is only filled needs no value."""
    return FILL(a, c=c)


def fill_inplace(a: Tensor, c: float) -> Tensor:
    """`fill`, written into `a`."""
    return FILL(a, c=c, in_place=True)


def _infer_arange(draft: Draft) -> Result:
    start, stop, step = map(np.float32, draft.params.values())
    with np.errstate(all="ignore"):
        steps = np.ceil((stop - start) / step)  # in f32, to give ggml's length
    require(np.isfinite([steps, step]).all(), f"cannot count from {start:g} to {stop:g} in steps of {step:g}")
    return Result("f32", [max(int(steps), 0)])


ARANGE = registry.add(
    Op(
        "ARANGE",
        "start, start + step, ... up to but not including stop.",
        (),
        _infer_arange,
        lambda node: node.params.start + node.params.step * np.arange(node.ne[0]).reshape(1, 1, 1, -1),
        lambda: [
            arange(*each) for each in ((0, 1, 1), (-10, 10, 0.3), (0, 70000, 1), (5, -3, -2), (1, 1, 1))
        ],
        params=(Param("start", 0, "float", 0), Param("stop", 1, "float"), Param("step", 2, "float", 1)),
        types=("f32",),
        beyond_ggml=lambda node: "ggml counts only upward" if node.params.stop <= node.params.start else None,
        benchmarks=lambda: [arange(0, 131072, 1)],
    )
)


def arange(start: float, stop: float, step: float = 1) -> Tensor:
    """`start + i * step` in f32, for each i below `ceil((stop - start) / step)`."""
    return ARANGE(start=start, stop=stop, step=step)


def _infer_embedding(draft: Draft) -> Result:
    (timesteps,) = draft.src
    require(timesteps.ne[1:] == (1, 1, 1), f"timesteps must be a vector, got {timesteps.layout}")
    return Result("f32", [draft.params.dim, timesteps.ne[0]])


def _reference_embedding(node: Tensor, timesteps: Array) -> Array:
    half = node.params.dim // 2
    result = np.zeros(node.ne[::-1])
    angles = np.outer(timesteps, float(node.params.max_period) ** -np.linspace(0, 1, half, endpoint=False))
    np.cos(angles, out=result[0, 0, :, :half])
    np.sin(angles, out=result[0, 0, :, half : 2 * half])
    return result


def _embedding_samples() -> Iterator[Tensor]:
    yield from (timestep_embedding(new_tensor("f32", [5]), dim, 1000) for dim in (0, 1, 2, 33, 260, 4098))
    yield from (timestep_embedding(new_tensor("f32", [n]), 4, 10000) for n in (0, 1, 65536))
    yield from (timestep_embedding(windowed(type, [3]), 320, 10000) for type in FLOATS[1:])


TIMESTEP_EMBEDDING = registry.add(
    Op(
        "TIMESTEP_EMBEDDING",
        "For each timestep, its cosines and then its sines at falling frequencies.",
        ("timesteps",),
        _infer_embedding,
        _reference_embedding,
        _embedding_samples,
        params=(Param("dim", 0, minimum=0), Param("max_period", 1, default=10000, minimum=1)),
        draw=lambda node, random: {0: random.uniform(0, 1000, node.src[0].ne[::-1])},
        benchmarks=lambda: [timestep_embedding(new_tensor("f32", [n]), 320, 10000) for n in (2, 1000)],
    )
)


def timestep_embedding(timesteps: Tensor, dim: int, max_period: int = 10000) -> Tensor:
    """For each timestep t a row of `dim` in f32: the cosines of `t * max_period ** (-k / (dim // 2))`, then
    the sines, then a 0 if `dim` is odd.
    """
    return TIMESTEP_EMBEDDING(timesteps, dim=dim, max_period=max_period)


gradient_of("FILL")(lambda node, dy: [0])
