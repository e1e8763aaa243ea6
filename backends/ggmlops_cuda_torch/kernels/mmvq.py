"""The shape of a launch of mmvq.cu."""

import math
from typing import NamedTuple

from ggmlops.core.integers import ceil_div

from ..lowering import CHUNK, BlockProduct
from . import weights
from .map_tiles import power_of_two
from .nvrtc import Gpu, Program, text_of


class Tile(NamedTuple):
    warps: int
    tiles: int  # of 16 rows
    stages: int
    blocks: int = 1  # that a multiprocessor must have the registers for


def _shared_bytes(tile: Tile, tile_bytes: int, columns: int) -> int:
    return tile.warps * (tile.stages * tile.tiles * tile_bytes + columns * (2 * CHUNK + 64))


def choose_tile(task: BlockProduct, gpu: Gpu, tile_bytes: int, columns: int) -> Tile:
    """Where there are rows enough, a warp takes more of them and more chunks, which spreads its set-up."""
    m, _, *matrices = task.dst.sizes
    bands = ceil_div(m, 16) * math.prod(matrices) / gpu.multiprocessors
    tiles = 2 if task.second_a or (columns > 2 and bands > 1.5) else 1
    warps = min(ceil_div(task.a.sizes[0], CHUNK), 4 if bands > 4 else 8)
    tile = Tile(warps, tiles, 2, 3 if (warps, tiles, columns) == (8, 1, 1) and task.a.sizes[0] <= 4096 else 1)
    while _shared_bytes(tile, tile_bytes, columns) > gpu.shared_bytes:
        tile = tile._replace(warps=tile.warps // 2)
    return tile


def program(task: BlockProduct, gpu: Gpu, align: int) -> Program:
    m, n, *matrices = task.dst.sizes
    columns = power_of_two(n, 1)
    tile_bytes = weights.tile_bytes(task, align)
    tile = choose_tile(task, gpu, tile_bytes, columns)
    shared_bytes = _shared_bytes(tile, tile_bytes, columns)
    constants = {
        "WARPS": tile.warps,
        "TILES": tile.tiles,
        "STAGES": tile.stages,
        "BLOCKS": tile.blocks,
        "COLUMNS": columns,
        "IS_PAIRED": task.second_a is not None,
        "SHARED_BYTES": shared_bytes,
    }
    blocks = ceil_div(m, 16 if task.second_a else 16 * tile.tiles) * math.prod(matrices)
    source = weights.source(task, align, constants, text_of("mmvq.cu"))
    return Program(source, blocks, 32 * tile.warps, shared_bytes)
