"""The template for Map tasks: each Triton program does one tile of rows and columns."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from typing import Any

from ggmlops.codegen.expr import COLUMN, INDEX, ROW, RUN, Expr, arg
from ggmlops.codegen.functions import PRIMITIVES
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import PRODUCT, SECOND_PRODUCT, MatMul
from ggmlops.codegen.printer import OPERATORS, Printer
from ggmlops.core.integers import ceil_div
from ggmlops.runtime.backend import Call

from ..compiler import KernelLaunch, jit_source, typed
from ..hardware import gpu_of
from . import access
from .map_tiles import Ored, Paired, Tile, Transposing, choose_tile, fill

_LOADS_IN_FLIGHT = 8
_WORTH_A_KERNEL = 2**20
_MINUS_ONE = arg(-1)


def _negated(expr: Expr) -> int | None:
    """Which argument an operation negates, if it is an integer's `0 - x` or `x * -1`."""
    if expr.kind != "int" or expr.op not in ("sub", "mul"):
        return None
    which, constant = (1, 0) if expr.op == "sub" else (0, -1)
    other = expr.args[1 - which]
    return which if (other.op, other.detail) == ("const", constant) else None


def _range_test(expr: Expr) -> tuple[Expr, Expr] | None:
    """The x and the n of `(x >= 0) & (x < arg(n))`, which is one comparison without a sign."""
    if expr.op != "and" or [each.op for each in expr.args] != ["le", "lt"]:
        return None
    (low, value), (same, limit) = (each.args for each in expr.args)
    is_range = value is same and (low.op, low.detail, limit.op) == ("const", 0, "arg") and limit.detail >= 0
    return (value, limit) if is_range else None


def _steps(offset: Expr) -> list[Expr]:
    """Its terms, with all that precede the first one that moves with the column as one."""
    if offset.op != "add" or COLUMN not in offset.free:
        return [offset]
    return [*_steps(offset.args[0]), offset.args[1]]


