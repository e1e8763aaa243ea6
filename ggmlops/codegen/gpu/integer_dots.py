"""mmq in bytes, four terms to an instruction, with the columns rounded to eight bits in spans.

Where the rounding would show, because the weights ignore an outlier or the terms cancel, a group adds a pass
for the next eight bits. If that is not enough either, it takes its tile again in f32.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain

from ...core.integers import ceil_div
from ...runtime.task import Task, scratch_end
from ..blocks import SPAN, is_counted
from ..expr import Expr, arg, fma, from_bits, minimum, to_bits, to_float, where
from ..matmul import MatMul
from ..strided import Strided
from .noise import Noise
from .pack import PASSES, QUADS_OF_A_SPAN, Pack, errors_in
from .printer import ITEM, GroupPrinter, Shared, in_pairs
from .products import IN_BYTES, GroupProduct, Matrix, is_thin
from .spans import Half, any_element, dot_of_bytes, in_bytes, under_one_scale
from .tiles import Sums, Tiles
from .words import from_words

_FEW_WEIGHTS = 2**16  # which would not repay the launch that packs
_SPANS = 2  # of a step
_OF_A_ROW = 4  # quads of shared memory for a span: each half's bytes, and then its scale and offset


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


def try_in_bytes(
    kernel: GroupPrinter, tiles: Tiles, matrix: Matrix, packed: Strided, corner: tuple[Expr, Expr], sums: Sums
) -> Expr:
    """Whether the tile must be taken again, for which its sums are then left at 0."""
    assert kernel.items == 2 * _SPANS * tiles.width >= _SPANS * tiles.height
    waits = kernel.cell(where(corner[1] < matrix.stop, 1, 0))
    steps = ceil_div(packed.sizes[3], _SPANS)
    with kernel.repeat(PASSES) as number, kernel.when_all(kernel.get(waits) > 0):
        noise = Noise(kernel, tiles, _SPANS)
        take = kernel.ahead(partial(_operands, tiles, matrix, packed, corner, number))
        with kernel.repeat(steps) as step:
            half, words = take(step, kernel.now(minimum(step + 1, arg(steps - 1))))
            error_squares, error_sum = errors_in(words[-1])
            noise.stage(half, error_squares, error_sum)
            _stage(kernel, tiles, half, words)
            noise.gather()
            for span in range(_SPANS):
                _multiply(kernel, tiles, matrix.a, span, sums)
            kernel.barrier()
            noise.add(error_squares)
        kernel.set(waits, where(noise.drowns(sums, steps * _SPANS * SPAN), 1, 0))
    is_left = kernel.now(kernel.get(waits) > 0)
    for cell in chain(*sums):
        kernel.set(cell, where(is_left, 0, kernel.get(cell)))
    return is_left


def _operands(
    tiles: Tiles, matrix: Matrix, packed: Strided, corner: tuple[Expr, Expr], number: Expr, step: Expr
) -> tuple[Half, list[Expr]]:
    """An item has half a span of a row, and a span of a column. Beyond the end, that one's numbers are 0."""
    last = arg(packed.sizes[3] - 1)
    span = minimum(step * _SPANS + (ITEM >> 1 & _SPANS - 1), last)
    (half,) = in_bytes(matrix.a, span, [ITEM & 1], matrix.row(corner[0] + ITEM // (2 * _SPANS)))
    span = step * _SPANS + ITEM // tiles.height % _SPANS
    column, *batch = matrix.column(corner[1] + ITEM % tiles.height)
    outer = [
        minimum(span, last),
        number,
        *(at if n > 1 else 0 for at, n in zip(batch, packed.sizes[5:], strict=True)),
    ]
    words = from_words(
        [packed.load([k % 4, column, k // 4, *outer]) for k in range(4 * QUADS_OF_A_SPAN)], True
    )
    return half, [*words[:8], *(where(span <= last, each, 0) for each in words[8:])]


def _stage(kernel: GroupPrinter, tiles: Tiles, half: Half, words: Sequence[Expr]) -> None:
    """By quad, and then by line."""
    levels, scale, offset = half
    for k, values in enumerate([[*map(from_bits, levels)], [scale, scale if offset is None else offset] * 2]):
        kernel.write(tiles.a, (ITEM % (2 * _SPANS) * 2 + k) * tiles.width + ITEM // (2 * _SPANS), values)
    *codes, unit, low, high, _ = map(from_bits, words)
    first = ITEM // tiles.height % _SPANS * QUADS_OF_A_SPAN
    with kernel.when(_SPANS * tiles.height > ITEM) if _SPANS * tiles.height < kernel.items else nullcontext():
        for k, values in enumerate([codes[:4], codes[4:], [unit, low + high, low, high]]):
            kernel.write(tiles.b, (first + k) * tiles.height + ITEM % tiles.height, values)
    kernel.barrier()


def _multiply(kernel: GroupPrinter, tiles: Tiles, a: Strided, span: int, sums: Sums) -> None:
    runs, has_offset = under_one_scale(a), any_element(a).offset is not None

    def quads(array: Shared, line: Expr, lines: int, count: int) -> list[list[Expr]]:
        return [kernel.read(array, line + (span * count + k) * lines) for k in range(count)]

    rows = [quads(tiles.a, x, tiles.width, _OF_A_ROW) for x in tiles.xs]
    for y, cells in zip(tiles.ys, sums, strict=True):
        *codes, (unit, whole, *by_half) = quads(tiles.b, y, tiles.height, QUADS_OF_A_SPAN)
        for row, cell in zip(rows, cells, strict=True):
            total, scaled = kernel.get(cell), []
            for run in runs:
                pairs = [[to_bits(x) for half in run for x in each[half]] for each in (row[::2], codes)]
                scale, offset, *_ = row[2 * run[0] + 1]
                scaled.append(to_float(dot_of_bytes(*pairs)) * scale)
                if has_offset:
                    total = fma(offset, whole if len(run) > 1 else by_half[run[0]], total)
            kernel.set(cell, fma(in_pairs(scaled), unit, total))
