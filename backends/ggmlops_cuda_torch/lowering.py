"""cuda-torch's own lowerings, for kernels that need scratch memory. Nothing here needs a driver."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ggmlops.codegen.attention import Attention
from ggmlops.codegen.expr import (
    COLUMN,
    INDEX,
    ROW,
    arg,
    from_bits,
    maximum,
    over_row,
    running_sum,
    stride,
    to_bits,
)
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import PRODUCT, MatMul
from ggmlops.codegen.scratch import Steps
from ggmlops.codegen.strided import Strided, optional_view, views
from ggmlops.core.integers import ceil_div, round_up
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import QUANTISED, TYPES
from ggmlops.lowering import attention, indexer, matmul, moe, reduce, repeat, sort
from ggmlops.lowering import cumsum as shared_cumsum
from ggmlops.lowering import rope as shared_rope
from ggmlops.lowering import upscale as shared_upscale
from ggmlops.lowering.matmul import Decoding
from ggmlops.runtime.task import Operand, Task, scratch_end

from .kernels.map_tiles import Ored, power_of_two

WIDEST_HEAD = 1024  # a tile of wider rows would not fit in shared memory
DECODING = Decoding("f32", panel=2**26, few_columns=4, wide=True)
CHUNK = 256  # elements of a row that mmvq and mmq take at a time
_UNPACKED_COLUMNS = 4  # that each block of mmvq converts for itself
_MMVQ_COLUMNS = 16
_LONGEST_ROW = 2**22  # elements or bytes: within a tile, mmvq and mmq count in 32 bits
_ROWS_WORTH_A_COPY = 256
_WEIGHTS_WORTH_A_COPY = 2**22
_FEW_QUERIES = 16
_BLOCK_ELEMENTS = 8192
_MOST_SPLITS = 64
_ENOUGH_SPLITS = 256
_ELEMENTS_WORTH_A_TABLE = 2**19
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
    def weights(self) -> list[Operand]:
        return [self.a.operand, *([self.second_a] if self.second_a else [])]

    @property
    def operands(self) -> list[Operand]:
        return [*super().operands, *(self.pack.operands if self.pack else ())]


def can_pair(task: MatMul) -> bool:
    """The kernels that are bound by memory can read a second matrix beside the first."""
    is_few = not task.is_mmq if isinstance(task, BlockProduct) else task.dst.sizes[1] == 1
    return is_few and not task.routes


def mul_mat(node: Tensor) -> list[Task]:
    dst, a, b = views(node)
    if _is_read_in_place(a) and node.params.prec_src != "f32":
        return _for_tensor_cores([matmul.product(dst, a, b, "f16")])
    return _for_tensor_cores(matmul.mul_mat(node, DECODING))


def mul_mat_id(node: Tensor) -> list[Task]:
    takes_blocks = _is_read_in_place(views(node)[1]) and node.params.prec_src != "f32"
    how = DECODING._replace(few_columns=1) if takes_blocks else DECODING
    return _for_tensor_cores(moe.mul_mat_id(node, how, takes_blocks, takes_blocks))


def lightning_indexer(node: Tensor) -> list[Task]:
    return _for_tensor_cores(indexer.lightning_indexer(node, DECODING, _is_read_in_place(views(node)[2])))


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
        if isinstance(task, MatMul):
            task = (_on_blocks if task.a.operand.type in QUANTISED else _on_floats)(prepared, task)
        prepared.append(task)
    return prepared


def _all_columns(task: MatMul) -> Strided:
    """Of `b`. Routes to bands pick theirs from all of a packed operand."""
    if not task.routes:
        return task.b
    k = task.b.sizes[0]
    return task.b.with_axes([(k, 1), (task.b.operand.size // k, k), (1, 0), (1, 0)])


def _on_blocks(tasks: Steps, task: MatMul) -> BlockProduct:
    b = task.b
    if b.operand.type != "f32" or not b.is_aligned or b.strides[0] != 1 or any(n % 4 for n in b.moves[1:]):
        b = tasks.copied(b, "f32")
    product = BlockProduct(task.dst, task.a, b, "f16", routes=task.routes)
    if b.sizes[1] <= _UNPACKED_COLUMNS:
        return product
    columns = _all_columns(product)
    k, *counts = columns.sizes
    packed = tasks.scratch("f16", [round_up(k, CHUNK), round_up(counts[0], 8), *counts[1:]])
    is_for_mmvq = b.sizes[1] <= _MMVQ_COLUMNS and not task.routes
    tasks.append(pack := Pack(packed, tasks.scratch("f32", counts), columns, is_for_mmvq))
    return replace(product, pack=pack)


def _on_floats(tasks: Steps, task: MatMul) -> MatMul:
    """Tensor cores reach full speed only on operands that are narrow in memory: round a large b first."""
    m, n, *_ = task.dst.sizes
    k = task.a.sizes[0]
    is_large = min(m, n) >= _ROWS_WORTH_A_COPY or m * k >= _WEIGHTS_WORTH_A_COPY or task.routes
    if n == 1 or task.precision in ("f32", task.b.operand.type) or not is_large:
        return task
    columns = _all_columns(task)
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


def rope(node: Tensor) -> list[Map]:
    """On a small tensor a second launch costs more than each head working out its own angles."""
    return shared_rope.rope(node, tabulate=node.layout.count >= _ELEMENTS_WORTH_A_TABLE)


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


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int = 4
    stages: int = 3


def padded(width: int) -> int:
    """Triton's blocks are powers of two, and those of a product at least 16."""
    return power_of_two(width, 16)


