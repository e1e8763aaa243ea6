"""Matrix products in Triton: tiles on the tensor cores, and plain sums for a single column.

A program does one tile of the result, through all the terms. Quantised weights come here only where
mmvq and mmq cannot run, and are then decoded by their formula.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl

from ggmlops.codegen.expr import COLUMN, INDEX
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import MatMul
from ggmlops.core.integers import ceil_div
from ggmlops.runtime.backend import Call
from ggmlops.runtime.task import Operand

from ..compiler import KernelLaunch, dot_options, index_type, jit, typed
from ..hardware import Gpu, gpu_of
from ..lowering import BlockProduct
from . import map, map_tiles
from .access import converted, hidden, prefetch_rows, revealed, wait_for_turn
from .routes import arguments, follow


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 3
    lines: int = 0  # of each row of `a`, which are prefetched


_ENOUGH_PROGRAMS = 96  # about one for each multiprocessor of a large GPU
_MANY_WEIGHTS = 2**24  # which are read once, and should not push all else out of the cache
_GROUP = tl.constexpr(8)


def _precision(task: MatMul) -> str:
    """An operand that is not f16 in memory may be beyond f16's range. Tensor cores cannot transpose tf32."""
    if task.precision != "f16" or {task.a.operand.type, task.b.operand.type} == {"f16"}:
        return task.precision
    return "tf32" if task.a.strides[0] == task.b.strides[0] == 1 else "bf16x3"


def choose_tile(task: MatMul, gpu: Gpu | None) -> Tile:
    """The largest tile that the matrices fill and that still keeps the GPU busy."""
    m, n, *batch = task.dst.sizes
    is_narrow = _precision(task) in ("f16", "bf16")
    if isinstance(task, BlockProduct):
        return Tile(32, 64 if task.is_mmq else 1, 128, stages=1)
    if n == 1:
        if task.a.strides[0] != 1:
            return Tile(64, 1, 32, stages=1)
        return (
            Tile(4, 1, 1024, 4, 1, 8) if m * task.a.sizes[0] >= _MANY_WEIGHTS else Tile(2, 1, 1024, 4, 1, 32)
        )
    if gpu and not gpu.has_tensor_cores:  # each thread holds its terms as f32
        tiles = [Tile(64, 64, 16, stages=2), Tile(32, 16, 32, stages=2)]
    elif is_narrow and "f32" not in (task.a.operand.type, task.b.operand.type):
        if n <= 64 and m >= 1024 and task.a.sizes[0] >= 1024 and not task.routes:  # bound by memory
            return Tile(16, 16, 256, 2, 4) if n <= 16 else Tile(32, 64, 128, 4, 4)
        # The widest tile leaves one program to a multiprocessor, which pays only on a long sum.
        long = [Tile(256, 128, 64, 8, 4)] if task.a.sizes[0] >= 2048 else []
        tiles = [*long, Tile(128, 128, 64), Tile(64, 64, 64), Tile(32, 16, 64)]
    else:
        largest = Tile(256, 128, 32, 8, 4) if task.precision == "tf32" else Tile(128, 128, 32, 8)
        tiles = [largest, Tile(64, 64, 32), Tile(32, 16, 64)]
    if max(m, n) <= 16 and task.a.sizes[0] <= 256:
        return Tile(16, 16, 64, 1, 1)
    for tile in tiles:
        programs = ceil_div(m, tile.m) * ceil_div(n, tile.n) * batch[0] * batch[1]
        if programs >= _ENOUGH_PROGRAMS and 2 * m > tile.m and 2 * n > tile.n:
            return tile
    return tiles[-1]


