"""REPEAT is a copy in tiles, and REPEAT_BACK a sum over them."""

from collections.abc import Sequence

from ..codegen.elementwise import copy, in_tiles, zeros
from ..codegen.map import Map
from ..codegen.strided import views
from ..core.integers import ceil_div, power_of_two
from ..core.tensor import Tensor
from ..core.types import PLAIN
from .reduce import DOWN_COLUMN, total
from .table import lowers

_FEW_TERMS = 2**17
_MOST_DOWN = 256


@lowers("REPEAT", PLAIN)
def repeat(node: Tensor) -> list[Map]:
    return [copy(*(in_tiles(tensor, node.src[0].ne, node.ne) for tensor in views(node)))]


@lowers("REPEAT_BACK", PLAIN)
def repeat_back(node: Tensor, down_column: Sequence[int] = (DOWN_COLUMN,), most_across: int = 0) -> list[Map]:
    dst, src = views(node)
    if 0 in src.sizes:
        return [zeros(dst)]
    sums, terms = (in_tiles(each, dst.sizes, src.sizes) for each in (dst, src))
    return total(sums, terms, down_column=down_column, most_across=most_across)


def repeat_back_in_two_stages(node: Tensor) -> list[Map]:
    """For a GPU whose launches are slow. The first stage leaves enough sums to fill it, and few more."""
    terms = power_of_two(ceil_div(node.src[0].layout.count, _FEW_TERMS), DOWN_COLUMN)
    return repeat_back(node, (min(terms, _MOST_DOWN), DOWN_COLUMN), _FEW_TERMS)
