"""The program for each kind of task."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ggmlops.codegen.gpu.attention import GroupAttention, attention
from ggmlops.codegen.gpu.dequantise import Dequantise, dequantise
from ggmlops.codegen.gpu.mmq import product
from ggmlops.codegen.gpu.pack import Pack, pack
from ggmlops.codegen.gpu.printer import GroupPrinter
from ggmlops.codegen.gpu.quads import goes_in_quads, in_quads
from ggmlops.codegen.gpu.quantise import Quantise, quantise
from ggmlops.codegen.gpu.together import Together, together
from ggmlops.codegen.map import Map
from ggmlops.codegen.scan import Scan
from ggmlops.runtime.task import Task

from . import group, map, scan
from .printer import Program
from .tiles import is_streamed

_IN_GROUPS: dict[type, Callable[[Any, GroupPrinter], None]] = {
    Together: together,
    GroupAttention: attention,
    Pack: pack,
    Quantise: quantise,
    Dequantise: dequantise,
}


@lru_cache(maxsize=4096)
def program_for(task: Task, shared_memory: int) -> Program:
    if isinstance(task, Scan):
        return scan.program(task)
    if isinstance(task, Map) and is_streamed(task) and goes_in_quads(task):
        return group.program(in_quads, task, shared_memory)
    if isinstance(task, Map):
        return map.program(task)
    return group.program(_IN_GROUPS.get(type(task), product), task, shared_memory)
