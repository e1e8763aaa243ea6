"""Running sums, in levels: an element adds the start of its block to the running sum of the blocks before."""

from ..codegen.expr import COLUMN, INDEX, ROW, Expr, arg, fold, minimum, over_row, stride, where
from ..codegen.map import Map
from ..codegen.strided import Strided, views
from ..core.arrays import aligned
from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .table import lowers

_BLOCK = 16


def _running_sum(dst: Strided, src: Strided, offset: int) -> list[Map]:
    """Scratch memory is free from `offset` on."""
    length, *outer = src.sizes
    rest = INDEX[2:5]
    blocks = ceil_div(length, _BLOCK)
    first = ROW * _BLOCK
    sizes = (_BLOCK, blocks, *outer)
    position = first + COLUMN
    exists = position < stride(length) if length % _BLOCK else None

    def add(total: Expr, k: Expr) -> Expr:
        at = minimum(first + k, arg(length - 1)) if length % _BLOCK else first + k
        return where(k <= COLUMN, total + src.load([at, *rest]), total)

    total = fold(_BLOCK, 0.0, add)
    tasks = []
    if blocks > 1:
        sums = Strided.scratch("f32", sizes[1:], offset)
        nbytes = aligned(4 * sums.operand.size)
        before = Strided.scratch("f32", sizes[1:], offset + nbytes)
        tasks = [Map(sizes, sums.store(INDEX[1:5], over_row("sum", src.load([position, *rest], exists))))]
        tasks += _running_sum(before, sums, offset + 2 * nbytes)
        total += before.load([ROW - 1, *rest], ROW > 0)
    return [*tasks, Map(sizes, dst.store([position, *rest], total, exists))]


@lowers("CUMSUM", FLOATS)
def cumsum(node: Tensor) -> list[Map]:
    dst, src = views(node)
    return _running_sum(dst, src, 0)
