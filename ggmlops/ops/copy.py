"""Copies and conversions: CPY, CONT, DUP and CONCAT."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, PLAIN, QUANTISED, WRITTEN, Array, require_written
from .common.gradients import gradient_of, shaped
from .common.samples import BEYOND_32_BITS, ORDINARY, extremes, layouts, permuted, sources, windowed
from .leaves import new_tensor, tensor
from .view import part, require_same_count, transpose

__all__ = ["cast", "concat", "cont", "cont_1d", "cont_2d", "cont_3d", "cont_4d", "cpy", "dup", "dup_inplace"]

CONVERTIBLE = (*FLOATS, "i32")


def _reference(node: Tensor, a: Array, *_: Array) -> Array:
    return a.reshape(*node.ne[:0:-1], -1)  # a row is of elements, or of blocks that are only moved


def _infer_cpy(draft: Draft) -> Result:
    a, b = (*draft.src, None)[:2]
    assert a is not None
    result = Result.like(a, draft.type) if b is None else Result.like(b)
    require_same_count(a, result.ne)
    if a.type != result.type:
        require(
            any({a.type, result.type} <= set(family) for family in (CONVERTIBLE, FLOATS + QUANTISED)),
            f"cannot convert {a.type} to {result.type}; conversions are between {', '.join(CONVERTIBLE)}, "
            "and between float and quantised types",
        )
        require_written(result.type)
    return result


def _cpy_samples() -> Iterator[Tensor]:
    yield from (cast(a, a.type) for a in sources(PLAIN))
    for source, target in product(CONVERTIBLE, repeat=2):
        yield cast(new_tensor(source, [37, 5]), target)
        yield cast(permuted(source, [70, 133, 2]), target)
    yield from (cast(extremes(source), target) for source, target in product(FLOATS, CONVERTIBLE))
    wide = tensor([16777217, -16777217, 2**31 - 1, -(2**31), 2**30 + 2**22 + 1, -(2**30) - 2**22 - 1, 65520])
    yield from (cast(wide, target) for target in FLOATS)
    yield from (cpy(a, b) for a, b in product(layouts("f32"), layouts("f16")))
    yield cpy(new_tensor("f32", [600]), windowed("f32", [10, 5, 4, 3]))
    yield cpy(windowed("f32", [6, 35]), windowed("f32", [10, 21]))  # rows that share no factors
    yield cpy(permuted("f16", [6, 35]), permuted("f32", [14, 15]))
    yield from (cast(new_tensor(type, [256, 3]), "f32") for type in ("q4_0", "q4_K", "iq2_xs", "f8_e4m3"))
    yield from (cast(new_tensor("f32", [64, 3]), type) for type in WRITTEN)
    yield cast(extremes(), "f8_e4m3")
    yield cpy(permuted("f16", [64, 9]), windowed("q8_0", [64, 9]))
    yield cpy(windowed("q6_K", [256, 3]), permuted("bf16", [256, 3]))
    yield from (cpy(windowed(type, [96, 2]), windowed("q4_0", [64, 3])) for type in ("q4_0", "q8_0"))
    yield cast(new_tensor("f32", BEYOND_32_BITS), "f32")
    yield cast(transpose(new_tensor("f32", BEYOND_32_BITS)), "f32")
    yield cast(new_tensor("i8", [65536, 32769]), "i8")  # more than 2**31 elements
    yield cast(windowed("i8", [65536, 32769]), "i8")


def _draw_cpy(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    # Noise between -1 and 1 would all become 0.
    a = node.src[0]
    is_truncated = a.type in FLOATS and node.type == "i32"
    return {0: random.uniform(-1000, 1000, a.ne[::-1])} if is_truncated else {}


CPY = registry.add(
    Op(
        "CPY",
        "Convert the elements of a, in logical order, into b.",
        ("a", "b?"),
        _infer_cpy,
        _reference,
        _cpy_samples,
        types=PLAIN + QUANTISED,
        tolerance=0,
        draw=_draw_cpy,
        unbounded=(0,),
        benchmarks=lambda: [
            cast(new_tensor(source, [4096, 4096]), target)
            for source, target in (("f32", "f16"), ("f32", "i32"), ("f32", "q8_0"), ("q4_K", "f32"))
        ],
        writes=1,
        fills=True,
    )
)


def cpy(a: Tensor, b: Tensor) -> Tensor:
    """Write the k-th element of `a` into the k-th of `b`, converted. The result is a view of `b`."""
    require(b is not None, "CPY: b must be a Tensor, got None")
    return CPY(a, b)


def cast(a: Tensor, type: str) -> Tensor:
    """A packed copy of `a` in another type. To i32 it rounds toward zero and saturates, and NaN gives 0.

    Every quantised type decodes to the float types, and the written ones can be the result.
    """
    require(isinstance(type, str) and type, f"CPY: type must be a name such as 'f16', got {type!r}")
    return CPY(a, type=type)


def _infer_cont(draft: Draft) -> Result:
    (a,) = draft.src
    if draft.ne is None:
        return Result.like(a)
    require_same_count(a, draft.ne)
    return Result(a.type, draft.ne)


def _cont_samples() -> Iterator[Tensor]:
    yield from (cont(a) for a in sources(PLAIN))
    yield from (cont(permuted(type, [67, 130, 3])) for type in PLAIN)
    yield from (cont(permuted(type, [256, 3, 2], (0, 2, 1, 3))) for type in ("mxfp4", "q4_K"))
    yield from (cont_2d(a, 24, 25) for a in layouts("f32"))


CONT = registry.add(
    Op(
        "CONT",
        "A packed copy, in any shape.",
        ("a",),
        _infer_cont,
        _reference,
        _cont_samples,
        types=PLAIN + QUANTISED,
        tolerance=0,
        benchmarks=lambda: [  # heads and tokens exchanged, and a transpose
            cont(permuted("f32", [128, 4096, 32], (0, 2, 1, 3))),
            cont(permuted("f32", [4096, 4096])),
        ],
    )
)


def cont(a: Tensor) -> Tensor:
    """A packed copy of `a`."""
    return CONT(a)


def cont_1d(a: Tensor, ne0: int) -> Tensor:
    """A packed copy of `a` as one row."""
    return CONT(a, ne=[ne0])


def cont_2d(a: Tensor, ne0: int, ne1: int) -> Tensor:
    """A packed copy of `a` with two axes."""
    return CONT(a, ne=[ne0, ne1])


def cont_3d(a: Tensor, ne0: int, ne1: int, ne2: int) -> Tensor:
    """A packed copy of `a` with three axes."""
    return CONT(a, ne=[ne0, ne1, ne2])


def cont_4d(a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int) -> Tensor:
    """A packed copy of `a` with four axes."""
    return CONT(a, ne=[ne0, ne1, ne2, ne3])


def _dup_samples() -> Iterator[Tensor]:
    yield from (dup(a) for a in sources(PLAIN))
    yield from (dup_inplace(a) for a in layouts("f32"))


DUP = registry.add(
    Op(
        "DUP",
        "A packed copy.",
        ("a",),
        lambda draft: Result.like(draft.src[0]),
        _reference,
        _dup_samples,
        types=PLAIN + QUANTISED,
        tolerance=0,
        benchmarks=lambda: [dup(new_tensor("f32", [4096, 4096]))],
        has_inplace=True,
    )
)


def dup(a: Tensor) -> Tensor:
    """A packed copy of `a`."""
    return DUP(a)


def dup_inplace(a: Tensor) -> Tensor:
    """`a` copied onto itself."""
    return DUP(a, in_place=True)


def _infer_concat(draft: Draft) -> Result:
    a, b = draft.src
    dim = draft.params.dim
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
    yield from (concat(windowed("q8_0", [64, 3]), new_tensor("q8_0", [64, 3]), dim) for dim in (0, 1))


CONCAT = registry.add(
    Op(
        "CONCAT",
        "a, then b, along one axis.",
        ("a", "b"),
        _infer_concat,
        lambda node, a, b: np.concatenate([a, b], 3 - node.params.dim),
        _concat_samples,
        params=(Param("dim", 0, default=0, minimum=0),),
        types=PLAIN + QUANTISED,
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


@gradient_of("CPY CONT DUP")
def _copy_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    """Rounding counts as the identity."""
    return shaped(dy, *node.src[0].ne), 0


@gradient_of("CONCAT")
def _concat_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    axis = node.params.dim
    first, second = (each.ne[axis] for each in node.src)
    return part(dy, axis, 0, first), part(dy, axis, first, second)
