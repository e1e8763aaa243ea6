"""cpu-numba's own lowerings. Nothing here needs Numba."""

import math
from dataclasses import dataclass

from ggmlops.graph import Tensor
from ggmlops.kernels import sorting
from ggmlops.kernels.tasks import Operand, Strided, Task

_SHORT_ROW = 64  # counting ranks in vectors beats a sort
_SORTERS = 64


@dataclass(frozen=True)
class Sort:
    """The indices of each row's first elements in order. Each row of `spare` is two lists for one item."""

    dst: Strided
    src: Strided
    descends: bool
    spare: Strided

    @property
    def operands(self) -> list[Operand]:
        return [self.dst.operand, self.src.operand, self.spare.operand]


def sort(node: Tensor) -> list[Task]:
    dst, src = sorting.sort_views(node)
    if src.sizes[0] <= _SHORT_ROW:
        return [*sorting.sort(node)]
    spare = Strided.scratch(
        "i64", [min(src.sizes[0], 3 * dst.sizes[0]) + 16, 2, min(math.prod(src.sizes[1:]), _SORTERS)]
    )
    return [Sort(dst, src, sorting.descends(node), spare)]
