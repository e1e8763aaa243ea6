"""The template for Scan tasks. The lanes are sixteen rows, so no sum has to cross them.

A thread takes such a band of rows through all the steps. Its state is one vector for each column, on the
room or, if that is too wide, in scratch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ggmlops.codegen.expr import COLUMN, INDEX, ROW, Expr
from ggmlops.codegen.printer import Printer
from ggmlops.codegen.scan import STEP, Scan, ScanPrinter
from ggmlops.core.integers import ceil_div

from ..compiler import Argument, Launch, native
from ..lowering import KEPT_COLUMNS, BandedScan
from .map import MapPrinter, function_of
from .simd import LANES

_PARTIAL_SUMS = 4  # hide the latency of an addition
_STEPS_AHEAD = 8


class _Printer(ScanPrinter, MapPrinter):
    """The first number is the address of the states, if they are too wide for the room."""

    def __init__(self, task: Scan) -> None:
        Printer.__init__(self, task)
        width, height, *outer = task.sizes
        self._staged = {}
        self._streamed = None
        spill = self.number(0)
        self._width = self.number(width)
        self._lanes_along = ROW
        self._unrolled = math.gcd(width, _PARTIAL_SUMS)
        self._place = "state, ramp(0)"  # of the state in the current column
        self._copy = 0  # of an unrolled loop's body
        self._goes_through = task.steps == 1 and bool(task.saves)  # from `initial` to `save`, kept nowhere
        bands = ceil_div(height, LANES)
        self.items = bands * math.prod(outer)

        self.line(f"tile = stack('f32', {LANES * LANES})")
        if width <= KEPT_COLUMNS:
            self.line(f"state = in_room(room, 'f32', {KEPT_COLUMNS * LANES})")
        else:
            self.line(
                f"state = pointer({spill}, 'f32') + begin * {self.number(ceil_div(width, LANES) * LANES**2)}"
            )
        with self.block("for item in range(begin, end):"):
            self.line("rest = item")
            self._take("top", "bottom", LANES, bands, height)
            for axis, n in enumerate(outer, 2):
                self._digit(f"i{axis}", n)
                self.bind(INDEX[axis], f"i{axis}")
            self.line("rows = ramp(top)")
            self.line("in_rows = rows < bottom")
            self.row()

    def _mask(self, expr: Expr, when: str | None) -> str:
        lanes = "in_rows" if self._lanes_along is ROW else "in_columns"
        return " & ".join([lanes] * (self._lanes_along in expr.free) + [str(when)] * bool(when)) or "True"

    def kept(self) -> str:
        return self.emit(self.task.initial) if self._goes_through else f"load({self._place}, True)"

    def keep(self, value: str) -> None:
        if self._goes_through:
            (save,) = self.task.saves
            self.store(save, self.emit(save.args[0]), value)
        else:
            self.line(f"store({self._place}, {value}, True)")

    def row(self) -> None:
        if not self._goes_through:
            return super().row()
        self.bind(STEP, "0")
        self.hoist(self.task.stores)
        return self.step()

    def columns(self, body: Callable[[], None]) -> None:
        with self.block(f"for column in range(0, {self._width}, {self._unrolled}):"):
            for copy in range(self._unrolled):
                with self.scope():
                    self.bind(COLUMN, f"(column + {copy})")
                    self._copy = copy
                    self._place = f"state, ramp((column + {copy}) * {LANES})"
                    body()

    def over_row(self, expr: Expr) -> str:
        assert expr.detail == "sum"
        totals = [self.fresh() for _ in range(self._unrolled)]
        term = expr.args[0]
        for total in totals:
            self.assign(total, "splat(0.0)")
        self.columns(lambda: self.line(f"{totals[self._copy]} += {self.emit(term)}"))
        return " + ".join(totals)

    @contextmanager
    def _all_rows(self) -> Iterator[None]:
        with self.scope():
            self.bind(ROW, "rows")
            yield

    def _blocks(self, before: str, body: Callable[[], None], after: str) -> None:
        """Row by row, with the lanes along the columns of a tile."""
        with self.block(f"for left in range(0, {self._width}, {LANES}):"):
            self.line("columns = ramp(left)")
            self.line(f"in_columns = columns < {self._width}")
            self.line(before)
            with self.block("for row in range(top, bottom):"):
                self.bind(COLUMN, "columns")
                self.bind(ROW, "row")
                self._lanes_along = COLUMN
                self._place = f"tile, ramp((row - top) * {LANES})"
                body()
                self._lanes_along = ROW
            self.line(after)

    def start(self) -> None:
        if self.task.has_packed_rows:
            turn = f"transpose(state + left * {LANES}, {LANES}, tile, {LANES}, bottom - top, {LANES})"
            self._blocks("", lambda: self.keep(self.emit(self.task.initial)), turn)
        else:
            with self._all_rows():
                super().start()

    def save(self) -> None:
        if self.task.has_packed_rows:
            turn = f"transpose(tile, {LANES}, state + left * {LANES}, {LANES}, {LANES}, {LANES})"
            self._blocks(turn, lambda: self.stores(self.task.saves), "")
        else:
            with self._all_rows():
                super().save()

    def step(self) -> None:
        with self._all_rows():
            super().step()

    @contextmanager
    def over_steps(self) -> Iterator[None]:
        """Tokens lie too far apart for the hardware to fetch them ahead."""
        accesses = [each for each in (*self.task.loads, self.task.output) if STEP in each.args[0].free]
        with super().over_steps():
            with self.block(f"if t + {_STEPS_AHEAD} < {self.number(self.task.steps)}:"):
                self.bind(STEP, f"(t + {_STEPS_AHEAD})")
                self.bind(ROW, "top")
                self._prefetch([each for each in accesses if COLUMN not in each.args[0].free])
                with self.block(f"for column in range(0, {self._width}, {LANES}):"):
                    self.bind(COLUMN, "column")
                    self._prefetch([each for each in accesses if COLUMN in each.args[0].free])
            yield

    def _prefetch(self, accesses: list[Expr]) -> None:
        if not accesses:
            self.line("pass")
        for access in accesses:
            self.line(f"prefetch({self.pointer(access.detail.operand)} + {self.emit(access.args[0])})")


def launch(banded: BandedScan) -> Launch:
    task = banded.task
    printer = _Printer(task)
    function = native(function_of, printer.source())
    args: list[Argument] = [*task.operands, banded.spill or 0, *printer.numbers[1:]]
    return Launch(function, args, printer.items, 4 * task.rows * task.sizes[0] * (task.steps + 1))
