"""A launch of OpenCL C, as either backend takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from ggmlops.core.errors import DeviceError
from ggmlops.runtime.task import Operand

ENTRY = "run"  # the kernel's name in every program
TILE_BYTES = 32 * 1024  # of local memory, which OpenCL's full profile promises


@dataclass(frozen=True)
class Tuning:
    """How a device likes its work."""

    lanes: int  # work items that share a row; with 1, the compiler vectorises the row's loop
    group: int  # work items in a group
    is_gpu: bool
    tile: int = 16384  # elements that one set of lanes works through


GPU = Tuning(lanes=32, group=256, is_gpu=True, tile=256)
# Intel's runtime makes vectors of work items, which serves formulas with a loop inside each element.
CPU_ACROSS_ITEMS = Tuning(lanes=16, group=16, is_gpu=False)
CPU_ALONG_LOOPS = Tuning(lanes=1, group=1, is_gpu=False)
_GPU_GROUPS = 256, 64, 16  # squares


def tuning_for(is_cpu: bool, platform: str, largest_group: int) -> Tuning:
    if is_cpu:
        return CPU_ACROSS_ITEMS if "Intel" in platform else CPU_ALONG_LOOPS
    if largest_group < _GPU_GROUPS[-1]:
        raise DeviceError(
            f"its work groups hold {largest_group} items, and the kernels need {_GPU_GROUPS[-1]}"
        )
    group = next(each for each in _GPU_GROUPS if each <= largest_group)
    return replace(GPU, lanes=min(GPU.lanes, group), group=group)


@dataclass(frozen=True)
class Program:
    """Its arguments are a buffer and a 64-bit offset for each operand, then the numbers."""

    source: str
    operands: Sequence[Operand]
    numbers: Sequence[np.number[Any]]
    groups: int
    local_size: int


@cache
def text_of(file: str) -> str:
    return files(__package__).joinpath(file).read_text(encoding="utf-8")
