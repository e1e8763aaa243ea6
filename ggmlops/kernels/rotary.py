"""The ops that turn positions into angles."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate

from ..graph import Tensor
from ..ops.rotary import SECTIONED, SECTIONS
from .elementwise import copy
from .expr import COLUMN, INDEX, ROW, Expr, arg, fma, real, to_float, where
from .functions import clamp, cos_sin_of_turns, exp
from .tasks import Map, Strided, lowers, views

_TOKEN = INDEX[2]


@lowers("ROPE ROPE_BACK")
def rope(node: Tensor, tabulate: bool = True) -> list[Map]:
    """With `tabulate`, a first task works out the cosines and sines that all heads share."""
    (dst, src, *_), p = views(node), node.params
    width = node.ne[0] if p.mode == "vision" else p.n_dims
    # Working on whole runs beats a stride of 2, but in place a neighbour may have been written already.
    by_element = p.mode == "normal" and not node.in_place
    columns, tasks = width if by_element else width // 2, []
    turn = partial(_turn, node, COLUMN >> 1 if by_element else COLUMN)
    if tabulate:
        table = Strided.scratch("f32", [columns, 2, node.ne[2]])
        stores = [table.store([COLUMN, k, ROW], value) for k, value in enumerate(turn(ROW))]
        tasks.append(Map([columns, node.ne[2]], *stores))
        cosine, sine = (table.load([COLUMN, k, _TOKEN]) for k in range(2))
    else:
        cosine, sine = turn(_TOKEN)
    out, x = (each.part(0, p.offset, width) for each in (dst, src))
    if by_element:
        tasks.append(_rotate_elements(out, x, cosine, sine))
    else:
        tasks.append(_rotate_pairs(out, x, cosine, sine, _alternate if p.mode == "normal" else _half))
    kept = [] if node.in_place else [(0, p.offset), (p.offset + width, node.ne[0] - p.offset - width)]
    return tasks + [copy(dst.part(0, start, n), src.part(0, start, n)) for start, n in kept if n]


def _half(tensor: Strided, which: int) -> Strided:
    return tensor.part(0, which * tensor.sizes[0] // 2, tensor.sizes[0] // 2)


def _alternate(tensor: Strided, which: int) -> Strided:
    n, step = tensor.axes[0]
    return tensor.part(0, which, n - which).with_axes([(n // 2, 2 * step), *tensor.axes[1:]])


def _rotate_pairs(
    dst: Strided, src: Strided, cosine: Expr, sine: Expr, member: Callable[[Strided, int], Strided]
) -> Map:
    (x, y), first, second = (member(src, k).load(INDEX) for k in range(2)), member(dst, 0), member(dst, 1)
    stores = first.store(INDEX, fma(x, cosine, -(y * sine))), second.store(INDEX, fma(y, cosine, x * sine))
    return Map(first.sizes, *stores)


def _rotate_elements(dst: Strided, src: Strided, cosine: Expr, sine: Expr) -> Map:
    is_first, is_second = ((COLUMN & 1).equals(k) for k in range(2))
    partner = src.load([COLUMN - 1, *INDEX[1:]], is_second) - src.load([COLUMN + 1, *INDEX[1:]], is_first)
    return Map(dst.sizes, dst.store(INDEX, fma(src.load(INDEX), cosine, partner * sine)))


def _turn(node: Tensor, pair: Expr, token: Expr) -> tuple[Expr, Expr]:
    """The cosine and the sine, with the op's gain and direction."""
    (_, _, positions, *factors), p, power = views(node), node.params, pair
    if p.mode in SECTIONED:
        which, start = _section(node, pair)
        token = which * arg(node.ne[2]) + token
        power = pair - start if p.mode == "vision" else pair
    frequency = exp(to_float(power) * real(-2 * math.log(p.freq_base) / p.n_dims))
    for each in factors:
        frequency = frequency / each.load([pair])
    scale, gain = real(p.freq_scale / math.tau), p.attn_factor
    if p.ext_factor:
        low, high = _yarn_bounds(node)
        spared = 1 - clamp((to_float(pair) - real(low)) / real(max(high - low, 0.001)), 0, 1)
        scale = fma(spared, real(p.ext_factor * (1 - p.freq_scale) / math.tau), scale)
        gain *= 1 - 0.1 * math.log(p.freq_scale)
    cosine, sine = cos_sin_of_turns(to_float(positions.load([token])) * (frequency * scale))
    return cosine * real(gain), sine * real(gain if node.op.name == "ROPE" else -gain)


def _section(node: Tensor, pair: Expr) -> tuple[Expr, Expr]:
    """Which of the four positions a pair follows, and the first pair of its section."""
    lengths = [node.params[name] for name in SECTIONS]
    place = pair % arg(sum(lengths))
    if node.params.mode == "imrope":
        turn, (a, b, c) = place % 3, (arg(3 * n) for n in lengths[:3])
        return where(place < where(turn < 1, a, where(turn < 2, b, c)), turn, 3), pair
    a, b, c = map(arg, accumulate(lengths[:3]))
    which = where(place < a, 0, where(place < b, 1, where(place < c, 2, 3)))
    return which, pair - place + where(place < a, 0, where(place < b, a, where(place < c, b, c)))


def _yarn_bounds(node: Tensor) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns in the original context."""
    p = node.params
    context = math.log(p.n_ctx_orig / math.tau) if p.n_ctx_orig else -1e30
    low, high = (
        (context - math.log(turns)) * p.n_dims / (2 * math.log(p.freq_base))
        for turns in (p.beta_fast, p.beta_slow)
    )
    if not p.no_trunc:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, p.n_dims - 1)
