"""mmq in bytes, four terms to an instruction, with the columns rounded to eight bits in spans.

A group then holds its sums against the noise that the rounding is expected to add. They are too small for it
where the weights ignore an outlier, or the terms cancel. It then adds a pass for the next eight bits, and if
that is not enough either, takes its tile again in f32.
"""

from collections.abc import Sequence
from dataclasses import fields
from functools import reduce
from itertools import chain

from ...core.integers import ceil_div, round_up
from ...runtime.task import Task, scratch_end
from ..blocks import LANES, SPAN, is_counted
from ..expr import (
    Expr,
    arg,
    fma,
    from_bits,
    lift,
    minimum,
    real,
    to_bits,
    to_float,
    where,
)
from ..functions import LARGEST
from ..matmul import MatMul
from ..strided import Strided
from .pack import PASSES, QUADS_OF_A_SPAN, Pack, errors_in
from .printer import ITEM, GroupPrinter, Shared, in_pairs
from .products import GroupProduct, Matrix, is_thin
from .spans import Half, any_element, dot_of_bytes, in_bytes, sum_of_bytes, under_one_scale
from .tiles import Sums, Tiles
from .words import from_words

_FEW_WEIGHTS = 2**16  # which would not repay the launch that packs
_ALLOWED = 2e-4  # expected NMSE; MUL_MAT's limit is 5e-4
_SPANS = 2  # of a step. Each line has four quads of shared memory for a span.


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
        given = {each.name: getattr(task, each.name) for each in fields(MatMul)}
        made.append(GroupProduct(**given, in_bytes=True, packed=packed))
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
    waits = kernel.cell(where(corner[1] < matrix.stop, 1, 0))
    with kernel.repeat(PASSES) as number, kernel.when_all(kernel.get(waits) > 0):
        measures = _add_pass(kernel, tiles, matrix, packed, corner, number, sums)
        length = round_up(matrix.a.sizes[0], _SPANS * SPAN)
        kernel.set(waits, where(kernel.any(_is_in_doubt(kernel, tiles, sums, measures, length)), 1, 0))
    is_left = kernel.now(kernel.get(waits) > 0)
    for cell in chain(*sums):
        kernel.set(cell, where(is_left, 0, kernel.get(cell)))
    return is_left


