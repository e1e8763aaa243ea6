"""The template for Map tasks: a few work items, its lanes, share each tile and stride along its rows."""

import math
from collections.abc import Callable
from dataclasses import replace

from ggmlops.codegen.expr import COLUMN, INDEX, ROW, RUN, Expr
from ggmlops.codegen.map import Map
from ggmlops.codegen.printer import meetings
from ggmlops.core.integers import ceil_div, round_up

from .printer import C_TYPES, ClcPrinter
from .program import CPU_ALONG_LOOPS, Program, Tuning

_UNROLL = "#pragma unroll 4"  # several loads in flight
_FEW_ROWS, _FEW_ELEMENTS = 512, 2**15
_SHORT_ROW, _MANY_ROWS = 32, 1024  # so many rows repay a kernel of their own


def _row_tests(condition: Expr) -> list[Expr]:
    """The parts of a conjunction that are the same in all columns."""
    if condition.free <= set(INDEX[1:]):
        return [condition]
    return [test for part in condition.args for test in _row_tests(part)] if condition.op == "and" else []


class MapPrinter(ClcPrinter):
    def __init__(self, task: Map, tuning: Tuning) -> None:
        super().__init__(task)
        width, height, *outer = task.sizes
        self._tuning = tuning
        # A CPU's compiler sees that neighbouring work items load neighbours only if nothing is widened.
        self.is_wide = task.needs_64_bits or (tuning.lanes > 1 and not tuning.is_gpu)
        self._lanes = min(tuning.lanes, 16) if width <= 16 else tuning.lanes
        # On a GPU a work item keeps to one column if it can: that loop unrolls with no remainder.
        self._goes_down = tuning.is_gpu and not task.reduces_rows and (height >= 4 or width <= self._lanes)
        span, band = self._tile(width, height)
        pieces, bands = ceil_div(width, span), ceil_div(height, band)
        tiles = pieces * bands * math.prod(outer)
        self.groups = ceil_div(tiles * self._lanes, tuning.group)

        count = self.number(tiles)
        per_group = tuning.group // self._lanes
        self.line(f"index lane = get_local_id(0){f' % {self._lanes}' if per_group > 1 else ''};")
        within = f" + get_local_id(0) / {self._lanes}" if per_group > 1 else ""
        self.line(f"index rest = get_group_id(0) * {per_group}{within};")
        self.line(f"int is_spare = rest >= {count};")
        self.line(f"if (is_spare) {'rest = 0' if task.reduces_rows else 'return'};")
        if task.reduces_rows:
            self.line(f"local float partial_float[{tuning.group}];")
            self.line(f"local index partial_index[{tuning.group}];")
        self._take("first", "last", span, pieces, width)
        self._take("top", "bottom", band, bands, height)
        for axis, n in enumerate(outer, 2):
            size = self.number(n)
            self.line(f"index i{axis} = rest % {size}; rest /= {size};")
            self.bind(INDEX[axis], f"i{axis}")
        if task.only_if is not None:
            self.line(f"if (!{self.emit(task.only_if)}) return;")
        if self._goes_down:
            self.line("index i0 = first + lane;")
            self.line("if (i0 >= last) return;")
            self.bind(COLUMN, "i0")
        self.hoist(task.stores)
        if self._goes_down:
            self.line(_UNROLL)
        rows = "for (index i1 = top; i1 < bottom; i1++) {"
        is_one_row = task.reduces_rows or self._stands_still(1)
        with self.block("{ index i1 = top;" if is_one_row else rows, "}"):
            self.bind(ROW, "i1")
            self.row()

    def _stands_still(self, axis: int) -> bool:
        """Whether an axis has one position, which a store's address leaves out. It must then have no loop.

        Intel's compiler crashes on vectors of a loop that calls `exp` or `sin` and stores to one place.
        """
        is_left_out = any(INDEX[axis] not in store.args[0].free for store in self.task.stores)
        return self.task.sizes[axis] == 1 and is_left_out and not self._tuning.is_gpu

    def _tile(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows."""
        elements = self._tuning.tile
        if self.task.reduces_rows:  # lanes meet at barriers, so all of a group must do equally many rows
            return width, 1
        if self._goes_down:
            rows = elements // self._tuning.lanes
            return self._lanes, height if height < 2 * rows else rows
        if self.task.transposed:
            return 32, 32
        span = round_up(ceil_div(width, max(width // elements, 1)), 32)
        return span, max(elements // 2 // span, 1)

    def _take(self, start: str, stop: str, step: int, count: int, total: int) -> None:
        size, times = self.number(step), self.number(count)
        self.line(
            f"index {start} = rest % {times} * {size}, {stop} = min({start} + {size}, {self.number(total)});"
        )
        self.line(f"rest /= {times};")

    def over_some_rows(self, expr: Expr, when: str) -> str:
        """Lanes cannot meet inside a branch, so each goes through the whole row."""
        lanes = self._lanes
        self._lanes = 1
        result = super().over_some_rows(expr, when)
        self._lanes = lanes
        if lanes > 1:
            self.line("barrier(CLK_GLOBAL_MEM_FENCE);")  # another lane may store in place
        return result

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        conditions = [when, self.task.reduces_rows and "!is_spare", COLUMN not in expr.free and "lane == 0"]
        guard = " && ".join(condition for condition in conditions if isinstance(condition, str))
        super().store(expr, address, value, guard)

    def columns(self, body: Callable[[], None]) -> None:
        if self._goes_down:
            body()
            return
        if self._tuning.is_gpu and self._lanes > 1:
            self.line(_UNROLL)
            self._loop(f"index i0 = first + lane; i0 < last; i0 += {self._lanes}", body)
        elif self._lanes > 1:  # work items become one vector with plain loads only if they loop in step
            steps = f"start += {self._lanes}, i0 += {self._lanes}"
            self._loop(f"index start = first, i0 = first + lane; start < last; {steps}", body, "i0 < last")
        elif self._stands_still(0):
            with self.block("{ index i0 = 0;", "}"):
                self.bind(COLUMN, "i0")
                body()
        elif (
            self.task.sizes[0] < _SHORT_ROW and self.task.rows >= _MANY_ROWS
        ):  # a known count needs no remainder
            self._loop(f"index i0 = 0; i0 < {self.task.sizes[0]}; i0++", body)
        elif not self.task.interior or self.task.reduces_rows or self.task.rows < _MANY_ROWS:
            self._loop("index i0 = first; i0 < last; i0++", body)
        else:
            self._around(self.task.interior, body)

    def _around(self, interior: range, body: Callable[[], None]) -> None:
        """Without its tests the interior's loop becomes vectors. The loop for the edges steps over it."""
        of_rows = [test for load in self.task.loads for when in load.args[1:] for test in _row_tests(when)]
        is_inside = " & ".join(dict.fromkeys(map(self.emit, of_rows))) or "1"
        low, high = (f"clamp({self.number(end)}, first, last)" for end in (interior.start, interior.stop))
        self.line(f"index low = {low}, high = {is_inside} ? {high} : low;")
        with self.scope():
            for test in of_rows:
                self.bind(test, "1")
            self.in_interior = True
            self.line("#pragma unroll 16")  # Intel's runtime does not see this loop's vectors otherwise
            self._loop("index i0 = low; i0 < high; i0++", body)
            self.in_interior = False
        self._loop(
            "index i0 = low > first ? first : high; i0 < last; i0 = i0 + 1 == low ? high : i0 + 1", body
        )

    def _loop(self, head: str, body: Callable[[], None], when: str | None = None) -> None:
        with self.block(f"for ({head}){f' if ({when})' if when else ''} {{", "}"):
            self.bind(COLUMN, "i0")
            body()

    def over_row(self, expr: Expr) -> str:
        combined = "{0} + {1}" if expr.detail == "sum" else "{1} > {0} ? {1} : {0}"
        lowest = "-INFINITY" if expr.kind == "float" else "INT_MIN"
        total = self.fresh()
        initial = "0" if expr.detail == "sum" else lowest
        self.declare(total, initial, expr)
        earlier = self.fresh() if self.sums_in_runs(expr, self._lanes) else None

        def add_columns() -> None:
            self.assign(total, combined.format(total, self.emit(expr.args[0])))
            if earlier:
                self.line(f"if (i0 / {self._lanes} % {RUN} == 0) {earlier} += {total}, {total} = 0;")

        if earlier:
            self.declare(earlier, "0", expr)
        self.columns(add_columns)
        if earlier:
            self.assign(total, f"{total} + {earlier}")
        if self._lanes > 1:
            partial = f"partial_{C_TYPES[expr.kind]}"
            for distance, count in meetings(self._lanes):
                first = f"(get_local_id(0) & ~{(count - 1) * distance})"
                self.line(f"{partial}[get_local_id(0)] = {total};")
                self.line("barrier(CLK_LOCAL_MEM_FENCE);")
                self.assign(total, initial)
                with self.counted_loop("other", str(count)):
                    self.assign(total, combined.format(total, f"{partial}[{first} + other * {distance}]"))
                self.line("barrier(CLK_LOCAL_MEM_FENCE);")
        return total


def program(task: Map, tuning: Tuning, template: type[MapPrinter] = MapPrinter) -> Program:
    if not tuning.is_gpu and (task.reduces_rows or not task.has_loops):  # the columns are the inner loop
        tuning = CPU_ALONG_LOOPS
    if tuning.is_gpu and task.rows <= _FEW_ROWS and template is MapPrinter:
        is_long = task.reduces_rows and task.sizes[0] >= 4 * tuning.group
        tuning = replace(tuning, lanes=tuning.group) if is_long else tuning
    if tuning.is_gpu and task.elements <= _FEW_ELEMENTS:  # only the latency counts
        tuning = replace(tuning, tile=tuning.lanes)
    printer = template(task, tuning)
    return printer.program(tuning.group, printer.groups)
