"""The statements of a kernel whose work items share memory. Its arithmetic is formulas.

Small loops are Python's, so they are unrolled: WGSL has no way to ask for that.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from ...core.integers import ceil_div
from ...runtime.task import Operand
from ..access import store_at
from ..blocks import Table
from ..expr import Expr, Value, arg, lift, variable, where
from ..map import Map
from ..printer import Printer
from .rows import RowFormula

ITEM, GROUP = variable(), variable()  # the number of the work item in its group, and of the group
_Values = TypeVar("_Values", bound=Sequence[Any])  # formulas, in any nesting
_QUADS = 2  # of a row, that an item loads at once


class Cell(NamedTuple):
    """A variable of one work item."""

    name: str
    initial: Expr


class Shared(NamedTuple):
    """An array of a group, whose entries are one float or a quad of four."""

    name: str
    width: int


def in_part(operand: Operand, number: int, slots: int) -> Operand:
    """Of a launch that has so many slots for each of its tasks."""
    return (
        operand
        if isinstance(operand, Table)
        else replace(operand, slot=number * slots + operand.slot % slots)
    )


def in_pairs(terms: Sequence[Expr]) -> Expr:
    """A sum whose steps do not all wait for each other."""
    half = len(terms) // 2
    return in_pairs(terms[:half]) + in_pairs(terms[half:]) if half else terms[0]


def _flat(values: Sequence[Any]) -> Iterator[Expr]:
    for each in values:
        yield from [each] if isinstance(each, Expr) else _flat(each or ())


def _first_loads(values: Sequence[Any]) -> list[Expr]:
    loads = Map((1,), *_flat(values)).loads
    return [load for load in loads[::-1] if not isinstance(load.detail.operand, Table)]


class GroupPrinter(Printer):
    """Goes before a backend's printer of formulas. A group is a square of `side` by `side` work items."""

    side: int
    shared_memory: int
    may_reorder = True

    def __init__(self) -> None:
        super().__init__(Map((1,)))
        self.groups = 0
        self._arrays: dict[Shared, int] = {}
        self._part: tuple[int, int] | None = None
        self._row_length = 0
        self.bind(ITEM, "item")
        self.bind(GROUP, "group")

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def declare_shared(self, array: Shared, count: int) -> None: ...

    @abstractmethod
    def declare_cell(self, cell: Cell, text: str) -> None: ...

    @abstractmethod
    def declare_quad(self, name: str, text: str) -> None: ...

    @abstractmethod
    def quad(self, names: Sequence[str]) -> str: ...

    @abstractmethod
    def vote(self, condition: str) -> str:
        """Print a meeting of the group, and return the text of 1 if any item's condition holds, or else 0."""

    @abstractmethod
    def loop_of(self, counter: str, count: str, most: int) -> AbstractContextManager[None]: ...

    @property
    def items(self) -> int:
        return self.side**2

    def write_out(self, kernel: Callable[[Any, "GroupPrinter"], None], task: Any) -> None:
        kernel(task, self)
        for array, count in self._arrays.items():
            self.declare_shared(array, count)

    def place(self, *counts: int) -> list[Expr]:
        """The group's indices in a box of these sizes, which is the whole launch or part."""
        first = self.groups
        self.groups += math.prod(counts)
        if self._part:
            self._ending.enter_context(self.when_all((arg(first) <= GROUP) & (arg(self.groups) > GROUP)))
        else:
            with self.when(arg(self.groups) <= GROUP):
                self.line("return;")
        return self.digits(GROUP - arg(first) if first else GROUP, counts)

    @contextmanager
    def item_for_each(self, sizes: Sequence[int]) -> Iterator[list[Expr]]:
        """As `place`, with an item for each position. No barrier may stand inside."""
        count = math.prod(sizes)
        (group,) = self.place(ceil_div(count, self.items))
        number = group * self.items + ITEM
        with self.when(number < arg(count)):
            yield self.digits(number, sizes)

    def digits(self, number: Expr, sizes: Sequence[int]) -> list[Expr]:
        """An axis of one position belongs to the kernel's layout."""
        found = []
        for axis, size in enumerate(sizes):
            is_last = math.prod(sizes[axis + 1 :]) == 1
            found.append(self.now(lift(0) if size == 1 else number if is_last else number % arg(size)))
            number = number if size == 1 else number // arg(size)
        return found

    @contextmanager
    def part(self, number: int, slots: int) -> Iterator[None]:
        """For one of several tasks, which use the same shared memory. Its groups follow the earlier ones'."""
        self._part = number, slots
        with self.scope(), ExitStack() as self._ending:
            yield

    def position(self, operand: Operand) -> int:
        return super().position(in_part(operand, *self._part) if self._part else operand)

    def now(self, value: Expr) -> Expr:
        """The value, worked out here and not where it is first used."""
        self.emit(value)
        return value

    def exactly(self, value: Expr) -> Expr:
        """As `now`, with its arithmetic kept as it is written."""
        with self._reordered(False):
            return self.now(value)

    def start_loads(self, values: Sequence[Any]) -> None:
        """All that the values need, but for look-ups, which would wait for the others."""
        for load in _first_loads(values):
            self.emit(load)

    def ahead(self, values_at: Callable[[Expr], _Values]) -> "Ahead[_Values]":
        """Starts the loads for 0."""
        cells = [self.cell(load) for load in _first_loads(values_at(self._taken("0", variable())))]
        return Ahead(self, values_at, cells)

    def row_by(self, formula: Map) -> RowFormula:
        self._row_length = formula.sizes[0]
        return RowFormula(formula.stores[0], self._row_length)

    def work_out(self, row: RowFormula) -> None:
        """Sums what the formula needs of its one row."""
        for part, stand_in in row.summed.items():
            self.bind(stand_in, self.emit(self.exactly(part)))

    def over_row(self, expr: Expr) -> str:
        self.work_out(row := RowFormula(expr.args[0], self._row_length))
        total, quads = self.cell(), self._row_length // 4
        with self.repeat(ceil_div(quads, _QUADS * self.items)) as turn:
            numbers = [(turn * _QUADS + k) * self.items + ITEM for k in range(_QUADS)]
            terms = [[*map(self.exactly, row.quad(at))] for at in numbers]
            with self._reordered(True):
                added = [where(at < arg(quads), in_pairs(x), 0) for at, x in zip(numbers, terms, strict=True)]
                self.set(total, self.get(total) + in_pairs(added))
        value = self.get(total)
        with self._reordered(True):
            for name, first, step in (("row_parts", ITEM % self.side, self.side), ("row_sums", lift(0), 1)):
                self.write(sums := self.shared(name, self.items), ITEM, [value])
                self.barrier()
                value = self.total(sums, first, self.side, step)
            return self.emit(value)

    def over_some_rows(self, expr: Expr, when: str) -> str:
        result = self.cell()
        with self.when_all(self._named(when, variable("bool"))):
            self.hoist(expr.args[:1])
            self.assign(result.name, self.over_row(expr))
        return result.name

    def cell(self, initial: Value = 0.0) -> Cell:
        cell = Cell(self.fresh(), lift(initial))
        self.declare_cell(cell, self.emit(cell.initial))
        return cell

    def get(self, cell: Cell) -> Expr:
        return self._taken(cell.name, variable(cell.initial.kind))

    def set(self, cell: Cell, value: Expr) -> None:
        self.assign(cell.name, self.emit(value))

    def shared(self, name: str, count: int, width: int = 1) -> Shared:
        """The tasks of one launch share the array of a name."""
        array = Shared(name, width)
        self._arrays[array] = max(count, self._arrays.get(array, 0))
        return array

    def read(self, array: Shared, index: Expr) -> list[Expr]:
        entry = f"{array.name}[{self.emit(index)}]"
        if array.width == 1:
            return [self._taken(entry, variable("float"))]
        self.declare_quad(name := self.fresh(), entry)
        return [self._named(f"{name}.{part}", variable("float")) for part in "xyzw"]

    def write(self, array: Shared, index: Expr, values: Sequence[Expr]) -> None:
        names = [self.emit(value) for value in values]
        self.assign(f"{array.name}[{self.emit(index)}]", self.quad(names) if array.width > 1 else names[0])

    def store_quad(self, operand: Operand, number: Expr, words: Sequence[Expr]) -> None:
        self.stores([store_at(operand, number * 4 + k, word) for k, word in enumerate(words)])

    def read_many(self, array: Shared, first: Expr, count: int, step: int = 1) -> list[Sequence[Expr]]:
        """For each float of an entry, its values in so many entries."""
        return [*zip(*(self.read(array, first + step * k) for k in range(count)), strict=True)]

    def total(self, array: Shared, first: Expr, count: int, step: int = 1) -> Expr:
        return in_pairs(self.read_many(array, first, count, step)[0])

    def any(self, condition: Expr) -> Expr:
        return self._taken(self.vote(self.emit(condition)), variable()) > 0

    @contextmanager
    def repeat(self, most: int, count: Expr | None = None) -> Iterator[Expr]:
        """A loop of `count` turns, or else of `most`."""
        name = self.fresh()
        with self.loop_of(name, self.emit(arg(most) if count is None else count), most):
            yield self._named(name, variable())

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        """No barrier may stand inside."""
        return self.only_if(self.emit(condition))

    def when_all(self, condition: Expr) -> AbstractContextManager[Expr]:
        """For what the whole group agrees on, so barriers may stand inside."""
        return self.repeat(1, where(condition, 1, 0))

    def finish(self, stores: Sequence[Expr], given: Mapping[Expr, Expr] | None = None) -> None:
        """Stores whose arithmetic is kept as it is written, with values for their variables."""
        names = {each: self.emit(value) for each, value in (given or {}).items()}
        with self.scope(), self._reordered(False):
            for each, name in names.items():
                self.bind(each, name)
            self.stores(stores)

    @contextmanager
    def _reordered(self, may_reorder: bool) -> Iterator[None]:
        before, self.may_reorder = self.may_reorder, may_reorder
        yield
        self.may_reorder = before

    def operation(self, expr: Expr, names: Sequence[str]) -> str:
        """Dividing takes a GPU long, so a power of two as divisor belongs to the kernel's layout."""
        divisor = expr.args[-1]
        if (
            expr.op in ("floordiv", "mod")
            and divisor.op in ("const", "arg")
            and divisor.detail.bit_count() == 1
        ):
            op, number = (
                ("shr", divisor.detail.bit_length() - 1)
                if expr.op == "floordiv"
                else ("and", divisor.detail - 1)
            )
            return self.FORMS[op].format(names[0], number if divisor.op == "const" else self.number(number))
        return super().operation(expr, names)

    def _named(self, name: str, made: Expr) -> Expr:
        self.bind(made, name)
        return made

    def _taken(self, text: str, made: Expr) -> Expr:
        """The present value of something that changes."""
        self.declare(name := self.fresh(), text, made)
        return self._named(name, made)


@dataclass(frozen=True)
class Ahead(Generic[_Values]):
    """Values for each turn of a loop, whose loads start in the turn before."""

    kernel: GroupPrinter
    values_at: Callable[[Expr], _Values]
    cells: Sequence[Cell]

    def take(self, number: Expr, following: Expr | None = None) -> _Values:
        """Those that were last started. It starts the `following` ones."""
        values = self.values_at(number)
        for load, cell in zip(_first_loads(values), self.cells, strict=True):
            self.kernel.bind(load, self.kernel.emit(self.kernel.get(cell)))
        if following is not None:
            self.start(following)
        return values

    def start(self, number: Expr) -> None:
        for load, cell in zip(_first_loads(self.values_at(number)), self.cells, strict=True):
            self.kernel.set(cell, load)