def _add_pass(
    kernel: GroupPrinter,
    tiles: Tiles,
    matrix: Matrix,
    packed: Strided,
    corner: tuple[Expr, Expr],
    number: Expr,
    sums: Sums,
) -> list[Expr]:
    """An item stages half a span of a row, and a span of a column.

    It returns the squares and the sum of those weights, and of that column's errors.
    """
    top, left = corner
    assert kernel.items == 2 * _SPANS * tiles.width >= _SPANS * tiles.height
    spans = arg(packed.sizes[3])
    steps = ceil_div(spans.detail, _SPANS)
    row, part = kernel.now(ITEM >> 2), kernel.now(ITEM & 3)
    column, own_span = kernel.now(ITEM % tiles.height), kernel.now(ITEM // tiles.height % _SPANS)
    batch = [at if size > 1 else lift(0) for at, size in zip(matrix.batch, packed.sizes[5:], strict=True)]
    of_a, of_b = ([*map(kernel.now, at)] for at in (matrix.row(top + row), matrix.column(left + column)[:1]))
    measures = [kernel.cell() for _ in range(4)]

    def staged(step: Expr) -> tuple[Half, list[Expr]]:
        (half,) = in_bytes(matrix.a, minimum(step * _SPANS + (part >> 1), spans - 1), [part & 1], of_a)
        span = minimum(step * _SPANS + own_span, spans - 1)
        places = [[k % 4, *of_b, k // 4, span, number, *batch] for k in range(4 * QUADS_OF_A_SPAN)]
        return half, from_words([*map(packed.load, places)], is_aligned=True)

    take = kernel.ahead(staged)
    with kernel.repeat(steps) as step:
        half, words = take(step, kernel.now(minimum(step + 1, arg(steps - 1))))
        exists = step * _SPANS + own_span < spans
        *words, last = (where(exists, word, 0) if k >= 8 else word for k, word in enumerate(words))
        *words, unit, low, high = map(from_bits, words)
        for cell, added in zip(measures, (*_squares_and_sum(half), *errors_in(last)), strict=True):
            kernel.set(cell, kernel.get(cell) + added)
        shared = [half.scale, half.scale if half.offset is None else half.offset]
        for k, values in enumerate([[*map(from_bits, half.levels)], shared * 2]):
            kernel.write(tiles.a, (part * 2 + k) * tiles.width + row, values)
        with kernel.when(_SPANS * tiles.height > ITEM):
            for k, values in enumerate([words[:4], words[4:], [unit, low + high, low, high]]):
                kernel.write(tiles.b, (own_span * 4 + k) * tiles.height + column, values)
        kernel.barrier()
        for span in range(_SPANS):
            _multiply(kernel, tiles, matrix.a, span, sums)
        kernel.barrier()
    return [*map(kernel.get, measures)]


def _squares_and_sum(half: Half) -> tuple[Expr, Expr]:
    levels, scale, offset = half
    squares = to_float(dot_of_bytes(levels, levels)) * scale * scale
    total = to_float(sum_of_bytes(levels)) * scale
    if offset is None:
        return squares, total
    return squares + (2 * total + LANES * offset) * offset, total + LANES * offset


def _multiply(kernel: GroupPrinter, tiles: Tiles, a: Strided, span: int, sums: Sums) -> None:
    has_offset = any_element(a).offset is not None

    def of_a(x: Expr, quad: int) -> list[Expr]:
        return kernel.read(tiles.a, x + (span * 4 + quad) * tiles.width)

    def of_b(y: Expr, quad: int) -> list[Expr]:
        return kernel.read(tiles.b, y + (span * 4 + quad) * tiles.height)

    for run in under_one_scale(a):
        rows = [
            ([to_bits(w) for k in run for w in of_a(x, 2 * k)], of_a(x, 2 * run[0] + 1)) for x in tiles.xs
        ]
        for y, cells in zip(tiles.ys, sums, strict=True):
            codes = [to_bits(w) for k in run for w in of_b(y, k)]
            unit, whole, *halves = of_b(y, 2)
            for (levels, (scale, offset, *_)), cell in zip(rows, cells, strict=True):
                total = fma(to_float(dot_of_bytes(levels, codes)) * scale, unit, kernel.get(cell))
                if has_offset:
                    total = fma(offset, whole if len(run) > 1 else halves[run[0]], total)
                kernel.set(cell, total)


def _is_in_doubt(
    kernel: GroupPrinter, tiles: Tiles, sums: Sums, measures: Sequence[Expr], length: int
) -> Expr:
    """Of this item's column. Errors that lean one way meet the mean of a row, and the others its spread."""
    side, column = kernel.side, ITEM % tiles.height
    quads = ceil_div(len(sums), 4)
    squares = [in_pairs([each * each for each in map(kernel.get, line)]) for line in sums] * 4
    for k in range(quads):
        kernel.write(tiles.b, (tiles.y * quads + k) * side + tiles.x, squares[4 * k : 4 * k + 4])
    kernel.write(tiles.a, ITEM, measures)
    kernel.barrier()

    def totals(array: Shared, first: Expr, count: int, step: int = 1) -> list[Expr]:
        """In a loop: with all its loads at once, the whole kernel would get more registers."""
        cells = [kernel.cell() for _ in range(4)]
        with kernel.repeat(count) as k:
            for cell, added in zip(cells, kernel.read(array, first + k * step), strict=True):
                kernel.set(cell, kernel.get(cell) + added)
        return [*map(kernel.get, cells)]

    *_, noise, drift = totals(tiles.a, column, _SPANS, tiles.height)
    four = totals(tiles.b, (column % side * quads + column // side // 4) * side, side)
    signal = reduce(lambda rest, k: where((column // side % 4).equals(k), four[k], rest), (1, 2, 3), four[0])
    each = tiles.width // side  # rows that an item gathers, from the four items of each
    rows = [totals(tiles.a, (ITEM % side * each + k) * 4, 4) for k in range(each)]
    gathered = [in_pairs([row[0] for row in rows]), in_pairs([row[1] * row[1] for row in rows])]
    kernel.write(tiles.a, ITEM + kernel.items, gathered * 2)
    kernel.barrier()
    energy, lean, *_ = totals(tiles.a, lift(kernel.items), side)
    expected = (energy * noise + lean * drift * drift * real(1 / length)) * real(1 / length)
    is_sure = (signal < LARGEST) & ((expected < _ALLOWED * signal) | noise.equals(0))
    return kernel.exactly(where(is_sure, 0, 1)) > 0
