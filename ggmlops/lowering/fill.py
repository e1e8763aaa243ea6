"""The ops in which an element's position decides its value."""

import math

from ..codegen.elementwise import elementwise
from ..codegen.expr import COLUMN, ROW, arg, fma, real, to_float
from ..codegen.functions import cos_sin_of_turns, exp
from ..codegen.map import Map
from ..codegen.strided import views
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .table import lowers


@lowers("FILL", FLOATS)
def fill(node: Tensor) -> list[Map]:
    return [elementwise(views(node)[0], [], lambda: real(node.params.c))]


@lowers("ARANGE", FLOATS)
def arange(node: Tensor) -> list[Map]:
    (dst,) = views(node)
    value = fma(to_float(COLUMN), real(node.params.step), real(node.params.start))
    return [Map(dst.sizes[:1], dst.store([COLUMN], value))]


@lowers("TIMESTEP_EMBEDDING", FLOATS)
def timestep_embedding(node: Tensor) -> list[Map]:
    dst, timesteps = views(node)
    half, odd = divmod(node.params.dim, 2)
    tasks = [elementwise(dst.part(0, 2 * half, 1), [], lambda: 0.0)] if odd else []
    if half:
        frequency = exp(to_float(COLUMN) * real(-math.log(node.params.max_period) / half)) * (1 / math.tau)
        cosine, sine = cos_sin_of_turns(timesteps.load([ROW]) * frequency)
        stores = dst.store([COLUMN, ROW], cosine), dst.store([COLUMN + arg(half), ROW], sine)
        tasks.append(Map([half, dst.sizes[1]], *stores))
    return tasks
