"""The program for each kind of task."""

from collections.abc import Callable
from functools import lru_cache, partial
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

from . import group, scan
from .large_maps import FlatPrinter, StagedPrinter
from .map import MapPrinter
from .printer import Program
from .tiles import choose_tile, is_streamed

_IN_GROUPS: dict[type, Callable[[Any, GroupPrinter], None]] = {
    Together: together,
    GroupAttention: attention,
    Pack: pack,
    Quantise: quantise,
    Dequantise: dequantise,
}
_BY_FORM = {"rows": MapPrinter, "flat": FlatPrinter, "staged": StagedPrinter}


@lru_cache(maxsize=4096)
def program_for(task: Task, shared_memory: int, starts_on_words: bool = False) -> Program:
    """`starts_on_words` says that every operand does, which spares a large Map of small types its loops."""
    if isinstance(task, Scan):
        return scan.program(task)
    if isinstance(task, Map) and is_streamed(task) and goes_in_quads(task, starts_on_words):
        return group.program(partial(in_quads, starts_on_words=starts_on_words), task, shared_memory)
    if isinstance(task, Map):
        tile = choose_tile(task)
        return _BY_FORM[tile.form](task, tile).whole()
    return group.program(_IN_GROUPS.get(type(task), product), task, shared_memory)
