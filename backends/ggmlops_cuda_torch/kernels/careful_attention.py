"""Attention for one query in f32, which takes again each row that the tensor cores left not finite.

They multiply whole tiles, so NaN in a key that one query must not see reaches it, as 0 times NaN; and a
quantised K or V may have overflowed f16. This reads only what the mask leaves open, from the sources.
"""

from typing import Any

import triton.language as tl

from ggmlops.core.integers import ceil_div
from ggmlops.runtime.backend import Call

from ..attention_lowering import Sources, TiledAttention, padded
from ..compiler import KernelLaunch, index_type, jit, typed
from . import map, map_tiles
from .access import converted, hidden, revealed, wait_for_turn
from .scores import LOWEST, exp, is_finite, mask_factor, scaled

_ELEMENTS_LOOKED_AT = 8192  # by a program


@jit
def attend_row(
    query: tl.tensor, head: tl.tensor, image: tl.tensor, given: tl.tuple,
    Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MASK: tl.constexpr,
    KEYS: tl.constexpr, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, HAS_CAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    q_args, k_args, v_args, mask_args, sinks, sizes, numbers = given
    k_width, v_width, keys, heads, sink_step = revealed(sizes)
    scale, max_bias, softcap = numbers
    ks = tl.arange(0, KEYS)
    ds = tl.arange(0, K_WIDTH)[None, :]
    es = tl.arange(0, V_WIDTH)[None, :]
    question = Q(ds, 0, query, head, image, ds < k_width, query >= 0, *q_args)
    top = tl.cast(LOWEST, tl.float32)
    weight = tl.cast(0.0, tl.float32)
    total = tl.zeros((V_WIDTH,), tl.float32)
    for block in range(tl.cdiv(keys, KEYS)):
        at = block * KEYS + ks
        bias = tl.where(at < keys, 0.0, -float("inf"))
        if MASK is not None:
            entries = MASK(ks, block, query, head, image, at < keys, query >= 0, *mask_args)
            bias = tl.where(at < keys, mask_factor(head, heads, max_bias) * entries, bias)
        is_read = bias != -float("inf")
        if tl.max(is_read.to(tl.int32)) > 0:
            key = K(ds, 0, at[:, None], head, image, ds < k_width, is_read[:, None], *k_args)
            value = V(es, 0, at[:, None], head, image, es < v_width, is_read[:, None], *v_args)
            scores = scaled(tl.sum(key * question, 1), scale, softcap, HAS_CAP) + bias
            scores = tl.where(is_read, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores))
            weights = exp(scores - new_top)
            decay = exp(top - new_top)
            top = new_top
            weight = weight * decay + tl.sum(weights)
            total = total * decay + tl.sum(weights[:, None] * value, 0)
    if len(sinks) > 0:
        weight += exp(converted(tl.load(sinks[0] + head * sink_step), tl.float32) - top)
    return total * tl.where(weight == 0, 0.0, 1 / weight)


def arguments(sources: Sources, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`attend_row`'s `given`, and its constants."""
    task = sources.task
    formulas = {"Q": sources.q, "K": sources.k, "V": sources.v, "MASK": sources.mask}
    functions = {
        name: map.function(each, map_tiles.Tile(1, 1), call, map.MapPrinter.value) if each else (None, (0,))
        for name, each in formulas.items()
    }
    sinks = (typed(task.sinks.operand, call),) if task.sinks else ()
    sink_step = task.sinks.strides[0] if task.sinks else 0
    sizes = hidden(task.k.sizes[0], *task.v.sizes[:2], task.q.sizes[2], sink_step)
    numbers = float(task.scale), float(max(task.max_bias, 0)), float(task.softcap)
    constants = {
        **{name: function for name, (function, _) in functions.items()},
        "KEYS": sources.keys,
        "K_WIDTH": padded(task.k.sizes[0]),
        "V_WIDTH": padded(task.v.sizes[0]),
        "HAS_CAP": task.softcap != 0,
    }
    return (*(args for _, args in functions.values()), sinks, sizes, numbers), constants


@jit
def _mend(
    dst: tl.tensor, sizes: tl.tuple, given: tl.tuple,
    Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MASK: tl.constexpr,
    KEYS: tl.constexpr, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, HAS_CAP: tl.constexpr,
    ROWS: tl.constexpr, INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """`dst` is packed f32, whose rows go by head, query and image."""
    width, heads, queries, rows = revealed(sizes)
    first = tl.program_id(0).to(INT) * ROWS
    which = first + tl.arange(0, ROWS)
    es = tl.arange(0, V_WIDTH)
    wait_for_turn(OVERLAPS)
    found = tl.load(
        dst + which[:, None] * width + es[None, :], (which[:, None] < rows) & (es[None, :] < width), 0
    )
    is_whole = tl.min(is_finite(found).to(tl.int32), 1)
    if tl.min(is_whole) == 0:
        for row in range(first, first + ROWS):
            if tl.min(tl.where(which == row, is_whole, 1)) == 0:
                result = attend_row(
                    row // heads % queries, row % heads, row // heads // queries, given,
                    Q, K, V, MASK, KEYS, K_WIDTH, V_WIDTH, HAS_CAP,
                )  # fmt: skip
                tl.store(dst + row * width + es, result, es < width)


def launch(tiled: TiledAttention, call: Call) -> KernelLaunch:
    dst = tiled.task.dst
    width, queries, heads, images = dst.sizes
    rows = queries * heads * images
    given, constants = arguments(tiled.sources, call)
    at_once = max(_ELEMENTS_LOOKED_AT // padded(width), 1)
    options = {**constants, "ROWS": at_once, "INT": index_type(tiled.operands), "num_warps": 8}
    args = [typed(dst.operand, call), hidden(width, heads, queries, rows), given]
    return KernelLaunch(_mend, (ceil_div(rows, at_once),), args, options)
