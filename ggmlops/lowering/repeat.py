"""REPEAT is a copy in tiles, and REPEAT_BACK a sum over them."""

from collections.abc import Sequence

from ..codegen.elementwise import copy, in_tiles, zeros
from ..codegen.map import Map
from ..codegen.strided import views
from ..core.tensor import Tensor
from ..core.types import PLAIN
from .reduce import DOWN_COLUMN, total
from .table import lowers


@lowers("REPEAT", PLAIN)
def repeat(node: Tensor) -> list[Map]:
    return [copy(*(in_tiles(tensor, node.src[0].ne, node.ne) for tensor in views(node)))]


@lowers("REPEAT_BACK", PLAIN)
def repeat_back(node: Tensor, down_column: Sequence[int] = (DOWN_COLUMN,)) -> list[Map]:
    dst, src = views(node)
    if 0 in src.sizes:
        return [zeros(dst)]
    return total(
        in_tiles(dst, dst.sizes, src.sizes), in_tiles(src, dst.sizes, src.sizes), down_column=down_column
    )
