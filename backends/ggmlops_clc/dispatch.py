"""The program for each kind of task."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ggmlops.codegen.scan import Scan
from ggmlops.codegen.strided import Map, Task
from ggmlops.lowering.matmul import Attention, MatMul

from .kernels import map, matmul, mmvq, scan
from .kernels.program import Program, Tuning

_PROGRAMS: dict[type, Callable[[Any, Tuning], Program]] = {
    Map: map.program,
    mmvq.BlockDots: mmvq.program,
    Scan: scan.program,
    MatMul: matmul.product,
    Attention: matmul.attention,
}


@lru_cache(maxsize=4096)
def program_for(task: Task, tuning: Tuning) -> Program:
    return _PROGRAMS[type(task)](task, tuning)
