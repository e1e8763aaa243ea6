"""The Scan task: rows of state that step through time, each on its own."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from .expr import COLUMN, ROW, Expr, arg, lift, over_row, restated, variable
from .map import Map
from .printer import Printer

STEP = variable()
WIDEST_STATE = 8192  # what a GPU's work group can hold


def state() -> Expr:
    """This column of the row's state, before the step. `over_row` may sum a formula of it."""
    made = Expr("state", "float")
    made.free = frozenset((COLUMN, ROW, STEP))
    return made


class OneStep(Map):
    """A Scan of one step, whose state goes straight through. The sum of its output stores that as it goes."""


class Scan(Map):
    """Each row starts as `initial`, and each of one or more steps turns it into `updated`.

    The pass that updates the row also sums `term` over it, and `output` makes the step's store from that sum.
    After each of the last `saved_steps`, `save` makes a store of the state. In between, the state is f32 and
    stays in registers or in the cache.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        steps: int,
        initial: Expr,
        updated: Expr,
        term: Expr,
        output: Callable[[Expr], Expr],
        save: Callable[[Expr], Expr] | None = None,
        saved_steps: int = 1,
        has_packed_rows: bool = False,  # whether `initial` and `save` are contiguous along the columns
    ) -> None:
        self.steps = steps
        self.initial = initial
        self.has_packed_rows = has_packed_rows
        self.total = over_row("sum", Expr("update", "float", updated, term))
        self.output = output(self.total)
        self.saves = [save(state())] if save else []
        self.first_saved = arg(max(steps - saved_steps, 0))
        super().__init__(sizes, initial, self.total, self.output, *self.saves)
        self.transposed = []

    def only_step(self) -> OneStep:
        """For a Scan of one step that saves its state."""

        def change(expr: Expr) -> Expr:
            if expr.op == "update":
                updated, term = expr.args
                save = self.saves[0]
                return Expr("storing", "float", save.with_args([save.args[0], updated]), term)
            return self.initial if expr.op == "state" else expr

        return OneStep(self.sizes, *restated(restated([self.output], {}, change), {STEP: lift(0)}))


class ScanPrinter(Printer):
    """Goes before a backend's printer of Maps, whose wording it uses."""

    task: Scan

    @abstractmethod
    def kept(self) -> str:
        """The text of the state in the current column."""

    def keep(self, value: str) -> None:
        self.assign(self.kept(), value)

    def over_steps(self) -> AbstractContextManager[None]:
        """A loop whose counter is `t`."""
        return self.counted_loop("t", self.number(self.task.steps))

    def start(self) -> None:
        self.columns(lambda: self.keep(self.spread(self.emit(self.task.initial), self.task.initial)))

    def step(self) -> None:
        self.emit(self.task.total)
        self.stores([self.task.output])

    def save(self) -> None:
        self.columns(lambda: self.stores(self.task.saves))

    def row(self) -> None:
        self.hoist(self.task.stores)
        self.start()
        with self.over_steps():
            self.bind(STEP, "t")
            self.step()
            if self.task.saves:
                with self.only_if(f"t >= {self.emit(self.task.first_saved)}"):
                    self.save()

    def _print(self, expr: Expr) -> str:
        if expr.op == "state":
            name = self.fresh()
            self.declare(name, self.kept(), expr)
            return name
        if expr.op == "update":
            updated, term = map(self.emit, expr.args)
            self.keep(updated)
            return term
        return super()._print(expr)
