"""Programs for MatMul: the blocking to use, and the header that the .cl files expect."""

import math
from typing import Any, NamedTuple

import numpy as np

from ggmlops.codegen.expr import RUN
from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.strided import Strided

from .program import Program, Tuning, text_of


class Blocking(NamedTuple):
    """See tiles.cl. A GPU's needs under 32 KiB of local memory."""

    width: int
    height: int
    depth: int
    lanes: int
    rows: int
    group: int

    def blocks(self, width: int, height: int) -> int:
        return math.ceil(width / self.width) * math.ceil(height / self.height)

    def within(self, tuning: Tuning) -> "Blocking":
        return self._replace(group=min(self.group, tuning.group))


_GPU_LARGE = Blocking(128, 128, 16, lanes=8, rows=8, group=256)
_GPU_SQUARE = Blocking(64, 64, 16, lanes=4, rows=4, group=256)
_CPU_PRODUCT = Blocking(192, 192, 64, lanes=16, rows=6, group=1)
_ENOUGH_GROUPS = 256  # to fill a large GPU
FEW_ROWS = 3
_LONG_SUM = 16 * RUN  # a longer one goes in runs, which takes twice the registers
_TEAM = 32  # as in mmvf.cl


def tiled_program(
    file: str,
    blocking: Blocking,
    groups: int,
    tensors: dict[str, Strided],
    numbers: dict[str, int | np.float32],
    **constants: int,
) -> Program:
    """Each tensor and number becomes a parameter of that name. Only types and layouts enter the source."""
    defined: dict[str, Any] = {name.upper(): n for name, n in (blocking._asdict() | constants).items()}
    numbers = dict(numbers)
    for name, tensor in tensors.items():
        type = tensor.operand.type
        step, pitch, *_ = tensor.strides
        defined |= {
            f"{name}_type": type,
            f"{name}_load": f"load_{type}",
            f"{name}_nearest": int(pitch < step),
        }
        for axis, stride in enumerate(tensor.strides):
            (defined if stride == 1 and axis == int(pitch < step) else numbers)[f"{name}_stride{axis}"] = (
                stride
            )
        for axis in (2, 3):  # a mask is tiled, and the rest are shared by neighbours
            group = 1 if name == "mask" else tensors["dst"].sizes[axis] // tensor.sizes[axis]
            numbers[f"{name}_group{axis}"] = group
    values = [np.int64(n) if isinstance(n, int) else n for n in numbers.values()]
    declared = [f"{'long' if isinstance(n, int) else 'float'} {name}" for name, n in numbers.items()]
    defined["PARAMETERS"] = ", ".join([*(f"BUFFER({name})" for name in tensors), *declared])
    header = [f"#define {name} {value}" for name, value in defined.items()]
    source = "\n".join([text_of("prelude.cl"), *header, text_of("tiles.cl"), text_of(file)])
    return Program(source, [tensor.operand for tensor in tensors.values()], values, groups, blocking.group)


def product(task: MatMul, tuning: Tuning) -> Program:
    dst, a, b = task.dst, task.a, task.b
    is_thin = min(dst.sizes[:2]) <= FEW_ROWS and a.strides[0] == b.strides[0] == 1
    if task.routes and dst.sizes[1] > 1:
        is_thin = False
    if is_thin and dst.sizes[0] < dst.sizes[1]:
        dst, a, b = dst.transposed, b, a
    m, n, *batch = dst.sizes
    matrices = math.prod(batch)
    tensors = {"dst": dst, "a": a, "b": b}
    numbers: dict[str, Any] = {"k": a.sizes[0], "m": m, "n": n, "count": batch[0]}
    if routes := task.routes:
        tensors["routes"] = routes.table.with_axes([(3, 1), (1, 3), (1, 0), (1, 0)])
        numbers |= {"first_matrix": routes.first, "matrices": routes.matrices, "matrix_step": routes.step}
    blocking = _GPU_SQUARE.within(tuning) if tuning.is_gpu else _CPU_PRODUCT
    if is_thin:
        outputs = m * n * matrices
        groups = math.ceil(outputs / max(blocking.group // _TEAM, 1))
        steps = [*a.moves[1:], *b.moves[1:], routes.step if routes else 0]
        is_aligned = a.is_aligned and b.is_aligned and all(step % 8 == 0 for step in steps)
        numbers["outputs"] = outputs
        return tiled_program(
            "mmvf.cl", blocking, groups, tensors, numbers, is_aligned=int(is_aligned), run=RUN
        )
    is_long = a.sizes[0] > _LONG_SUM
    if (
        tuning.group == _GPU_LARGE.group
        and not is_long
        and min(m, n) > _GPU_SQUARE.width
        and _GPU_LARGE.blocks(m, n) * matrices >= _ENOUGH_GROUPS
    ):
        blocking = _GPU_LARGE
    groups = blocking.blocks(m, n) * matrices
    return tiled_program("matmul.cl", blocking, groups, tensors, numbers, is_long=int(is_long), run=RUN)
