"""Elementwise arithmetic: the four broadcasting ops, SCALE and CLAMP."""

import numbers
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from ..core.descriptors import Draft, Op, Result, registry, require, require_type, unless_packed
from ..core.params import Param
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED, WRITTEN, Array, require_written
from .common.samples import ORDINARY, extremes, layouts, permuted, sources, windowed
from .leaves import new_tensor, tensor
from .repeat import repeat, tiled, tiles

__all__ = [
    "add",
    "add_cast",
    "add_inplace",
    "clamp",
    "clamp_inplace",
    "div",
    "div_inplace",
    "mul",
    "mul_inplace",
    "scale",
    "scale_bias",
    "scale_bias_inplace",
    "scale_inplace",
    "sub",
    "sub_inplace",
]


def _infer_binary(draft: Draft) -> Result:
    a, b = draft.src
    require_type("b", b.type, (*FLOATS, "f8_e4m3"))
    require(tiles(b.ne, a.ne), f"b's ne={list(b.ne)} must divide a's ne={list(a.ne)} on every axis")
    return Result(a.type, a.ne[: max(a.rank, b.rank)])


def _infer_sum(draft: Draft) -> Result:
    result = _infer_binary(draft)
    require_written(type := draft.type or result.type)
    require_type("the result", type, FLOATS + WRITTEN)
    return Result(type, result.ne)


def _unless_ggml_casts(node: Tensor) -> str | None:
    a, b = node.src
    is_taken = node.type == a.type or (a.type != "f32" and a.ne[0] == b.ne[0])
    return None if is_taken else "ggml's add_cast takes no f32 a, and does not tile b along the rows"


