"""A Scan in CUDA C. A few lanes of a warp share a row, each with some quads of its columns.

Each step waits for the last, so its loads start some steps before it. Triton would spread a row over a whole
warp, and pass each small load through shared memory.
"""

from collections.abc import Callable
from functools import lru_cache, partial

from ggmlops.codegen.expr import COLUMN, INDEX, Expr, arg
from ggmlops.codegen.map import Map
from ggmlops.codegen.scan import STEP, Scan, ScanPrinter
from ggmlops.core.integers import ceil_div, power_of_two
from ggmlops.runtime.backend import Call
from ggmlops.runtime.task import Operand

from . import nvrtc
from .formulas import CudaPrinter, Function
from .map_tiles import follows_columns
from .nvrtc import Program, address, source_of, text_of

_MANY_STEPS = 4
_WIDEST = 512
_EACH = 16  # columns of a lane
_ENOUGH_LANES = 2**14  # with fewer, each takes fewer columns
_HELD_LOADS = 200  # registers
_THREADS = 32
_ENTRY = """extern "C" __global__ __launch_bounds__(THREADS) void kernel(Operands operands) {
    wait_for_turn();
    scan(operands, blockIdx.x * THREADS + threadIdx.x);
}"""
_Loaded = dict[tuple[Expr, int], str]  # by the load and the lane's column


def takes(task: Scan) -> bool:
    is_plain = task.sizes[0] <= _WIDEST and task.sizes[0] % 4 == 0 and not task.has_folds
    return is_plain and task.elements < 2**31 and (task.steps >= _MANY_STEPS or not task.has_packed_rows)


