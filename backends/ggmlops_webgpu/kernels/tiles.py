"""How a Map is shared out among invocations."""

from typing import Literal, NamedTuple

from ggmlops.codegen.expr import COLUMN, Expr
from ggmlops.codegen.map import Map
from ggmlops.core.integers import ceil_div, power_of_two, round_up
from ggmlops.core.types import TYPES

GROUP = 64
AHEAD = 4  # loads that start together. WGSL's loops are not unrolled, so each would wait for the last.
LIGHT = 200  # the weight of a formula that is worth printing so often
FEW_ELEMENTS, _MANY_ELEMENTS = 2**15, 2**20
_BUSY = 2**16  # elements, from which a GPU cannot start small groups as fast as they end
_WIDE_GROUP = 256
_FEW_ROWS = 512
_SECTOR = 8  # words that memory moves at once
_EACH = 16  # elements of a lane
_FLAT_LANES, _FLAT_EACH = 32, 8


class Tile(NamedTuple):
    items: int  # in a group
    lanes: int
    span: int  # columns
    band: int = 1  # rows
    ahead: int = 1  # columns that a lane takes at once
    # A flat span runs on from one row into the next. A staged tile passes through shared memory.
    form: Literal["rows", "flat", "staged"] = "rows"
    abreast: int = 1  # tiles whose lanes take turns in the group, so that neighbours have neighbouring rows


_STAGED = Tile(128, 128, 64, 16, AHEAD, "staged")


def in_a_word(store: Expr) -> int:
    """Elements."""
    return max(4 // TYPES[store.detail.operand.type].size, 1)


def _is_light(task: Map) -> bool:
    return task.weight <= LIGHT and not task.has_folds


def is_streamed(task: Map) -> bool:
    """Whether memory bounds its speed."""
    return task.elements >= _MANY_ELEMENTS and _is_light(task)


def choose_tile(task: Map) -> Tile:
    width = task.sizes[0]
    lanes = GROUP if width > 16 else 16 if width > 2 else 1
    if task.reduces_rows:  # lanes meet at barriers, so all of a group must do equally many rows
        if task.rows <= _FEW_ROWS and width >= AHEAD * _WIDE_GROUP:
            return Tile(_WIDE_GROUP, _WIDE_GROUP, width, 1, 2 * AHEAD if _is_light(task) else 1)
        if task.transposed and task.elements > FEW_ELEMENTS and width > GROUP and _is_light(task):
            return Tile(_WIDE_GROUP, _WIDE_GROUP // _SECTOR, width, 1, AHEAD, abreast=_SECTOR)
        return Tile(GROUP, lanes, width, 1, AHEAD if is_streamed(task) and width >= AHEAD * lanes else 1)
    if is_streamed(task) and (tile := _for_streaming(task)):
        return tile
    each = 1 if task.elements <= FEW_ELEMENTS or task.has_folds else 4
    span = min(width, lanes * each)
    items = _WIDE_GROUP if task.elements >= _BUSY else GROUP
    return Tile(items, lanes, span, max(lanes * each // max(span, lanes), 1))


def _for_streaming(task: Map) -> Tile | None:
    width, height, *_ = task.sizes
    if len(task.transposed) == 1 and width >= _STAGED.span // 2 and height >= _STAGED.band * 3 // 4:
        return _STAGED
    if task.transposed:  # whole sectors both ways, or long runs of them where rows start within one
        lanes = 4 * _SECTOR if width % _SECTOR else _SECTOR
        return Tile(_WIDE_GROUP, lanes, lanes * _EACH, 1, AHEAD)
    # A flat tile leaves no lane idle, but repeats a row's own work for each element. That is too dear for
    # small types in long rows of whole words.
    sharing = max(map(in_a_word, task.stores))
    suits_rows = width % (GROUP * AHEAD) == 0 or (
        sharing > 1 and width % sharing == 0 and width >= GROUP * _EACH
    )
    if not suits_rows and all(COLUMN in store.free for store in task.stores):
        lanes = min(power_of_two(ceil_div(width * height, _FLAT_EACH)), _FLAT_LANES)
        return Tile(_WIDE_GROUP, lanes, lanes * _FLAT_EACH, 1, AHEAD, "flat")
    if width < AHEAD * 12:
        return None
    lanes = GROUP if width >= AHEAD * 48 else 16
    span = round_up(ceil_div(width, max(width // (lanes * _EACH), 1)), lanes * AHEAD)
    return Tile(_WIDE_GROUP, lanes, span, max(lanes * _EACH // span, 1), AHEAD)