def _draw_divisor(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    shape = node.src[1].ne[::-1]
    return {1: random.uniform(0.5, 2, shape) * random.choice([-1, 1], shape)}


def _binary(
    name: str, symbol: str, function: Callable[[Array, Array], Array], quantised: tuple[str, ...] = ()
) -> Op:
    def samples() -> Iterator[Tensor]:
        yield from (op(a, new_tensor(a.type, a.ne)) for a in sources(FLOATS))
        a = new_tensor("f32", ORDINARY)
        yield from (op(a, new_tensor("f32", ne)) for ne in ([1], [10], [1, 5], [5, 1, 2, 3], [2, 5, 1, 1]))
        yield from (op(a, b) for b in layouts("f32"))
        yield from (op(target, a, in_place=True) for target in layouts("f32"))
        yield op(permuted("f32", [70, 90]), permuted("f16", [70, 90]))
        for first, second in product(FLOATS, repeat=2):
            yield op(new_tensor(first, [35, 4]), new_tensor(second, [35]))
        for type in ("q4_1", "f8_e4m3") if quantised else ():
            yield op(windowed(type, [64, 3]), new_tensor("f32", [32]), in_place=True)
        for type in ("f16", "q4_K") if quantised else ():
            yield add_cast(new_tensor(type, [256, 3]), new_tensor("f32", [256]), "f32")

    op = Op(
        name,
        f"a {symbol} b, with b tiled to a's shape.",
        ("a", "b"),
        _infer_sum if quantised else _infer_binary,
        lambda node, a, b: function(a, tiled(b, a.shape)),
        samples,
        types=FLOATS + quantised,
        draw=_draw_divisor if symbol == "/" else None,
        unbounded=(1,),
        benchmarks=lambda: [op(new_tensor("f32", [3072, 4096, 2]), new_tensor("f32", [3072]))],
        beyond_ggml=_unless_ggml_casts,
        has_inplace=True,
    )
    return registry.add(op)


ADD = _binary("ADD", "+", np.add, QUANTISED)
SUB = _binary("SUB", "-", np.subtract)
MUL = _binary("MUL", "*", np.multiply)
DIV = _binary("DIV", "/", np.divide)


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, with `b` tiled to the shape of `a`. The sum is quantised if `a` is."""
    return ADD(a, b)


def add_cast(a: Tensor, b: Tensor, type: str) -> Tensor:
    """`add`, with the sum in another type. `a` may have any quantised type."""
    return ADD(a, b, type=type)


def add_inplace(a: Tensor, b: Tensor) -> Tensor:
    """`add`, written into `a`."""
    return ADD(a, b, in_place=True)


def sub(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`, with `b` tiled to the shape of `a`."""
    return SUB(a, b)


def sub_inplace(a: Tensor, b: Tensor) -> Tensor:
    """`sub`, written into `a`."""
    return SUB(a, b, in_place=True)


def mul(a: Tensor, b: Tensor) -> Tensor:
    """`a * b`, with `b` tiled to the shape of `a`."""
    return MUL(a, b)


def mul_inplace(a: Tensor, b: Tensor) -> Tensor:
    """`mul`, written into `a`."""
    return MUL(a, b, in_place=True)


def div(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, with `b` tiled to the shape of `a`."""
    return DIV(a, b)


def div_inplace(a: Tensor, b: Tensor) -> Tensor:
    """`div`, written into `a`."""
    return DIV(a, b, in_place=True)


def infer_unary(draft: Draft) -> Result:
    return Result.like(draft.src[0])


def _scale_samples() -> Iterator[Tensor]:
    yield from (scale_bias(a, 1.5, -0.25) for a in sources(FLOATS))
    yield from (scale_inplace(a, -3) for a in layouts("f32"))


SCALE = registry.add(
    Op(
        "SCALE",
        "a * s + b, for numbers s and b.",
        ("a",),
        infer_unary,
        lambda node, a: a * node.params.s + node.params.b,
        _scale_samples,
        params=(Param("s", 0, "float", default=1), Param("b", 1, "float", default=0)),
        beyond_ggml=lambda node: unless_packed(node, rows_only=True),
        benchmarks=lambda: [scale(new_tensor("f32", [4096, 4096, 2]), 0.125)],
        has_inplace=True,
    )
)


def scale(a: Tensor, s: float) -> Tensor:
    """`a * s`."""
    return SCALE(a, s=s)


def scale_inplace(a: Tensor, s: float) -> Tensor:
    """`scale`, written into `a`."""
    return SCALE(a, s=s, in_place=True)


def scale_bias(a: Tensor, s: float, b: float) -> Tensor:
    """`a * s + b`."""
    return SCALE(a, s=s, b=b)


def scale_bias_inplace(a: Tensor, s: float, b: float) -> Tensor:
    """`scale_bias`, written into `a`."""
    return SCALE(a, s=s, b=b, in_place=True)


def _reference_clamp(node: Tensor, a: Array) -> Array:
    low, high, x = node.params.min, node.params.max, a.astype(np.float64)
    return np.where(x < low, low, np.where(x > high, high, x))


def _clamp_samples() -> Iterator[Tensor]:
    yield from (clamp(a, -0.3, 0.6) for a in sources(FLOATS))
    yield from (clamp_inplace(a, -0.5, 0.5) for a in layouts("f32"))
    yield from (clamp(extremes(type), -1, np.inf) for type in FLOATS)
    yield clamp(new_tensor("f32", [40]), 0.5, -0.5)


CLAMP = registry.add(
    Op(
        "CLAMP",
        "x < min ? min : x > max ? max : x. NaN stays NaN.",
        ("a",),
        infer_unary,
        _reference_clamp,
        _clamp_samples,
        params=(Param("min", 0, "float", default=-np.inf), Param("max", 1, "float", default=np.inf)),
        tolerance=0,
        benchmarks=lambda: [clamp(new_tensor("f32", [3072, 4096]), -8, 8)],
        has_inplace=True,
    )
)


def clamp(a: Tensor, min: float, max: float) -> Tensor:
    """Limit each element to the range from `min` to `max`. NaN stays NaN."""
    return CLAMP(a, min=min, max=max)


def clamp_inplace(a: Tensor, min: float, max: float) -> Tensor:
    """`clamp`, written into `a`."""
    return CLAMP(a, min=min, max=max, in_place=True)


def apply_operator(symbol: str, left: Tensor | float, right: Tensor | float) -> Tensor:
    """What `left + right` and its kin build. Arithmetic with a number is a SCALE where that is exact."""
    op = {"+": ADD, "-": SUB, "*": MUL, "/": DIV}[symbol]
    if isinstance(left, Tensor) and isinstance(right, numbers.Real):
        number = float(right)
        if symbol == "/":
            return DIV(left, tensor(number))
        return scale_bias(left, *{"+": (1, number), "-": (1, -number), "*": (number, 0)}[symbol])
    if isinstance(right, Tensor) and isinstance(left, numbers.Real):
        if symbol == "/":
            return DIV(repeat(tensor(float(left), right.type), right), right)
        return scale_bias(right, -1, float(left))
    return op(left, right)  # type: ignore[arg-type]  # the op names whichever is no tensor
