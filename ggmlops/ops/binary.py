"""Arithmetic on two tensors: ADD, SUB, MUL and DIV, which broadcast, and ADD_ID."""

import numbers
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require, require_type
from ..core.tensor import OPERATORS, Tensor
from ..core.types import FLOATS, QUANTISED, WRITTEN, Array, require_written
from .common.gradients import gradient_of, shaped, untiled, wide
from .common.samples import ORDINARY, few_sources, layouts, permuted, sources, unlisted, windowed
from .leaves import new_tensor, tensor
from .repeat import repeat, tiled, tiles
from .unary import scale_bias
from .view import part

__all__ = [
    "add",
    "add_cast",
    "add_id",
    "add_inplace",
    "div",
    "div_inplace",
    "mul",
    "mul_inplace",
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


def _apply_operator(symbol: str, left: Tensor | float, right: Tensor | float) -> Tensor:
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


OPERATORS.update({symbol: partial(_apply_operator, symbol) for symbol in "+-*/"})


def _infer_add_id(draft: Draft) -> Result:
    a, b, ids = draft.src
    for name, source, types in (("a", a, FLOATS), ("b", b, FLOATS), ("ids", ids, ["i32"])):
        require_type(name, source.type, types)
    fits = b.ne[0] == a.ne[0] and b.ne[1] > 0 and b.ne[2:] == (1, 1)
    require(fits, f"b must be a matrix with rows of {a.ne[0]}, like those of a, got {b.layout}")
    require(ids.ne == (*a.ne[1:3], 1, 1), f"ids must have ne [{a.ne[1]},{a.ne[2]}], got {ids.layout}")
    return Result.like(a)


def _unknown_id(node: Tensor, index: int) -> str:
    return f"the id {index} is neither -1 nor one of the {node.src[1].ne[1]} rows of b"


def _reference_add_id(node: Tensor, a: Array, b: Array, ids: Array) -> Array:
    for index in (ids.min(), ids.max()):
        require(-1 <= index < node.src[1].ne[1], f"ADD_ID: {_unknown_id(node, index)}")
    return np.where(ids[0, ..., None] == -1, a, a + b[0, 0][ids[0]])


def _with_biases(a: Tensor, experts: int = 6) -> Tensor:
    return add_id(a, new_tensor(a.type, [a.ne[0], experts]), new_tensor("i32", a.ne[1:3]))


def _add_id_samples() -> Iterator[Tensor]:
    yield from map(_with_biases, few_sources())
    yield add_id(new_tensor("f32", ORDINARY), permuted("f16", [10, 3]), windowed("i32", [5, 4]))


ADD_ID = registry.add(
    Op(
        "ADD_ID",
        "Each row of a plus the row of b that its id names; the id -1 adds nothing.",
        ("a", "b", "ids"),
        _infer_add_id,
        _reference_add_id,
        _add_id_samples,
        types=(*FLOATS, "i32"),
        draw=lambda node, random: {2: random.integers(-1, node.src[1].ne[1], node.src[2].ne[::-1])},
        benchmarks=lambda: [_with_biases(new_tensor("f32", [2880, 4, 2048]), 32)],
        unread=lambda node, a, b, ids: {1: unlisted(b.shape[2], ids.ravel())[:, None]},
        fault=_unknown_id,
    )
)


def add_id(a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    """`a[:, i, t] + b[:, ids[i, t]]`: the biases of the experts that each token uses.

    The id -1 adds nothing. Any other id outside `b` is an error, as in `get_rows`.
    """
    return ADD_ID(a, b, ids)


@gradient_of("ADD SUB")
def _sum_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    of_b = untiled(dy, node.src[1].ne)
    return dy, ops.neg(of_b) if node.op is SUB else of_b


@gradient_of("MUL")
def _product_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    a, b = node.src
    return dy * wide(b), untiled(dy * wide(a), b.ne)


@gradient_of("DIV")
def _quotient_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    of_a = dy / wide(node.src[1])
    return of_a, ops.neg(untiled(of_a * node, node.src[1].ne))


@gradient_of("ADD_ID")
def _add_id_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    _, b, ids = node.src
    from_one = ops.cast(ops.cast(shaped(ids, ids.layout.count), "f32") + 1, "i32")  # -1 gets a row to itself
    sums = ops.get_rows_back(
        shaped(untiled(dy, dy.ne[:3]), b.ne[0], from_one.ne[0]), from_one, [b.ne[0], b.ne[1] + 1]
    )
    return dy, part(sums, 1, 1, b.ne[1]), None
