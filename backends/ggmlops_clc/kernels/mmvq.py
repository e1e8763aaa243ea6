"""A quantised matrix times a few columns, which on a GPU has the kernel in mmvq.cl."""

import math

import numpy as np

from ggmlops.codegen.map import Map
from ggmlops.codegen.strided import Strided
from ggmlops.core.types import TYPES

from . import map
from .program import Program, Tuning, text_of

APART = {"q8_0": 16, "q4_0": 16, "q5_0": 16, "q4_K": 32, "q6_K": 64}
_ROWS = 2
_TEAM = 32
_GROUP = 64


class Mmvq(Map):
    """Its formula serves a CPU, and a GPU with small work groups."""

    def __init__(self, formula: Map, dst: Strided, a: Strided, b: Strided) -> None:
        super().__init__(formula.sizes, *formula.stores)
        self.dst = dst
        self.a = a
        self.b = b


def program(task: Mmvq, tuning: Tuning) -> Program:
    if not tuning.is_gpu or tuning.group < _GROUP:
        return map.program(task, tuning)
    a = task.a
    m, n, *_ = task.dst.sizes
    type = task.a.operand.type
    words = TYPES[type].size // 2
    numbers = {"m": m, "n": n, "blocks": a.sizes[0] // a.block}
    numbers |= {"a_step": a.strides[1] * words, "b_step": task.b.strides[1]}
    parameters = ["BUFFER(dst), BUFFER(a), BUFFER(b)", *(f"long {name}" for name in numbers)]
    defined = {"dot": type, "lanes": a.block // 8, "apart": APART[type], "words": words}
    defined |= {"rows": _ROWS, "team": _TEAM, "group": _GROUP, "parameters": ", ".join(parameters)}
    header = [f"#define {name.upper()} {value}" for name, value in defined.items()]
    return Program(
        "\n".join([text_of("prelude.cl"), *header, text_of("mmvq.cl")]),
        [each.operand for each in (task.dst, a, task.b)],
        [np.int64(number) for number in numbers.values()],
        math.ceil(m / (_ROWS * _GROUP // _TEAM)) * n,
        _GROUP,
    )
