"""Large Maps whose rows allow it, a quad of words at a time. A quad's elements share the work on indices."""

from collections.abc import Sequence

from ...core.integers import ceil_div
from ...core.types import TYPES
from ..access import load_at
from ..expr import COLUMN, INDEX, Expr, arg, lift, minimum, restated, to_bits, where
from ..map import Map
from .printer import ITEM, GroupPrinter
from .words import as_words, from_words, runs_in_quads, takes_strides

_NARROW = 32  # columns: the fewest that go in quads
_WIDE = 32  # quads of a row, for each further one of an item
_TALL = 96  # rows of a transpose. Fewer would leave much of a group idle.
_ACROSS = 8  # neighbouring items of a transpose, whose stores fill a line of the cache


def _in_a_quad(access: Expr) -> int:
    """Elements."""
    return 16 // TYPES[access.detail.operand.type].size


def _rows_of_an_item(task: Map) -> int:
    """So many that its transposed loads are quads too."""
    return max(map(_in_a_quad, task.transposed), default=1)


def goes_in_quads(task: Map, starts_on_words: bool) -> bool:
    """Whether its result is rows of whole quads. Only 32-bit types are sure to start on a word."""
    store, *others = task.stores
    width, height, *_ = task.sizes
    if others or task.has_loops or task.only_if is not None or len(store.args) > 2:
        return False
    if any(takes_strides(load, COLUMN) for load in task.loads if load not in task.transposed):
        return False  # neighbouring items would load four strides apart
    columns, rows = _in_a_quad(store), _rows_of_an_item(task)
    if task.transposed and (height % rows or height < _TALL or rows > 8):
        return False
    is_whole = columns in ((4, 8) if starts_on_words else (4,)) and width % columns == 0
    return is_whole and width >= _NARROW and runs_in_quads(store, COLUMN)


def in_quads(task: Map, kernel: GroupPrinter, starts_on_words: bool) -> None:
    width, height, *outer = task.sizes
    quads = width // _in_a_quad(task.stores[0])
    if task.transposed:
        down, each = kernel.items // _ACROSS, _rows_of_an_item(task)
        y, x, *plane = kernel.place(ceil_div(height, each * down), ceil_div(quads, _ACROSS), *outer)
        quad, is_across = _within(x * _ACROSS + ITEM % _ACROSS, quads)
        rows, is_down = _within(y * down + ITEM // _ACROSS, height // each)
        places = [(quad, is_across & is_down, [rows * each + k, *plane]) for k in range(each)]
        _map(task, places, kernel, starts_on_words)
    else:
        most = 3 if len(outer) > 1 else 2  # each axis costs an item a division
        each = min(max(quads // _WIDE, 1), most)
        items = ceil_div(quads, each)  # of a row
        with kernel.item_for_each([items, height, *outer]) as (item, *row):
            places = [(*_within(item + arg(k * items), quads), row) for k in range(each)]
            _map(task, places, kernel, starts_on_words)


def _map(
    task: Map,
    places: Sequence[tuple[Expr, Expr, Sequence[Expr]]],
    kernel: GroupPrinter,
    starts_on_words: bool,
) -> None:
    """A place is a quad's number in its row, whether it exists, and the row."""

    def unconditional(load: Expr) -> Expr:
        """Only such loads can be quads. A row that is not there reads the first."""
        if load.op != "load" or len(load.args) < 2 or COLUMN in load.args[1].free:
            return load
        if not runs_in_quads(load, COLUMN) or load.detail.operand.size < task.sizes[0]:
            return load
        start, exists = restated(load.args, {COLUMN: lift(0)})
        first = where(exists, start // _in_a_quad(load), 0) * _in_a_quad(load)
        return where(exists, load_at(load.detail.operand, first + COLUMN), 0)

    def at(part: Expr, column: Expr, row: Sequence[Expr]) -> Expr:
        return restated([part], dict(zip(INDEX, [column, *row], strict=False)))[0]

    (store,) = task.stores
    count = _in_a_quad(store)
    address, value = restated(store.args, {}, unconditional)
    values = [at(value, quad * count + k, row) for quad, _, row in places for k in range(count)]
    dst = store.detail.operand
    # Every load comes before any store, since a node may work in place.
    words = [*map(kernel.exactly, in_words(from_words(values, starts_on_words), dst.type))]
    for k, (quad, exists, row) in enumerate(places):
        with kernel.when(exists):
            kernel.store_quad(as_words(dst), at(address, quad * count, row) // count, words[4 * k :][:4])


def _within(number: Expr, count: int) -> tuple[Expr, Expr]:
    """One beyond the last loads as the last does, and stores nothing."""
    return minimum(number, arg(count - 1)), number < arg(count)


def in_words(values: Sequence[Expr], type: str) -> list[Expr]:
    """Of 32 or 16 bits."""
    if TYPES[type].size == 4:
        return [to_bits(each) if each.kind == "float" else each for each in values]
    return [Expr(f"two_{type}", "int", *pair) for pair in zip(values[::2], values[1::2], strict=True)]
