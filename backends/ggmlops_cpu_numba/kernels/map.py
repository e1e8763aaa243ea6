"""The template for Map tasks: tiles of rows, sixteen columns at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggmlops.codegen.blocks import Table
from ggmlops.codegen.expr import COLUMN, INDEX, ROW, RUN, Expr
from ggmlops.codegen.functions import PRIMITIVES
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import PRODUCT
from ggmlops.codegen.printer import OPERATORS, Printer
from ggmlops.core.integers import ceil_div
from ggmlops.core.types import TYPES

from ..compiler import Launch, inline, native
from . import maths, memory, simd
from .memory import Address, transpose
from .simd import LANES

_TILE_ELEMENTS = 16384
_STAGED_ROWS, _STAGED_COLUMNS = 128, 128  # a tile of a transposed source, which stays in the cache
_PITCH = _STAGED_COLUMNS + LANES  # off a power of two, or its rows would share a few cache sets
_STREAM_BYTES = 16 * 2**20  # a larger result would leave the cache before anything reads it
_AHEAD_ELEMENTS = 2**20
_AHEAD_BYTES = 4096
_LONG_ROW_BYTES = 4000
_MANY_ROWS = 1024


@inline
def stage(tile: Address, src: Address, pitch: int, rows: int, columns: int) -> None:
    for column in range(0, columns, LANES):
        for row in range(0, rows, LANES):
            block = tile + (row * _PITCH + column)
            transpose(block, _PITCH, src + (column * pitch + row), pitch, columns - column, rows - row)


def _outgrows_cache(task: Map) -> bool:
    return task.sizes[0] * task.rows * TYPES[task.stores[0].detail.operand.type].size >= _STREAM_BYTES


def _streamed(task: Map) -> Expr | None:
    """The store that should go past the cache."""
    main = task.stores[0]
    size = TYPES[main.detail.operand.type].size
    has_ragged_rows = task.sizes[0] * size % 64 and task.sizes[0] * size < _LONG_ROW_BYTES
    if size < 4 and (has_ragged_rows or task.interior is not None):
        return None  # a vector at an edge would go through the cache, to a line whose other part did not
    return main if _outgrows_cache(task) and task.sizes[0] >= 4 * LANES and COLUMN in main.free else None


def _looks_ahead(task: Map) -> bool:
    """The hardware's own prefetching stops at each page. A fold has too many streams for this to help."""
    if task.stores[0].args[1].op == "load" and not _outgrows_cache(task):
        return False  # a copy within the cache has no slack for it
    return task.elements >= _AHEAD_ELEMENTS and task.reduces_rows == task.has_loops


