"""cuda-torch's own lowerings, for kernels that need scratch memory. Nothing here needs a driver."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggmlops.codegen.expr import (
    INDEX,
    from_bits,
    maximum,
    over_row,
    running_sum,
    to_bits,
)
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import PRODUCT, MatMul
from ggmlops.codegen.scratch import Steps
from ggmlops.codegen.strided import Strided, views
from ggmlops.core.integers import ceil_div, round_up
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import FLOATS, QUANTISED, TYPES
from ggmlops.lowering import cumsum as shared_cumsum
from ggmlops.lowering import indexer, matmul, moe, reduce, repeat, sort
from ggmlops.lowering import upscale as shared_upscale
from ggmlops.lowering.matmul import Decoding
from ggmlops.runtime.task import Operand, Task, scratch_end

from .kernels.map_tiles import Ored

DECODING = Decoding("f32", panel=2**26, few_columns=4, wide=True)
CHUNK = 256  # elements of a row that mmvq and mmq take at a time
_UNPACKED_COLUMNS = 4  # that each block of mmvq converts for itself
_UNPACKED_ELEMENTS = 2**15  # or more columns, with so many elements in all
_MMVQ_COLUMNS = 16
_LONGEST_ROW = 2**22  # elements or bytes: within a tile, mmvq and mmq count in 32 bits
_LONG_SUM, _LEAST_PART = 1024, 256  # terms
_ENOUGH_TILES, _WANTED_TILES = 96, 256  # of 64 by 64 sums
_ROWS_WORTH_A_COPY = 256
_WEIGHTS_WORTH_A_COPY = 2**22
_SMALL_REDUCTION = 2**18
_WIDEST_PIECE, _MOST_PIECES = 4096, 4096


@dataclass(frozen=True)
class Pack:
    """The columns `b` as mmq or mmvq reads them, and for each what undoes its scaling."""

    packed: Strided
    restoring: Strided
    b: Strided
    is_for_mmvq: bool

    @property
    def operands(self) -> list[Operand]:
        return [self.packed.operand, self.restoring.operand, self.b.operand]


@dataclass(frozen=True)
class BlockProduct(MatMul):
    """`a` is packed blocks, and `b` aligned f32."""

    pack: Pack | None = None
    # Set when it is bound. Weights that no launch of a replay writes are read while those before still run.
    is_constant: bool = False

    @property
    def is_mmq(self) -> bool:
        return self.pack is not None and not self.pack.is_for_mmvq

    @property
    def operands(self) -> list[Operand]:
        return [*super().operands, *(self.pack.operands if self.pack else ())]


def can_pair(task: MatMul) -> bool:
    """The kernels that are bound by memory can read a second matrix beside the first."""
    is_few = not task.is_mmq if isinstance(task, BlockProduct) else task.dst.sizes[1] == 1
    return is_few and not (task.routes and task.routes.has_rows)


def mul_mat(node: Tensor) -> list[Task]:
    dst, a, b = views(node)
    if _is_read_in_place(a) and node.params.prec_src != "f32":
        return _for_tensor_cores([matmul.product(dst, a, b, "f16")])
    if (
        a.operand.type == "f32"
        and b.operand.type in FLOATS
        and node.params.prec_src not in ("default", "f32")
    ):
        return _for_tensor_cores([matmul.product(dst, a, b, "tf32")])
    return _for_tensor_cores(matmul.mul_mat(node, DECODING))


def mul_mat_id(node: Tensor) -> list[Task]:
    takes_blocks = _is_read_in_place(views(node)[1]) and node.params.prec_src != "f32"
    how = DECODING._replace(few_columns=1) if takes_blocks else DECODING
    return _for_tensor_cores(moe.mul_mat_id(node, how, takes_blocks, takes_blocks, has_epilogue=True))


def out_prod(node: Tensor) -> list[Task]:
    """Its panels are half the size: a gradient is taken when memory is at its fullest."""
    return _for_tensor_cores(matmul.out_prod(node, DECODING._replace(panel=DECODING.panel // 2)))


def lightning_indexer(node: Tensor) -> list[Task]:
    takes_blocks = _is_read_in_place(views(node)[2])
    return _for_tensor_cores(indexer.lightning_indexer(node, DECODING, takes_blocks, few_results=2**14))


def _is_read_in_place(a: Strided) -> bool:
    longest = max(a.sizes[0], a.moves[1] * TYPES[a.operand.type].size)
    has_spans = a.operand.type in QUANTISED and a.sizes[0] > 0 and a.sizes[0] % 32 == 0
    return has_spans and a.strides[0] == 1 and longest <= _LONGEST_ROW


def _for_tensor_cores(tasks: Sequence[Task]) -> list[Task]:
    """Each product, after the tasks that bring its activations into the form that its kernel reads."""
    prepared = Steps()
    free = scratch_end(tasks)
    for task in tasks:
        prepared.taken = free
        if not isinstance(task, MatMul):
            prepared.append(task)
        elif task.a.operand.type in QUANTISED:
            prepared.append(_on_blocks(prepared, task))
        else:
            product, *adding = _in_parts(prepared, task)
            prepared.extend([_on_floats(prepared, product), *adding])
    return prepared


def _in_parts(tasks: Steps, task: MatMul) -> tuple[MatMul, *tuple[Map, ...]]:
    """A small result of long sums would leave most of the GPU idle. Its terms are shared out, as a batch."""
    k = task.a.sizes[0]
    m, n, heads, images = task.dst.sizes
    tiles = ceil_div(m, 64) * ceil_div(n, 64) * heads
    is_bound_by_memory = n == 1 or (n <= 64 and m >= 1024)
    if (
        is_bound_by_memory
        or images > 1
        or task.routes
        or task.epilogue
        or k < _LONG_SUM
        or tiles >= _ENOUGH_TILES
    ):
        return (task,)
    most = min(_WANTED_TILES // tiles, k // _LEAST_PART)
    count = next((each for each in (32, 16, 8, 4, 2) if each <= most and k % (16 * each) == 0), 1)
    if count == 1:
        return (task,)
    a, b = (
        x.with_axes([(k // count, x.strides[0]), *x.axes[1:3], (count, k // count * x.strides[0])])
        for x in (task.a, task.b)
    )
    parts = tasks.scratch("f32", [m, n, heads, count])
    first, *others = (parts.load([*INDEX[:3], each]) for each in range(count))
    return MatMul(parts, a, b, task.precision), Map(task.dst.sizes, task.dst.store(INDEX, sum(others, first)))


def _on_blocks(tasks: Steps, task: MatMul) -> BlockProduct:
    b = task.b
    if b.operand.type != "f32" or not b.is_aligned or b.strides[0] != 1 or any(n % 4 for n in b.moves[1:]):
        b = tasks.copied(b, "f32")
    product = BlockProduct(task.dst, task.a, b, "f16", task.epilogue, task.routes)
    is_for_mmvq = b.sizes[1] <= _MMVQ_COLUMNS and not task.routes
    if b.sizes[1] <= _UNPACKED_COLUMNS or (is_for_mmvq and b.sizes[0] * b.sizes[1] <= _UNPACKED_ELEMENTS):
        return product
    columns = product.all_columns
    k, *counts = columns.sizes
    packed = tasks.scratch("f16", [round_up(k, CHUNK), round_up(counts[0], 8), *counts[1:]])
    tasks.append(pack := Pack(packed, tasks.scratch("f32", counts), columns, is_for_mmvq))
    return replace(product, pack=pack)


def _on_floats(tasks: Steps, task: MatMul) -> MatMul:
    """Tensor cores reach full speed only on operands that are narrow in memory: round a large b first."""
    m, n, *_ = task.dst.sizes
    k = task.a.sizes[0]
    is_large = min(m, n) >= _ROWS_WORTH_A_COPY or m * k >= _WEIGHTS_WORTH_A_COPY or task.routes
    if n == 1 or task.precision in ("f32", "tf32", task.b.operand.type) or not is_large:
        return task
    columns = task.all_columns
    if task.precision == "bf16" or columns.strides[0] != 1:
        columns = tasks.copied(columns, "bf16" if task.precision == "bf16" else "f32")
    if task.precision == "f16":
        columns, restoring = _scaled_into_f16(tasks, columns)
        factor = restoring.load(INDEX[1 : 2 if task.routes else 4])
        task = replace(task, epilogue=Map(task.dst.sizes, task.dst.store(INDEX, PRODUCT * factor)))
    return replace(task, b=replace(task.b, operand=columns.operand) if task.routes else columns)


def _scaled_into_f16(tasks: Steps, columns: Strided) -> tuple[Strided, Strided]:
    """Each times the power of two that brings its largest value just below 2**15; and what undoes that."""
    narrow = tasks.scratch("f16", columns.sizes)
    restoring = tasks.scratch("f32", columns.sizes[1:])
    x = columns.load(INDEX)
    exponent = maximum(over_row("max", to_bits(x) & 0x7FFFFFFF) >> 23, 15)
    stores = (
        narrow.store(INDEX, x * from_bits(268 - exponent << 23)),
        restoring.store(INDEX[1:], from_bits(exponent - 14 << 23)),
    )
    tasks.append(Map(columns.sizes, *stores))
    return narrow, restoring


def repeat_back(node: Tensor) -> list[Map]:
    """Long first sums leave little to write; short later ones keep many threads at work."""
    return repeat.repeat_back(node, down_column=(128, 16))


def sums(node: Tensor) -> list[Map]:
    """A small sum that needs two launches anyway is spread over the whole GPU, a warp to a part."""
    is_spread = node.layout.count == 1 and reduce.ALONG_ROW < node.src[0].layout.count <= _SMALL_REDUCTION
    return reduce.sums(node, along_row=512) if is_spread else reduce.sums(node)


def argmax(node: Tensor) -> list[Map]:
    is_spread = node.src[0].layout.count <= _SMALL_REDUCTION and node.src[0].ne[0] > sort.ARGMAX_PART
    return sort.sort(node, argmax_part=2048) if is_spread else sort.sort(node)


def upscale(node: Tensor) -> list[Map]:
    task = shared_upscale.enlarge_in_bands(node)
    return [task] if task else shared_upscale.upscale(node, in_one_pass=("nearest", "bilinear"))


def top_k_mask(node: Tensor) -> list[Map]:
    """Once most cache lines of a row hold a kept cell, it is cheaper to read the mask in order."""
    blocks = (*node.src, None, None)[3]
    cells = node.src[1].ne[0] * (blocks.ne[0] if blocks else 1)
    return sort.top_k_mask(node, Ored if cells * 64 >= node.ne[0] and node.ne[0] % 32 == 0 else None)


@dataclass(frozen=True)
class RunningSums:
    """Of rows that go in pieces of `piece` elements. `dst` is packed."""

    dst: Strided
    src: Strided
    piece: int

    @property
    def operands(self) -> list[Operand]:
        return [self.dst.operand, self.src.operand]


def cumsum(node: Tensor) -> Sequence[Task]:
    dst, src = views(node)
    if node.ne[0] <= _WIDEST_PIECE:
        return [Map(dst.sizes, dst.store(INDEX, running_sum(src.load(INDEX))))]
    if node.ne[0] > _WIDEST_PIECE * _MOST_PIECES:
        return shared_cumsum.cumsum(node)
    return [RunningSums(dst, src, 2048 if node.ne[0] <= 2**19 else _WIDEST_PIECE)]