class MapPrinter(Printer):
    FORMS = OPERATORS | {
        "where": "tl.where({0}, {1}, {2})",
        "fma": "tl.fma({0}, {1}, {2})",
        "to_float": "{0}.to(tl.float32)",
        "as_f16": "{0}.to(tl.float16).to(tl.float32)",
        "to_int": "{0}.to(tl.int32).to(INT)",
        "quotient": "tl.div_rn({0}, {1})",
        "to_bits": "{0}.to(tl.int32, bitcast=True).to(INT)",
        "from_bits": "{0}.to(tl.int32).to(tl.float32, bitcast=True)",
        **{name: f"tl.{name}({{0}})" for name in PRIMITIVES},
        "running_sum": "tl.cumsum({0}, 1)",
        "largest": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
        "fabs": "tl.abs({0})",
        "sqrt": "tl.sqrt_rn({0})",
    }

    def __init__(self, task: Map, tile: Tile) -> None:
        super().__init__(task)
        self._tile = tile
        width = task.sizes[0]
        # Wide loads need Triton to see that rows start on whole vectors. Each such fact costs a compile.
        has_vectors = tile.rows * tile.columns > 32 * tile.warps
        self._alignment = math.gcd(width, 8) if width % 4 == 0 and has_vectors else 1
        self._width = self._hinted(width)
        self._loops = task.reduces_rows and width > tile.columns
        self._row_axes = {ROW}
        self._counts_narrowly = False
        self._reciprocals: dict[Expr, str] = {}

    def kernel(self) -> tuple[str, int]:
        """The source of a whole kernel, and its number of programs."""
        task = self.task
        tile = self._tile
        width, height, *outer = self.task.sizes
        # A tile keeps to one plane, whose indices are then scalars, unless planes are too low to fill it.
        spans_planes = bool(outer) and fill(height, tile.rows) < 0.75 and not task.transposed
        self._row_axes = set(INDEX[1:]) if spans_planes else {ROW}
        pieces = 1 if task.reduces_rows else ceil_div(width, tile.columns)
        rows = task.rows if spans_planes else height
        bands = ceil_div(rows, tile.rows)

        self._counts_narrowly = task.elements < 2**30  # dividing 64 bits takes a hundred instructions
        self.line("rest = tl.program_id(0)" + ("" if self._counts_narrowly else ".to(INT)"))
        self._take("piece", pieces)
        self._take("band", bands)
        self.line(f"row = band * {tile.rows} + tl.arange(0, {tile.rows})[:, None]")
        limit = self._hinted(rows) if task.transposed else self.number(rows)
        self.line(f"in_rows = {self._below('row', limit, rows % tile.rows == 0)}")
        self.bind(ROW, "row.to(INT)")
        if spans_planes:
            self.line("rest = row")
        for axis in range(1 if spans_planes else 2, len(task.sizes)):
            self._take(f"i{axis}", task.sizes[axis], is_last=axis == len(task.sizes) - 1)
            self.bind(INDEX[axis], f"i{axis}.to(INT)")
        self.line("wait_when_ready(OVERLAPS, READY)" if tile.brief else "wait_for_turn(OVERLAPS)")
        if task.only_if is not None:
            self.assign("in_rows", f"in_rows & {self.emit(task.only_if)}")
        if not self._loops:
            self._columns_from(f"piece * {tile.columns}")
        if tile.brief and task.reduces_rows:
            self._load_first()
        self.row()
        return self._source([], ["OVERLAPS: tl.constexpr"]), pieces * bands * (task.rows // rows)

    def _load_first(self) -> None:
        """No load passes a reduction's barrier, so it would only start once the earlier ones were back."""
        indices = set(INDEX)
        for load in sorted(self.task.loads, key=lambda each: len(each.free)):
            if load.free <= indices:
                self.emit(load)

    def epilogue(self) -> str:
        """The source of a function that a product calls with each tile of its sums."""
        given = {
            PRODUCT: "total",
            SECOND_PRODUCT: "second_total",
            COLUMN: "i0",
            ROW: "row",
            INDEX[2]: "i2",
            INDEX[3]: "i3",
        }
        for expr, name in given.items():
            self.bind(expr, name)
        self.row()
        return self._source([*given.values(), "in_columns", "in_rows"], [])

    def value(self) -> str:
        """The source of a function that gives the task's one value for a tile. Its rows are on axis 2."""
        self._row_axes = {INDEX[2]}
        names = [f"i{axis}" for axis in range(len(self.task.sizes))]
        for index, name in zip(INDEX, names, strict=False):
            self.bind(index, f"tl.cast({name}, INT)")
        self.line(f"return {self.emit(*self.task.stores)}")
        return self._source([*names, "in_columns", "in_rows"], [])

    def _source(self, leading: list[str], trailing: list[str]) -> str:
        pointers, numbers = (range(len(each)) for each in (self.task.operands, self.numbers))
        names = [*leading, *(f"p{k}" for k in pointers), *(f"n{k}" for k in numbers), *trailing]
        casts = [f"    a{k} = tl.cast(n{k}, INT)" for k in numbers]
        text = "\n".join([f"def kernel({', '.join(names)}):", *casts, *self.lines, ""])
        text = text.replace("READY", " | ".join(["piece", "band", *(f"n{k}" for k in numbers)]))
        bits = 64 if self.task.needs_64_bits else 32
        return text.replace("INT", f"tl.int{bits}").replace("UNSIGNED", f"tl.uint{bits}")

    def _below(self, index: str, limit: str, is_certain: bool) -> str:
        """A large task that is brief, or loads one by one, is worth a kernel that tests no edge."""
        task, tile = self.task, self._tile
        is_costly = tile.singly or tile.brief or task.transposed or isinstance(task, Transposing)
        if is_certain and is_costly and task.elements >= _WORTH_A_KERNEL:
            return f"tl.full({index}.shape, 1, tl.int1)"
        return f"{index} < {limit}"

    def _take(self, name: str, count: int, is_last: bool = False) -> None:
        if is_last:
            self.assign(name, "rest")
        else:
            size = arg(count)
            self.assign("above", self._quotient("rest", size, self._counts_narrowly))
            self.assign(name, f"rest - above * {self.emit(size)}.to(rest.dtype)")
            self.assign("rest", "above")

    def _quotient(self, number: str, divisor: Expr, is_narrow: bool = False) -> str:
        if (self.task.needs_64_bits and not is_narrow) or divisor.op not in ("arg", "stride"):
            return f"{number} // {self.emit(divisor)}"
        if divisor not in self._reciprocals:
            self._reciprocals[divisor] = ", ".join(
                map(self.number, access.reciprocal(max(divisor.detail, 1)))
            )
        return f"divided({number}, {self._reciprocals[divisor]})"

    def operation(self, expr: Expr, names: Sequence[str]) -> str:
        if (negated := _negated(expr)) is not None:
            # NVIDIA's assembler drops a negation when it joins two integer maxima into one instruction.
            return f"{names[negated]} * {self.emit(_MINUS_ONE)}"
        if within := _range_test(expr):
            value, limit = (f"{self.emit(each)}.to(UNSIGNED)" for each in within)
            return f"{value} < {limit}"
        if expr.op == "running_sum":
            names = [f"({self.spread(names[0], expr)})"]
        if expr.op not in ("floordiv", "mod") or expr.args[1].op not in ("arg", "stride"):
            return super().operation(expr, names)
        whole = self._quotient(names[0], expr.args[1])
        return whole if expr.op == "floordiv" else f"{names[0]} - {whole} * {names[1]}"

    def _hinted(self, value: int) -> str:
        if self._alignment > 1 and value % self._alignment == 0:
            return f"({self.number(value // self._alignment)} * {self._alignment})"
        return self.number(value)

    def argument(self, expr: Expr) -> str:
        return self._hinted(expr.detail) if expr.op == "stride" else self.number(expr.detail)

    def constant(self, expr: Expr) -> str:
        if expr.kind == "float":
            return f"tl.full((), float('{expr.detail}'), tl.float32)"
        return f"tl.full((), {expr.detail}, INT)"

    def counted_loop(self, counter: str, count: str) -> AbstractContextManager[None]:
        return self.block(f"for {counter} in tl.range({count}, loop_unroll_factor={_LOADS_IN_FLIGHT}):")

    def trips(self, count: Expr) -> str:
        return f"tl.max({self.emit(count)})" if count.free & self._row_axes else self.emit(count)

    def _filled(self, value: str, expr: Expr) -> str:
        dtype = "tl.float32" if expr.kind == "float" else "INT"
        return f"tl.full(({self._tile.rows}, {self._tile.columns}), {value}, {dtype})"

    def spread(self, value: str, expr: Expr) -> str:
        return f"{self._filled('0', expr)} + {value}"

    def _mask(self, expr: Expr, when: str | None) -> str:
        in_rows = bool(expr.free & self._row_axes)
        in_columns = COLUMN in expr.free
        return " & ".join(["in_rows"] * in_rows + ["in_columns"] * in_columns + [str(when)] * bool(when))

    def _place(self, expr: Expr, address: str) -> str:
        pointer = self.pointer(expr.detail.operand)
        offset = expr.args[0]
        is_transposed = isinstance(self.task, Transposing) and expr.op == "load" and ROW in offset.free
        if not (is_transposed or (self._tile.singly and COLUMN in offset.free)):
            return f"{pointer} + {address}"
        *shared, address = map(self.emit, _steps(offset))  # a row's pointer then serves many loads
        pointer = " + ".join([pointer, *shared])
        return f"one_each({pointer}, {address}, {'2, 1' if is_transposed else '1, 2'})"

    def load(self, expr: Expr, address: str, when: str | None = None) -> str:
        place = self._place(expr, address)
        mask = self._mask(expr, when)
        raw = f"load({place}, {mask})" if mask else f"tl.load({place})"
        if expr.detail.operand.type == "bf16":
            return f"from_bf16({raw})"
        return f"{raw}.to({'tl.float32' if expr.kind == 'float' else 'INT'})"

    def _stored(self, expr: Expr, value: str, when: str | None = None) -> tuple[str, str]:
        """The value and the mask."""
        value = f"to_bf16({value})" if expr.detail.operand.type == "bf16" else value
        return value, self._mask(expr, when) or "in_rows"

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        verb = "set_bits" if isinstance(self.task, Ored) else "store"
        self.line(f"{verb}({self._place(expr, address)}, {', '.join(self._stored(expr, value, when))})")

    def stores(self, stores: Sequence[Expr]) -> None:
        if not isinstance(self.task, Paired):
            return super().stores(stores)
        given = [self._stored(store, *map(self.emit, store.args[1:])) for store in stores]
        for store, first, second in zip(stores, given, given[len(given) // 2 :], strict=False):
            place = (
                f"{self.pointer(store.detail.operand)} + {self.spread(self.emit(store.args[0]), INDEX[0])}"
            )
            self.line(f"store_pair({place}, {first[0]}, {second[0]}, {first[1]}, {second[1]})")
        return None

    def _columns_from(self, start: str) -> None:
        self.line(f"i0 = {start} + tl.arange(0, {self._tile.columns})[None, :]")
        self.line(
            f"in_columns = {self._below('i0', self._width, self.task.sizes[0] % self._tile.columns == 0)}"
        )
        self.bind(COLUMN, "i0.to(INT)")

    def columns(self, body: Callable[[], None]) -> None:
        if self._loops:
            with self.block(f"for start in range(0, {self._width}, {self._tile.columns}):"):
                self._columns_from("start")
                body()
        else:
            body()

    def over_some_rows(self, expr: Expr, when: str) -> str:
        """The whole tile does the work if one of its rows needs it."""
        result = self.fresh()
        is_by_row = self._loops or bool(expr.free & self._row_axes)
        dtype = "tl.float32" if expr.kind == "float" else "INT"
        self.assign(result, f"tl.full({(self._tile.rows, 1) if is_by_row else ()}, 0, {dtype})")
        with self.only_if(f"tl.max(tl.where({when} & in_rows, 1, 0)) > 0"):
            self.hoist(expr.args[:1])
            self.assign(result, f"{result} + {self.over_row(expr)}")
        return result

    def over_row(self, expr: Expr) -> str:
        lowest = "float('-inf')" if expr.kind == "float" else str(-(2**31))
        total = self.fresh()
        neutral = lowest if expr.detail == "max" else "0"
        if not self._loops and (expr.detail, expr.kind) != ("max", "float"):  # which must pass over NaN
            terms = f"tl.where(in_columns, {self.emit(expr.args[0])}, {neutral})"
            by_row = f"tl.{expr.detail}({terms}, 1)"
            return f"{by_row}[:, None]" if expr.free & self._row_axes else f"shared_by_rows({by_row})"
        self.assign(total, self._filled(neutral, expr))
        if earlier := self.sums_in_runs(expr, self._tile.columns) and self.fresh():
            self.assign(earlier, total)

        def add_columns() -> None:
            value = f"tl.where(in_columns, {self.emit(expr.args[0])}, {neutral})"
            self.assign(
                total, f"{total} + {value}" if expr.detail == "sum" else f"tl.maximum({total}, {value})"
            )
            if earlier:
                with self.only_if(f"start % {RUN * self._tile.columns} == 0"):
                    self.line(f"{earlier}, {total} = {earlier} + {total}, {self._filled('0', expr)}")

        self.columns(add_columns)
        return f"tl.{expr.detail}({total}{f' + {earlier}' if earlier else ''}, 1)[:, None]"


@cache
def _kernel(source: str, numbers: int) -> Any:
    return jit_source(source, vars(access), [f"n{k}" for k in range(numbers)])


@lru_cache(maxsize=4096)
def _program(task: Map, tile: Tile, template: type[MapPrinter]) -> tuple[Any, list[int], int]:
    printer = template(task, tile)
    source, programs = printer.kernel()
    return _kernel(source, len(printer.numbers)), printer.numbers, programs


@lru_cache(maxsize=4096)
def _function(task: Map, tile: Tile, source: Callable[[MapPrinter], str]) -> tuple[Any, list[int]]:
    printer = MapPrinter(task, tile)
    return _kernel(source(printer), 0), printer.numbers


def function(
    task: Map, tile: Tile, call: Call, source: Callable[[MapPrinter], str]
) -> tuple[Any, tuple[Any, ...]]:
    """A Map for a hand-written kernel to call, and the arguments that it takes after the tile's own."""
    jitted, numbers = _function(task, tile, source)
    return jitted, (*(typed(operand, call) for operand in task.operands), *numbers)


def epilogue_function(product: MatMul, tile: Tile, call: Call) -> tuple[Any, tuple[Any, ...]]:
    return function(product.epilogue_or_store, tile, call, MapPrinter.epilogue)


def launch(
    task: Map, call: Call, tile: Tile | None = None, template: type[MapPrinter] = MapPrinter
) -> KernelLaunch:
    memory = [typed(operand, call) for operand in task.operands]
    tile = tile or choose_tile(task, gpu_of(memory[0].device) is not None)
    kernel, numbers, programs = _program(task, tile, template)
    options = {"num_warps": tile.warps}
    return KernelLaunch(kernel, (programs,), [*memory, *numbers], options, registers=tile.registers)
