"""The ops that change a part of a tensor."""

from operator import add

from ..codegen.elementwise import copy, elementwise
from ..codegen.expr import COLUMN, INDEX, where
from ..codegen.strided import Map, lowers, views
from ..core.tensor import Tensor
from ..core.types import TYPES
from ..ops.set import patch_layout
from .rows import checked


@lowers("ACC SET")
def patch(node: Tensor) -> list[Map]:
    dst, a, b = views(node)
    tasks = [] if node.in_place else [copy(dst, a)]
    if 0 in b.sizes:
        return tasks
    layout, start = (
        patch_layout(node.src[0], node.src[1], node.params),
        node.params.offset // TYPES[node.type].size,
    )
    part = dst.with_axes([(node.layout.count, 1)]).part(0, start, 1)
    part = part.with_axes(list(zip(layout.ne, layout.strides, strict=True)))
    return [*tasks, elementwise(part, [part, b], add) if node.op.name == "ACC" else copy(part, b)]


@lowers("ADD_ID")
def add_id(node: Tensor) -> list[Map]:
    dst, a, b, ids = views(node)
    row = ids.load(INDEX[1:3])
    exists, report = checked(where(row.equals(-1), 0, row), b.sizes[1])
    bias = b.load([COLUMN, row], exists & (row >= 0))
    return [Map(dst.sizes, dst.store(INDEX, a.load(INDEX) + bias), *report)]
