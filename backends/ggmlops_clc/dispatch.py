"""The program for each kind of task."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ggmlops.codegen.attention import Attention
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.scan import Scan
from ggmlops.runtime.task import Task

from .kernels import attention, map, matmul, mmvq, scan
from .kernels.program import Program, Tuning

_PROGRAMS: dict[type, Callable[[Any, Tuning], Program]] = {
    Map: map.program,
    mmvq.Mmvq: mmvq.program,
    Scan: scan.program,
    MatMul: matmul.product,
    Attention: attention.attention,
}


@lru_cache(maxsize=4096)
def program_for(task: Task, tuning: Tuning) -> Program:
    return _PROGRAMS[type(task)](task, tuning)