@jit
def _product(
    b: tl.tensor, a: tl.tensor, second_a: tl.tensor, DECODE: tl.constexpr,
    sizes: tl.tuple, batch: tl.tuple, a_steps: tl.tuple, b_steps: tl.tuple,
    epilogue_args: tl.tuple, routes: tl.tuple,
    EPILOGUE: tl.constexpr, IS_ROUTED: tl.constexpr, HAS_ROWS: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, WHOLE_K: tl.constexpr,
    LINES: tl.constexpr, EVICT: tl.constexpr,
    OPERAND: tl.constexpr, METHOD: tl.constexpr, INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    m, k = sizes
    n, heads, heads_per_a, images_per_a = revealed(batch)
    across, down = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    tile = tl.program_id(0) % (across * down)
    matrix = (tl.program_id(0) // (across * down)).to(INT)
    head, image = matrix % heads, matrix // heads
    # Neighbouring programs keep to a few bands of b, so that both operands stay in the L2 cache.
    top = tile // (_GROUP * across) * _GROUP
    bands = tl.minimum(down - top, _GROUP)
    within = tile - top * across
    ms = (within // bands).to(INT) * TILE_M + tl.arange(0, TILE_M)[None, :]
    ns = (top + within % bands).to(INT) * TILE_N + tl.arange(0, TILE_N)[:, None]
    ks = tl.arange(0, TILE_K).to(INT)

    rows = head // heads_per_a * a_steps[2] + image // images_per_a * a_steps[3] + ms * a_steps[1]
    if OVERLAPS and LINES > 0 and not IS_ROUTED:
        prefetch_rows(a, second_a, tl.where(ms < m, rows, 0), k, LINES)
    if DECODE is None:  # or else `a` and `second_a` are its arguments
        a += rows + ks[:, None] * a_steps[0]
        if second_a is not None:  # with one column
            second_a += rows + ks[:, None] * a_steps[0]
    b += head * b_steps[2] + image * b_steps[3] + ks[None, :] * b_steps[0] + ns * b_steps[1]
    wait_for_turn(OVERLAPS)
    if IS_ROUTED:
        offset, first, n = follow(routes, head, image, HAS_ROWS)
        if first + (top + within % bands) * TILE_N >= n:
            return
        b += first.to(INT) * b_steps[1]
        ns += first
        if DECODE is None:
            a += offset
            if second_a is not None:
                second_a += offset
        else:
            rows += offset
    total = tl.zeros((TILE_K if TILE_N == 1 else TILE_N, TILE_M), tl.float32)
    second_total = total
    for start in range(0, k, TILE_K):
        in_k = (ks < k - start) | WHOLE_K
        if DECODE is None:
            from_a = converted(tl.load(a, in_k[:, None] & (ms < m), other=0, eviction_policy=EVICT), OPERAND)
            a += tl.cast(a_steps[0], INT) * TILE_K
        else:
            from_a = DECODE(start + ks[:, None], 0, rows, in_k[:, None], ms < m, *a)
        from_b = converted(tl.load(b, in_k[None, :] & (ns < n), other=0), OPERAND)
        if TILE_N == 1:
            total = tl.fma(from_a, tl.reshape(from_b, (TILE_K, 1)), total)
        elif METHOD == "bf16x6" or METHOD == "bf16x3":
            # Halved, since the first piece of f32's largest values would round to inf.
            total = tl.dot(from_b * 0.5, from_a * 0.5, total, input_precision=METHOD)
        else:
            total = tl.dot(from_b, from_a, total, input_precision=METHOD)
        if second_a is not None:
            if DECODE is None:
                from_second_a = converted(tl.load(second_a, in_k[:, None] & (ms < m), other=0), OPERAND)
                second_a += tl.cast(a_steps[0], INT) * TILE_K
            else:
                from_second_a = DECODE(start + ks[:, None], 0, rows, in_k[:, None], ms < m, *second_a)
            second_total = tl.fma(from_second_a, tl.reshape(from_b, (TILE_K, 1)), second_total)
        b += tl.cast(b_steps[0], INT) * TILE_K
    if TILE_N == 1:
        total, second_total = tl.sum(total, 0)[None, :], tl.sum(second_total, 0)[None, :]
    elif METHOD == "bf16x6" or METHOD == "bf16x3":
        total *= 4
    EPILOGUE(total, second_total, ms, ns, head, image, ms < m, ns < n, *epilogue_args)


def _weights(task: MatMul, operand: Operand | None, call: Call) -> tuple[Any, Any]:
    """No function and the memory; or the function that decodes an element of a row, and its arguments."""
    if not operand or not isinstance(task, BlockProduct):
        return None, operand and typed(operand, call)
    by_block = replace(task.a, operand=operand).with_axes([task.a.axes[0], (operand.size, 1)])
    formula = Map((task.a.sizes[0], 1, operand.size), by_block.load([COLUMN, INDEX[2]]))
    return map.function(formula, map_tiles.Tile(1, 1), call, map.MapPrinter.value)


def launch(task: MatMul, call: Call) -> KernelLaunch:
    m, n, heads, images = task.dst.sizes
    k, _, a_heads, a_images = task.a.sizes
    b = typed(task.b.operand, call)
    tile = choose_tile(task, gpu_of(b.device))
    decode, a = _weights(task, task.a.operand, call)
    _, second_a = _weights(task, task.second_a, call)
    numbers = (
        (m, k),
        hidden(n, heads, heads // a_heads, images // a_images),
        *(each.moves for each in (task.a, task.b)),
    )
    epilogue, epilogue_args = map.epilogue_function(task, map_tiles.Tile(tile.n, tile.m), call)
    options = {
        "EPILOGUE": epilogue,
        "IS_ROUTED": task.routes is not None,
        "HAS_ROWS": bool(task.routes and task.routes.has_rows),
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "EVICT": "evict_first" if n == 1 and m * k >= _MANY_WEIGHTS else "",
        "LINES": tile.lines,
        "WHOLE_K": k % tile.k == 0,
        **dot_options("f32" if tile.n == 1 else _precision(task), b),
        "INT": index_type(task.operands),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    programs = ceil_div(m, tile.m) * ceil_div(n, tile.n) * heads * images
    return KernelLaunch(
        _product,
        (programs,),
        [b, a, second_a, decode, *numbers, epilogue_args, arguments(task, call)],
        options,
    )
