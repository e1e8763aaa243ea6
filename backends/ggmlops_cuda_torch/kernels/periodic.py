"""The template for Periodic tasks: a branch for each place in the period at which a tile can start.

A thread holds a whole row of its tile, so within a branch each column's place is a constant. What a formula
works out from the place then costs nothing at run time.
"""

import math
from collections.abc import Callable

from ggmlops.runtime.backend import Call

from ..compiler import KernelLaunch
from . import map
from .map_tiles import CYCLE, PLACE, Periodic, Tile

_TILE = Tile(128, 32)  # rows of 32 bytes would reach the cache a third slower than these, in f16


class _Printer(map.MapPrinter):
    task: Periodic

    def row(self) -> None:
        """Rows beyond the edge do the last one again, so that no element needs a test."""
        self.assign("row", f"tl.minimum(row, {self.number(self.task.sizes[1] - 1)})")
        self.assign("in_rows", "tl.full(row.shape, 1, tl.int1)")
        super().row()

    def columns(self, body: Callable[[], None]) -> None:
        period = self.task.period
        width = self._tile.columns
        span = math.lcm(period, width)
        for phase in range(phases := span // width):
            with self.block(f"if piece % {phases} == {phase}:"):
                column = f"({phase * width} + tl.arange(0, {width})[None, :]).to(INT)"
                self.assign("place", f"{column} % {period}")
                self.assign("cycle", f"piece // {phases} * {span // period} + {column} // {period}")
                self.bind(PLACE, "place")
                self.bind(CYCLE, "cycle")
                body()


def launch(task: Periodic, call: Call) -> KernelLaunch:
    return map.launch(task, call, _TILE, _Printer)
