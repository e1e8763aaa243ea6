"""The template for Scan tasks: the lanes that share a row each keep their part of its state in private."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from ggmlops.codegen.expr import COLUMN
from ggmlops.codegen.scan import Scan, ScanPrinter
from ggmlops.core.integers import power_of_two

from .map import MapPrinter
from .printer import Program
from .tiles import GROUP, Tile

_LANE_COLUMNS = 16


def _width(task: Scan) -> int:
    """A power of two, so that few kernels are compiled."""
    return power_of_two(task.sizes[0], _LANE_COLUMNS)


class _Printer(ScanPrinter, MapPrinter):
    def kept(self) -> str:
        return "state[part]"

    def start(self) -> None:
        self.line(f"var state: array<f32, {_width(self.task) // self.lanes}>;")
        super().start()

    def over_steps(self) -> AbstractContextManager[None]:
        return self.loop(f"var t = 0; t < {self.number(self.task.steps)}; t++", self.task.steps)

    def columns(self, body: Callable[[], None]) -> None:
        parts = _width(self.task) // self.lanes
        with self.loop(f"var part = 0; part < {parts}; part++", parts):
            self.line(f"let column = part * {self.lanes} + lane;")
            with self.only_if("column < last"):
                self.bind(COLUMN, "column")
                body()


def program(task: Scan) -> Program:
    return _Printer(task, Tile(GROUP, min(_width(task) // _LANE_COLUMNS, GROUP), task.sizes[0])).whole()
