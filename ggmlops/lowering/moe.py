"""MUL_MAT_ID: products whose matrix is chosen by data.

A pair is a token with one of its experts. Few pairs each read their matrix. Many are first sorted by expert,
by counting, so that each matrix meets all its rows in one product.
"""

from dataclasses import replace

from ..codegen.elementwise import copy, zeros
from ..codegen.expr import COLUMN, INDEX, ROW, Expr, Value, arg, minimum, over_row, where
from ..codegen.indices import checked
from ..codegen.map import Map
from ..codegen.matmul import PRODUCT, MatMul, Routes
from ..codegen.quantised import panels, row_dot
from ..codegen.scratch import Steps
from ..codegen.strided import Strided, views
from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED
from ..runtime.task import Task
from .matmul import IN_F32, Decoding, rounding
from .table import lowers

_CHUNK = 256  # pairs that are counted together


@lowers(
    "MUL_MAT_ID",
    (*FLOATS, *QUANTISED, "i32"),
    prec_acc=("default", "f32", "bf16", "f16"),
    prec_src=("default", "f32", "bf16", "f16", "q8", "q4"),
)
def mul_mat_id(
    node: Tensor,
    how: Decoding = IN_F32,
    takes_blocks: bool = False,
    for_many: bool = False,
    has_epilogue: bool = False,
) -> list[Task]:
    """With `takes_blocks`, the backend's MatMul takes this quantised `a` for one column, or `for_many`.

    If it `has_epilogue`, a few pairs are one launch, which fusion can extend.
    """
    dst, a, b, ids = views(node)
    least = node.params.prec_src
    if a.sizes[0] == 0:
        return [zeros(dst)]
    used, tokens = ids.sizes[:2]
    is_quantised = a.operand.type in QUANTISED
    if used * tokens <= how.few_columns * a.sizes[2] and b.sizes[1] in (1, used):
        b = b.with_axes([b.axes[0], (1, 0), (used, b.strides[1] if b.sizes[1] > 1 else 0), b.axes[2]])
        dst = dst.with_axes([dst.axes[0], (1, 0), *dst.axes[1:3]])
        if is_quantised and not takes_blocks:
            return _by_dots(dst, a, b, ids, how)
        return _by_ids(dst, a, b, ids) if has_epilogue else _by_pairs(dst, a, b, ids)
    how = how.at_least(least, b.operand.type) if is_quantised else how
    return _by_experts(dst, a, b, ids, how, how.type if is_quantised else rounding(a, b, least), for_many)


def _routed(dst: Strided, a: Strided, b: Strided, table: Strided, first: int = 0) -> MatMul:
    one = a.with_axes([*a.axes[:2], (1, 0), (1, 0)])
    return MatMul(dst, one, b, routes=Routes(table, first, *a.axes[2]))


def _by_dots(dst: Strided, a: Strided, b: Strided, ids: Strided, how: Decoding) -> list[Task]:
    pair = INDEX[2:4]
    exists, report = checked(expert := ids.load(pair), a.sizes[2], may_skip=True)
    row = [ROW, where(exists, expert, 0)]
    width, total = row_dot(a, row, lambda k: b.load([k, 0, *pair]), wide=how.wide)
    return [
        Map(
            (width, dst.sizes[0], *dst.sizes[2:]),
            dst.store([ROW, 0, *pair], where(exists, total, 0.0)),
            *report,
        )
    ]


def _by_ids(dst: Strided, a: Strided, b: Strided, ids: Strided) -> list[Task]:
    exists, report = checked(ids.load(INDEX[2:4]), a.sizes[2], may_skip=True)
    epilogue = Map(dst.sizes, dst.store(INDEX, where(exists, PRODUCT, 0.0)), *report)
    return [replace(_routed(dst, a, b, ids.with_axes([(1, 1), *ids.axes[:2]])), epilogue=epilogue)]


def _by_pairs(dst: Strided, a: Strided, b: Strided, ids: Strided) -> list[Task]:
    pair = INDEX[1:3]
    table = Strided.scratch("i32", [3, *ids.sizes[:2]])
    _, report = checked(expert := ids.load(pair), a.sizes[2], may_skip=True)
    route: list[Value] = [expert, 0, 1]
    stores = [table.store([field, *pair], value, COLUMN.equals(0)) for field, value in enumerate(route)]
    skipped = dst.store([COLUMN, 0, *pair], 0.0, expert < 0)  # which the product leaves alone
    return [Map((dst.sizes[0], *ids.sizes[:2]), *stores, skipped, *report), _routed(dst, a, b, table)]


