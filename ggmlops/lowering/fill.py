"""The ops in which an element's position decides its value or its origin."""

import math

from ..codegen.elementwise import elementwise
from ..codegen.expr import COLUMN, INDEX, ROW, arg, fma, real, to_float, where
from ..codegen.functions import cos, exp, sin
from ..codegen.strided import Map, lowers, views
from ..core.tensor import Tensor
from ..ops.tri import SHIFTS
from .pad import remap


@lowers("FILL")
def fill(node: Tensor) -> list[Map]:
    return [elementwise(views(node)[0], [], lambda: real(node.params.c))]


@lowers("ARANGE")
def arange(node: Tensor) -> list[Map]:
    (dst,) = views(node)
    value = fma(to_float(COLUMN), real(node.params.step), real(node.params.start))
    return [Map(dst.sizes[:1], dst.store([COLUMN], value))]


@lowers("TIMESTEP_EMBEDDING")
def timestep_embedding(node: Tensor) -> list[Map]:
    (dst, timesteps), (half, odd) = views(node), divmod(node.params.dim, 2)
    tasks = [elementwise(dst.part(0, 2 * half, 1), [], lambda: 0.0)] if odd else []
    if half:
        angle = timesteps.load([ROW]) * exp(to_float(COLUMN) * real(-math.log(node.params.max_period) / half))
        stores = dst.store([COLUMN, ROW], cos(angle)), dst.store([COLUMN + arg(half), ROW], sin(angle))
        tasks.append(Map([half, dst.sizes[1]], *stores))
    return tasks


@lowers("DIAG")
def diag(node: Tensor) -> list[Map]:
    dst, src = (each.bits for each in views(node))
    return [Map(dst.sizes, dst.store(INDEX, where(COLUMN.equals(ROW), src.load([ROW, 0, *INDEX[2:]]), 0)))]


@lowers("TRI")
def tri(node: Tensor) -> list[Map]:
    (dst, src), triangle = (each.bits for each in views(node)), node.params.triangle
    gap = arg(not triangle.endswith("diag"))
    is_kept = ROW + gap <= COLUMN if triangle.startswith("upper") else ROW - gap >= COLUMN
    return [Map(dst.sizes, dst.store(INDEX, where(is_kept, src.load(INDEX), 0)))]


@lowers("ROLL")
def roll(node: Tensor) -> list[Map]:
    (dst, src), index = views(node), list(INDEX[:4])
    shifts = [node.params[name] % n for name, n in zip(SHIFTS, node.ne, strict=True)]
    for axis in (1, 2, 3):
        back = INDEX[axis] - arg(shifts[axis])
        index[axis] = where(back < 0, back + arg(node.ne[axis]), back)
    # Each row is two runs.
    ahead, behind = shifts[0], node.ne[0] - shifts[0]
    runs = [(ahead, 0, behind), (0, behind, ahead)]
    return [
        task for to, start, n in runs if n for task in remap(dst.part(0, to, n), src.part(0, start, n), index)
    ]
