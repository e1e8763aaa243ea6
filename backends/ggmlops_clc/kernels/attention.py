"""A CPU's program for Attention, whose kernel is attention.cl."""

import math
from typing import Any

import numpy as np

from ggmlops.codegen.attention import Attention

from .matmul import Blocking, tiled_program
from .program import Program, Tuning

_BLOCKING = Blocking(128, 64, 64, lanes=16, rows=4, group=1)


def attention(task: Attention, _: Tuning) -> Program:
    size, queries, heads, batch = task.q.sizes
    value_size, keys = task.v.sizes[:2]
    parts = 1 if value_size <= _BLOCKING.height else 2
    given = {name: getattr(task, name) for name in ("dst", "q", "k", "v", "mask", "sinks")}
    whole = 2 ** int(math.log2(heads))
    numbers: dict[str, Any] = {"size": size, "value_size": value_size, "queries": queries, "keys": keys}
    numbers |= {"heads": heads, "scale": np.float32(task.scale), "softcap": np.float32(task.softcap)}
    if task.mask:
        numbers |= {"mask_heads": task.mask.sizes[2], "mask_batch": task.mask.sizes[3], "whole": whole}
        numbers["log_of_base"] = np.float32(-max(task.max_bias, 0) / whole)
    groups = _BLOCKING.blocks(queries, math.ceil(value_size / parts)) * heads * batch
    tensors = {name: tensor for name, tensor in given.items() if tensor}
    return tiled_program(
        "attention.cl", _BLOCKING, groups, tensors, numbers, parts=parts, has_softcap=int(task.softcap != 0)
    )
