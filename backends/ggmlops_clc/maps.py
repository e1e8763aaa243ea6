"""The template for Map tasks: a few work items, its lanes, share each tile and stride along its rows."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from ggmlops.kernels.expr import COLUMN, INDEX, ROW, Expr
from ggmlops.kernels.functions import PRIMITIVES
from ggmlops.kernels.printer import OPERATORS, Printer
from ggmlops.kernels.tasks import Map

from .program import ENTRY, Program, Tuning, text_of

_C_TYPES = {"float": "float", "int": "index", "bool": "int"}
_UNROLL = "#pragma unroll 4"  # several loads in flight


class MapPrinter(Printer):
    FORMS = OPERATORS | {
        "floordiv": "{0} / {1}",
        "where": "{0} ? {1} : {2}",
        "fma": "fma({0}, {1}, {2})",
        "to_float": "(float){0}",
        "to_int": "(int){0}",
        "quotient": "quotient({0}, {1})",
        "to_bits": "as_int({0})",
        "from_bits": "as_float((int){0})",
        **{name: name + "({0})" for name in PRIMITIVES},
    }

    def __init__(self, task: Map, tuning: Tuning) -> None:
        super().__init__(task)
        width, height, *outer = task.sizes
        self._tuning = tuning
        self._lanes = min(tuning.lanes, 16) if width <= 16 else tuning.lanes
        # On a GPU a work item keeps to one column if it can: that loop unrolls with no remainder.
        self._goes_down = tuning.is_gpu and not task.reduces_rows and (height >= 4 or width <= self._lanes)
        span, band = self._tile(width, height)
        pieces, bands = -(-width // span), -(-height // band)
        tiles = pieces * bands * math.prod(outer)
        self.groups = -(-tiles * self._lanes // tuning.group)

        count = self.number(tiles)
        self.line(f"int lane = get_local_id(0) % {self._lanes};")
        per_group = tuning.group // self._lanes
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
        with self.block("{ index i1 = top;" if task.reduces_rows else rows, "}"):
            self.bind(ROW, "i1")
            self.row()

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
        span = -(-width // max(width // elements, 1) // 32) * 32
        return span, max(elements // 2 // span, 1)

    def source(self) -> str:
        operands = self.task.operands
        args = [
            *(f"BUFFER(p{k})" for k in range(len(operands))),
            *(f"index a{k}" for k in range(len(self.numbers))),
        ]
        head = [
            text_of("prelude.cl"),
            f"typedef {'long' if self.task.needs_64_bits else 'int'} index;",
            f"kernel void {ENTRY}({', '.join(args)}) {{",
            *(f"    TYPED({operand.type}, p{k});" for k, operand in enumerate(operands)),
        ]
        return "\n".join([*head, *self.lines, "}"])

    def _take(self, start: str, stop: str, step: int, count: int, total: int) -> None:
        size, times = self.number(step), self.number(count)
        self.line(
            f"index {start} = rest % {times} * {size}, {stop} = min({start} + {size}, {self.number(total)});"
        )
        self.line(f"rest /= {times};")

    def declare(self, name: str, text: str, expr: Expr) -> None:
        self.line(f"{_C_TYPES[expr.kind]} {name} = {text};")

    def assign(self, name: str, text: str) -> None:
        self.line(f"{name} = {text};")

    def counted_loop(self, counter: str, count: str) -> AbstractContextManager[None]:
        return self.block(f"for (index {counter} = 0; {counter} < {count}; {counter}++) {{", "}")

    def constant(self, expr: Expr) -> str:
        if expr.kind != "float":
            return f"({expr.detail})"
        if math.isfinite(expr.detail):
            return f"({expr.detail!r}f)"
        return "NAN" if math.isnan(expr.detail) else "INFINITY" if expr.detail > 0 else "(-INFINITY)"

    def spread(self, value: str, expr: Expr) -> str:
        return value

    def load(self, expr: Expr, address: str, when: str | None = None) -> str:
        operand = expr.detail.operand
        text = f"load_{operand.type}({self.pointer(operand)}, {address})"
        return f"{when} ? {text} : 0" if when else text

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        operand = expr.detail.operand
        conditions = [when, self.task.reduces_rows and "!is_spare", COLUMN not in expr.free and "lane == 0"]
        guard = " && ".join(condition for condition in conditions if isinstance(condition, str))
        text = f"store_{operand.type}({self.pointer(operand)}, {address}, {value});"
        self.line(f"if ({guard}) {text}" if guard else text)

    def columns(self, body: Callable[[], None]) -> None:
        if self._goes_down:
            body()
            return
        if self._tuning.is_gpu:
            self.line(_UNROLL)
        with self.block(f"for (index i0 = first + lane; i0 < last; i0 += {self._lanes}) {{", "}"):
            self.bind(COLUMN, "i0")
            body()

    def over_row(self, expr: Expr) -> str:
        combined = "{0} + {1}" if expr.detail == "sum" else "{1} > {0} ? {1} : {0}"
        lowest = "-INFINITY" if expr.kind == "float" else "INT_MIN"
        total, initial = self.fresh(), "0" if expr.detail == "sum" else lowest
        self.declare(total, initial, expr)
        self.columns(lambda: self.assign(total, combined.format(total, self.emit(expr.args[0]))))
        if self._lanes > 1:
            partial = f"partial_{_C_TYPES[expr.kind]}"
            self.line(f"{partial}[get_local_id(0)] = {total};")
            self.line("barrier(CLK_LOCAL_MEM_FENCE);")
            self.assign(total, initial)
            with self.counted_loop("other", str(self._lanes)):
                self.assign(total, combined.format(total, f"{partial}[get_local_id(0) - lane + other]"))
            self.line("barrier(CLK_LOCAL_MEM_FENCE);")
        return total


def program(task: Map, tuning: Tuning, template: type[MapPrinter] = MapPrinter) -> Program:
    printer = template(task, tuning)
    integer = np.int64 if task.needs_64_bits else np.int32
    numbers = [integer(number) for number in printer.numbers]
    return Program(printer.source(), task.operands, numbers, printer.groups, tuning.group)
