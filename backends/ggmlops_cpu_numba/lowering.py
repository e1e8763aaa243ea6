"""cpu-numba's own lowerings. Nothing here needs Numba."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ggmlops.codegen.matmul import MatMul
from ggmlops.codegen.scan import Scan
from ggmlops.codegen.strided import Strided, views
from ggmlops.core.integers import ceil_div, round_up
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import FLOATS, QUANTISED
from ggmlops.lowering import attention, matmul, moe
from ggmlops.lowering import sort as shared_sort
from ggmlops.lowering.table import shared_table
from ggmlops.runtime.task import SCRATCH, Operand, Task, scratch_end

_SHORT_ROW = 64  # counting ranks in vectors beats a sort
_SORTERS = 64
KEPT_COLUMNS = 512
FEW_QUERIES = 4  # that read K and V in place
_WIDEST_BLOCK_ROW = 512
SPLIT_TERMS = 3  # for a product whose factors are two bf16 each
_FEW_COLUMNS = 12, 6  # that are quicker without AMX, by floats and by blocks
_LEAST_SPLIT = 64  # rows and terms, below which splitting costs more than it gains


def _multiplies_bytes(node: Tensor) -> bool:
    a, b = node.src[:2]
    is_plain = a.type in QUANTISED and a.type != "f8_e4m3" and a.layout.strides[0] == 1 and b.type in FLOATS
    return bool(is_plain and node.params.prec_src in ("default", "q8", "q4"))


def mul_mat(node: Tensor) -> list[Task]:
    dst, a, b = views(node)
    return [matmul.product(dst, a, b)] if _multiplies_bytes(node) else matmul.mul_mat(node)


def mul_mat_id(node: Tensor) -> list[Task]:
    takes_blocks = _multiplies_bytes(node)
    return moe.mul_mat_id(node, takes_blocks=takes_blocks, for_many=takes_blocks)


def flash_attn_ext(node: Tensor) -> list[Task]:
    def is_read_in_place(source: Strided) -> bool:
        size = source.sizes[0]
        is_plain = (
            source.block > 1 and source.strides[0] == 1 and size % 64 == 0 and size <= _WIDEST_BLOCK_ROW
        )
        return is_plain and node.src[0].ne[1] <= FEW_QUERIES

    return attention.flash_attn_ext(node, is_read_in_place=is_read_in_place)


@dataclass(frozen=True)
class Pack:
    """The columns `b` in AMX's tiles. Each element is one bf16, or if it `is_split` two."""

    packed: Strided
    b: Strided
    is_split: bool

    @property
    def operands(self) -> list[Operand]:
        return [self.packed.operand, self.b.operand]


@dataclass(frozen=True)
class AmxProduct(MatMul):
    pack: Pack | None = None

    __hash__ = MatMul.__hash__

    @property
    def operands(self) -> list[Operand]:
        return [*super().operands, *(self.pack.operands if self.pack else ())]


def on_amx(lower: Callable[[Tensor], list[Task]], node: Tensor) -> list[Task]:
    """Each product that may round, after the task that packs its columns."""
    tasks = lower(node)
    found: list[Task] = []
    for task in tasks:
        if not (isinstance(task, MatMul) and _suits_amx(task)):
            found.append(task)
            continue
        k, columns, is_split = task.a.sizes[0], task.all_columns, task.a.block == 1
        words = 16 + round_up(k, 64) * 8 * (SPLIT_TERMS if is_split else 1)
        sizes = words, ceil_div(columns.sizes[1], 16), *columns.sizes[2:]
        pack = Pack(Strided.scratch("i32", sizes, scratch_end(tasks)), columns, is_split)
        found += [
            pack,
            AmxProduct(task.dst, task.a, task.b, task.precision, task.epilogue, task.routes, pack=pack),
        ]
    return found


def _suits_amx(task: MatMul) -> bool:
    a = task.a
    # Splitting drops a term, so it serves only where `b` may be rounded anyway.
    may_round = task.b.operand.type == "f32" and a.operand.type == task.precision != "f32"
    is_narrow = may_round and min(a.sizes[:2]) >= _LEAST_SPLIT
    return task.dst.sizes[1] > _FEW_COLUMNS[a.block > 1] and a.strides[0] == 1 and (a.block > 1 or is_narrow)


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
    dst, src = shared_sort.sort_views(node)
    if src.sizes[0] <= _SHORT_ROW:
        return [*shared_sort.sort(node)]
    spare = Strided.scratch(
        "i64", [min(src.sizes[0], 3 * dst.sizes[0]) + 16, 2, min(math.prod(src.sizes[1:]), _SORTERS)]
    )
    return [Sort(dst, src, shared_sort.descends(node), spare)]


@dataclass(frozen=True)
class BandedScan:
    """A Scan in bands of sixteen rows. `spill` holds their states if a launch's room cannot."""

    task: Scan
    spill: Operand | None

    @property
    def operands(self) -> list[Operand]:
        return self.task.operands + ([self.spill] if self.spill else [])


def _banded(task: Scan) -> Task:
    if task.steps == 1 and task.has_packed_rows:  # turning the states into bands and back would cost more
        return task.only_step()
    width, height, *outer = task.sizes
    if width <= KEPT_COLUMNS:
        return BandedScan(task, None)
    size = math.prod([round_up(width, 16), round_up(height, 16), *outer])
    return BandedScan(task, Operand(SCRATCH, "f32", size, scratch_end([task])))


def scan(node: Tensor) -> list[Task]:
    shared = shared_table.kernel(node.op)
    assert shared
    return [_banded(task) if isinstance(task, Scan) else task for task in shared.lower(node)]
