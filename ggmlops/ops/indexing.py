"""Joining tensors, and picking rows by index."""

from collections.abc import Iterator

import numpy as np

from ..descriptors import Draft, Op, Result, registry, require, require_type
from ..graph import Tensor
from ..leaves import new_tensor
from ..params import Param
from ..types import PLAIN, Array
from .sampling import ORDINARY, layouts, sources

__all__ = ["concat", "get_rows"]


def _infer_concat(draft: Draft) -> Result:
    (a, b), dim = draft.src, draft.params.dim
    require(dim < 4, f"dim must be 0, 1, 2 or 3, got {dim}")
    require(a.type == b.type, f"a and b must have one type, got {a.type} and {b.type}")
    fits = all(a.ne[axis] == b.ne[axis] for axis in range(4) if axis != dim)
    require(fits, f"a {a.layout} and b {b.layout} may differ only in ne[{dim}]")
    ne = [n + b.ne[axis] * (axis == dim) for axis, n in enumerate(a.ne)]
    return Result(a.type, ne[: max(a.rank, b.rank, dim + 1)])


def _concat_samples() -> Iterator[Tensor]:
    def beside(a: Tensor, dim: int, n: int) -> Tensor:
        return new_tensor(a.type, [n if axis == dim else size for axis, size in enumerate(a.ne)])

    yield from (concat(a, beside(a, 0, 3), 0) for a in sources(PLAIN))
    for dim in range(4):
        yield from (concat(beside(b, dim, 2), b, dim) for b in layouts("f32"))
        a = new_tensor("f16", ORDINARY)
        yield from (concat(a, a, dim), concat(a, beside(a, dim, 0), dim))


CONCAT = registry.add(
    Op(
        "CONCAT",
        "a, then b, along one axis.",
        ("a", "b"),
        _infer_concat,
        lambda node, a, b: np.concatenate([a, b], 3 - node.params.dim),
        _concat_samples,
        params=(Param("dim", 0, default=0, minimum=0),),
        types=PLAIN,
        tolerance=0,
        benchmarks=lambda: [
            concat(new_tensor("f32", [128, 128, 320]), new_tensor("f32", [128, 128, 320]), dim)
            for dim in (0, 2)
        ],
    )
)


def concat(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """`a`, then `b`, along the axis `dim`, counted as in `ne`."""
    return CONCAT(a, b, dim=dim)


def _infer_get_rows(draft: Draft) -> Result:
    a, b = draft.src
    require_type("b", b.type, ["i32"])
    require(b.ne[1:] == (*a.ne[2:], 1), f"a {a.layout} needs b of ne [N,{a.ne[2]},{a.ne[3]}], got {b.layout}")
    rank = min(max(a.rank if a.rank > 2 else 1, b.rank + 1), 4)
    return Result("i32" if a.type == "i32" else "f32", (a.ne[0], *b.ne[:3])[:rank])


def _outside(node: Tensor, index: int) -> str:
    return f"the index {index} is outside the {node.src[0].ne[1]} rows of a"


def _reference_get_rows(node: Tensor, a: Array, b: Array) -> Array:
    for index in (b.min(), b.max()):
        require(0 <= index < node.src[0].ne[1], f"GET_ROWS: {_outside(node, index)}")
    return np.take_along_axis(a, b[0, ..., None], axis=2)


def _get_rows_samples() -> Iterator[Tensor]:
    yield from (get_rows(a, new_tensor("i32", [3, *a.ne[2:]])) for a in sources(PLAIN))
    yield from (get_rows(new_tensor("f32", ORDINARY), b) for b in layouts("i32", (7, 4, 3, 1)))
    yield from (get_rows(new_tensor("f16", [3, 5]), new_tensor("i32", [n])) for n in (0, 1, 65536))


GET_ROWS = registry.add(
    Op(
        "GET_ROWS",
        "The rows of a that b lists, as f32; i32 stays i32.",
        ("a", "b"),
        _infer_get_rows,
        _reference_get_rows,
        _get_rows_samples,
        types=PLAIN,
        tolerance=0,
        draw=lambda node, random: {1: random.integers(max(node.src[0].ne[1], 1), size=node.src[1].ne[::-1])},
        benchmarks=lambda: [
            get_rows(new_tensor(t, [4096, 8192]), new_tensor("i32", [2048])) for t in ("f32", "f16")
        ],
        fault=_outside,
    )
)


def get_rows(a: Tensor, b: Tensor) -> Tensor:
    """`a[:, b[n,i,j], i, j]` for a table `a` `[C,R,I,J]` and i32 indices `b` `[N,I,J]`: `[C,N,I,J]`.

    The result is f32, unless `a` is i32. An index outside the table reads nothing, and the plan raises a
    GraphError when it is waited for or its results are read.
    """
    return GET_ROWS(a, b)
