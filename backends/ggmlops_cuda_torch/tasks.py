"""cuda-torch's own lowerings, for kernels that need scratch memory. Nothing here needs a driver."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ggmlops.graph import Tensor
from ggmlops.kernels import cumulative, experts, products, reduction, resizing, rotary, sorting
from ggmlops.kernels.elementwise import copy
from ggmlops.kernels.expr import COLUMN, INDEX, ROW, running_sum, stride
from ggmlops.kernels.products import Attention, Decoding, MatMul
from ggmlops.kernels.tasks import Map, Operand, Strided, Task, scratch_end, views
from ggmlops.types import QUANTISED

from .tiling import Ored, power_of_two

WIDEST_HEAD = 1024  # a tile of wider rows would not fit in shared memory
DECODING = Decoding("f16", panel=2**26, few_columns=4, wide=True)
BLOCK_DOT_TYPES = ("q8_0", "q4_0", "q5_0", "q4_K", "q6_K")
_COLUMNS_WORTH_DECODING = 8
_ROWS_WORTH_A_COPY = 256
_FEW_QUERIES = 2
_BLOCK_ELEMENTS, _MOST_SPLITS, _ENOUGH_SPLITS = 8192, 32, 1024
_ELEMENTS_WORTH_A_TABLE = 2**19
_SMALL_REDUCTION = 2**18
_WIDEST_PIECE, _MOST_PIECES = 4096, 4096


def mul_mat(node: Tensor) -> list[Task]:
    """Tensor cores reach full speed only on operands that are narrow in memory: round a large b first."""
    if any(source.type in QUANTISED for source in node.src):
        dst, a, b = views(node)
        if _suits_block_dots(dst, a, b):
            return [MatMul(dst, a, b, takes_twin=True)]
        return products.mul_mat(node, DECODING)
    (task,) = products.mul_mat(node)
    if isinstance(task, MatMul) and task.dst.sizes[1] == 1:
        return [replace(task, takes_twin=True)]
    if not isinstance(task, MatMul) or task.b.operand.type == task.precision or task.precision == "f32":
        return [task]
    if min(task.dst.sizes[:2]) < _ROWS_WORTH_A_COPY:
        return [task]
    narrow = Strided.scratch(task.precision, task.b.sizes)
    return [copy(narrow, task.b), replace(task, b=narrow)]


def mul_mat_id(node: Tensor) -> list[Task]:
    return experts.mul_mat_id(node, DECODING, _has_block_dot(*views(node)[1:3]))


def _has_block_dot(a: Strided, b: Strided) -> bool:
    is_plain = a.sizes[0] > 0 and a.strides[0] == b.strides[0] == 1 and b.operand.type == "f32"
    return a.operand.type in BLOCK_DOT_TYPES and is_plain


def _suits_block_dots(dst: Strided, a: Strided, b: Strided) -> bool:
    columns = math.prod(dst.sizes[1:]) // math.prod(a.sizes[2:])
    return _has_block_dot(a, b) and columns <= _COLUMNS_WORTH_DECODING


def repeat_back(node: Tensor) -> list[Map]:
    """Long first sums leave little to write; short later ones keep many threads at work."""
    return reduction.repeat_back(node, down_column=(128, 16))


def sums(node: Tensor) -> list[Map]:
    """A small sum that needs two launches anyway is spread over the whole GPU, a warp to a part."""
    is_spread = node.layout.count == 1 and reduction.ALONG_ROW < node.src[0].layout.count <= _SMALL_REDUCTION
    return reduction.sums(node, along_row=512) if is_spread else reduction.sums(node)


def argmax(node: Tensor) -> list[Map]:
    is_spread = node.src[0].layout.count <= _SMALL_REDUCTION and node.src[0].ne[0] > sorting.ARGMAX_PART
    return sorting.sort(node, argmax_part=2048) if is_spread else sorting.sort(node)


def rope(node: Tensor) -> list[Map]:
    """On a small tensor a second launch costs more than each head working out its own angles."""
    return rotary.rope(node, tabulate=node.layout.count >= _ELEMENTS_WORTH_A_TABLE)


def upscale(node: Tensor) -> list[Map]:
    task = resizing.enlarge_in_bands(node)
    return [task] if task else resizing.upscale(node, in_one_pass=("nearest", "bilinear"))


def top_k_mask(node: Tensor) -> list[Map]:
    """Once most cache lines of a row hold a kept cell, it is cheaper to read the mask in order."""
    blocks = (*node.src, None, None)[3]
    cells = node.src[1].ne[0] * (blocks.ne[0] if blocks else 1)
    return sorting.top_k_mask(node, Ored if cells * 64 >= node.ne[0] and node.ne[0] % 32 == 0 else None)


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
        return cumulative.cumsum(node)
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
    width, queries = padded(max(task.q.sizes[0], task.v.sizes[0])), task.q.sizes[1]
    row_bytes = width * (4 if task.precision == "f32" else 2)
    if row_bytes > 512:
        return AttentionTile(16, 16, stages=1)
    if queries <= 16 or row_bytes > 256:
        return AttentionTile(16, 64, stages=2)
    if task.precision == "f32":
        return AttentionTile(64, 64, stages=2)
    return AttentionTile(128, 64, 8, 5) if queries >= 2048 else AttentionTile(64, 64, stages=5)


@dataclass(frozen=True)
class TiledAttention:
    """`marks` has a word for each tile of the mask: whether it lets any score through."""

    task: Attention
    tile: AttentionTile
    marks: Strided | None
    mask_formula: Map | None = None  # set by fusion: the mask is then not in memory

    @property
    def reading(self) -> Map | None:
        """The mask by key, block of keys, query, head and image, unless heads or images share it."""
        mask, (blocks, rest) = self.task.mask, divmod(self.task.k.sizes[1], self.tile.keys)
        if not mask or rest or self.mask_formula or mask.sizes[1:] != self.task.q.sizes[1:]:
            return None
        key = ROW * stride(self.tile.keys) + COLUMN
        return Map((self.tile.keys, blocks, *mask.sizes[1:]), mask.load([key, *INDEX[2:5]]))

    def reading_by(self, formula: Map) -> "TiledAttention":
        return replace(self, mask_formula=formula)

    @property
    def flops(self) -> int:
        return self.task.flops

    @property
    def operands(self) -> list[Operand]:
        marks = [self.marks.operand] if self.marks else []
        if self.mask_formula:
            return [*replace(self.task, mask=None).operands, *marks, *self.mask_formula.operands]
        return self.task.operands + marks


@dataclass(frozen=True)
class SplitAttention:
    """Each query's keys go in blocks of `keys`, dealt round to its splits. Each split leaves a part."""

    task: Attention
    keys: int
    parts: Strided

    @property
    def operands(self) -> list[Operand]:
        return [*self.task.operands, self.parts.operand]


def _split(task: Attention, offset: int) -> SplitAttention:
    width, rows = padded(task.v.sizes[0]), math.prod(task.q.sizes[1:])
    keys = min(_BLOCK_ELEMENTS // max(width, padded(task.k.sizes[0])), 256)
    splits = min(-(-task.k.sizes[1] // keys), _MOST_SPLITS, -(-_ENOUGH_SPLITS // rows))
    return SplitAttention(task, keys, Strided.scratch("f32", [width + 4, splits, rows], offset))


def flash_attn_ext(node: Tensor) -> list[Task]:
    *staging, task = products.flash_attn_ext(node, DECODING)
    if not isinstance(task, Attention):
        return [task]
    if task.q.sizes[1] <= _FEW_QUERIES:
        return [*staging, _split(task, scratch_end(staging))]
    tile, marks = choose_tile(task), None
    if task.mask:
        blocks = -(-task.k.sizes[1] // tile.keys), -(-task.q.sizes[1] // tile.queries)
        marks = Strided.scratch("i32", [*blocks, *task.mask.sizes[2:]], scratch_end(staging))
    return [*staging, TiledAttention(task, tile, marks)]
