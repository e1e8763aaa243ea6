"""Arithmetic on two tensors, of which the second repeats or is chosen by index."""

from collections.abc import Callable

from ..codegen.elementwise import elementwise, in_tiles
from ..codegen.expr import COLUMN, INDEX, Value
from ..codegen.indices import checked
from ..codegen.map import Map
from ..codegen.quantised import decode, encode
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED
from .table import lowers

# Each takes the node, then a value from each source.
FORMULAS: dict[str, Callable[..., Value]] = {
    "ADD": lambda node, a, b: a + b,
    "SUB": lambda node, a, b: a - b,
    "MUL": lambda node, a, b: a * b,
    "DIV": lambda node, a, b: a / b,
}


@lowers("ADD", FLOATS + QUANTISED)
@lowers("SUB MUL DIV", FLOATS)
def binary(node: Tensor) -> list[Map]:
    def task(*tensors: Strided) -> Map:
        dst, *sources = (in_tiles(tensor, node.src[-1].ne, node.ne) for tensor in tensors)
        return elementwise(dst, sources, lambda *values: FORMULAS[node.op.name](node, *values))

    dst, first, *others = views(node)
    values = Strided.scratch("f32", dst.sizes)  # a block's new scale depends on all of its results
    before, first = ([decode(values, first)], values) if first.block > 1 else ([], first)
    if dst.block == 1:
        return [*before, task(dst, first, *others)]
    return [*before, task(values, first, *others), encode(dst, values)]


@lowers("ADD_ID", (*FLOATS, "i32"))
def add_id(node: Tensor) -> list[Map]:
    dst, a, b, ids = views(node)
    row = ids.load(INDEX[1:3])
    exists, report = checked(row, b.sizes[1], may_skip=True)
    bias = b.load([COLUMN, row], exists)
    return [Map(dst.sizes, dst.store(INDEX, a.load(INDEX) + bias), *report)]
