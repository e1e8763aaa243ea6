"""The template for Map tasks: a few invocations, its lanes, share each tile and stride along its rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ggmlops.codegen.expr import COLUMN, INDEX, ROW, RUN, Expr, unrolled
from ggmlops.codegen.map import Map
from ggmlops.codegen.printer import meetings
from ggmlops.core.integers import ceil_div, round_up
from ggmlops.core.types import TYPES

from .printer import TYPE_NAMES, Program, WgslPrinter

GROUP = 64
_WIDE_GROUP = 256
_FEW_ELEMENTS, _MANY_ELEMENTS = 2**15, 2**20
_FEW_ROWS = 512
_AHEAD = 4  # loads that start together. WGSL's loops are not unrolled, so each would wait for the last.
_LIGHT = 200  # the weight of a formula that is worth printing so often
_EACH = 16
_TURNED_LANES = 8


class Tile(NamedTuple):
    items: int  # in a group
    lanes: int
    span: int  # columns
    band: int = 1  # rows
    ahead: int = 1  # columns that a lane takes at once


def choose_tile(task: Map) -> Tile:
    width = task.sizes[0]
    lanes = GROUP if width > 16 else 16 if width > 2 else 1
    is_light = task.weight <= _LIGHT and not task.has_folds
    if task.reduces_rows:  # lanes meet at barriers, so all of a group must do equally many rows
        if task.rows <= _FEW_ROWS and width >= _AHEAD * _WIDE_GROUP:
            return Tile(_WIDE_GROUP, _WIDE_GROUP, width, 1, 2 * _AHEAD if is_light else 1)
        is_long = width >= _AHEAD * lanes and task.elements >= _MANY_ELEMENTS
        return Tile(GROUP, lanes, width, 1, _AHEAD if is_light and is_long else 1)
    if task.elements >= _MANY_ELEMENTS and is_light and task.transposed:  # whole sectors, both ways
        return Tile(_WIDE_GROUP, _TURNED_LANES, _TURNED_LANES * _EACH, 1, _AHEAD)
    if task.elements >= _MANY_ELEMENTS and is_light and width >= _AHEAD * 12:
        lanes = GROUP if width >= _AHEAD * 48 else 16
        span = round_up(ceil_div(width, max(width // (lanes * _EACH), 1)), lanes * _AHEAD)
        return Tile(GROUP, lanes, span, max(lanes * _EACH // span, 1), _AHEAD)
    each = 1 if task.elements <= _FEW_ELEMENTS or task.has_folds else 4
    span = min(width, lanes * each)
    return Tile(GROUP, lanes, span, max(lanes * each // max(span, lanes), 1))


class MapPrinter(WgslPrinter):
    def __init__(self, task: Map, tile: Tile) -> None:
        super().__init__(task)
        width, height, *outer = task.sizes
        self.items, self.lanes, self.span, band, self._ahead = tile
        self._is_unrolling = False
        pieces, bands = ceil_div(width, self.span), ceil_div(height, band)
        tiles = pieces * bands * math.prod(outer)
        self.groups = ceil_div(tiles * self.lanes, self.items)
        self.declarations += [
            f"var<workgroup> partial_{type}: array<{type}, GROUP>;" for type in ("f32", "i32")
        ]

        self.line(f"let lane = item % {self.lanes};")
        self.line(f"var rest = u32(group) * {self.items // self.lanes} + invocation / {self.lanes};")
        self.line(f"let is_spare = i32(rest) >= {self.number(tiles)};")
        self.line(f"if is_spare {{ {'rest = 0' if task.reduces_rows else 'return'}; }}")
        axes = [("first", "last", self.span, pieces, width), ("top", "bottom", band, bands, height)]
        for start, stop, step, count, total in axes[:: -1 if task.transposed else 1]:
            size, times = self.number(step), self.number(count)
            self.line(f"let {start} = i32(rest % u32({times})) * {size}; rest /= u32({times});")
            self.line(f"let {stop} = min({start} + {size}, {self.number(total)});")
        for axis, size in enumerate(map(self.number, outer), 2):
            self.line(f"let at{axis} = i32(rest % u32({size})); rest /= u32({size});")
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
        return self.program(self.items, self.groups)

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        conditions = [when, self.task.reduces_rows and "!is_spare", COLUMN not in expr.free and "(lane == 0)"]
        super().store(expr, address, value, " & ".join(each for each in conditions if isinstance(each, str)))

    def columns(self, body: Callable[[], None]) -> None:
        head = f"var column = first + lane; column < last; column += {self.lanes}"
        with self.loop(head, ceil_div(self.span, self.lanes)):
            self.bind(COLUMN, "column")
            body()

    @contextmanager
    def _several_columns(self, neighbours: int = 1) -> Iterator[list[str]]:
        """A loop with `ahead` columns in each turn, in runs of `neighbours`. Some may lie beyond the last."""
        step = self.lanes * self._ahead
        head = f"var column = first + lane * {neighbours}; column < last; column += {step}"
        with self.loop(head, ceil_div(self.span, step)):
            yield [
                f"(column + {k // neighbours * neighbours * self.lanes + k % neighbours})"
                for k in range(self._ahead)
            ]

    def _in_column(self, column: str, exprs: Sequence[Expr]) -> list[str]:
        with self.scope():
            self.bind(COLUMN, f"min({column}, last - 1)")
            return [self.emit(each) for each in exprs]

    def row(self) -> None:
        stores = [store for store in self.task.stores if COLUMN in store.free]
        if self._ahead == 1 or not stores:
            return super().row()
        self.hoist(self.task.stores)
        sharing = [max(4 // TYPES[store.detail.operand.type].size, 1) for store in stores]
        with self._several_columns(max(sharing)) as columns:
            made = [
                iter(self._in_column(column, [x for store in stores for x in store.args]))
                for column in columns
            ]
            for store, count in zip(stores, sharing, strict=True):
                names = [[next(each) for _ in store.args] for each in made]
                for k in range(0, len(columns), count):
                    self._store_run(store, columns[k : k + count], names[k : k + count])
        return self.stores([store for store in self.task.stores if store not in stores])

    def _store_run(self, store: Expr, columns: Sequence[str], names: Sequence[Sequence[str]]) -> None:
        """Elements that fill a word go at once, which spares two atomic operations for each."""
        conditions = [
            " & ".join([f"({column} < last)", *each[2:]]) for column, each in zip(columns, names, strict=True)
        ]
        (start, *others), values = ([each[k] for each in names] for k in range(2))
        k = self.position(store.detail.operand)
        if others:
            follow = [f"({at} == {start} + {n})" for n, at in enumerate(others, 1)]
            self.line(f"if {' & '.join(['!is_spare', *conditions, *follow, f'starts_word{k}({start})'])} {{")
            self.line(f"    store_word{k}({start}, vec{len(values)}({', '.join(values)}));")
        with self.block("} else {" if others else "{", "}"):
            for address, value, condition in zip((start, *others), values, conditions, strict=True):
                self.store(store, address, value, condition)

    def _fold(self, expr: Expr) -> str:
        is_long = expr.args[0].op == "arg" and expr.args[0].detail >= 2 * _AHEAD and not self._is_unrolling
        if not is_long or self.task.weight > _LIGHT or self.task.elements < _FEW_ELEMENTS:
            return super()._fold(expr)
        self._is_unrolling = True
        totals = self.emit(unrolled(expr, _AHEAD))
        self._is_unrolling = False
        return totals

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

        def add(terms: Sequence[str]) -> None:
            for term in terms:
                self.assign(total, combined.format(total, term))
            if is_long:
                turn = f"column / {self.lanes * self._ahead} % {RUN // self._ahead}"
                self.line(f"if {turn} == 0 {{ {earlier} += {total}; {total} = 0; }}")

        with self.only_if(when):
            if self._ahead == 1:
                self.columns(lambda: add([self.emit(expr.args[0])]))
            else:
                with self._several_columns() as columns:
                    terms = [self._in_column(column, expr.args[:1])[0] for column in columns]
                    add(
                        [f"select({initial}, {x}, {at} < last)" for x, at in zip(terms, columns, strict=True)]
                    )
        if is_long:
            self.assign(total, f"{total} + {earlier}")
        if (self.lanes, is_sum, expr.kind) == (self.items, True, "float"):
            self.assign(total, f"group_sum({total}, item)")
            self.loop_turns += self._repeats * self.items // 4
        elif self.lanes > 1:
            partial = f"partial_{TYPE_NAMES[expr.kind]}"
            for distance, count in meetings(self.lanes):
                first = f"(item & ~{(count - 1) * distance})"
                self.line(f"{partial}[item] = {total}; workgroupBarrier(); {total} = {initial};")
                for k in range(count):
                    self.assign(total, combined.format(total, f"{partial}[{first} + {k * distance}]"))
                self.line("workgroupBarrier();")
        if self.lanes > 1:
            self.line("storageBarrier();")  # another lane may now store in place
        return total


def program(task: Map) -> Program:
    return MapPrinter(task, choose_tile(task)).whole()
