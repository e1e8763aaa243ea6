"""Matrix products: tiles on the tensor cores, and plain sums for a single column."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ggmlops.backend import Call
from ggmlops.kernels.products import MatMul

from . import maps, matvec, tiling
from .access import converted, hidden, prefetch_rows, revealed, wait_for_turn
from .compiler import KernelLaunch, dot_options, index_type, jit, typed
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


def choose_tile(task: MatMul) -> Tile:
    """The largest tile that the matrices fill and that still keeps the GPU busy."""
    (m, n, *batch), is_narrow = task.dst.sizes, task.precision != "f32"
    if n == 1:
        if task.a.strides[0] != 1:
            return Tile(64, 1, 32, stages=1)
        return (
            Tile(4, 1, 1024, 4, 1, 8) if m * task.a.sizes[0] >= _MANY_WEIGHTS else Tile(2, 1, 1024, 4, 1, 32)
        )
    if is_narrow and task.b.operand.type != "f32":
        # The widest tile leaves one program to a multiprocessor, which pays only on a long sum.
        long = [Tile(256, 128, 64, 8, 4)] if task.a.sizes[0] >= 2048 else []
        tiles = [*long, Tile(128, 128, 64), Tile(64, 64, 64), Tile(32, 16, 64)]
    else:
        tiles = [Tile(128, 128, 32, 8), Tile(64, 64, 32), Tile(32, 16, 64)]
    if max(m, n) <= 16 and task.a.sizes[0] <= 256:
        return Tile(16, 16, 64, 1, 1)
    for tile in tiles:
        programs = triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n) * batch[0] * batch[1]
        if programs >= _ENOUGH_PROGRAMS and 2 * m > tile.m and 2 * n > tile.n:
            return tile
    return tiles[-1]


@jit
def _product(
    a: tl.tensor, b: tl.tensor, twin: tl.tensor,
    sizes: tl.tuple, batch: tl.tuple, a_steps: tl.tuple, b_steps: tl.tuple,
    finish_args: tl.tuple, routes: tl.tuple, FINISH: tl.constexpr, IS_ROUTED: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, WHOLE_K: tl.constexpr,
    LINES: tl.constexpr, EVICT: tl.constexpr,
    OPERAND: tl.constexpr, METHOD: tl.constexpr, INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    m, k = sizes
    n, heads, heads_per_a, images_per_a = revealed(batch)
    across, down = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    tile, matrix = tl.program_id(0) % (across * down), (tl.program_id(0) // (across * down)).to(INT)
    head, image = matrix % heads, matrix // heads
    # Neighbouring programs keep to a few bands of b, so that both operands stay in the L2 cache.
    top = tile // (_GROUP * across) * _GROUP
    bands, within = tl.minimum(down - top, _GROUP), tile - top * across
    ms = (within // bands).to(INT) * TILE_M + tl.arange(0, TILE_M)[None, :]
    ns = (top + within % bands).to(INT) * TILE_N + tl.arange(0, TILE_N)[:, None]
    ks = tl.arange(0, TILE_K).to(INT)

    rows = head // heads_per_a * a_steps[2] + image // images_per_a * a_steps[3] + ms * a_steps[1]
    if OVERLAPS and LINES > 0 and not IS_ROUTED:
        prefetch_rows(a, twin, tl.where(ms < m, rows, 0), k, LINES)
    a += rows + ks[:, None] * a_steps[0]
    if twin is not None:  # with one column
        twin += rows + ks[:, None] * a_steps[0]
    b += head * b_steps[2] + image * b_steps[3] + ks[None, :] * b_steps[0] + ns * b_steps[1]
    wait_for_turn(OVERLAPS)
    if IS_ROUTED:
        offset, first, n = follow(routes, matrix)
        if first + (top + within % bands) * TILE_N >= n:
            return
        a, b, ns = a + offset, b + first.to(INT) * b_steps[1], ns + first
    total = tl.zeros((TILE_K if TILE_N == 1 else TILE_N, TILE_M), tl.float32)
    twin_total = total
    for start in range(0, k, TILE_K):
        in_k = (ks < k - start) | WHOLE_K
        from_a = converted(tl.load(a, in_k[:, None] & (ms < m), other=0, eviction_policy=EVICT), OPERAND)
        from_b = converted(tl.load(b, in_k[None, :] & (ns < n), other=0), OPERAND)
        if TILE_N == 1:
            total = tl.fma(from_a, tl.reshape(from_b, (TILE_K, 1)), total)
        else:
            total = tl.dot(from_b, from_a, total, input_precision=METHOD)
        if twin is not None:
            from_twin = converted(tl.load(twin, in_k[:, None] & (ms < m), other=0), OPERAND)
            twin_total = tl.fma(from_twin, tl.reshape(from_b, (TILE_K, 1)), twin_total)
            twin += tl.cast(a_steps[0], INT) * TILE_K
        a += tl.cast(a_steps[0], INT) * TILE_K
        b += tl.cast(b_steps[0], INT) * TILE_K
    if TILE_N == 1:
        total, twin_total = tl.sum(total, 0)[None, :], tl.sum(twin_total, 0)[None, :]
    FINISH(total, twin_total, ms, ns, head, image, ms < m, ns < n, *finish_args)


def launch(task: MatMul, call: Call) -> KernelLaunch:
    if task.a.block > 1:
        return matvec.launch(task, call)
    tile, tensors = choose_tile(task), (task.a, task.b)
    (m, n, heads, images), (k, _, a_heads, a_images) = task.dst.sizes, task.a.sizes
    memory: list[torch.Tensor] = [typed(each.operand, call) for each in tensors]
    numbers = (
        (m, k),
        hidden(n, heads, heads // a_heads, images // a_images),
        *(each.moves for each in tensors),
    )
    finish, finish_args = maps.finishing(task, tiling.Tile(tile.n, tile.m), call)
    options = {
        "FINISH": finish,
        "IS_ROUTED": task.routes is not None,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "EVICT": "evict_first" if n == 1 and m * k >= _MANY_WEIGHTS else "",
        "LINES": tile.lines,
        "WHOLE_K": k % tile.k == 0,
        **dot_options("f32" if tile.n == 1 else task.precision, memory[0]),
        "INT": index_type(task.operands),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    programs = triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n) * heads * images
    return KernelLaunch(
        _product,
        (programs,),
        [*memory, task.twin and typed(task.twin, call), *numbers, finish_args, arguments(task, call)],
        options,
    )
