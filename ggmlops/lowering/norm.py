"""The ops that scale each row by a reduction of it."""

import math
from collections.abc import Callable, Sequence

from ..codegen.elementwise import by_rows, simplify
from ..codegen.expr import (
    COLUMN,
    INDEX,
    ROW,
    Expr,
    Value,
    arg,
    fma,
    lift,
    maximum,
    minimum,
    over_row,
    real,
    stride,
    to_float,
    where,
)
from ..codegen.functions import fabs, sqrt
from ..codegen.map import Map
from ..codegen.squares import moments, offsets, squares, squares_of
from ..codegen.strided import Strided, views
from ..core.arrays import aligned
from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .table import lowers

_PIECE = 4096  # elements that a device keeps at hand for a second pass
_Origin = Callable[[Strided, Sequence[Value]], Expr]  # what a row's values count from


@lowers("NORM RMS_NORM", FLOATS)
def norm(node: Tensor) -> list[Map]:
    return [_norm_rows(views(node), node.params.eps, _first if node.op.name == "NORM" else None)]


def _first(src: Strided, row: Sequence[Value]) -> Expr:
    return src.load([0, *row])


def _typical(src: Strided, row: Sequence[Value]) -> Expr:
    """A value that two of three samples lie close to, or 0. An outlier would round a group's mean away."""
    length = src.sizes[0]
    a, b, c = (src.load([at, *row]) for at in (0, arg(length // 2), arg(length - 1)))

    def is_near(x: Expr, other: Expr) -> Expr:
        return fabs(x - other) < fabs(x) * (1 / 64)

    return where(is_near(a, b) | is_near(a, c), a, where(is_near(b, c), b, 0))


def _norm_rows(tensors: Sequence[Strided], eps: float, origin: _Origin | None) -> Map:
    """With an `origin`, the rows are centred."""
    dst, src = by_rows(tensors)
    x = src.load(INDEX)
    count = real(dst.sizes[0])
    if origin:
        start = origin(src, INDEX[1:])
        mean, found = moments(x, start, count, real(eps))
        x = offsets(x, start, found.factor) - mean
    else:
        found = squares_of(x, real(eps))
        x = x * found.factor
    return Map(dst.sizes, dst.store(INDEX, x * (1 / sqrt(found.mean(count, real(eps))))))


@lowers("L2_NORM", FLOATS)
def l2_norm(node: Tensor) -> list[Map]:
    dst, src = by_rows(views(node))
    x = src.load(INDEX)
    eps = real(node.params.eps)
    total, factor = squares_of(x, eps * eps)
    return [Map(dst.sizes, dst.store(INDEX, x * factor * (1 / maximum(eps * factor, sqrt(total)))))]


@lowers("GROUP_NORM", FLOATS)
def group_norm(node: Tensor, few_pieces: int = 0) -> list[Map]:
    """Up to `few_pieces` need no launch to merge them, on a device where a tile's rows share that work."""
    channels = ceil_div(node.ne[2], node.params.n_groups)
    tasks = []
    whole, rest = divmod(node.ne[2], channels)
    for start, size, groups in [(0, channels, whole)] + [(whole * channels, rest, 1)] * bool(rest):
        src, dst = (each.part(2, start, size) for each in reversed(views(node)))
        within = simplify([each.with_axes(each.axes[:3]) for each in (src, dst)])
        src, dst = (
            each.with_axes([*group.axes, (groups, size * each.strides[2]), each.axes[3]])
            for each, group in zip((src, dst), within, strict=True)
        )
        if len(src.sizes) == 3 and src.sizes[0] <= _PIECE:
            tasks.append(_norm_rows([dst, src], node.params.eps, _typical))
        else:
            tasks += _norm_in_pieces(dst, src, node.params.eps, few_pieces)
    return tasks


def _in_pieces(tensor: Strided, width: int) -> Strided:
    (length, step), *others = tensor.axes
    return tensor.with_axes([(width, step), (ceil_div(length, width), width * step), *others])


def _norm_in_pieces(dst: Strided, src: Strided, eps: float, few_pieces: int) -> list[Map]:
    """The last two axes number the groups. Each piece's own mean and spread are found, and then merged."""
    length, groups = src.sizes[0], src.sizes[-2:]
    pieces = _in_pieces(src, width := min(length, _PIECE))
    by_piece = Strided.scratch("f32", [*pieces.sizes[1:], 4])
    index = INDEX[: len(pieces.sizes)]
    count = minimum(stride(length) - ROW * stride(width), stride(width))
    exists = count > COLUMN
    start = _typical(src, [*[0] * (len(src.sizes) - 3), *index[-2:]])
    mean, (total, factor) = moments(pieces.load(index, exists), start, to_float(count), real(eps), exists)
    # The origin is kept too, since the last pass may overwrite it.
    found = to_float(count), mean * 0.5 / factor, sqrt(total / to_float(count)) / factor, start * 0.5
    measure = Map(pieces.sizes, *(by_piece.store([*index[1:], k], each) for k, each in enumerate(found)))
    by_group = Strided.scratch("f32", [math.prod(pieces.sizes[1:-2]), *groups, 4])

    def merge(group: Sequence[Expr], when: Expr | None = None) -> tuple[Expr, Expr, Expr]:
        """Half of the origin and of the mean, so that their distances fit f32, and twice the scale."""
        counts, means, spreads = (by_group.load([COLUMN, *group, k], when) for k in range(3))
        shares = counts / real(math.prod(src.sizes[:-2]))
        mean = over_row("sum", shares * means)

        def term(factor: Value) -> Expr:
            distance, spread = (means - mean) * factor * 2, spreads * factor
            return where(shares > 0, shares * fma(distance, distance, spread * spread), 0)

        variance = squares(term, real(eps))
        return (
            by_group.load([0, *group, 3]),
            mean,
            2 * variance.factor / sqrt(variance.mean(lift(1.0), real(eps))),
        )

    def normalised(x: Expr, start: Expr, mean: Expr, scale: Expr) -> Expr:
        return (fma(x, 0.5, -start) - mean) * scale

    if by_group.sizes[0] <= few_pieces and length % few_pieces == 0:
        dst, rows = _in_pieces(dst, few_pieces), _in_pieces(src, few_pieces)
        value = normalised(rows.load(INDEX), *merge(index[-2:], arg(by_group.sizes[0]) > COLUMN))
        return [measure, Map(dst.sizes, dst.store(INDEX, value))]
    merged = Strided.scratch("f32", [*groups, 3], aligned(4 * by_piece.operand.size))
    stores = (merged.store([*INDEX[1:3], k], each) for k, each in enumerate(merge(INDEX[1:3])))
    start, mean, scale = (merged.load([*INDEX[: len(src.sizes)][-2:], k]) for k in range(3))
    scaled = dst.store(INDEX, normalised(src.load(INDEX), start, mean, scale))
    return [measure, Map(by_group.sizes[:3], *stores), Map(dst.sizes, scaled)]


@lowers("RMS_NORM_BACK", FLOATS)
def rms_norm_back(node: Tensor) -> list[Map]:
    dst, *sources = by_rows(views(node))
    dy, x = (each.load(INDEX) for each in sources)
    count = real(node.ne[0])
    found = squares_of(x, eps := real(node.params.eps))
    x = x * found.factor
    square = found.mean(count, eps)
    along_x = over_row("sum", x * dy) / count / square
    return [Map(dst.sizes, dst.store(INDEX, fma(x, -along_x, dy) * (1 / sqrt(square)) * found.factor))]