class MapPrinter(Printer):
    FORMS = OPERATORS | {
        "where": "where({0}, {1}, {2})",
        "fma": "fma({0}, {1}, {2})",
        "largest": "where({0} == {0}, where({1} < {0}, {0}, {1}), {0})",
        "shr32": "shr32({0}, {1})",
        "quotient": "{0} / {1}",
        **{name: name + "({0})" for name in ("to_float", "to_int", "from_bits", "to_bits", *PRIMITIVES)},
    }
    _has_many_rows = False  # whole ones, which repay a kernel for their width
    _looks_ahead = False

    def __init__(self, task: Map) -> None:
        super().__init__(task)
        self._has_many_rows = task.rows >= _MANY_ROWS
        self._looks_ahead = _looks_ahead(task)
        width, height, *outer = task.sizes
        self._staged = {} if task.reduces_rows else {load: f"t{k}" for k, load in enumerate(task.transposed)}
        span = _STAGED_COLUMNS if self._staged else width if task.reduces_rows else min(width, _TILE_ELEMENTS)
        band = _STAGED_ROWS if self._staged else max(_TILE_ELEMENTS // span, 1)
        pieces, bands = ceil_div(width, span), ceil_div(height, band)
        self.items = pieces * bands * math.prod(outer)

        self._streamed = _streamed(task)
        for load, tile in self._staged.items():
            self.line(f"{tile} = in_room(room, {load.detail.operand.type!r}, {_STAGED_ROWS * _PITCH})")
        with self.block("for item in range(begin, end):"):
            self.line("rest = item")
            self._take("first", "last", span, pieces, width)
            self._take("top", "bottom", band, bands, height)
            for axis, n in enumerate(outer, 2):
                self._digit(f"i{axis}", n)
                self.bind(INDEX[axis], f"i{axis}")
            if task.only_if is not None:
                self.line(f"if not {self.emit(task.only_if)}: continue")
            self.hoist(task.stores)
            self._stage()
            with self.block("for i1 in range(top, bottom):"):
                self.bind(ROW, "i1")
                self.row()

    def source(self) -> str:
        operands = self.task.operands
        pointers = [f"    p{k} = pointer(args[{k}], {each.type!r})" for k, each in enumerate(operands)]
        numbers = [f"    a{k} = args[{len(operands) + k}]" for k in range(len(self.numbers))]
        return "\n".join(["def kernel(args, begin, end, room):", *pointers, *numbers, *self.lines])

    def _digit(self, name: str, count: int) -> None:
        base = self.number(count)
        self.line(f"rest, {name} = rest // {base}, rest % {base}")

    def _take(self, start: str, stop: str, step: int, count: int, total: int) -> None:
        size = self.number(step)
        self._digit(start, count)
        self.line(f"{start} *= {size}")
        self.line(f"{stop} = min({start} + {size}, {self.number(total)})")

    def _stage(self) -> None:
        for load, tile in self._staged.items():
            with self.scope():
                self.bind(COLUMN, "first")
                self.bind(ROW, "top")
                corner = f"{self.pointer(load.detail.operand)} + {self.emit(load.args[0])}"
                self.line(
                    f"stage({tile}, {corner}, {self.emit(load.detail.pitch)}, bottom - top, last - first)"
                )

    def constant(self, expr: Expr) -> str:
        if expr.kind == "bool":
            return str(bool(expr.detail))
        return f"f32({expr.detail})" if expr.kind == "float" else f"({expr.detail})"

    def spread(self, value: str, expr: Expr) -> str:
        return f"splat({value})"

    def _mask(self, expr: Expr, when: str | None) -> str:
        needs_mask = COLUMN in expr.free and not self.in_interior
        return " & ".join(["mask"] * needs_mask + [str(when)] * bool(when)) or "True"

    def load(self, expr: Expr, address: str, when: str | None = None) -> str:
        source = self.pointer(expr.detail.operand)
        mask = self._mask(expr, when)
        if isinstance(table := expr.detail.operand, Table) and (table.type, table.size) == ("f32", LANES):
            return f"pick({source}, {address})"
        if expr in self._staged:
            source = self._staged[expr]
            address = f"i0 + ((i1 - top) * {_PITCH} - first)"
        elif self._looks_ahead and COLUMN in expr.free:
            self.line(f"look_ahead({source}, {address}, {_AHEAD_BYTES})")
        return f"load({source}, {address}, {mask})"

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        if self._looks_ahead and expr is not self._streamed:
            self.line(f"look_ahead({self.pointer(expr.detail.operand)}, {address}, {_AHEAD_BYTES})")
        verb = "stream" if expr is self._streamed else "store"
        self.line(
            f"{verb}({self.pointer(expr.detail.operand)}, {address}, {value}, {self._mask(expr, when)})"
        )

    def columns(self, body: Callable[[], None]) -> None:
        """Whole vectors in the interior go through a lean loop, and the rest through a masked one."""
        width = self.task.sizes[0]
        is_short = self._has_many_rows and (width < LANES or width == 2 * LANES)
        if (width == LANES or is_short) and self.task.interior is None:  # a loop would cost more than the row
            self.line("column = 0")
            for _ in range(ceil_div(width, LANES)):
                self._vectors("if True:", "i0 < last" if width < LANES else None, body)
            return
        self.line("column = first")
        if self._streamed is not None:
            with self.scope():  # start early enough that whole vectors land on whole cache lines
                self.bind(COLUMN, "first")
                start = f"{self.pointer(self._streamed.detail.operand)} + {self.emit(self._streamed.args[0])}"
                self.line(f"column -= misalignment({start})")
        if self._streamed is None and self.task.interior is None:
            self._vectors(f"while column <= last - {LANES}:", None, body)
            self._vectors("if column < last:", "i0 < last", body)
            return
        low, high = "first", "last"
        if (interior := self.task.interior) is not None:
            low, high = (
                f"max(first, {self.number(interior.start)})",
                f"min(last, {self.number(interior.stop)})",
            )
        self.line(f"low, high = {low}, {high} - {LANES}")
        with self.block("while column < last:"):
            with self.block("if column >= low:"):
                self._vectors("while column <= high:", None, body)
            self._vectors("if column < last:", "(i0 >= first) & (i0 < last)", body)

    def _vectors(self, opening: str, mask: str | None, body: Callable[[], None]) -> None:
        with self.block(opening):
            self.line("i0 = ramp(column)")
            self.line(f"mask = {mask or True}")
            self.bind(COLUMN, "i0")
            self.in_interior = mask is None
            body()
            self.in_interior = False
            self.line(f"column += {LANES}")

    def over_row(self, expr: Expr) -> str:
        total = self.fresh()
        lowest = "-inf" if expr.kind == "float" else str(-(2**62))
        initial = lowest if expr.detail == "max" else "0.0" if expr.kind == "float" else "0"
        self.assign(total, f"splat({initial})")
        if earlier := self.sums_in_runs(expr, LANES) and self.fresh():
            self.assign(earlier, total)

        def add_columns() -> None:
            value = self.emit(expr.args[0])
            if expr.detail == "sum":
                self.assign(total, f"where(mask, {total} + {value}, {total})")
            else:
                self.assign(total, f"where(mask & ({value} > {total}), {value}, {total})")
            if earlier:
                with self.block(f"if column & {RUN * LANES - 1} < {LANES}:"):
                    self.line(f"{earlier}, {total} = {earlier} + {total}, splat(0.0)")

        self.columns(add_columns)
        return f"lane_{expr.detail}({total}{f' + {earlier}' if earlier else ''})"


class _EpiloguePrinter(MapPrinter):
    """For a product, which calls it with some of its sums. `begin` is the address of the job's words."""

    def __init__(self, task: Map, is_transposed: bool) -> None:
        Printer.__init__(self, task)
        self._staged = {}
        self._streamed = _streamed(task)
        self._place = (
            "(i0 - first) * pitch + (i1 - top)" if is_transposed else "i0 + ((i1 - top) * pitch - first)"
        )
        for index, name in enumerate(("sums", "pitch", "first", "last", "top", "bottom", "i2", "i3")):
            self.line(f"{name} = load(pointer(begin, 'i64'), {index}, True)")
        for axis in (2, 3):
            self.bind(INDEX[axis], f"i{axis}")
        self.hoist(task.stores)
        with self.block("for i1 in range(top, bottom):"):
            self.bind(ROW, "i1")
            self.row()

    def stores(self, stores: Sequence[Expr]) -> None:
        if any(PRODUCT in store.free for store in stores):
            self.line(f"product = load(pointer(sums, 'f32'), {self._place}, mask)")
            self.bind(PRODUCT, "product")
        super().stores(stores)


def function_of(source: str) -> Callable[..., None]:
    names: dict[str, Any] = vars(simd) | vars(maths) | vars(memory)
    names |= {"stage": stage, "f32": np.float32, "inf": math.inf, "nan": math.nan}
    exec(source, names)  # our own printer's text: no value of the user's is ever in it
    kernel: Callable[..., None] = names["kernel"]
    return kernel


def epilogue_function(task: Map, is_transposed: bool) -> tuple[int, list[int]]:
    """The function that stores a product's sums, and the numbers that follow its operands."""
    printer = _EpiloguePrinter(task, is_transposed)
    return native(function_of, printer.source()), printer.numbers


def launch(task: Map) -> Launch:
    printer = MapPrinter(task)
    function = native(function_of, printer.source())
    work = task.rows * max(task.sizes[0], LANES) * task.weight // 4
    return Launch(function, [*task.operands, *printer.numbers], printer.items, work)
