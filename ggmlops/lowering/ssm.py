"""State space models. SSM_SCAN is a Scan, in which a row of state belongs to one element of the output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..codegen.elementwise import copy, elementwise
from ..codegen.expr import COLUMN, INDEX, ROW, Expr, Value, arg, fma, long_sum
from ..codegen.functions import exp, softplus
from ..codegen.indices import checked
from ..codegen.map import Map
from ..codegen.scan import STEP, WIDEST_STATE, Scan, state
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS
from ..runtime.kernel_table import Limit
from .table import lowers

SCAN_OPS = "SSM_SCAN RWKV_WKV6 RWKV_WKV7 GATED_LINEAR_ATTN GATED_DELTA_NET SOLVE_TRI"
HEAD, SEQUENCE = INDEX[2:4]
_SHORT_FILTER, _TOKENS_WORTH_A_COPY = 9, 8


def too_wide(node: Tensor) -> str | None:
    """In each of these ops, a row of the first source is as long as a row of state."""
    width = node.src[0].ne[0]
    return f"a row of {width}" if width > WIDEST_STATE else None


wide_state = Limit(f"rows of state of up to {WIDEST_STATE} elements", too_wide)  # for a GPU's table


def packed_axes(sizes: Sequence[int], step: int = 1) -> list[tuple[int, int]]:
    return [(n, step * math.prod(sizes[:axis])) for axis, n in enumerate(sizes)]


@dataclass(frozen=True)
class Layer:
    """A result that is outputs `[rows,heads,tokens,sequences]` and then snapshots of the states.

    `place` is the row, the head and the sequence at a position in a task of `box`.
    """

    node: Tensor
    depth: int
    outputs: Sequence[int]
    box: Sequence[int] = ()
    place: Sequence[Value] = (ROW, HEAD, SEQUENCE)
    is_transposed: bool = False  # whether a state's rows are its fastest axis

    def tasks(self, initial: Expr, updated: Expr, term: Expr) -> list[Map]:
        rows, heads, tokens, batch = self.outputs
        row, head, sequence = self.place
        count = self.node.params.get("K", 1)
        box = self.box or (self.depth, rows, heads, batch)
        flat = views(self.node)[0].with_axes([(self.node.layout.count, 1)])
        start, size = math.prod(self.outputs), math.prod(box)
        outputs = flat.part(0, 0, start).with_axes(packed_axes(self.outputs))
        states = flat.part(0, start, count * size).with_axes(
            packed_axes([self.depth, rows, heads, batch, count])
        )
        within = [row, COLUMN] if self.is_transposed else [COLUMN, row]

        def save(value: Expr) -> Expr:
            age = arg(tokens - 1) - STEP if tokens else 0
            return states.store([*within, head, sequence, age], value)

        def output(total: Expr) -> Expr:
            return outputs.store([row, head, STEP, sequence], total)

        if tokens:
            tasks: list[Map] = [
                Scan(box, tokens, initial, updated, term, output, save, count, not self.is_transposed)
            ]
        else:
            tasks = [Map(box, save(initial))]
        if (written := max(tokens, 1)) < count:
            tasks.append(elementwise(states.part(4, written, count - written), [], lambda: 0.0))
        return tasks


@lowers("SSM_SCAN", (*FLOATS, "i32"))
def ssm_scan(node: Tensor) -> list[Map]:
    _, s, x, dt, a, b, c, ids = views(node)
    size, heads, _, batch = x.sizes
    depth = s.sizes[0]
    groups = b.sizes[1]
    if size == 1:  # the heads of a group take the place of a head's rows
        group = INDEX[2]
        place = 0, group * arg(heads // groups) + ROW, SEQUENCE
        layer = Layer(node, depth, x.sizes, (depth, heads // groups, groups, batch), place)
    else:
        group = HEAD // arg(heads // groups)
        layer = Layer(node, depth, x.sizes)
    row, head, _ = layer.place
    first = ids.load([SEQUENCE])
    initial = s.load([COLUMN, row, head, first], checked(first, s.sizes[3])[0])
    shared = [COLUMN, group, STEP, SEQUENCE]
    tasks = []
    if a.sizes[0] == 1 and size > 1 and x.sizes[2] >= _TOKENS_WORTH_A_COPY:  # all of a head's rows share them
        steps = Strided.scratch("f32", [*dt.sizes[:3], 2])
        delta = softplus(dt.load(INDEX[:3]))
        both = delta, exp(delta * a.load([0, COLUMN]))
        tasks = [Map(dt.sizes[:3], *(steps.store([*INDEX[:3], k], both[k]) for k in range(2)))]
        delta, decay = (steps.load([head, STEP, SEQUENCE, k]) for k in range(2))
    else:
        delta = softplus(dt.load([head, STEP, SEQUENCE]))
        decay = exp(delta * a.load([COLUMN if a.sizes[0] > 1 else 0, head]))
    updated = fma(state(), decay, b.load(shared) * (x.load([row, head, STEP, SEQUENCE]) * delta))
    report = Map([batch], *checked(ids.load([COLUMN]), s.sizes[3])[1])
    return [*tasks, *layer.tasks(initial, updated, updated * c.load(shared)), report]


@lowers("SSM_CONV", FLOATS)
def ssm_conv(node: Tensor, packs_weights: bool = True) -> list[Map]:
    """The result is transposed. Each tap of a short filter is a view, which a backend can read in tiles."""
    dst, sx, weights = views(node)
    sx = sx.transposed
    weights = weights.transposed
    tokens = dst.sizes[1]
    taps = weights.sizes[1]
    tasks = []
    if packs_weights and tokens >= _TOKENS_WORTH_A_COPY:
        packed = Strided.scratch("f32", weights.sizes)
        tasks = [copy(packed, weights)]
        weights = packed

    def step(total: Expr, k: Expr) -> Expr:
        if k.op == "const":
            value = sx.part(1, k.detail, tokens).load(INDEX[:3])
        else:
            value = sx.load([COLUMN, INDEX[1] + k, INDEX[2]])
        return fma(value, weights.load([COLUMN, k]), total)

    total = long_sum(taps if taps <= _SHORT_FILTER else arg(taps), taps, step)
    return [*tasks, Map(dst.sizes[:3], dst.store(INDEX[:3], total))]
