"""Matrix products."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require, require_type
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED, Array
from .common.gradients import gradient_of, shaped, ungrouped
from .common.samples import layouts, windowed
from .leaves import new_tensor

__all__ = ["mul_mat", "out_prod"]

# The least precision that a kernel may use. More is always allowed.
ACCUMULATORS = {"default": 0, "f32": 10, "bf16": 15, "f16": 20}
OPERANDS = ACCUMULATORS | {"q8": 30, "q4": 40}
HINTS = {"none": 0, "hadamard": 1}


def shared_by_groups(array: Array, batch: tuple[int, ...]) -> Array:
    """Stretch the two outer axes to `batch`: neighbours share a matrix, as query heads share a key head."""
    for axis, n in enumerate(batch):
        array = array if array.shape[axis] in (1, n) else np.repeat(array, n // array.shape[axis], axis)
    return array


def divides(small: int, large: int) -> bool:
    return large % small == 0 if small else large == 0


def unless_transposed(node: Tensor) -> str | None:
    is_transposed = node.src[0].nb[0] > node.src[0].nb[1]
    return f"ggml's {node.op.sources[0]} cannot be transposed" if is_transposed else None


def _require_groups(a: Tensor, b: Tensor) -> None:
    for axis in (2, 3):
        require(
            divides(a.ne[axis], b.ne[axis]), f"ne[{axis}] of a {a.layout} must divide that of b {b.layout}"
        )


def _infer_mul_mat(draft: Draft) -> Result:
    a, b = draft.src
    require(a.ne[0] == b.ne[0], f"a {a.layout} and b {b.layout} must have the same ne[0]")
    _require_groups(a, b)
    return Result("f32", (a.ne[1], *b.ne[1:])[: max(b.rank, 1, a.rank if a.rank > 2 else 0)])


def rounded_to_weights(node: Tensor) -> dict[int, str]:
    """For `rounds`: the second source may take the first's precision, as far as `prec_src` allows."""
    weights = node.src[0].type
    least = node.params.get("prec_src", "default")
    is_quantised = any(source.type in QUANTISED for source in node.parents)
    if (node.op.name, weights, is_quantised) == ("MUL_MAT", "f32", False) and least not in ("default", "f32"):
        return {0: "f16", 1: "f16"}  # as TF32 is
    allowed = "q8" if is_quantised else weights
    return {1: least if 0 < OPERANDS[least] < OPERANDS[allowed] else allowed}


