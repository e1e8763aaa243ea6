"""Running sums of long rows in one pass: each piece posts its sum, and waits for those before it.

A GPU starts programs in the order of their numbers, so what a piece waits for is already running.
"""

import math

import torch
import triton.language as tl

from ggmlops.core.integers import ceil_div, power_of_two
from ggmlops.runtime.backend import Call

from ..compiler import KernelLaunch, index_type, jit, typed
from ..lowering import RunningSums
from .access import converted, hidden, revealed, wait_when_ready

_FEWEST_POSTS = 256  # with fewer, two threads would read one post, and might see it change between them


@jit
def _post(place: tl.tensor, launch: tl.tensor, total: tl.tensor) -> None:
    """A post is one word: a sum, under the count of the launches so far. So none has to be cleared."""
    word = launch.to(tl.int64) << 32 | total.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.atomic_xchg(place, word, sem="relaxed")


@jit
def _sum_before(posts: tl.tensor, piece: tl.tensor, launch: tl.tensor, POSTS: tl.constexpr) -> tl.tensor:
    others = tl.arange(0, POSTS)
    before = 0.0
    awaited = 1
    while awaited > 0:
        found = tl.load(posts + others, others < piece, other=0, volatile=True)
        awaited = tl.max(((others < piece) & ((found >> 32).to(tl.int32) - launch < 0)).to(tl.int32))
        before = tl.sum(found.to(tl.int32).to(tl.float32, bitcast=True))
    return before


@jit
def _add_up(
    dst: tl.tensor, src: tl.tensor, posts: tl.tensor, length: tl.tensor, sizes: tl.tuple, steps: tl.tuple,
    PIECE: tl.constexpr, POSTS: tl.constexpr, INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    pieces, height, depth = revealed(sizes)
    piece, row = tl.program_id(0) % pieces, tl.program_id(0) // pieces
    y, z, w = (row % height).to(INT), (row // height % depth).to(INT), (row // height // depth).to(INT)
    at = piece.to(INT) * PIECE + tl.arange(0, PIECE)
    start = y * steps[1] + z * steps[2] + w * steps[3]
    wait_when_ready(OVERLAPS, start | length)

    terms = converted(tl.load(src + start + at * steps[0], at < length, other=0), tl.float32)
    posts += row * pieces
    launch = (tl.load(posts + piece, volatile=True) >> 32).to(tl.int32) + 1
    _post(posts + piece, launch, tl.sum(terms))  # whose barrier lets every thread read the count first
    sums = tl.cumsum(terms, 0) + _sum_before(posts, piece, launch, POSTS)
    tl.store(dst + row.to(INT) * length + at, converted(sums, dst.dtype.element_ty), at < length)


def launch(task: RunningSums, call: Call) -> KernelLaunch:
    dst, src = (typed(operand, call) for operand in task.operands)
    length, *outer = task.src.sizes
    pieces = ceil_div(length, task.piece)
    programs = pieces * math.prod(outer)
    posts = torch.zeros(programs, dtype=torch.int64, device=dst.device)  # they outlast a launch: no scratch
    args = [dst, src, posts, length, hidden(pieces, *outer[:2]), task.src.moves]
    options = {"PIECE": task.piece, "POSTS": power_of_two(pieces, _FEWEST_POSTS)}
    return KernelLaunch(_add_up, (programs,), args, options | {"INT": index_type(task.operands)})