def choose_tile(task: Attention) -> AttentionTile:
    width = padded(max(task.q.sizes[0], task.v.sizes[0]))
    queries = task.q.sizes[1]
    row_bytes = width * (4 if task.precision == "f32" else 2)
    if row_bytes > 512:
        return AttentionTile(16, 16, stages=1)
    if row_bytes > 256:
        return AttentionTile(16, 64, stages=2)
    if task.precision == "f32":
        return AttentionTile(64, 64, stages=2)
    return AttentionTile(128, 64, 8, 5) if queries >= 2048 else AttentionTile(64, 64, stages=5)


class Sources(NamedTuple):
    """For `careful_attention`: the node's own sources as formulas, each by element, 0, row, head and image.

    The mask is by key within a block of `keys`, block, query, head and image.
    """

    task: Attention
    keys: int
    q: Map
    k: Map
    v: Map
    mask: Map | None

    @property
    def operands(self) -> list[Operand]:
        return [operand for each in (self.q, self.k, self.v, self.mask) if each for operand in each.operands]


def _sources(node: Tensor, task: Attention, keys: int) -> Sources:
    row, head, image = INDEX[2:5]
    listed = optional_view(node, 5)
    _, queries, heads, images = task.q.sizes

    def formula(slot: int, staged: Strided) -> Map:
        given = Strided.of(slot, node.src[slot])
        source = given if given.operand.type in QUANTISED else staged
        at = row
        exists = None
        if listed and source is given:
            at = listed.load([row, image])
            exists = (at >= 0) & (at < arg(given.sizes[1]))
        shared = [head // arg(heads // source.sizes[2]), image // arg(images // source.sizes[3])]
        value = source.load([COLUMN, at, *shared], exists)
        return Map((source.sizes[0], 1, staged.sizes[1], heads, images), value)

    mask = None
    if task.mask:
        tiled = [head % arg(task.mask.sizes[2]), image % arg(task.mask.sizes[3])]
        entry = task.mask.load([ROW * keys + COLUMN, row, *tiled])
        mask = Map((keys, ceil_div(task.k.sizes[1], keys), queries, heads, images), entry)
    return Sources(task, keys, formula(0, task.q), formula(1, task.k), formula(2, task.v), mask)


@dataclass(frozen=True)
class TiledAttention:
    """`marks` has a word for each tile of the mask: whether it lets any score through."""

    task: Attention
    tile: AttentionTile
    marks: Strided | None
    sources: Sources
    mask_formula: Map | None = None  # set by fusion: the mask is then not in memory

    @property
    def reading(self) -> Map | None:
        """The mask by key, block of keys, query, head and image, unless heads or images share it."""
        mask = self.task.mask
        blocks, rest = divmod(self.task.k.sizes[1], self.tile.keys)
        if not mask or rest or self.mask_formula or mask.sizes[1:] != self.task.q.sizes[1:]:
            return None
        key = ROW * stride(self.tile.keys) + COLUMN
        return Map((self.tile.keys, blocks, *mask.sizes[1:]), mask.load([key, *INDEX[2:5]]))

    def reading_by(self, formula: Map) -> "TiledAttention":
        return replace(self, mask_formula=formula, sources=self.sources._replace(mask=formula))

    @property
    def flops(self) -> int:
        return self.task.flops

    @property
    def operands(self) -> list[Operand]:
        marks = [self.marks.operand] if self.marks else []
        return [*replace(self.task, mask=None).operands, *marks, *self.sources.operands]


@dataclass(frozen=True)
class SplitAttention:
    """The keys go in tiles, dealt round to the splits. Each split leaves a part for each query and head."""

    task: Attention
    tile: AttentionTile
    sharing: int  # neighbouring heads that have one K and one V
    parts: Strided
    sources: Sources

    @property
    def operands(self) -> list[Operand]:
        return [*self.task.operands, self.parts.operand, *self.sources.operands]


def _split(node: Tensor, task: Attention, offset: int) -> SplitAttention:
    _, queries, heads, images = task.q.sizes
    width = padded(max(task.k.sizes[0], task.v.sizes[0]))
    sharing = heads // math.lcm(task.k.sizes[2], task.v.sizes[2])
    rows = 32 if queries * sharing > 16 and width <= 256 else 16
    tile = AttentionTile(rows, min(max(_BLOCK_ELEMENTS // width, 16), 64), stages=1)
    programs = ceil_div(queries * sharing, rows) * heads // sharing * images
    splits = min(ceil_div(task.k.sizes[1], tile.keys), _MOST_SPLITS, ceil_div(_ENOUGH_SPLITS, programs))
    parts = Strided.scratch("f32", [padded(task.v.sizes[0]) + 4, splits, queries * heads * images], offset)
    return SplitAttention(task, tile, sharing, parts, _sources(node, task, 8))


def flash_attn_ext(node: Tensor) -> list[Task]:
    is_tiny = any(source.type == "mxfp4" for source in node.src[1:3])  # its scales go far below f16's
    *staging, task = attention.flash_attn_ext(node, DECODING._replace(type="bf16" if is_tiny else "f16"))
    if not isinstance(task, Attention):
        return [task]
    if task.q.sizes[1] <= _FEW_QUERIES:
        return [*staging, _split(node, task, scratch_end(staging))]
    tile = choose_tile(task)
    marks = None
    if task.mask:
        blocks = ceil_div(task.k.sizes[1], tile.keys), ceil_div(task.q.sizes[1], tile.queries)
        marks = Strided.scratch("i32", [*blocks, *task.mask.sizes[2:]], scratch_end(staging))
    return [*staging, TiledAttention(task, tile, marks, _sources(node, task, tile.keys))]
