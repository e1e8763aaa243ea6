"""Recurrent layers and triangular systems, as Scans. A row of state belongs to one element of the output."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..codegen.elementwise import elementwise
from ..codegen.expr import COLUMN, INDEX, ROW, Expr, Value, arg, fma, over_row, real, where
from ..codegen.functions import exp, softplus
from ..codegen.scan import STEP, WIDEST_STATE, Scan, state
from ..codegen.strided import Map, Strided, lowers, views
from ..core.tensor import Tensor
from .rows import checked

SCAN_OPS = "SSM_SCAN RWKV_WKV6 RWKV_WKV7 GATED_LINEAR_ATTN GATED_DELTA_NET SOLVE_TRI"
_HEAD, _SEQUENCE = INDEX[2:4]


def too_wide(node: Tensor) -> str | None:
    """In each of these ops, a row of the first source is as long as a row of state."""
    width = node.src[0].ne[0]
    return f"a row of {width}" if width > WIDEST_STATE else None


def _packed(sizes: Sequence[int], step: int = 1) -> list[tuple[int, int]]:
    return [(n, step * math.prod(sizes[:axis])) for axis, n in enumerate(sizes)]


@dataclass(frozen=True)
class _Layer:
    """A result that is outputs `[rows,heads,tokens,sequences]` and then snapshots of the states.

    `place` is the row, the head and the sequence at a position in a task of `box`.
    """

    node: Tensor
    depth: int
    outputs: Sequence[int]
    box: Sequence[int] = ()
    place: Sequence[Value] = (ROW, _HEAD, _SEQUENCE)
    is_transposed: bool = False  # whether a state's rows are its fastest axis

    def tasks(
        self, initial: Expr, updated: Expr, term: Expr, finish: Callable[[Expr], Expr] = lambda y: y
    ) -> list[Map]:
        (rows, heads, tokens, batch), (row, head, sequence) = self.outputs, self.place
        count, box = self.node.params.get("K", 1), self.box or (self.depth, rows, heads, batch)
        flat = views(self.node)[0].with_axes([(self.node.layout.count, 1)])
        start, size = math.prod(self.outputs), math.prod(box)
        outputs = flat.part(0, 0, start).with_axes(_packed(self.outputs))
        states = flat.part(0, start, count * size).with_axes(_packed([self.depth, rows, heads, batch, count]))
        within = [row, COLUMN] if self.is_transposed else [COLUMN, row]

        def save(value: Expr) -> Expr:
            age = arg(tokens - 1) - STEP if tokens else 0
            return states.store([*within, head, sequence, age], value)

        def output(total: Expr) -> Expr:
            return outputs.store([row, head, STEP, sequence], finish(total))

        if tokens:
            tasks: list[Map] = [
                Scan(box, tokens, initial, updated, term, output, save, count, not self.is_transposed)
            ]
        else:
            tasks = [Map(box, save(initial))]
        if (written := max(tokens, 1)) < count:
            tasks.append(elementwise(states.part(4, written, count - written), [], lambda: 0.0))
        return tasks


@lowers("SSM_SCAN")
def ssm_scan(node: Tensor) -> list[Map]:
    _, s, x, dt, a, b, c, ids = views(node)
    (size, heads, _, batch), depth, groups = x.sizes, s.sizes[0], b.sizes[1]
    if size == 1:  # the heads of a group take the place of a head's rows
        group = INDEX[2]
        place = 0, group * arg(heads // groups) + ROW, _SEQUENCE
        layer = _Layer(node, depth, x.sizes, (depth, heads // groups, groups, batch), place)
    else:
        group, layer = _HEAD // arg(heads // groups), _Layer(node, depth, x.sizes)
    row, head, _ = layer.place
    first = ids.load([_SEQUENCE])
    initial = s.load([COLUMN, row, head, first], checked(first, s.sizes[3])[0])
    delta, shared = softplus(dt.load([head, STEP, _SEQUENCE])), [COLUMN, group, STEP, _SEQUENCE]
    decay = exp(delta * a.load([COLUMN if a.sizes[0] > 1 else 0, head]))
    updated = fma(state(), decay, b.load(shared) * (x.load([row, head, STEP, _SEQUENCE]) * delta))
    report = Map([batch], *checked(ids.load([COLUMN]), s.sizes[3])[1])
    return [*layer.tasks(initial, updated, updated * c.load(shared)), report]


def _shared_axis(node: Tensor, is_transposed: bool) -> tuple[_Layer, Expr, list[Callable[[Expr], Expr]]]:
    """The layer, its initial state, and a reader for each other source of this token, by position."""
    _, *sources, states = views(node)
    (size, heads, total, _), batch = sources[0].sizes, states.sizes[1]
    tokens = total // batch
    states = states.with_axes([*_packed([size, size, heads], states.strides[0]), states.axes[1]])
    initial = states.load([*([ROW, COLUMN] if is_transposed else [COLUMN, ROW]), _HEAD, _SEQUENCE])
    token = _SEQUENCE * arg(tokens) + STEP

    def reader(source: Strided) -> Callable[[Expr], Expr]:
        return lambda at: source.load([at, _HEAD, token if source.sizes[2] > 1 else 0])

    layer = _Layer(node, size, (size, heads, tokens, batch), is_transposed=is_transposed)
    return layer, initial, [reader(source) for source in sources]


@lowers("RWKV_WKV6")
def rwkv_wkv6(node: Tensor) -> list[Map]:
    layer, initial, (k, v, r, tf, td) = _shared_axis(node, is_transposed=True)
    old, new = state(), k(COLUMN) * v(ROW)
    return layer.tasks(initial, fma(old, td(COLUMN), new), fma(new, tf(COLUMN), old) * r(COLUMN))


@lowers("GATED_LINEAR_ATTN")
def gated_linear_attn(node: Tensor) -> list[Map]:
    layer, initial, (k, v, q, g) = _shared_axis(node, is_transposed=True)
    updated = fma(state(), g(COLUMN), k(COLUMN) * v(ROW))
    return layer.tasks(initial, updated, updated * q(COLUMN), lambda y: y * real(node.params.scale))


@lowers("RWKV_WKV7")
def rwkv_wkv7(node: Tensor) -> list[Map]:
    layer, initial, (r, w, k, v, a, b) = _shared_axis(node, is_transposed=False)
    recalled = over_row("sum", state() * a(COLUMN))
    updated = fma(recalled, b(COLUMN), fma(state(), w(COLUMN), k(COLUMN) * v(ROW)))
    return layer.tasks(initial, updated, updated * r(COLUMN))


@lowers("GATED_DELTA_NET")
def gated_delta_net(node: Tensor) -> list[Map]:
    _, q, k, v, g, beta, states = views(node)
    (size, _, tokens, batch), token = v.sizes, [_HEAD, STEP, _SEQUENCE]
    query, key = (
        each.load([COLUMN, _HEAD % arg(each.sizes[1]), STEP, _SEQUENCE // arg(batch // each.sizes[3])])
        for each in (q, k)
    )
    if g.sizes[0] > 1 and tokens:  # all the rows of a head would work out the same decays
        decays = Strided.scratch("f32", g.sizes)
        tasks, decay = [elementwise(decays, [g], exp)], decays.load([COLUMN, *token])
        recalled = over_row("sum", state() * (decay * key))
    else:
        tasks, decay = [], exp(g.load([0, *token]))
        recalled = over_row("sum", state() * key) * decay
    updated = fma(state(), decay, key * ((v.load([ROW, *token]) - recalled) * beta.load([0, *token])))
    layer, initial = _Layer(node, size, v.sizes), states.load(INDEX[:4])
    return tasks + layer.tasks(initial, updated, updated * query, lambda y: y * real(size**-0.5))


@lowers("SOLVE_TRI")
def solve_tri(node: Tensor) -> list[Map]:
    """Substitution. A row of state is the unknowns for one right-hand side, and each step finds one."""
    x, a, b = views(node)
    if node.params.right:
        x, a, b = x.turned, a.turned, b.turned
    (sides, n, *batch), outer = b.sizes, INDEX[2:4]
    is_backward = node.params.upper != node.params.right
    unknown = arg(n - 1) - STEP if is_backward else STEP
    is_known = unknown < COLUMN if is_backward else unknown > COLUMN
    known = over_row("sum", where(is_known, a.load([COLUMN, unknown, *outer]) * state(), 0))
    value = b.load([ROW, unknown, *outer]) - known
    if not node.params.uni:
        value /= a.load([unknown, unknown, *outer])
    updated = where(COLUMN.equals(unknown), value, state())
    store = x.store([ROW, unknown, *outer], value)
    return [Scan((n, sides, *batch), n, real(0), updated, real(0), lambda _: store)]
