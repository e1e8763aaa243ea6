"""The template for Scan tasks: the lanes that share a row each keep their part of its state in private."""

from collections.abc import Callable
from dataclasses import replace

from ggmlops.codegen.expr import COLUMN
from ggmlops.codegen.scan import Scan, ScanPrinter
from ggmlops.core.integers import power_of_two

from . import map
from .program import Program, Tuning

_GPU_GROUP = 64  # small, since every sum stops the whole group at a barrier
_LANE_COLUMNS = 16


class _Printer(ScanPrinter, map.MapPrinter):
    @property
    def _parts(self) -> int:
        return power_of_two(self.task.sizes[0], 16) // self._lanes  # so that few kernels are compiled

    def kept(self) -> str:
        return "state[part]"

    def start(self) -> None:
        self.line(f"float state[{self._parts}];")
        super().start()

    def columns(self, body: Callable[[], None]) -> None:
        if self._tuning.is_gpu and self._parts <= _LANE_COLUMNS:
            self.line("#pragma unroll")  # an array stays in registers only if its indices are constants
        with self.block(f"for (int part = 0; part < {self._parts}; part++) {{", "}"):
            self.line(f"index i0 = part * {self._lanes} + lane;")
            with self.only_if("i0 < last"):
                self.bind(COLUMN, "i0")
                body()


def program(task: Scan, tuning: Tuning) -> Program:
    if tuning.is_gpu:
        group = min(tuning.group, _GPU_GROUP)
        lanes = min(max(power_of_two(task.sizes[0]) // _LANE_COLUMNS, 1), group)
        return map.program(task, replace(tuning, lanes=lanes, group=group), _Printer)
    return map.program(task, replace(tuning, lanes=1), _Printer)
