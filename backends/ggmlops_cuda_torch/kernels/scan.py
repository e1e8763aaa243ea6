"""The template for Scan tasks: each Triton program keeps a few whole rows of state in registers."""

from contextlib import AbstractContextManager

from ggmlops.codegen.scan import Scan, ScanPrinter
from ggmlops.core.integers import power_of_two
from ggmlops.runtime.backend import Call, Replay

from ..hardware import gpu_of
from . import map, warp_scan
from .map_tiles import Tile

_WARP_ELEMENTS = 512  # with one warp to a program, a row's sum needs no barrier
_ENOUGH_PROGRAMS = 512
_STAGES = 3  # the next tokens load while this one is worked on


class _Printer(ScanPrinter, map.MapPrinter):
    def kept(self) -> str:
        return "state"

    def over_steps(self) -> AbstractContextManager[None]:
        return self.block(f"for t in tl.range({self.number(self.task.steps)}, num_stages={_STAGES}):")


def launch(task: Scan, call: Call) -> Replay:
    if warp_scan.takes(task) and gpu_of(task.operands[0].region(call).buffer.device):
        return warp_scan.launch(task, call)
    columns = power_of_two(task.sizes[0], 16)
    # Each step waits for the last, so a small state is spread thinly over the GPU.
    elements = min(power_of_two(task.elements // _ENOUGH_PROGRAMS, 128), _WARP_ELEMENTS)
    tile = Tile(max(elements // columns, 1), columns, max(columns // (2 * _WARP_ELEMENTS), 1))
    return map.launch(task, call, tile, _Printer)
