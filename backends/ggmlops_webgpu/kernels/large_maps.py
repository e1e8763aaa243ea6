"""Two forms of the Map template, for large tasks that memory bounds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ggmlops.codegen.expr import COLUMN, ROW, Expr
from ggmlops.core.integers import ceil_div

from .map import MapPrinter
from .printer import TYPE_NAMES
from .tiles import in_a_word

_FRACTION = 21  # bits of a width's inverse: exact, and no overflow, in tiles of up to 1,024


class FlatPrinter(MapPrinter):
    """`first` and `last` count the elements of a plane, and each element works its row out."""

    def _axes(self) -> list[tuple[str, str, int, int]]:
        return [("first", "last", self.span, math.prod(self.task.sizes[:2]))]

    def _digit(self, count: int) -> str:
        """Only large tasks come here, so a kernel of its own for an axis of one is repaid."""
        return "0" if count == 1 else super()._digit(count)

    def _rows(self) -> None:
        width = self.task.sizes[0]
        self.line(f"let width = {self.number(width)}; let top = i32(u32(first) / u32(width));")
        self.line(f"let per_width = {self.number(ceil_div(2**_FRACTION, width))};")
        self.row()

    def _go_to(self, place: str) -> None:
        along, down = self.fresh(), self.fresh()
        is_narrow = self.task.sizes[0] < self.span
        rows = f"({along} * per_width) >> {_FRACTION}u" if is_narrow else f"i32({along} >= width)"
        self.line(f"let {along} = {place} - top * width; let {down} = {rows};")
        self.bind(ROW, f"(top + {down})")
        self.bind(COLUMN, f"({along} - {down} * width)")


class StagedPrinter(MapPrinter):
    """A group loads its one tile down the columns, as it lies in memory, and reads it back along the rows."""

    _staged: Expr | None = None

    def _rows(self) -> None:
        self._stage(*self.task.transposed)
        self.lanes = self.span // self._ahead
        step = self.items // self.lanes
        with self.loop(
            f"var row = top + item / {self.lanes}; row < bottom; row += {step}", self._band // step
        ):
            self.line(f"let lane = item % {self.lanes};")
            self.bind(ROW, "row")
            self.row()

    def _stage(self, load: Expr) -> None:
        band = self._band
        self.declarations.append(
            f"var<workgroup> staged: array<{TYPE_NAMES[load.kind]}, {band * (self.span + 1)}>;"
        )
        columns = [f"item / {band} + {k}" for k in range(0, self.span, self.items // band)]
        with self.scope():
            self.bind(ROW, f"min(top + item % {band}, bottom - 1)")
            values = [self._in_column(f"first + {column}", [load])[0] for column in columns]
        for column, value in zip(columns, values, strict=True):
            self.assign(self._entry(f"item % {band}", column), value)
        self.line("workgroupBarrier();")
        self._staged = load

    def _entry(self, row: str, column: str) -> str:
        """Rows of odd length spread a column over the banks."""
        return f"staged[({row}) * {self.span + 1} + {column}]"

    def load(self, expr: Expr, address: str, when: str | None = None) -> str:
        if expr is self._staged:
            return self._entry("row - top", f"{self.emit(COLUMN)} - first")
        return super().load(expr, address, when)

    @contextmanager
    def _several_columns(self, neighbours: int = 1) -> Iterator[list[str]]:
        """One turn is the whole row. It starts at the first whole word, and goes round."""
        store, start = self.task.stores[0], "0"
        if in_a_word(store) > 1:
            (address,) = self._in_column("first", store.args[:1])
            start = self.fresh()
            self.line(f"let {start} = gap_to_word{self.position(store.detail.operand)}({address});")
        columns = [f"{start} + lane * {neighbours} + {k}" for k in self._distances(neighbours)]
        yield [f"(first + (({column}) & {self.span - 1}))" for column in columns]
