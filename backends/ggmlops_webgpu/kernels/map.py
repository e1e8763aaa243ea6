"""The template for Map tasks: a few invocations, its lanes, share each tile and stride along its rows."""

import math
from collections.abc import Callable

from ggmlops.codegen.expr import COLUMN, INDEX, ROW, RUN, Expr
from ggmlops.codegen.map import Map
from ggmlops.core.integers import ceil_div

from .printer import GROUPS_ACROSS, TYPE_NAMES, Program, WgslPrinter

GROUP = 64
_EACH = 4  # elements for an invocation, unless it shares a whole row
_ENTRY = """const GROUP = {group};
var<workgroup> partial_f32: array<f32, GROUP>;
var<workgroup> partial_i32: array<i32, GROUP>;

@compute @workgroup_size(GROUP)
fn run(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) invocation: u32) {{
    let item = i32(invocation);
    let group = i32(place.x + place.y * {across}u);"""


class MapPrinter(WgslPrinter):
    def __init__(self, task: Map, lanes: int | None = None) -> None:
        super().__init__(task)
        width, height, *outer = task.sizes
        self.lanes = lanes or (GROUP if width > 16 else 16 if width > 2 else 1)
        self.span = width if task.reduces_rows else min(width, self.lanes * _EACH)
        # Lanes meet at barriers, so all of a group must do equally many rows.
        band = 1 if task.has_loops else max(self.lanes * _EACH // max(self.span, self.lanes), 1)
        pieces, bands = ceil_div(width, self.span), ceil_div(height, band)
        tiles = pieces * bands * math.prod(outer)
        self.groups = ceil_div(tiles * self.lanes, GROUP)

        self.line(f"let lane = item % {self.lanes};")
        self.line(f"var rest = group * {GROUP // self.lanes} + item / {self.lanes};")
        self.line(f"let is_spare = rest >= {self.number(tiles)};")
        self.line(f"if is_spare {{ {'rest = 0' if task.reduces_rows else 'return'}; }}")
        for start, stop, step, count, total in (
            ("first", "last", self.span, pieces, width),
            ("top", "bottom", band, bands, height),
        ):
            size, times = self.number(step), self.number(count)
            self.line(f"let {start} = rest % {times} * {size}; rest /= {times};")
            self.line(f"let {stop} = min({start} + {size}, {self.number(total)});")
        for axis, size in enumerate(map(self.number, outer), 2):
            self.line(f"let at{axis} = rest % {size}; rest /= {size};")
            self.bind(INDEX[axis], f"at{axis}")
        if task.only_if is not None:
            self.line(f"if !{self.emit(task.only_if)} {{ return; }}")
        self.hoist(task.stores)
        with (
            self.block("{ let row = top;", "}")
            if task.has_loops
            else self.loop("var row = top; row < bottom; row++", band)
        ):
            self.bind(ROW, "row")
            self.row()

    def whole(self) -> Program:
        entry = _ENTRY.format(group=GROUP, across=GROUPS_ACROSS)
        return self.program("\n".join([entry, *self.lines, "}"]), self.groups)

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        conditions = [when, self.task.reduces_rows and "!is_spare", COLUMN not in expr.free and "(lane == 0)"]
        super().store(expr, address, value, " & ".join(each for each in conditions if isinstance(each, str)))

    def columns(self, body: Callable[[], None]) -> None:
        head = f"var column = first + lane; column < last; column += {self.lanes}"
        with self.loop(head, ceil_div(self.span, self.lanes)):
            self.bind(COLUMN, "column")
            body()

    def over_some_rows(self, expr: Expr, when: str) -> str:
        """Lanes cannot meet inside a branch, so the branch is around their own part alone."""
        self.hoist(expr.args[:1])
        self.declare(name := self.fresh(), self.over_row(expr, when), expr)
        return name

    def over_row(self, expr: Expr, when: str = "true") -> str:
        is_sum = expr.detail == "sum"
        combined = (
            "{0} + {1}"
            if is_sum
            else "max({0}, {1})"
            if expr.kind == "int"
            else "select({0}, {1}, is_less({0}, {1}))"
        )
        initial = "0" if is_sum else "float_of(-0x800000)" if expr.kind == "float" else "-2147483648"
        total, earlier = self.fresh(), self.fresh()
        self.declare(total, initial, expr)
        is_long = self.sums_in_runs(expr, self.lanes)
        if is_long:
            self.declare(earlier, "0", expr)

        def add_column() -> None:
            self.assign(total, combined.format(total, self.emit(expr.args[0])))
            if is_long:
                self.line(f"if column / {self.lanes} % {RUN} == 0 {{ {earlier} += {total}; {total} = 0; }}")

        with self.only_if(when):
            self.columns(add_column)
        if is_long:
            self.assign(total, f"{total} + {earlier}")
        if (self.lanes, is_sum, expr.kind) == (GROUP, True, "float"):
            self.assign(total, f"group_sum({total}, item)")
            self.loop_turns += self._repeats * GROUP // 4
        elif self.lanes > 1:
            partial = f"partial_{TYPE_NAMES[expr.kind]}"
            self.line(f"{partial}[item] = {total}; workgroupBarrier(); {total} = {initial};")
            with self.loop(
                f"var other = item - lane; other < item - lane + {self.lanes}; other++", self.lanes
            ):
                self.assign(total, combined.format(total, f"{partial}[other]"))
            self.line("workgroupBarrier();")
        if self.lanes > 1:
            self.line("storageBarrier();")  # another lane may now store in place
        return total


def program(task: Map) -> Program:
    return MapPrinter(task).whole()
