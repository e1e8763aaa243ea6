"""SET and ACC, which change a part of a tensor."""

from operator import add

from ..codegen.elementwise import copy, elementwise
from ..codegen.map import Map
from ..codegen.strided import views
from ..core.tensor import Tensor
from ..core.types import FLOATS, PLAIN, TYPES
from ..ops.set import patch_layout
from .table import lowers


@lowers("ACC", FLOATS, inplace=(False, True))
@lowers("SET", PLAIN, inplace=(False, True))
def patch(node: Tensor) -> list[Map]:
    dst, a, b = views(node)
    tasks = [] if node.in_place else [copy(dst, a)]
    if 0 in b.sizes:
        return tasks
    layout = patch_layout(node.src[0], node.src[1], node.params)
    start = node.params.offset // TYPES[node.type].size
    part = dst.with_axes([(node.layout.count, 1)]).part(0, start, 1)
    part = part.with_axes(list(zip(layout.ne, layout.strides, strict=True)))
    return [*tasks, elementwise(part, [part, b], add) if node.op.name == "ACC" else copy(part, b)]
