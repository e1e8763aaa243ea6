"""The program for each kind of task."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from ggmlops.codegen.attention import Attention
from ggmlops.codegen.gpu.attention import GroupAttention
from ggmlops.codegen.gpu.attention import attention as attention_in_groups
from ggmlops.codegen.gpu.mmq import product
from ggmlops.codegen.gpu.products import GroupProduct
from ggmlops.codegen.gpu.together import Together, launches, together
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.scan import Scan
from ggmlops.runtime.backend import Call, Capabilities, Copy
from ggmlops.runtime.task import Task

from .kernels import attention, group, map, matmul, scan
from .kernels.program import Program, Tuning

_PROGRAMS: dict[type, Callable[[Any, Tuning], Program]] = {
    Map: map.program,
    Scan: scan.program,
    MatMul: matmul.product,
    Attention: attention.attention,
    GroupProduct: partial(group.program, product),
    Together: partial(group.program, together),
    GroupAttention: partial(group.program, attention_in_groups),
}


@lru_cache(maxsize=4096)
def program_for(task: Task, tuning: Tuning) -> Program:
    return _PROGRAMS[type(task)](task, tuning)


def launches_on(
    device: Capabilities, steps: Sequence[Call | Copy], tasks: Callable[[Call], Sequence[Task]]
) -> Iterator[tuple[Task, Call] | Copy]:
    if device.has_work_groups:
        yield from launches(steps, tasks, device.most_buffers)
        return
    for step in steps:
        yield from [step] if isinstance(step, Copy) else ((task, step) for task in tasks(step))
