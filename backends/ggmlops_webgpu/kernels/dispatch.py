"""The program for each kind of task."""

from functools import lru_cache

from ggmlops.codegen.gpu.attention import GroupAttention, attention
from ggmlops.codegen.gpu.mmq import product
from ggmlops.codegen.gpu.together import Together, together
from ggmlops.codegen.map import Map
from ggmlops.codegen.scan import Scan
from ggmlops.runtime.task import Task

from . import group, map, scan
from .printer import Program


@lru_cache(maxsize=4096)
def program_for(task: Task, shared_memory: int) -> Program:
    if isinstance(task, Scan):
        return scan.program(task)
    if isinstance(task, Map):
        return map.program(task)
    if isinstance(task, Together):
        return group.program(together, task, shared_memory)
    return group.program(attention if isinstance(task, GroupAttention) else product, task, shared_memory)
