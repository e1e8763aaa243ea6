"""Running sums, in levels: an element adds the start of its block to the running sum of the blocks before."""

from ..arrays import aligned
from ..graph import Tensor
from .expr import COLUMN, INDEX, ROW, Expr, arg, fold, minimum, over_row, running_sum, stride, where
from .tasks import Map, Strided, lowers, views

_BLOCK = 16
_PIECES = 1024, 2048, 4096
_SHORT = 2**18  # elements, up to which only the smallest pieces keep a whole GPU at work


def _running_sum(dst: Strided, src: Strided, offset: int) -> list[Map]:
    """Scratch memory is free from `offset` on."""
    (length, *outer), rest = src.sizes, INDEX[2:5]
    blocks, first = -(-length // _BLOCK), ROW * _BLOCK
    sizes, position = (_BLOCK, blocks, *outer), first + COLUMN
    exists = position < stride(length) if length % _BLOCK else None

    def add(total: Expr, k: Expr) -> Expr:
        at = minimum(first + k, arg(length - 1)) if length % _BLOCK else first + k
        return where(k <= COLUMN, total + src.load([at, *rest]), total)

    total, tasks = fold(_BLOCK, 0.0, add), []
    if blocks > 1:
        sums = Strided.scratch("f32", sizes[1:], offset)
        nbytes = aligned(4 * sums.operand.size)
        before = Strided.scratch("f32", sizes[1:], offset + nbytes)
        tasks = [Map(sizes, sums.store(INDEX[1:5], over_row("sum", src.load([position, *rest], exists))))]
        tasks += _running_sum(before, sums, offset + 2 * nbytes)
        total += before.load([ROW - 1, *rest], ROW > 0)
    return [*tasks, Map(sizes, dst.store([position, *rest], total, exists))]


@lowers("CUMSUM")
def cumsum(node: Tensor) -> list[Map]:
    dst, src = views(node)
    return _running_sum(dst, src, 0)


def cumsum_in_pieces(node: Tensor) -> list[Map]:
    """For a backend that has `running_sum`. Each piece of a long row adds up the sums of those before it."""
    dst, src = views(node)
    (length, *outer), rest = src.sizes, INDEX[2:5]
    if length <= _PIECES[-1]:
        return [Map(dst.sizes, dst.store(INDEX, running_sum(src.load(INDEX))))]
    piece = next((n for n in _PIECES[node.layout.count > _SHORT :] if length <= n * n), None)
    if piece is None:
        return cumsum(node)
    sizes, at = (piece, -(-length // piece), *outer), [ROW * piece + COLUMN, *rest]
    room = -(-sizes[1] // 8) * 8  # whole vectors, which load faster than just the sums that are wanted
    exists, sums = at[0] < stride(length), Strided.scratch("f32", [room, *outer])
    before = over_row("sum", where(COLUMN < ROW, sums.load([COLUMN, *rest], stride(room) > COLUMN), 0))
    # The first pass takes the rows backwards, so that the second starts on those still in the cache.
    backwards = [arg(outer[0] - 1) - rest[0], *rest[1:]]
    total = over_row("sum", src.load([at[0], *backwards], exists))
    return [
        Map(sizes, sums.store([ROW, *backwards], total)),
        Map(sizes, dst.store(at, before + running_sum(src.load(at, exists)), exists)),
    ]
