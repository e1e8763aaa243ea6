"""Prints a Map's formulas as source text. Each backend supplies the wording and the loops around them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar

from ..runtime.task import Operand
from .expr import COLUMN, RUN, Expr, lift
from .map import Map

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "=="}
OPERATORS = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _SYMBOLS.items()}
OPERATORS["in_quad"] = "{0} * 4 + {1}"  # the address of a word that may be loaded with its neighbours
OPERATORS["shr32"] = OPERATORS["shr"]  # a backend with wider integers may drop the upper bits first


def meetings(lanes: int) -> list[tuple[int, int]]:
    """How lanes join their totals in one or two rounds: the distance of those that meet, and their number."""
    near = lanes if lanes <= 16 else 16 if lanes > 64 else 8
    return [(1, near), *([(near, lanes // near)] if lanes > near else [])]


class Printer(ABC):
    """One assignment for each operation, placed outside every loop that it does not depend on.

    The defaults are Python's syntax.
    """

    FORMS: ClassVar[Mapping[str, str]]  # an operation's text from its arguments' names
    may_reorder = False  # whether the compiler may fuse and reorder the arithmetic that is being printed

    def __init__(self, task: Map) -> None:
        self.task = task
        self.operands = list(task.operands)
        self.lines: list[str] = []
        self.numbers: list[int] = []  # the kernel's integer arguments, a0, a1, ...
        self._names: dict[Expr | str, str] = {}
        self._arguments: dict[Expr, str] = {}  # which every scope sees
        self.in_interior = False  # for a backend that gives the task's interior a loop of its own
        self._depth = 1
        self._count = 0

    # What a backend supplies.

    @abstractmethod
    def constant(self, expr: Expr) -> str: ...

    @abstractmethod
    def load(self, expr: Expr, address: str, when: str | None = None) -> str: ...

    @abstractmethod
    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None: ...

    @abstractmethod
    def columns(self, body: Callable[[], None]) -> None:
        """Print the loop over a row's columns: bind COLUMN, and call `body`."""

    @abstractmethod
    def over_row(self, expr: Expr) -> str:
        """Print a pass over the columns, and return the text of its result."""

    @abstractmethod
    def spread(self, value: str, expr: Expr) -> str:
        """`value` as one value for each column, to start a loop's total with."""

    def declare(self, name: str, text: str, expr: Expr) -> None:
        self.assign(name, text)

    def declare_total(self, name: str, text: str, expr: Expr) -> None:
        """What a fold's loop assigns to."""
        self.declare(name, text, expr)

    def assign(self, name: str, text: str) -> None:
        self.line(f"{name} = {text}")

    def counted_loop(self, counter: str, count: str) -> AbstractContextManager[None]:
        return self.block(f"for {counter} in range({count}):")

    def only_if(self, condition: str) -> AbstractContextManager[None]:
        return self.block(f"if {condition}:")

    def over_some_rows(self, expr: Expr, when: str) -> str:
        """`over_row`, for the rows where a condition holds. Returns the name of the result."""
        result = self.fresh()
        zero = lift(0, expr.kind)
        self.declare(result, self.emit(zero), expr)
        with self.only_if(when):
            self.hoist(expr.args[:1])
            self.assign(result, self.over_row(expr))
        return result

    def operation(self, expr: Expr, names: Sequence[str]) -> str:
        return self.FORMS[expr.op].format(*names)

    def trips(self, count: Expr) -> str:
        """How often a fold's loop runs."""
        return self.emit(count)

    def argument(self, expr: Expr) -> str:
        return self.number(expr.detail)

    # What it can use.

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self.line(opening)
        with self.scope():
            self._depth += 1
            yield
            self._depth -= 1
        if closing:
            self.line(closing)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget, on leaving, the values that were printed inside."""
        outer = self._names.copy()
        yield
        self._names = outer

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def number(self, value: int) -> str:
        self.numbers.append(value)
        return f"a{len(self.numbers) - 1}"

    def position(self, operand: Operand) -> int:
        """Among the kernel's operands, which a hand-written one adds to as it goes."""
        if operand not in self.operands:
            self.operands.append(operand)
        return self.operands.index(operand)

    def pointer(self, operand: Operand) -> str:
        return f"p{self.position(operand)}"

    def bind(self, expr: Expr, name: str) -> None:
        self._names[expr] = name

    def sums_in_runs(self, expr: Expr, lanes: int) -> bool:
        """Whether a lane must set its sum aside after each RUN, or the sum would round its terms away."""
        return (expr.detail, expr.kind) == ("sum", "float") and self.task.sizes[0] > 4 * RUN * lanes

    def hoist(self, exprs: Sequence[Expr]) -> None:
        """Print the parts whose variables are all bound already."""
        pending = list(reversed(exprs))
        seen = set()
        while pending:
            if (expr := pending.pop()) not in seen:
                seen.add(expr)
                if expr.op != "store" and self._names.keys() >= expr.free:
                    self.emit(expr)
                else:
                    pending += reversed(expr.args)

    def row(self) -> None:
        """Print all the work of one row, whose indices are bound."""
        self.hoist(self.task.stores)
        if each_column := [store for store in self.task.stores if COLUMN in store.free]:
            self.columns(lambda: self.stores(each_column))
        self.stores([store for store in self.task.stores if COLUMN not in store.free])

    def stores(self, stores: Sequence[Expr]) -> None:
        # Every load comes before any store, since a node may work in place.
        for store, names in [(store, [self.emit(arg) for arg in store.args]) for store in stores]:
            self.store(store, *names)

    def emit(self, expr: Expr) -> str:
        """The name that holds the value, printing what it needs."""
        if expr.op in ("arg", "stride"):
            if expr not in self._arguments:
                self._arguments[expr] = self.argument(expr)
            return self._arguments[expr]
        if expr not in self._names:
            name = self._print(expr)
            self._names[expr] = name
        return self._names[expr]

    def _print(self, expr: Expr) -> str:
        if expr.op == "const":
            return self.constant(expr)
        if expr.op == "near_edges":
            return self.emit(expr.args[self.in_interior])
        if expr.op == "storing":
            value = self.emit(expr.args[1])
            self.stores(expr.args[:1])
            return value
        if expr.op == "fold":
            return self._fold(expr)
        if expr.op == "folded":
            return str(self.emit(expr.args[0]).split()[expr.detail])
        if expr.op == "over_row" and len(expr.args) > 1:
            return self.over_some_rows(expr, self.emit(expr.args[1]))
        if expr.op == "over_row":
            self.hoist(expr.args)
            text = self.over_row(expr)
        else:
            names = [self.emit(arg) for arg in expr.args]
            text = self.load(expr, *names) if expr.op == "load" else self.operation(expr, names)
        if text not in self._names:
            self._names[text] = self.fresh()
            self.declare(self._names[text], text, expr)
        return self._names[text]

    def _fold(self, expr: Expr) -> str:
        """The names of its totals, separated by spaces."""
        count, *values = expr.args
        counter, carried = expr.detail
        initial, steps = values[: len(carried)], values[len(carried) :]
        self.hoist(steps)
        totals = [self.fresh() for _ in carried]
        k = self.fresh()
        for total, value in zip(totals, initial, strict=True):
            self.declare_total(total, self.spread(self.emit(value), value), value)
        with self.counted_loop(k, self.trips(count)):
            for variable, name in zip((counter, *carried), (k, *totals), strict=True):
                self.bind(variable, name)
            names = [self.emit(step) for step in steps]
            for which, name in enumerate(names):
                if name in totals[:which]:  # which is about to change
                    names[which] = self.fresh()
                    self.declare(names[which], name, steps[which])
            for total, name in zip(totals, names, strict=True):
                self.assign(total, name)
        return " ".join(totals)
