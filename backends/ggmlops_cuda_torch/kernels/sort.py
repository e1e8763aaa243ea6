"""Pieces of rows, sorted or thinned out: by sort.cu, or in Triton where that cannot run.

A block holds one piece in its registers. Keys are i32, and ascend in the order wanted.
All but the source lies packed: by entry, and then by row.
"""

import ctypes

import triton.language as tl

from ggmlops.core.integers import ceil_div
from ggmlops.runtime.backend import Call, Replay

from ..compiler import KernelLaunch, index_type, jit, typed
from ..hardware import gpu_of
from ..sort_lowering import Pieces
from . import formulas, map, map_tiles, nvrtc
from .access import hidden, revealed, wait_for_turn
from .nvrtc import Program, address, source_of, text_of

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


class _Pieces(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kept_indices", "kept_keys", "indices")),
        *((name, ctypes.c_int32) for name in ("count", "kept", "all_kept", "height", "depth")),
    )


def program(task: Pieces) -> Program:
    threads = min(task.piece // (4 if task.is_ordered else 8), 1024)
    constants = {"PIECE": task.piece, "THREADS": threads, "IS_ORDERED": task.is_ordered}
    source = source_of(constants, text_of("ptx.cuh"), formulas.value(task.key).source, text_of("sort.cu"))
    return Program(source, ceil_div(task.key.sizes[0], task.piece) * task.key.rows, threads)


def launch(task: Pieces, call: Call) -> Replay:
    memory = [each.region(call).buffer for each in task.operands]
    if not gpu_of(memory[0].device):
        return _in_triton(task, call)
    count, _, height, depth, _ = task.key.sizes
    places = [
        each and address(each.operand, call) for each in (task.kept_indices, task.kept_keys, task.indices)
    ]
    pieces = _Pieces(*places, count, task.kept, task.kept_indices.sizes[0], height, depth)
    return nvrtc.Launch(program(task), [pieces, formulas.value(task.key).arguments(call)], memory)


def _in_triton(task: Pieces, call: Call) -> KernelLaunch:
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
