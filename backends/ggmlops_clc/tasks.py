"""The program for each kind of task."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ggmlops.codegen.scan import Scan
from ggmlops.codegen.strided import Map, Task
from ggmlops.lowering.matmul import Attention, MatMul

from . import block_dots, maps, products, scans
from .program import Program, Tuning

_PROGRAMS: dict[type, Callable[[Any, Tuning], Program]] = {
    Map: maps.program,
    block_dots.BlockDots: block_dots.program,
    Scan: scans.program,
    MatMul: products.product,
    Attention: products.attention,
}


@lru_cache(maxsize=4096)
def program_for(task: Task, tuning: Tuning) -> Program:
    return _PROGRAMS[type(task)](task, tuning)
