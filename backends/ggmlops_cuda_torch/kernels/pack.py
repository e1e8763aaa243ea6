"""A launch of pack.cu."""

import ctypes
import math

from ggmlops.core.integers import power_of_two
from ggmlops.runtime.backend import Call, Replay

from ..hardware import gpu_of
from ..lowering import Pack
from . import nvrtc
from .nvrtc import Program, address, source_of, text_of


class _Columns(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("packed", "restoring", "b")),
        ("steps", ctypes.c_int64 * 3),
        *((name, ctypes.c_int32) for name in ("k", "n", "heads")),
    )


def program(task: Pack) -> Program:
    threads = min(power_of_two(task.b.sizes[0] // 16, 64), 1024)
    constants = {"THREADS": threads, "FOR_MMVQ": task.is_for_mmvq}
    source = source_of(constants, *map(text_of, ("ptx.cuh", "range.cuh", "pack.cu")))
    return Program(source, math.prod(task.b.sizes[1:]), threads)


def launch(task: Pack, call: Call) -> Replay:
    memory = [each.region(call).buffer for each in task.operands]
    if not gpu_of(memory[0].device):
        return lambda: None  # the product in Triton reads the columns as they are
    columns = _Columns(*(address(each, call) for each in task.operands), task.b.moves[1:], *task.b.sizes[:3])
    return nvrtc.Launch(program(task), [columns], memory)
