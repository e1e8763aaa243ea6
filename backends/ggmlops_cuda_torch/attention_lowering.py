"""How cuda-torch cuts attention into tiles, within a GPU's limits. Nothing here needs a driver."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ggmlops.codegen.attention import Attention
from ggmlops.codegen.expr import (
    COLUMN,
    INDEX,
    ROW,
    arg,
    stride,
)
from ggmlops.codegen.map import Map
from ggmlops.codegen.strided import Strided, optional_view
from ggmlops.core.integers import ceil_div, power_of_two
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import QUANTISED
from ggmlops.lowering import attention
from ggmlops.runtime.backend import Capabilities
from ggmlops.runtime.task import Operand, Task, scratch_end

from .lowering import DECODING

WIDEST_HEAD = 1024
_FEW_QUERIES = 16
_BLOCK_ELEMENTS = 8192
_MOST_SPLITS = 64
_ENOUGH_SPLITS = 256


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int = 4
    stages: int = 3


def padded(width: int) -> int:
    """Triton's blocks are powers of two, and those of a product at least 16."""
    return power_of_two(width, 16)


def _width(task: Attention) -> int:
    return padded(max(task.q.sizes[0], task.v.sizes[0]))


def shared_bytes(task: Attention, tile: AttentionTile, limits: Capabilities) -> int:
    """At most what Triton takes with one stage: the queries, the keys or the values, and the weights."""
    size = 4 if not limits.has_tensor_cores else 5 if task.precision == "f32" else 2
    return size * ((tile.queries + tile.keys) * _width(task) + tile.queries * tile.keys) + 512


def _fitted(task: Attention, tile: AttentionTile, limits: Capabilities) -> AttentionTile:
    """The tile, or a smaller one that suits the GPU. Even the smallest may not fit."""
    if not limits.has_tensor_cores:  # plain sums of a larger one would not stay in registers
        tile = AttentionTile(min(tile.queries, 32), min(tile.keys, 32), stages=1)
    while shared_bytes(task, tile, limits) > limits.shared_memory and max(tile.queries, tile.keys) > 16:
        larger = "keys" if tile.keys >= tile.queries else "queries"
        tile = tile._replace(**{larger: getattr(tile, larger) // 2})
    return tile


def choose_tile(task: Attention) -> AttentionTile:
    queries = task.q.sizes[1]
    row_bytes = _width(task) * (4 if task.precision == "f32" else 2)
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


def _split(node: Tensor, task: Attention, offset: int, limits: Capabilities) -> SplitAttention:
    _, queries, heads, images = task.q.sizes
    width = _width(task)
    sharing = heads // math.lcm(task.k.sizes[2], task.v.sizes[2])
    rows = 32 if queries * sharing > 16 and width <= 256 else 16
    tile = _fitted(task, AttentionTile(rows, min(max(_BLOCK_ELEMENTS // width, 16), 64), stages=1), limits)
    programs = ceil_div(queries * sharing, tile.queries) * heads // sharing * images
    splits = min(ceil_div(task.k.sizes[1], tile.keys), _MOST_SPLITS, ceil_div(_ENOUGH_SPLITS, programs))
    parts = Strided.scratch("f32", [padded(task.v.sizes[0]) + 4, splits, queries * heads * images], offset)
    return SplitAttention(task, tile, sharing, parts, _sources(node, task, 8))


def flash_attn_ext(node: Tensor, limits: Capabilities) -> list[Task]:
    is_tiny = any(source.type == "mxfp4" for source in node.src[1:3])  # its scales go far below f16's
    *staging, task = attention.flash_attn_ext(node, DECODING._replace(type="bf16" if is_tiny else "f16"))
    if not isinstance(task, Attention):
        return [task]
    if task.q.sizes[1] <= _FEW_QUERIES:
        return [*staging, _split(node, task, scratch_end(staging), limits)]
    tile = _fitted(task, choose_tile(task), limits)
    marks = None
    if task.mask:
        blocks = ceil_div(task.k.sizes[1], tile.keys), ceil_div(task.q.sizes[1], tile.queries)
        marks = Strided.scratch("i32", [*blocks, *task.mask.sizes[2:]], scratch_end(staging))
    return [*staging, TiledAttention(task, tile, marks, _sources(node, task, tile.keys))]