class _Printer(ScanPrinter, CudaPrinter):
    def __init__(self, task: Scan, aligned: frozenset[Operand]) -> None:
        super().__init__(task)
        width = power_of_two(task.sizes[0])
        self._aligned = aligned
        # With few steps a transposed state is the cost, and several rows to a warp share its sectors.
        wanted = power_of_two(task.rows * width // _ENOUGH_LANES, 4) if task.steps >= _MANY_STEPS else 8
        self._each = min(max(wanted, width // 32), _EACH, width)
        self.lanes = width // self._each
        self._is_whole = width == task.sizes[0]
        self._column = 0
        self._loaded: _Loaded = {}
        self.line(f"int lane = thread % {self.lanes};")
        self.line(f"bool is_spare = thread / {self.lanes} >= {self.emit(arg(task.rows))};")
        self.line(f"Index rest = is_spare ? 0 : thread / {self.lanes};")
        for axis, size in enumerate(map(self.emit, map(arg, task.sizes[1:])), 1):
            self.line(f"Index i{axis} = rest % {size}; rest /= {size};")
            self.bind(INDEX[axis], f"i{axis}")
        for k in range(0, self._each, 4):  # a quad beyond the row repeats the first
            self.line(f"Index quad{k} = {k * self.lanes} + 4 * lane;")
            self.line(
                f"bool has{k} = {'true' if self._is_whole else f'quad{k} < {self.emit(arg(task.sizes[0]))}'};"
            )
            self.line(f"quad{k} = has{k} ? quad{k} : 0;")
        self.line(f"float state[{self._each}];")
        self.row()

    def kept(self) -> str:
        return f"state[{self._column}]"

    def spread(self, value: str, expr: Expr) -> str:
        return value

    def assign(self, name: str, text: str) -> None:
        self.line(f"{name} = {text};")

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        own = f"has{self._column & -4}" if COLUMN in expr.free else "lane == 0"
        super().store(expr, address, value, " && ".join(["!is_spare", own, *filter(None, [when])]))
        self.line(self.deferred.pop())

    def columns(self, body: Callable[[], None]) -> None:
        for column in range(self._each):
            self._column = column
            with self.scope():
                self.bind(COLUMN, f"(quad{self._column & -4} + {self._column % 4})")
                for (load, own), name in self._loaded.items():
                    if own == column:
                        self.bind(load, name)
                body()

    def over_row(self, expr: Expr) -> str:
        sums = [self.fresh() for _ in range(2)]  # which do not wait for each other
        self.line(f"float {sums[0]} = 0, {sums[1]} = 0;")
        self.columns(
            lambda: self.line(
                f"if (has{self._column & -4}) {sums[self._column % 2]} += {self.emit(expr.args[0])};"
            )
        )
        return f"sum_over_lanes<{self.lanes}>({' + '.join(sums)})"

    def row(self) -> None:
        task = self.task
        self.hoist(task.stores)
        self.start()
        done = self._with_loads_ahead() if task.steps >= _MANY_STEPS else "0"
        with self.block(f"for (Index t = {done}; t < {self.emit(arg(task.steps))}; t++) {{", "}"):
            self.bind(STEP, "t")
            self.step()
            if task.saves:
                with self.block(f"if (t >= {self.emit(task.first_saved)}) {{", "}"):
                    self.save()

    def _with_loads_ahead(self) -> str:
        """The steps before any state is saved. Gives their number."""
        task = self.task
        loads = [load for load in Map((1,), task.output).loads if STEP in load.free]
        held = sum(self._each if COLUMN in load.free else 1 for load in loads)
        ahead = min(max(_HELD_LOADS // held, 1), 8)
        unsaved = task.first_saved.detail if task.saves else task.steps
        early = self.emit(arg(unsaved // ahead * ahead))
        last = self.emit(arg(task.steps - 1))
        slots = [self._load(loads, f"min((Index){k}, {last})") for k in range(ahead)]
        with self.block(f"for (Index t = 0; t < {early}; t += {ahead}) {{", "}"):
            for k, slot in enumerate(slots):
                self._step_with(slot, f"(t + {k})")
                for place, name in self._load(loads, f"min(t + {k + ahead}, {last})").items():
                    self.assign(slot[place], name)
        return early

    def _step_with(self, loaded: _Loaded, step: str) -> None:
        with self.scope():
            self.bind(STEP, step)
            self._loaded = loaded
            for (load, _), name in loaded.items():
                if COLUMN not in load.free:
                    self.bind(load, name)
            self.step()
            self._loaded = {}

    def _load(self, loads: list[Expr], step: str) -> _Loaded:
        found: _Loaded = {}

        def keep(load: Expr, text: str) -> None:
            self.declare(found.setdefault((load, self._column), self.fresh()), text, load)

        def in_column(load: Expr) -> None:
            operand = load.detail.operand
            if not (operand in self._aligned and len(load.args) == 1 and follows_columns(load.args[0])):
                return keep(load, self.emit(load))
            if self._column % 4 == 0:
                quads.append(self.fresh())
                self.line(
                    f"float4 {quads[-1]} = *(float4*)({self.pointer(operand)} + {self.emit(load.args[0])});"
                )
            return keep(load, f"{quads[-1]}.{'xyzw'[self._column % 4]}")

        quads: list[str] = []
        with self.scope():
            self.bind(STEP, step)
            for load in loads:
                self.hoist([load])
                if COLUMN in load.free:
                    self.columns(partial(in_column, load))
                else:
                    keep(load, self.emit(load))
        return found


@lru_cache(maxsize=4096)
def program(task: Scan, aligned: frozenset[Operand]) -> tuple[Program, Function]:
    """`aligned` are its operands of f32 that start on 16 bytes."""
    printer = _Printer(task, aligned)
    function = printer.function("scan", ["int thread"], "")
    source = source_of({"THREADS": _THREADS}, text_of("ptx.cuh"), function.source, _ENTRY)
    return Program(source, ceil_div(task.rows * printer.lanes, _THREADS), _THREADS), function


def launch(task: Scan, call: Call) -> nvrtc.Launch:
    aligned = frozenset(
        each for each in task.operands if each.type == "f32" and address(each, call) % 16 == 0
    )
    whole, function = program(task, aligned)
    return nvrtc.Launch(
        whole, [function.arguments(call)], [each.region(call).buffer for each in task.operands]
    )
