"""A launch of mmq.cu."""

import math
from typing import NamedTuple

from ggmlops.core.integers import ceil_div, power_of_two
from ggmlops.runtime.backend import Call, Replay

from ..hardware import Gpu
from ..lowering import CHUNK, BlockProduct
from . import nvrtc, weights
from .nvrtc import Program, source_of, text_of

_MANY_ROWS = 8192


class Tile(NamedTuple):
    warps: int  # with 16 rows each
    columns: int
    steps: int  # of 64 terms, in a stage
    stages: int
    chunks_ahead: int = 1  # of weights
    splits: int = 1


def _shared_bytes(tile: Tile, tile_bytes: int) -> int:
    pipeline = (
        tile.stages * tile.steps * 128 * tile.columns + tile.warps * (tile.chunks_ahead + 1) * tile_bytes
    )
    return max(pipeline, 4 * tile.columns * (16 * tile.warps + 4)) + 4 * tile.columns + 16 * tile.stages


def _tiles(task: BlockProduct, tile: Tile) -> int:
    m, n, *matrices = task.dst.sizes
    n += 7 * bool(task.routes)
    return int(ceil_div(m, 16 * tile.warps) * ceil_div(n, tile.columns) * math.prod(matrices))


def choose_tile(task: BlockProduct, gpu: Gpu, tile_bytes: int) -> Tile:
    """Few columns are bound by memory, and want many small blocks. Many want the widest tile."""
    columns = min(power_of_two(task.dst.sizes[1], 16), 256 if gpu.has_wgmma else 128)
    tile = Tile(8, columns, 1, 4)
    is_narrow = columns <= 32 and gpu.has_clusters
    if is_narrow:
        tile = Tile(8 if task.dst.sizes[0] >= _MANY_ROWS and not task.routes else 4, columns, 4, 3)
    elif columns <= 64 or 3 * _tiles(task, tile) < gpu.multiprocessors:
        tile = Tile(4, min(columns, 128), 1, 4)
    while _shared_bytes(tile, tile_bytes) > gpu.shared_bytes:
        tile = tile._replace(warps=4) if tile.warps > 4 else tile._replace(columns=tile.columns // 2)
    if not gpu.has_clusters:
        return tile
    resident = 1 if tile.warps > 4 else {128: 2, 64: 4}.get(tile.columns, 8)
    if is_narrow and not task.routes:  # a second wave of blocks would be mostly empty
        resident = min(gpu.shared_bytes // _shared_bytes(tile, tile_bytes), 16 // tile.warps)
    most_blocks = gpu.multiprocessors * resident
    fewest_chunks = 2 if tile.columns <= 32 else 7
    most = min(8, most_blocks // _tiles(task, tile), ceil_div(task.a.sizes[0], CHUNK) // fewest_chunks)
    return tile._replace(splits=1 << max(most, 1).bit_length() - 1)


def _wgmma(columns: int) -> str:
    """The instruction names each of its sums, so its text depends on their number."""
    count = columns // 2
    sums = ",".join(f"%{k}" for k in range(count))
    a = ",".join(f"%{count + k}" for k in range(4))
    outputs = ", ".join(f'"+f"(sums[{k}])' for k in range(count))
    return f"""__device__ inline void wgmma(float* sums, const u32* a, u64 b) {{
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 "
        "{{{sums}}}, {{{a}}}, %{count + 4}, 1, 1, 1, 0;"
        : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}"""


def program(task: BlockProduct, gpu: Gpu, align: int) -> Program:
    tile_bytes = weights.tile_bytes(task, align)
    tile = choose_tile(task, gpu, tile_bytes)
    shared_bytes = _shared_bytes(tile, tile_bytes)
    constants = {
        "WARPS": tile.warps,
        "COLUMNS": tile.columns,
        "STEPS": tile.steps,
        "STAGES": tile.stages,
        "CHUNKS_AHEAD": tile.chunks_ahead,
        "SPLITS": tile.splits,
        "SHARED_BYTES": shared_bytes,
    }
    parts = weights.source(task, align, constants), _wgmma(tile.columns) * gpu.has_wgmma, text_of("mmq.cu")
    source = source_of({"HAS_WGMMA": gpu.has_wgmma}, *map(text_of, weights.HEADERS), *parts)
    return Program(source, _tiles(task, tile) * tile.splits, 32 * tile.warps, shared_bytes, tile.splits)


def launch(task: BlockProduct, call: Call, gpu: Gpu) -> Replay:
    whole = program(task, gpu, weights.alignment(task, call))
    return nvrtc.Launch(whole, weights.arguments(task, call), weights.memory(task, call))
