"""The program for Attention, whose kernel is attention.wgsl."""

import math

from ggmlops.codegen.attention import Attention
from ggmlops.codegen.expr import Expr, arg, lift, real, to_float, variable, where
from ggmlops.codegen.functions import LARGEST, exp, tanh
from ggmlops.codegen.map import Map
from ggmlops.codegen.strided import Strided
from ggmlops.core.integers import ceil_div

from .printer import GROUPS_ACROSS, Program, WgslPrinter, text_of

_GROUP, _QUERIES = 64, 4  # as in attention.wgsl


def program(task: Attention) -> Program:
    size, queries, heads, images = task.q.sizes
    value_size, keys = task.v.sizes[:2]
    column, row, head, image = index = [variable() for _ in range(4)]
    x = variable("float")
    at = dict(zip(("column", "row", "head", "image"), index, strict=True))

    def shared(source: Strided) -> Expr:
        return source.load(
            [column, row, head // arg(heads // source.sizes[2]), image // arg(images // source.sizes[3])]
        )

    def masked(mask: Strided) -> Expr:
        return mask.load([column, row, head % arg(mask.sizes[2]), image % arg(mask.sizes[3])])

    whole = arg(1 << int(math.log2(heads)))
    rank = to_float(where(head < whole, 2 * head + 2, 2 * (head - whole) + 1))
    slope = (
        exp(rank * real(-task.max_bias * math.log(2) / (2 * whole.detail)))
        if task.max_bias > 0
        else lift(1.0)
    )
    score = (
        tanh(x * real(task.scale / task.softcap)) * real(task.softcap)
        if task.softcap
        else x * real(task.scale)
    )
    functions = {
        "from_q": (at, task.q.load(index)),
        "from_k": (at, shared(task.k)),
        "from_v": (at, shared(task.v)),
        "from_mask": (at, lift(0.0) if task.mask is None else masked(task.mask)),
        "slope": ({"head": head}, slope),
        "sink": ({"head": head}, task.sinks.load([head]) if task.sinks else lift(-LARGEST)),
        "scored": ({"x": x}, score),
        "put": (at | {"x": x}, task.dst.store(index, x)),
    }
    printer = WgslPrinter(Map((1,), *(formula for _, formula in functions.values())))
    groups = ceil_div(queries, _QUERIES) * heads * images
    sizes = {
        "size": size,
        "value_size": value_size,
        "queries": queries,
        "keys": keys,
        "heads": heads,
        "groups": groups,
    }
    parts = [f"fn {name}() -> i32 {{ return {printer.number(n)}; }}" for name, n in sizes.items()]
    parts += [printer.function(name, *each) for name, each in functions.items()]
    pieces = ceil_div(value_size, _GROUP)
    printer.loop_turns = ceil_div(keys, _GROUP) * (size + (_GROUP + 2) * (pieces + 2) + 8) + 8 * pieces
    constants = (
        f"const PARTS = {pieces}; const ACROSS = {GROUPS_ACROSS}u; const HAS_SINKS = {int(bool(task.sinks))};"
    )
    return printer.program("\n".join([constants, *parts, text_of("attention.wgsl")]), groups)
