"""mmq in bytes, four terms to an instruction, with the columns rounded to eight bits in spans.

Where the rounding would show, because the weights ignore an outlier or the terms cancel, a group adds a pass
for the next eight bits. If that is not enough either, it takes its tile again in f32.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain

from ...core.integers import ceil_div
from ...runtime.task import Task, scratch_end
from ..blocks import is_counted
from ..expr import Expr, arg, minimum, where
from ..matmul import MatMul
from ..strided import Strided
from .byte_tiles import SPANS, ByteTiles, staged_quads
from .noise import Noise, floats_of_noise
from .pack import PASSES, QUADS_OF_A_SPAN, Pack, errors_in
from .printer import ITEM, GroupPrinter
from .products import IN_BYTES, GroupProduct, Matrix, is_thin
from .spans import Half, any_element, in_bytes
from .tiles import Sums, Tiles
from .words import from_words

_FEW_WEIGHTS = 2**16  # which would not repay the launch that packs


def with_integer_dots(tasks: Sequence[Task]) -> list[Task]:
    """For the products that gain by them. One with many columns follows a launch that packs those."""
    made: list[Task] = []
    for task in tasks:
        if not (isinstance(task, MatMul) and _gains(task)):
            made.append(task)
            continue
        packed = None
        if not is_thin(task):
            made.append(pack := Pack.of(task.all_columns, scratch_end(tasks)))
            packed = pack.packed
        made.append(
            GroupProduct(task.dst, task.a, task.b, IN_BYTES, task.epilogue, task.routes, packed=packed)
        )
    return made


def _gains(task: MatMul) -> bool:
    if task.a.block == 1 or task.b.block > 1:
        return False
    if is_thin(task):  # levels from a table come as floats, and only many columns repay turning them to bytes
        return is_counted(any_element(task.a).level)
    return task.a.sizes[0] * task.a.sizes[1] >= _FEW_WEIGHTS


def bytes_of_a_tile(kernel: GroupPrinter, width: int, height: int) -> int:
    """Of shared memory."""
    return 16 * sum(staged_quads(kernel, width, height)) + 4 * floats_of_noise(kernel)


def try_in_bytes(
    kernel: GroupPrinter, tiles: Tiles, matrix: Matrix, packed: Strided, corner: tuple[Expr, Expr], sums: Sums
) -> Expr:
    """Whether the tile must be taken again, for which its sums are then left at 0."""
    byte_tiles = ByteTiles(kernel, tiles, matrix.a)
    waits = kernel.cell(where(corner[1] < matrix.stop, 1, 0))
    steps = ceil_div(packed.sizes[3], SPANS)
    with kernel.repeat(PASSES) as number, kernel.when_all(kernel.get(waits) > 0):
        noise = Noise(kernel, tiles)
        operands = kernel.ahead(partial(_operands, tiles, matrix, packed, corner, number))
        with kernel.repeat(steps) as step:
            following = kernel.now(minimum(step + 1, arg(steps - 1)))
            half, words = operands.take(step)
            error_squares, error_sum = errors_in(words[-1])
            noise.stage(step, half, error_squares, error_sum)
            first = byte_tiles.stage(step, half, words)
            operands.start(following)  # now that their registers are free
            byte_tiles.multiply(first, 0, sums)
            noise.gather(step, error_squares)
            byte_tiles.multiply(first, 1, sums)
        kernel.set(waits, where(noise.drowns(sums, steps), 1, 0))
    is_left = kernel.now(kernel.get(waits) > 0)
    for cell in chain(*sums):
        kernel.set(cell, where(is_left, 0, kernel.get(cell)))
    return is_left


def _operands(
    tiles: Tiles, matrix: Matrix, packed: Strided, corner: tuple[Expr, Expr], number: Expr, step: Expr
) -> tuple[Half, list[Expr]]:
    """An item has half a span of a row, and a span of a column. Beyond the end, that one's numbers are 0."""
    last, overruns = arg(packed.sizes[3] - 1), packed.sizes[3] % SPANS

    def within(span: Expr) -> Expr:
        return minimum(span, last) if overruns else span

    span = within(step * SPANS + (ITEM >> 1 & SPANS - 1))
    (half,) = in_bytes(matrix.a, span, [ITEM & 1], matrix.row(corner[0] + ITEM // (2 * SPANS)))
    span = step * SPANS + ITEM // tiles.height % SPANS
    column, *batch = matrix.column(corner[1] + ITEM % tiles.height)
    outer = [
        within(span),
        number,
        *(at if n > 1 else 0 for at, n in zip(batch, packed.sizes[5:], strict=True)),
    ]
    words = from_words(
        [packed.load([k % 4, column, k // 4, *outer]) for k in range(4 * QUADS_OF_A_SPAN)], True
    )
    return half, [*words[:8], *(where(span <= last, each, 0) if overruns else each for each in words[8:])]
