"""The program for each kind of task."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ggmlops.codegen.attention import Attention
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.scan import Scan
from ggmlops.runtime.task import Task

from . import attention, map, matmul, scan
from .printer import Program

_PROGRAMS: dict[type, Callable[[Any], Program]] = {
    Map: map.program,
    Scan: scan.program,
    MatMul: matmul.program,
    Attention: attention.program,
}


@lru_cache(maxsize=4096)
def program_for(task: Task) -> Program:
    return _PROGRAMS[type(task)](task)


def loop_turns(task: Task) -> int:
    return program_for(task).loop_turns
