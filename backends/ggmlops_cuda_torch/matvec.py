"""A quantised matrix times a few columns: each program takes some rows through one column."""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ggmlops.backend import Call
from ggmlops.kernels.products import MatMul
from ggmlops.kernels.tasks import Strided

from . import maps, tiling
from .access import prefetch_rows, wait_for_turn
from .block_dots import BLOCK_DOTS, Q8_0_PAIRS, RESTORE, BlockDot
from .compiler import KernelLaunch, index_type, jit, typed
from .routes import arguments, follow


class Tile(NamedTuple):
    rows: int
    lanes: int
    warps: int = 4
    unroll: int = 1
    lines: int = 0  # of each row, which are prefetched


_WEIGHTS_WORTH_PAIRS = 2**23
# More rows share each load of the column, and more lanes read longer runs of memory.
_LARGE = {"q8_0": Tile(8, 256, 8, lines=8), "q4_0": Tile(16, 128)}


def choose_tile(type: str, rows: int, lanes: int) -> Tile:
    """A small matrix is bound by latency, so it is spread thinly, with all its loads in flight at once."""
    return _LARGE.get(type, Tile(8, 128)) if rows * lanes >= 2**21 else Tile(2, 128, 4, 4, 64)


@jit
def _product(
    a: tl.tensor, b: tl.tensor, twin: tl.tensor,
    sizes: tl.tuple, batch: tl.tuple, a_steps: tl.tuple, b_steps: tl.tuple,
    finish_args: tl.tuple, routes: tl.tuple, FINISH: tl.constexpr, IS_ROUTED: tl.constexpr,
    DOT: tl.constexpr, BLOCK: tl.constexpr, WORDS: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, LINES: tl.constexpr, UNROLL: tl.constexpr,
    INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    m, n, blocks = sizes
    heads, heads_per_a, images_per_a = batch
    program, bands = tl.program_id(0).to(INT), tl.cdiv(m, ROWS)
    column, band, matrix = program % n, program // n % bands, program // n // bands
    head, image = matrix % heads, matrix // heads
    # Rows and blocks past the end repeat the last, so that loads of weights need no mask.
    ms, ns = band * ROWS + tl.arange(0, ROWS)[None, :], column + tl.zeros((1, 1), INT)
    rows = (
        tl.minimum(ms, m - 1) * a_steps[0]
        + head // heads_per_a * a_steps[1]
        + image // images_per_a * a_steps[2]
    )
    b += column * b_steps[0] + head * b_steps[1] + image * b_steps[2]
    if OVERLAPS and LINES > 0 and not IS_ROUTED:
        prefetch_rows(a, twin, rows, blocks * WORDS, LINES)
    wait_for_turn(OVERLAPS)
    if IS_ROUTED:  # with one column
        a += follow(routes, matrix)[0]

    # Lanes go first: where a load shows no order, as of a block's scale, Triton lays threads along axis 0.
    slots = tl.arange(0, WIDTH)[:, None]
    total = tl.zeros((WIDTH, ROWS), tl.float32)
    twin_total = total
    for start in tl.range(0, blocks, WIDTH // LANES, loop_unroll_factor=UNROLL):
        block = start + slots // LANES
        place, x = rows + tl.minimum(block, blocks - 1) * WORDS, b + block * BLOCK
        total = DOT(total, a + place, slots % LANES, x, block < blocks)
        if twin is not None:
            twin_total = DOT(twin_total, twin + place, slots % LANES, x, block < blocks)
    total, twin_total = (tl.sum(total, 0) * RESTORE)[None, :], (tl.sum(twin_total, 0) * RESTORE)[None, :]
    FINISH(total, twin_total, ms, ns, head, image, ms < m, ns < n, *finish_args)


def _as_words(task: MatMul) -> tuple[BlockDot, Strided]:
    """Two blocks of q8_0 are whole words of four bytes, and so take fewer loads."""
    words = task.a.bits
    (count, blocks), outer = words.sizes[:2], words.axes[2:]
    is_large = task.dst.sizes[0] * task.a.sizes[0] >= _WEIGHTS_WORTH_PAIRS
    pairs = words.with_axes([(2 * count, 1), (blocks // 2, 2 * count), *outer]).words
    if task.a.operand.type == "q8_0" and pairs and is_large and blocks % 2 == 0 and not task.routes:
        return Q8_0_PAIRS, pairs
    return BLOCK_DOTS[task.a.operand.type], words


def launch(task: MatMul, call: Call) -> KernelLaunch:
    dot, words = _as_words(task)
    (m, n, heads, images), (count, blocks, _, a_heads, a_images) = task.dst.sizes, words.sizes
    tile, a = choose_tile(task.a.operand.type, m, blocks * dot.lanes), typed(words.operand, call)
    twin = task.twin and typed(replace(words.operand, slot=task.twin.slot), call)
    finish, finish_args = maps.finishing(task, tiling.Tile(1, tile.rows), call)
    args = (
        (m, n, blocks),
        (heads, heads // a_heads, images // a_images),
        words.strides[2:],
        task.b.strides[1:],
    )
    options = {
        "FINISH": finish,
        "IS_ROUTED": task.routes is not None,
        "DOT": dot.function,
        "BLOCK": task.a.sizes[0] // blocks,
        "WORDS": count,
        "LANES": dot.lanes,
        "ROWS": tile.rows,
        "WIDTH": tile.lanes,
        "LINES": min(triton.next_power_of_2(blocks * count * a.itemsize // 128 + 2), tile.lines),
        "UNROLL": tile.unroll,
        "INT": index_type([words.operand, *task.operands]),
        "num_warps": tile.warps,
        "num_stages": 1,
    }
    programs = triton.cdiv(m, tile.rows) * n * heads * images
    return KernelLaunch(
        _product,
        (programs,),
        [a, typed(task.b.operand, call), twin, *args, finish_args, arguments(task, call, count)],
        options,
    )