def _by_experts(
    dst: Strided, a: Strided, b: Strided, ids: Strided, how: Decoding, precision: str, takes_blocks: bool
) -> list[Task]:
    k, m, experts, _ = a.sizes
    used, tokens = ids.sizes[:2]
    tasks = Steps()
    pairs = used * tokens
    height = 16 if pairs <= 8 * experts else min(max(1 << (2 * pairs // experts - 1).bit_length(), 64), 512)
    places, table = _sort(tasks, ids, experts, height)
    rows = tasks.scratch("f32", [k, pairs])
    sums = tasks.scratch("f32", [m, pairs])

    place = places.load([ROW + INDEX[2] * arg(used)])
    row = b.load([COLUMN, ROW % arg(b.sizes[1]), INDEX[2]])
    tasks.append(Map((k, used, tokens), rows.store([COLUMN, place], row, place >= 0)))

    def multiply(out: Strided, matrices: Strided, first: int) -> None:
        bands = [
            each.with_axes([each.axes[0], (height, each.strides[1]), (table.sizes[1], 0), (1, 0)])
            for each in (out, rows)
        ]
        tasks.append(replace(_routed(bands[0], matrices, bands[1], table, first), precision=precision))

    if a.operand.type not in QUANTISED or takes_blocks:
        multiply(sums, a, 0)
    else:
        for first, some in panels(a, 2, how.panel):
            for start, part in panels(some, 1, how.panel + 64 * k * some.sizes[2]):
                values = Strided.scratch(precision, part.sizes, tasks.taken)
                tasks.append(copy(values, part))
                multiply(sums.part(0, start, part.sizes[1]), values, first)
    return [*tasks, Map(dst.sizes[:3], dst.store(INDEX[:3], sums.load([COLUMN, place], place >= 0)))]


def _count(condition: Expr) -> Expr:
    return over_row("sum", where(condition, 1, 0))


def _sort(tasks: Steps, ids: Strided, experts: int, height: int) -> tuple[Strided, Strided]:
    """Each pair's place in the order of experts, or -1, and the routes to bands of up to `height` places."""
    pairs = ids.sizes[0] * ids.sizes[1]
    chunks = ceil_div(pairs, _CHUNK)
    bands = pairs // height + min(experts, pairs)
    chosen, places = (tasks.scratch("i32", [pairs]) for _ in range(2))
    counts, starts, first_bands = (tasks.scratch("i32", [experts]) for _ in range(3))
    by_chunk, table = tasks.scratch("i32", [chunks, experts]), tasks.scratch("i32", [3, bands, 1, 1])

    def step(sizes: tuple[int, ...], *stores: Expr) -> None:
        tasks.append(Map(sizes, *stores))

    exists, report = checked(given := ids.load(INDEX[:2]), experts, may_skip=True)
    step(ids.sizes[:2], chosen.store([COLUMN + ROW * arg(ids.sizes[0])], where(exists, given, -1)), *report)

    def names(pair: Expr, expert: Expr, when: Expr) -> Expr:
        return when & chosen.load([pair], when).equals(expert)

    pair = COLUMN + ROW * _CHUNK
    step(
        (_CHUNK, chunks, experts),
        by_chunk.store(INDEX[1:3], _count(names(pair, INDEX[2], pair < arg(pairs)))),
    )
    step((chunks, experts), counts.store([ROW], over_row("sum", by_chunk.load(INDEX[:2]))))

    earlier = counts.load([COLUMN], COLUMN < ROW)
    step(
        (experts, experts),
        starts.store([ROW], over_row("sum", earlier)),
        first_bands.store(
            [ROW], over_row("sum", (earlier + arg(height - 1)) >> arg(height.bit_length() - 1))
        ),
    )

    own = chosen.load([ROW])
    chunk = ROW // _CHUNK
    in_earlier_chunks = over_row("sum", by_chunk.load([COLUMN, own], (own >= 0) & (chunk > COLUMN)))
    pair = COLUMN + chunk * _CHUNK
    place = starts.load([own], own >= 0) + in_earlier_chunks + _count(names(pair, own, pair < ROW))
    step((max(_CHUNK, chunks), pairs), places.store([ROW], where(own >= 0, place, -1)))

    # At most one expert has this band. One that none has gets no rows.
    start, count = starts.load([COLUMN]), counts.load([COLUMN])
    skipped = (ROW - first_bands.load([COLUMN])) * arg(height)
    route = (COLUMN, start + skipped, start + minimum(skipped + arg(height), count))
    has_it = (skipped >= 0) & (skipped < count)
    step(
        (experts, bands),
        *(
            table.store([field, ROW], over_row("sum", where(has_it, each, 0)))
            for field, each in enumerate(route)
        ),
    )
    return places, table
