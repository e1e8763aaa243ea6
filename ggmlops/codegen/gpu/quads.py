"""Large Maps whose rows allow it, a quad of words at a time. A quad's elements share the work on indices."""

from collections.abc import Sequence
from typing import NamedTuple

from ...core.integers import ceil_div
from ...core.types import TYPES
from ...runtime.task import Operand
from ..access import load_at
from ..expr import COLUMN, INDEX, Expr, arg, lift, minimum, restated, to_bits, where
from ..map import Map
from .printer import ITEM, GroupPrinter
from .words import as_words, from_words, runs_in_quads, takes_strides

_NARROW, _WIDE = 32, 128  # columns: the fewest that go in quads, and those for each further quad of an item
_TALL = 96  # rows of a transpose. Fewer would leave much of a group idle.
_ACROSS = 8  # neighbouring items of a transpose, whose stores fill a line of the cache


class Quad(NamedTuple):
    number: Expr
    exists: Expr
    words: Sequence[Expr]


def goes_in_quads(task: Map) -> bool:
    """Whether its result is rows of whole quads, of a 32-bit type."""
    store, *others = task.stores
    width, height, *_ = task.sizes
    if others or task.has_loops or task.only_if is not None or len(store.args) > 2:
        return False
    if any(takes_strides(load, COLUMN) for load in task.loads if load not in task.transposed):
        return False  # neighbouring items would load four strides apart
    if task.transposed and (height % 4 or height < _TALL):
        return False
    return width % 4 == 0 and width >= _NARROW and runs_in_quads(store, COLUMN)


def in_quads(task: Map, kernel: GroupPrinter) -> None:
    width, height, *outer = task.sizes
    quads = width // 4
    if task.transposed:  # an item has four rows, so that its loads are quads too
        down = kernel.items // _ACROSS
        y, x, *plane = kernel.place(ceil_div(height, 4 * down), ceil_div(quads, _ACROSS), *outer)
        quad, is_across = within(x * _ACROSS + ITEM % _ACROSS, quads)
        rows, is_down = within(y * down + ITEM // _ACROSS, height // 4)
        _map(task, [(quad, is_across & is_down, [rows * 4 + k, *plane]) for k in range(4)], kernel)
    else:
        most = 3 if len(outer) > 1 else 2  # each axis costs an item a division
        each = min(max(width // _WIDE, 1), most)
        items = ceil_div(quads, each)  # of a row
        with kernel.item_for_each([items, height, *outer]) as (item, *row):
            _map(task, [(*within(item + arg(k * items), quads), row) for k in range(each)], kernel)


def _map(task: Map, places: Sequence[tuple[Expr, Expr, Sequence[Expr]]], kernel: GroupPrinter) -> None:
    """A place is a quad's number in its row, whether it exists, and the row."""

    def unconditional(load: Expr) -> Expr:
        """Only such loads can be quads. A row that is not there reads the first."""
        if load.op != "load" or len(load.args) < 2 or COLUMN in load.args[1].free:
            return load
        if not runs_in_quads(load, COLUMN) or load.detail.operand.size < task.sizes[0]:
            return load
        start, exists = restated(load.args, {COLUMN: lift(0)})
        return where(exists, load_at(load.detail.operand, where(exists, start >> 2, 0) * 4 + COLUMN), 0)

    def at(part: Expr, column: Expr, row: Sequence[Expr]) -> Expr:
        return restated([part], dict(zip(INDEX, [column, *row], strict=False)))[0]

    (store,) = task.stores
    address, value = restated(store.args, {}, unconditional)
    values = [at(value, quad * 4 + k, row) for quad, _, row in places for k in range(4)]
    words = in_words(from_words(values, is_aligned=False), store.detail.operand.type)
    quads = [
        Quad(at(address, quad * 4, row) >> 2, exists, words[4 * k : 4 * k + 4])
        for k, (quad, exists, row) in enumerate(places)
    ]
    store_quads(store.detail.operand, quads, kernel)


def within(number: Expr, count: int) -> tuple[Expr, Expr]:
    """One beyond the last loads as the last does, and stores nothing."""
    return minimum(number, arg(count - 1)), number < arg(count)


def store_quads(dst: Operand, quads: Sequence[Quad], kernel: GroupPrinter) -> None:
    """Every load comes before any store, since a node may work in place."""
    made = [quad._replace(words=[*map(kernel.exactly, quad.words)]) for quad in quads]
    for number, exists, words in made:
        with kernel.when(exists):
            kernel.store_quad(as_words(dst), number, words)


def in_words(values: Sequence[Expr], type: str) -> list[Expr]:
    """Of 32 bits, or floats of 16."""
    if TYPES[type].size == 4:
        return [to_bits(each) if each.kind == "float" else each for each in values]
    halves = [Expr(f"to_{type}", "int", each) for each in values]
    return [low & 0xFFFF | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]