def _draw_hadamard(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    if node.params.hint != "hadamard":
        return {}
    n, rows = node.src[0].ne[:2]
    is_odd = np.bitwise_count(np.arange(rows)[:, None] & np.arange(n)) % 2
    return {0: np.where(is_odd, -1, 1) / np.sqrt(n)}


def _product(types: tuple[str, ...], k: int, m: int, n: int, *batch: int) -> Tensor:
    return mul_mat(new_tensor(types[0], [k, m]), new_tensor(types[1], [k, n, *batch]))


def _mul_mat_samples() -> Iterator[Tensor]:
    for types in product(FLOATS, repeat=2):
        yield from (_product(types, *sizes) for sizes in ((64, 80, 48), (37, 21, 1)))
    shapes: list[tuple[int, ...]] = [
        (1, 1, 1),
        (1, 33, 5),
        (33, 1, 7),
        (132, 260, 3),
        (260, 33, 132),
        (2049, 17, 19),
        (600, 200, 150),
    ]
    shapes += [(2, 65536, 1), (2, 3, 65536), (2, 2, 1, 65536), (65536, 2, 2), (0, 3, 4), (4, 0, 3), (4, 3, 0)]
    yield from (_product(("f32", "f32"), *sizes) for sizes in shapes)
    yield _product(("f16", "f32"), 264, 136, 70, 2)
    for type in ("f32", "f16"):
        yield from (mul_mat(a, new_tensor("f32", [24, 19, 4, 3])) for a in layouts(type, (24, 35, 2, 3)))
        yield from (mul_mat(new_tensor(type, [24, 35, 4, 1]), b) for b in layouts("f32", (24, 19, 4, 3)))
    yield mul_mat(new_tensor("f32", [2, 2, 65536]), new_tensor("f32", [2, 1, 65536]))
    a, b = new_tensor("f16", [64, 64]), new_tensor("f32", [64, 20])
    yield mul_mat(a, b, prec_acc="f32", prec_src="f32")
    yield mul_mat(new_tensor("f32", [64, 64]), b, prec_src="f16")
    yield mul_mat(new_tensor("f32", [64, 64]), b, hint="hadamard")
    for type in ("q8_0", "q4_K", "f8_e4m3"):
        yield from (_product((type, "f32"), 256, 19, n) for n in (1, 9))
    yield from (mul_mat(windowed("q4_0", [96, 7, 2]), new_tensor("f16", [96, n, 4])) for n in (1, 3))
    yield from (_product((type, "q8_0"), k, 5, 3) for type, k in (("q8_0", 32), ("f16", 32), ("q8_0", 0)))


MUL_MAT = registry.add(
    Op(
        "MUL_MAT",
        "The dot product of every row of a [K,M] with every row of b [K,N]: f32 [M,N].",
        ("a", "b"),
        _infer_mul_mat,
        lambda node, a, b: b @ shared_by_groups(a, b.shape[:2]).swapaxes(2, 3),
        _mul_mat_samples,
        params=(
            Param("prec_acc", 0, "enum", default="default", choices=ACCUMULATORS),
            Param("hint", 1, "enum", default="none", choices=HINTS),
            Param("prec_src", 3, "enum", default="default", choices=OPERANDS),
        ),
        types=FLOATS + QUANTISED,
        tolerance=5e-4,
        draw=_draw_hadamard,
        rounds=rounded_to_weights,
        beyond_ggml=unless_transposed,
        benchmarks=lambda: (
            [_product((type, "f32"), 768, 3072, 4096) for type in ("f32", "f16")]
            + [mul_mat(*_product(("f32", "f32"), 768, 3072, 4096).src, prec_src="f16")]
            + [_product((type, "f32"), 4096, 4096, n) for type in ("q8_0", "q4_K") for n in (1, 512)]
        ),
    )
)


def mul_mat(
    a: Tensor, b: Tensor, *, prec_acc: str = "default", prec_src: str = "default", hint: str = "none"
) -> Tensor:
    """`b @ a.T` in NumPy's terms: `a` `[K,M]` and `b` `[K,N]` give f32 `[M,N]`.

    On the two outer axes a group of neighbouring `b` matrices shares one of `a`. If `a` is f16 or bf16, a
    kernel may round `b` to that type, unless `prec_src` asks for more. If it is f32, a `prec_src` below
    f32 lets both be rounded to TF32. Sums are always f32. Either may be quantised: it stays so in memory,
    and a kernel may work in f16 or 8 bits, as far as `prec_src` allows.
    """
    return MUL_MAT(a, b, prec_acc=prec_acc, prec_src=prec_src, hint=hint)


def _infer_out_prod(draft: Draft) -> Result:
    a, b = draft.src
    require_type("b", b.type, FLOATS)
    require(a.ne[1] == b.ne[1], f"a {a.layout} and b {b.layout} must have the same ne[1]")
    _require_groups(a, b)
    return Result("f32", (a.ne[0], b.ne[0], *b.ne[2:])[: max(a.rank, b.rank, 2)])


def _outer(type: str, m: int, n: int, k: int) -> Tensor:
    return out_prod(new_tensor(type, [m, k]), new_tensor("f32", [n, k]))


def _out_prod_samples() -> Iterator[Tensor]:
    yield from (out_prod(new_tensor("f32", [35, 24, 2, 1]), b) for b in layouts("f32", (19, 24, 4, 3)))
    yield from (out_prod(a, new_tensor("bf16", [19, 24, 4, 3])) for a in layouts("f16", (35, 24, 2, 3)))
    yield from (
        _outer("f32", *sizes) for sizes in ((33, 5, 1), (33, 1, 7), (65536, 2, 2), (3, 4, 0), (0, 4, 3))
    )
    yield out_prod(windowed("q8_0", [96, 7, 2]), new_tensor("f32", [5, 7, 4]))


OUT_PROD = registry.add(
    Op(
        "OUT_PROD",
        "The sum of the outer products of the rows of a [M,K] and b [N,K]: f32 [M,N].",
        ("a", "b"),
        _infer_out_prod,
        lambda node, a, b: b.swapaxes(2, 3) @ shared_by_groups(a, b.shape[:2]),
        _out_prod_samples,
        types=FLOATS + QUANTISED,
        tolerance=5e-4,
        rounds=rounded_to_weights,
        beyond_ggml=unless_transposed,
        benchmarks=lambda: [_outer("f32", 768, 3072, 512)],
    )
)


def out_prod(a: Tensor, b: Tensor) -> Tensor:
    """`b.T @ a` in NumPy's terms: `a` `[M,K]`, which may be quantised, and `b` `[N,K]` give f32 `[M,N]`.

    The outer axes are shared as in `mul_mat`, whose gradients this computes.
    """
    return OUT_PROD(a, b)


@gradient_of("MUL_MAT")
def _mul_mat_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    a, b = node.src

    def of_a() -> Tensor:
        if a.ne[2:] != (1, 1):
            return ungrouped(out_prod(b, dy), a.ne)
        columns = dy.layout.count // dy.ne[0]
        return out_prod(shaped(b, b.ne[0], columns), shaped(dy, dy.ne[0], columns))

    return of_a, out_prod(a, ops.transpose(dy))


@gradient_of("OUT_PROD")
def _out_prod_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    a, b = node.src
    return ungrouped(out_prod(dy, ops.transpose(b)), a.ne), ops.transpose(mul_mat(a, dy, prec_src="f32"))
