"""cuda-torch's first stages of a sort, in which a program holds a whole piece of a row."""

from collections.abc import Sequence
from dataclasses import dataclass

from ggmlops.codegen.expr import COLUMN, INDEX
from ggmlops.codegen.map import Map
from ggmlops.codegen.strided import Strided
from ggmlops.core.integers import power_of_two
from ggmlops.core.tensor import Tensor
from ggmlops.lowering import sort as shared
from ggmlops.lowering.sort import Entries, Spare, left_of
from ggmlops.runtime.task import Operand, Task

_FEW_ENTRIES = 32  # that each find their place by counting
_LONGEST_RUN = 2048  # longer ones are quicker merged
_LONGEST_PIECE = 32768  # whose keys fit a block's registers


@dataclass(frozen=True)
class Pieces:
    """Each `piece` entries of a row give the `kept` that go first, by key and then by index."""

    key: Map  # by position, 0 and the outer indices
    indices: Strided | None  # None if they are the positions
    kept_keys: Strided | None
    kept_indices: Strided
    piece: int
    kept: int
    is_ordered: bool

    @property
    def operands(self) -> list[Operand]:
        packed = self.indices, self.kept_keys, self.kept_indices
        return [*self.key.operands, *(each.operand for each in packed if each)]


def sort(node: Tensor) -> Sequence[Task]:
    dst, src = shared.sort_views(node)
    wanted, *outer = dst.sizes
    if wanted == 1 or src.sizes[0] <= _FEW_ENTRIES:
        return shared.sort(node)
    tasks: list[Task] = []
    entries = Entries.of(src, shared.descends(node))
    indices = None
    spare = Spare(dst.sizes[1:])
    while True:
        count = entries.count
        key = Map((count, 1, *outer), entries.key(COLUMN, *INDEX[2:5]))
        if count <= _LONGEST_RUN:
            return [*tasks, Pieces(key, indices, None, dst, _class_of(count, 128), wanted, True)]
        piece = min(_class_of(min(16 * wanted, count), 2048), _LONGEST_PIECE)
        only_selects = 4 * wanted <= min(piece, count)
        piece = piece if only_selects else _LONGEST_RUN
        kept = min(wanted, piece)
        entries, kept_keys, kept_indices = spare.take(left_of(count, piece, kept))
        tasks.append(Pieces(key, indices, kept_keys, kept_indices, piece, kept, not only_selects))
        if not only_selects:
            return [*tasks, *shared.merged(dst, entries, spare, kept)]
        indices = kept_indices


def _class_of(count: int, least: int) -> int:
    """`least` times a power of four, so that few sizes need a kernel of their own."""
    size = power_of_two(count, least)
    return size if (size // least).bit_length() % 2 else 2 * size
