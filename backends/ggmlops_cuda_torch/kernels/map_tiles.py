"""How a Map is cut into tiles, and how a tile's elements are dealt to the threads."""

from collections.abc import Sequence
from typing import NamedTuple

from ggmlops.codegen.blocks import LANES
from ggmlops.codegen.expr import COLUMN, ROW, Expr, variable
from ggmlops.codegen.map import Map
from ggmlops.core.integers import power_of_two, round_up
from ggmlops.core.types import TYPES

_FEW_ELEMENTS = 2**15
_BRIEF_REDUCTION = 2**21
_MANY_STORES = 16
_MANY_TAPS = 3
_MANY_LOADS = 8  # all of which a thread holds at once, for each of its elements
_FEW_ROWS = 512


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    singly: bool = False  # neighbouring threads take neighbouring columns, not neighbouring vectors
    brief: bool = False  # the launch is so short that its latency counts, and no thread lacks registers
    registers: int | None = None  # for a thread; left to itself, the assembler saves them by loading late


class Transposing(Map):
    """A Map whose loads lie closest together from row to row."""


CYCLE, PLACE = variable("int", COLUMN), variable("int", COLUMN)


class Periodic(Transposing):
    """Its formulas may use CYCLE and PLACE: the quotient and the remainder of the column by `period`."""

    def __init__(self, sizes: Sequence[int], *stores: Expr, period: int) -> None:
        super().__init__(sizes, *stores)
        self.period = period


class Paired(Map):
    """A Map in which each store of the second half goes right after its partner of the first half."""


class Ored(Map):
    """A Map whose stores set bits, atomically."""


def fill(n: int, step: int) -> float:
    return n / (round_up(n, step))


def _terms(address: Expr) -> list[Expr]:
    if address.op == "add":
        return [term for each in address.args for term in _terms(each)]
    if address.op == "sub" and COLUMN not in address.args[1].free:
        return [*_terms(address.args[0]), address.args[1]]
    return [address]


def _is_whole_vectors(term: Expr) -> bool:
    if term.op == "mul":
        return any(all(map(_is_whole_vectors, _terms(each))) for each in term.args)
    return term is COLUMN or (term.op in ("const", "stride") and term.detail % 4 == 0)


def follows_columns(address: Expr) -> bool:
    """Whether each four columns from a multiple of four on are one aligned vector."""
    terms = _terms(address)
    return [term for term in terms if COLUMN in term.free] == [COLUMN] and all(map(_is_whole_vectors, terms))


def gathers(task: Map) -> bool:
    """Whether its loads skip columns, or many are shifted off the vectors.

    A thread that held a vector of columns would then load them one by one, each time from four times the
    cache lines.
    """
    loads = [_terms(load.args[0]) for load in task.loads if COLUMN in load.args[0].free]
    if any(COLUMN in term.free and term is not COLUMN for terms in loads for term in terms):
        return True
    return sum(not all(map(_is_whole_vectors, terms)) for terms in loads) >= _MANY_TAPS


def _reducing_tile(task: Map, on_gpu: bool) -> Tile:
    width = task.sizes[0]
    has_few_rows = task.rows <= _FEW_ROWS
    if width >= 16384 and has_few_rows:
        return Tile(1, 16384, 32)
    if width == LANES and len(task.stores) > 1:  # an encoder, whose rows of 1,024 elements then fill a tile
        return Tile(32, LANES, 2)
    columns = next((n for n in (16, 64, 256, 1024, 2048) if width <= n), 4096)
    if task.sizes[1] > 1 and not any(ROW in each.free for each in task.reductions):
        return Tile(4096 // columns, columns)  # many rows, which share the reductions
    if on_gpu and has_few_rows and width <= 512 and not any(COLUMN in each.free for each in task.stores):
        return Tile(1, power_of_two(width, 32), 1)  # a lone warp needs no barrier
    return Tile(max(1024 // columns, 1), columns, 8 if columns > 1024 and not task.scans_rows else 4)


def choose_tile(task: Map, on_gpu: bool = True) -> Tile:
    """One of a few shapes, so that few kernels are compiled: the widest that wastes little."""
    width, height = task.sizes[:2]
    if task.reduces_rows:
        tile = _reducing_tile(task, on_gpu)
        return tile._replace(brief=task.elements <= _BRIEF_REDUCTION and width <= tile.columns)
    if task.has_loops and len(task.stores) >= _MANY_STORES:
        return Tile(1, 32, 1)  # an element for each thread, whose registers it fills
    if isinstance(task, Transposing):
        return Tile(16, 16, 8, registers=128) if len(task.loads) > 1 else Tile(32, 32)
    if task.transposed:
        return Tile(32, 32, registers=128) if len(task.transposed) >= _MANY_TAPS else Tile(64, 64)
    singly = width > LANES and gathers(task)
    brief = task.elements <= _FEW_ELEMENTS
    if on_gpu and brief:
        elements = 128  # one for each thread: only the latency counts
    elif isinstance(task, Paired):
        elements = 256
    elif task.has_loops or (singly and len(task.loads) >= _MANY_LOADS):
        elements = 512
    else:  # a GPU starts under one program a nanosecond, so each must write some kilobytes
        elements = 4096 // max(2, TYPES[task.stores[0].detail.operand.type].size)
    widths = [n for n in (elements, 256, 64, 16, 4) if n <= elements]
    if task.rows == 1:
        return Tile(1, elements, singly=singly, brief=brief)
    if singly and height >= 4:  # what is worked out for a column then serves several rows
        widths = [n for n in widths if n <= 256]
    columns = next((n for n in widths if fill(width, n) >= 0.75), 16 if width > 4 else 4)
    is_short = columns >= 1024 and fill(width, columns) < 0.8  # one such row is too little to write
    return Tile(elements // columns * (2 if is_short else 1), columns, singly=singly, brief=brief)
