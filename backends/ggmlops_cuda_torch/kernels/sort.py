"""Pieces of rows, sorted or thinned out. A program holds one piece in its registers.

Keys are i32, and ascend in the order wanted. All but the source lies packed: by entry, and then by row.
"""

import triton.language as tl

from ggmlops.core.integers import ceil_div
from ggmlops.runtime.backend import Call

from ..compiler import KernelLaunch, index_type, jit, typed
from ..sort_lowering import Pieces
from . import map, map_tiles
from .access import hidden, revealed, wait_for_turn

_LAST = tl.constexpr(2**31 - 1)


@jit
def _places_of_least(keys: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Where each of the least `kept` goes, and `kept` for the others. The first of equals win."""
    sizes = keys.to(tl.uint32, bitcast=True) ^ 0x80000000
    last = tl.cast(0, tl.uint32)  # the largest that stays, found bit by bit
    bit = tl.cast(0x80000000, tl.uint32)
    for _ in range(32):
        last = tl.where(tl.sum((sizes < last + bit).to(tl.int32)) < kept, last + bit, last)
        bit >>= 1
    ties = kept - tl.sum((sizes < last).to(tl.int32))
    counts = tl.cumsum(tl.where(sizes == last, 1 << 16, sizes < last).to(tl.uint32), 0)
    less, equal = (counts & 0xFFFF).to(tl.int32), (counts >> 16).to(tl.int32)
    stays = (sizes < last) | ((sizes == last) & (equal <= ties))
    return tl.where(stays, less + tl.minimum(equal, ties) - 1, kept)


@jit
def _first_of_pieces(
    kept_indices: tl.tensor, kept_keys: tl.tensor, indices: tl.tensor, sizes: tl.tuple, key_args: tl.tuple,
    KEY: tl.constexpr, PIECE: tl.constexpr, IS_ORDERED: tl.constexpr,
    INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    count, kept, all_kept, height, depth = revealed(sizes)
    pieces = tl.cdiv(count, PIECE)
    piece, row = tl.program_id(0) % pieces, tl.program_id(0) // pieces
    within = tl.arange(0, PIECE)
    index = piece * PIECE + within
    exists = index < count
    wait_for_turn(OVERLAPS)
    keys = KEY(
        index, 0, row % height, row // height % depth, row // height // depth, exists, row >= 0, *key_args
    )
    keys = tl.where(exists, keys.to(tl.int32), _LAST)
    if indices is not None:
        index = tl.load(indices + row.to(INT) * count + index, exists, other=0)
    if IS_ORDERED:
        both = tl.sort(keys.to(tl.int64) << 32 | index.to(tl.int64))
        keys, index = (both >> 32).to(tl.int32), both.to(tl.int32)
        places = within
    else:
        places = _places_of_least(keys, kept)
    at = row.to(INT) * all_kept + piece * kept + places
    tl.store(kept_indices + at, index, exists & (places < kept))
    if kept_keys is not None:
        tl.store(kept_keys + at, keys, exists & (places < kept))


def launch(task: Pieces, call: Call) -> KernelLaunch:
    count, _, height, depth, _ = task.key.sizes
    key, key_args = map.function(task.key, map_tiles.Tile(1, 1), call, map.MapPrinter.value)
    memory = [
        each and typed(each.operand, call) for each in (task.kept_indices, task.kept_keys, task.indices)
    ]
    sizes = hidden(count, task.kept, task.kept_indices.sizes[0], height, depth)
    options = {
        "KEY": key,
        "PIECE": task.piece,
        "IS_ORDERED": task.is_ordered,
        "INT": index_type(task.operands),
        "num_warps": max(task.piece // (256 if task.is_ordered else 1024), 1),
    }
    programs = ceil_div(count, task.piece) * task.key.rows
    return KernelLaunch(_first_of_pieces, (programs,), [*memory, sizes, key_args], options)
