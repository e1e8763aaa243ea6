"""Linear attention, as Scans. A row of state belongs to one element of the output."""

from collections.abc import Callable

from ..codegen.elementwise import elementwise
from ..codegen.expr import COLUMN, INDEX, ROW, Expr, arg, fma, over_row, real
from ..codegen.functions import exp
from ..codegen.map import Map
from ..codegen.scan import STEP, state
from ..codegen.strided import Strided, views
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .ssm import HEAD, SEQUENCE, Layer, packed_axes
from .table import lowers


def _shared_axis(node: Tensor, is_transposed: bool) -> tuple[Layer, Expr, list[Callable[[Expr], Expr]]]:
    """The layer, its initial state, and a reader for each other source of this token, by position."""
    _, *sources, states = views(node)
    size, heads, total, _ = sources[0].sizes
    batch = states.sizes[1]
    tokens = total // batch
    states = states.with_axes([*packed_axes([size, size, heads], states.strides[0]), states.axes[1]])
    initial = states.load([*([ROW, COLUMN] if is_transposed else [COLUMN, ROW]), HEAD, SEQUENCE])
    token = SEQUENCE * arg(tokens) + STEP

    def reader(source: Strided) -> Callable[[Expr], Expr]:
        return lambda at: source.load([at, HEAD, token if source.sizes[2] > 1 else 0])

    layer = Layer(node, size, (size, heads, tokens, batch), is_transposed=is_transposed)
    return layer, initial, [reader(source) for source in sources]


@lowers("RWKV_WKV6", (*FLOATS, "i32"))
def rwkv_wkv6(node: Tensor) -> list[Map]:
    layer, initial, (k, v, r, tf, td) = _shared_axis(node, is_transposed=True)
    old = state()
    new = k(COLUMN) * v(ROW)
    return layer.tasks(initial, fma(old, td(COLUMN), new), fma(new, tf(COLUMN), old) * r(COLUMN))


@lowers("GATED_LINEAR_ATTN", (*FLOATS, "i32"))
def gated_linear_attn(node: Tensor) -> list[Map]:
    layer, initial, (k, v, q, g) = _shared_axis(node, is_transposed=True)
    updated = fma(state(), g(COLUMN), k(COLUMN) * v(ROW))
    return layer.tasks(initial, updated, updated * (q(COLUMN) * real(node.params.scale)))


@lowers("RWKV_WKV7", (*FLOATS, "i32"))
def rwkv_wkv7(node: Tensor) -> list[Map]:
    layer, initial, (r, w, k, v, a, b) = _shared_axis(node, is_transposed=False)
    recalled = over_row("sum", state() * a(COLUMN))
    updated = fma(recalled, b(COLUMN), fma(state(), w(COLUMN), k(COLUMN) * v(ROW)))
    return layer.tasks(initial, updated, updated * r(COLUMN))


@lowers("GATED_DELTA_NET", (*FLOATS, "i32"))
def gated_delta_net(node: Tensor) -> list[Map]:
    _, q, k, v, g, beta, states = views(node)
    size, _, tokens, batch = v.sizes
    token = [HEAD, STEP, SEQUENCE]
    query, key = (
        each.load([COLUMN, HEAD % arg(each.sizes[1]), STEP, SEQUENCE // arg(batch // each.sizes[3])])
        for each in (q, k)
    )
    if g.sizes[0] > 1 and tokens:  # all the rows of a head would work out the same decays
        decays = Strided.scratch("f32", g.sizes)
        tasks = [elementwise(decays, [g], exp)]
        decay = decays.load([COLUMN, *token])
        recalled = over_row("sum", state() * (decay * key))
    else:
        tasks = []
        decay = exp(g.load([0, *token]))
        recalled = over_row("sum", state() * key) * decay
    updated = fma(state(), decay, key * ((v.load([ROW, *token]) - recalled) * beta.load([0, *token])))
    layer = Layer(node, size, v.sizes)
    initial = states.load(INDEX[:4])
    return tasks + layer.tasks(initial, updated, updated * (query * real(size**-0.5)))
