"""The template for Map tasks: a few invocations, its lanes, share each tile and stride along its rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ggmlops.codegen.expr import COLUMN, INDEX, ROW, RUN, Expr, unrolled
from ggmlops.codegen.map import Map
from ggmlops.codegen.printer import meetings
from ggmlops.core.integers import ceil_div

from .printer import TYPE_NAMES, Program, WgslPrinter
from .tiles import AHEAD, FEW_ELEMENTS, LIGHT, Tile, in_a_word


class MapPrinter(WgslPrinter):
    def __init__(self, task: Map, tile: Tile) -> None:
        super().__init__(task)
        self.items, self.lanes, self.span, self._band, self._ahead, _, self._abreast = tile
        self._is_unrolling = False
        axes, outer = self._axes(), task.sizes[2:]
        tiles = math.prod(ceil_div(total, step) for *_, step, total in axes) * math.prod(outer)
        self.groups = ceil_div(tiles * self.lanes, self.items)
        self.declarations += [
            f"var<workgroup> partial_{type}: array<{type}, GROUP>;" for type in ("f32", "i32")
        ]

        if self.lanes == self.items:
            own = "0"  # so that a compiler sees the whole group agree
        else:
            own = f"invocation % {self._abreast}" if self._abreast > 1 else f"invocation / {self.lanes}"
        self.line(f"let lane = item / {self._abreast} % {self.lanes};")
        self.line(f"var rest = u32(group) * {self.items // self.lanes} + {own};")
        self.line(f"let is_spare = i32(rest) >= {self.number(tiles)};")
        self.line(f"if is_spare {{ {'rest = 0' if task.reduces_rows else 'return'}; }}")
        goes_down = task.transposed and tile.form != "staged"  # neighbouring tiles then share their loads
        for start, stop, step, total in reversed(axes) if goes_down else axes:
            size = self.number(step)
            self.line(f"let {start} = {self._digit(ceil_div(total, step))} * {size};")
            self.line(f"let {stop} = min({start} + {size}, {self.number(total)});")
        for axis, count in enumerate(outer, 2):
            self.line(f"let at{axis} = {self._digit(count) if axis <= len(outer) else 'i32(rest)'};")
            self.bind(INDEX[axis], f"at{axis}")
        if task.only_if is not None:
            self.line(f"if !{self.emit(task.only_if)} {{ return; }}")
        self.hoist(task.stores)
        self._rows()

    def _axes(self) -> list[tuple[str, str, int, int]]:
        """The names of a tile's ends, its size and the task's."""
        width, height = self.task.sizes[:2]
        return [("first", "last", self.span, width), ("top", "bottom", self._band, height)]

    def _digit(self, count: int) -> str:
        """The tile's place on its next axis."""
        name, size = self.fresh(), self.number(count)
        self.line(f"let {name} = i32(rest % u32({size})); rest /= u32({size});")
        return name

    def _rows(self) -> None:
        with (
            self.block("{ let row = top;", "}")
            if self.task.has_loops
            else self.loop("var row = top; row < bottom; row++", self._band)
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
            yield [f"(column + {k})" for k in self._distances(neighbours)]

    def _distances(self, neighbours: int) -> list[int]:
        """Of a lane's columns in one turn, from its first."""
        return [k // neighbours * neighbours * self.lanes + k % neighbours for k in range(self._ahead)]

    def _in_column(self, column: str, exprs: Sequence[Expr]) -> list[str]:
        with self.scope():
            self._go_to(f"min({column}, last - 1)")
            return [self.emit(each) for each in exprs]

    def _go_to(self, place: str) -> None:
        self.bind(COLUMN, place)

    def row(self) -> None:
        stores = [store for store in self.task.stores if COLUMN in store.free]
        if self._ahead == 1 or not stores:
            return super().row()
        self.hoist(self.task.stores)
        with self._several_columns(max(map(in_a_word, stores))) as columns:
            made = [
                self._in_column(column, [x for store in stores for x in store.args]) for column in columns
            ]
            exist = [f"({column} < last)" for column in columns]
            # With a test for each store alone, a compiler moves each load behind it, and they go one by one.
            with self.block(f"if {' & '.join(exist)} {{"):
                self._store_all(stores, made, ["true"] * len(exist))
            with self.block("} else {", "}"):
                self._store_all(stores, made, exist)
        return self.stores([store for store in self.task.stores if store not in stores])

    def _store_all(self, stores: Sequence[Expr], made: Sequence[Sequence[str]], exist: Sequence[str]) -> None:
        """`made` has the names of every store's arguments, for each column."""
        remaining = [*map(iter, made)]
        for store in stores:
            names, count = [[next(each) for _ in store.args] for each in remaining], in_a_word(store)
            for k in range(0, len(made), count):
                self._store_run(store, exist[k : k + count], names[k : k + count])

    def _store_run(self, store: Expr, exist: Sequence[str], names: Sequence[Sequence[str]]) -> None:
        """Elements that fill a word go at once, which spares two atomic operations for each."""
        conditions = [" & ".join([exists, *each[2:]]) for exists, each in zip(exist, names, strict=True)]
        (start, *others), values = ([each[k] for each in names] for k in range(2))
        k = self.position(store.detail.operand)
        if others:
            follow = [f"({at} == {start} + {n})" for n, at in enumerate(others, 1)]
            self.line(
                f"if {' & '.join(['!is_spare', *conditions, *follow, f'(gap_to_word{k}({start}) == 0)'])} {{"
            )
            self.line(f"    store_word{k}({start}, vec{len(values)}({', '.join(values)}));")
        with self.block("} else {" if others else "{", "}"):
            for address, value, condition in zip((start, *others), values, conditions, strict=True):
                self.store(store, address, value, condition)

    def _fold(self, expr: Expr) -> str:
        is_long = expr.args[0].op == "arg" and expr.args[0].detail >= 2 * AHEAD and not self._is_unrolling
        if not is_long or self.task.weight > LIGHT or self.task.elements < FEW_ELEMENTS:
            return super()._fold(expr)
        self._is_unrolling = True
        totals = self.emit(unrolled(expr, AHEAD))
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
            for apart, count in meetings(self.lanes):
                distance = apart * self._abreast
                first = f"(item & ~{(count - 1) * distance})"
                self.line(f"{partial}[item] = {total}; workgroupBarrier(); {total} = {initial};")
                for k in range(count):
                    self.assign(total, combined.format(total, f"{partial}[{first} + {k * distance}]"))
                self.line("workgroupBarrier();")
        if self.lanes > 1:
            self.line("storageBarrier();")  # another lane may now store in place
        return total
