"""The ops that turn positions into angles."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np

from ..codegen.blocks import LANES, table
from ..codegen.elementwise import copy
from ..codegen.expr import COLUMN, INDEX, ROW, Expr, arg, cancelling_fma, fma, real, stride, to_float, where
from ..codegen.functions import cos_sin_of_turns, nearest
from ..codegen.map import Map
from ..codegen.strided import Strided, views
from ..core.params import Params
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from ..ops.rope import SECTIONED, SECTIONS
from .table import lowers

_ELEMENTS_WORTH_A_TABLE = 2**19
_TOKEN = INDEX[2]
MODES = {"mode": ("normal", "neox", "mrope", "vision", "imrope"), "no_trunc": (False, True)}


@lowers("ROPE ROPE_BACK", (*FLOATS, "i32"), **MODES)
def rope(node: Tensor, tabulate: bool = True) -> list[Map]:
    """With `tabulate`, a first task works out the cosines and sines that all heads share."""
    dst, src, *_ = views(node)
    p = node.params
    width = node.ne[0] if p.mode == "vision" else p.n_dims
    # Working on whole runs beats a stride of 2, but in place a neighbour may have been written already.
    by_element = p.mode == "normal" and not node.in_place
    columns = width if by_element else width // 2
    tasks = []
    turn = partial(_turn, node, columns, by_element)
    if tabulate:
        shared = Strided.scratch("f32", [columns, 2, node.ne[2]])
        stores = [shared.store([COLUMN, k, ROW], value) for k, value in enumerate(turn(ROW))]
        tasks.append(Map([columns, node.ne[2]], *stores))
        cosine, sine = (shared.load([COLUMN, k, _TOKEN]) for k in range(2))
    else:
        cosine, sine = turn(_TOKEN)
    out, x = (each.part(0, p.offset, width) for each in (dst, src))
    if by_element:
        tasks.append(_rotate_elements(out, x, cosine, sine))
    else:
        tasks.append(_rotate_pairs(out, x, cosine, sine, _alternate if p.mode == "normal" else _half))
    kept = [] if node.in_place else [(0, p.offset), (p.offset + width, node.ne[0] - p.offset - width)]
    return tasks + [copy(dst.part(0, start, n), src.part(0, start, n)) for start, n in kept if n]


def on_a_gpu(node: Tensor) -> list[Map]:
    """On a small tensor a second launch costs more than each head working out its own angles."""
    return rope(node, tabulate=node.layout.count >= _ELEMENTS_WORTH_A_TABLE)


def _half(tensor: Strided, which: int) -> Strided:
    return tensor.part(0, which * tensor.sizes[0] // 2, tensor.sizes[0] // 2)


def _alternate(tensor: Strided, which: int) -> Strided:
    n, step = tensor.axes[0]
    return tensor.part(0, which, n - which).with_axes([(n // 2, 2 * step), *tensor.axes[1:]])


def _rotate_pairs(
    dst: Strided, src: Strided, cosine: Expr, sine: Expr, member: Callable[[Strided, int], Strided]
) -> Map:
    x, y = (member(src, k).load(INDEX) for k in range(2))
    first = member(dst, 0)
    second = member(dst, 1)
    stores = first.store(INDEX, fma(x, cosine, -(y * sine))), second.store(INDEX, fma(y, cosine, x * sine))
    return Map(first.sizes, *stores)


def _rotate_elements(dst: Strided, src: Strided, cosine: Expr, sine: Expr) -> Map:
    is_first, is_second = ((COLUMN & 1).equals(k) for k in range(2))
    partner = src.load([COLUMN - 1, *INDEX[1:]], is_second) - src.load([COLUMN + 1, *INDEX[1:]], is_first)
    return Map(dst.sizes, dst.store(INDEX, fma(src.load(INDEX), cosine, partner * sine)))


def _turn(node: Tensor, columns: int, by_element: bool, token: Expr) -> tuple[Expr, Expr]:
    """The cosine and the sine, with the op's gain and direction.

    A position multiplies a frequency's error, so each is held as an f32 and what that leaves out.
    """
    _, _, positions, *factors = views(node)
    p = node.params
    pair = COLUMN >> 1 if by_element else COLUMN
    if p.mode in SECTIONED:
        token = _section(node, pair) * arg(node.ne[2]) + token
    high, low = _frequencies(tuple(_turns_per_position(p, columns >> by_element).repeat(1 + by_element)))
    for each in factors:
        factor = each.load([pair])
        rough = high / factor
        high, low = rough, (cancelling_fma(-rough, factor, high) + low) / factor
    position = to_float(positions.load([token]))
    turns = position * high
    rest = fma(position, low, cancelling_fma(position, high, -turns))
    cosine, sine = cos_sin_of_turns(turns - nearest(turns) + rest)
    gain = p.attn_factor * (1 - 0.1 * math.log(p.freq_scale) if p.ext_factor else 1)
    return cosine * real(gain), sine * real(gain if node.op.name == "ROPE" else -gain)


@lru_cache(maxsize=64)
def _frequencies(exact: tuple[float, ...]) -> tuple[Expr, Expr]:
    """Both parts of this column's frequency."""
    pitch = max(len(exact), LANES)
    parts = np.zeros((2, pitch), np.float32)
    parts[0, : len(exact)] = exact
    parts[1, : len(exact)] = np.subtract(exact, parts[0, : len(exact)])
    look_up = table("f32", parts.size, lambda: parts)
    return look_up(COLUMN), look_up(COLUMN + stride(pitch))


def _turns_per_position(p: Params, pairs: int) -> Array:
    pair = power = np.arange(pairs)
    if p.mode == "vision":  # each section starts again
        power = np.resize(np.concatenate([np.arange(p[name]) for name in SECTIONS]), pairs)
    scale = np.full(pairs, float(p.freq_scale))
    if p.ext_factor:
        low, high = _yarn_bounds(p)
        spared = 1 - np.clip((pair - low) / max(high - low, 0.001), 0, 1)
        scale += spared * p.ext_factor * (1 - p.freq_scale)
    return np.asarray(scale * float(p.freq_base) ** (-2 * power / p.n_dims) / math.tau)


def _section(node: Tensor, pair: Expr) -> Expr:
    """Which of the four positions a pair follows."""
    lengths = [node.params[name] for name in SECTIONS]
    place = pair % arg(sum(lengths))
    if node.params.mode == "imrope":
        turn = place % 3
        a, b, c = (arg(3 * n) for n in lengths[:3])
        return where(place < where(turn < 1, a, where(turn < 2, b, c)), turn, 3)
    a, b, c = map(arg, accumulate(lengths[:3]))
    return where(place < a, 0, where(place < b, 1, where(place < c, 2, 3)))


def _yarn_bounds(p: Params) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns in the original context."""
    context = math.log(p.n_ctx_orig / math.tau) if p.n_ctx_orig else -1e30
    low, high = (
        (context - math.log(turns)) * p.n_dims / (2 * math.log(p.freq_base))
        for turns in (p.beta_fast, p.beta_slow)
    )
    if not p.no_trunc:
        low = math.floor(low)
        high = math.ceil(high)
    return max(low, 0), min(high, p.n_dims - 1)
