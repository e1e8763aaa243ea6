"""Attention for a few queries, as in decoding: the keys are split over programs, whose parts are then joined.

A program's rows are the queries of all the heads that share a head of K and V, which it therefore reads once.
A part is a row of f32: the weighted sum of its values, the score that its weights count from, and their sum.
"""

import math

import triton.language as tl

from ggmlops.core.integers import ceil_div, power_of_two
from ggmlops.runtime.backend import Call, Replay

from ..attention_lowering import SplitAttention
from ..compiler import InTurn, KernelLaunch, dot_options, index_type, jit, typed
from . import careful_attention
from .access import converted, hidden, revealed, wait_for_turn
from .careful_attention import attend_row
from .scores import LIFT, LOG2_E, LOWEST, exp, is_finite, mask_factor, narrowed_queries, numbers, scaled


@jit
def _entries(
    mask: tl.tensor, step: tl.tensor, at: tl.tensor, keys: tl.tensor, SHARES_MASK: tl.constexpr
) -> tl.tensor:
    """Loaded a tile ahead, since they decide which keys are loaded."""
    if not SHARES_MASK:
        at = at[None, :]
    return tl.load(mask + at * step, at < keys, other=0)


@jit
def _attend(
    parts: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor,
    widths: tl.tuple, sizes: tl.tuple, groups: tl.tuple, steps: tl.tuple,
    scale: tl.tensor, max_bias: tl.tensor, softcap: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    HAS_CAP: tl.constexpr, SHARES_MASK: tl.constexpr, MASK_UNIT: tl.constexpr,
    OPERAND: tl.constexpr, METHOD: tl.constexpr, INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    k_width, v_width = widths
    queries, keys, heads, splits, sharing = revealed(sizes)
    keys = keys // MASK_UNIT * MASK_UNIT  # no change, but it shows that the mask's loads can be wide
    k_group, v_group, mask_planes = revealed(groups[0]), revealed(groups[1]), revealed(groups[2])
    _, q_steps, k_steps, v_steps, mask_steps, _ = steps
    # The first keys go first, since the later ones are more often masked.
    programs = tl.num_programs(0) // splits
    program = (tl.program_id(0) % programs).to(INT)
    split = tl.program_id(0) // programs
    bands = tl.cdiv(queries * sharing, ROWS)
    first_head, image = program // bands * sharing % heads, program // bands * sharing // heads
    rows = program % bands * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = rows < queries * sharing
    rows = tl.minimum(rows, queries * sharing - 1)
    query = rows % queries
    head = first_head + rows // queries
    ds, es = tl.arange(0, K_WIDTH).to(INT), tl.arange(0, V_WIDTH)[None, :].to(INT)
    q += ds[None, :] * q_steps[0] + query * q_steps[1] + head * q_steps[2] + image * q_steps[3]
    k += ds[:, None] * k_steps[0] + first_head // k_group[0] * k_steps[2] + image // k_group[1] * k_steps[3]
    v += es * v_steps[0] + first_head // v_group[0] * v_steps[2] + image // v_group[1] * v_steps[3]
    if mask is not None:
        mask += image % mask_planes[1] * mask_steps[3]
        if not SHARES_MASK:
            mask += query * mask_steps[1] + head % mask_planes[0] * mask_steps[2]
        slope = mask_factor(head, heads, max_bias)

    wait_for_turn(OVERLAPS)
    question, scale = narrowed_queries(tl.load(q, ds[None, :] < k_width, other=0), scale, OPERAND)
    top = tl.full((ROWS,), LOWEST, tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, V_WIDTH), tl.float32)
    ks = tl.arange(0, KEYS).to(INT)
    if mask is not None:
        coming = _entries(mask, mask_steps[0], split * KEYS + ks, keys, SHARES_MASK)
    for start in range(split * KEYS, keys, splits * KEYS):
        at = tl.multiple_of(start, KEYS) + ks
        is_read = at < keys
        if mask is not None:
            entries = converted(coming, tl.float32)
            coming = _entries(mask, mask_steps[0], at + splits * KEYS, keys, SHARES_MASK)
            if SHARES_MASK:
                is_read &= entries != -float("inf")
                bias = entries[None, :]
            else:
                bias = entries
                is_read &= tl.max((bias != -float("inf")).to(tl.int32), 0) > 0
        if tl.max(is_read.to(tl.int32)) > 0:
            key = tl.load(
                k + at[None, :] * k_steps[1],
                is_read[None, :] & (ds[:, None] < k_width),
                other=0,
            )
            value = tl.load(v + at[:, None] * v_steps[1], is_read[:, None] & (es < v_width), other=0)
            scores = tl.dot(question, converted(key, OPERAND), input_precision=METHOD)
            scores = scaled(scores, scale, softcap, HAS_CAP)
            if mask is not None:
                scores += slope * bias
            scores = tl.where(is_read[None, :], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) - LIFT / LOG2_E)
            weights = exp(scores - new_top[:, None])
            decay = exp(top - new_top)
            top = new_top
            weight = weight * decay + tl.sum(weights, 1)
            total = tl.dot(
                weights.to(OPERAND), converted(value, OPERAND), total * decay[:, None], input_precision=METHOD
            )
    parts += (((image * heads + head) * queries + query) * splits + split) * (V_WIDTH + 4)
    tl.store(parts + es, total, is_row)
    tl.store(parts + V_WIDTH, top[:, None], is_row)
    tl.store(parts + V_WIDTH + 1, weight[:, None], is_row)


@jit
def _join(
    dst: tl.tensor, parts: tl.tensor, sinks: tl.tensor, v_width: tl.tensor, sizes: tl.tuple,
    dst_steps: tl.tuple, sink_step: tl.tensor, given: tl.tuple,
    Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MASK: tl.constexpr,
    KEYS: tl.constexpr, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, HAS_CAP: tl.constexpr,
    SPLITS: tl.constexpr, INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    queries, _, heads, splits, _ = revealed(sizes)
    row = tl.program_id(0).to(INT)
    query, head, image = row % queries, row // queries % heads, row // queries // heads
    which = tl.arange(0, SPLITS)
    es = tl.arange(0, V_WIDTH).to(INT)
    parts += (row * splits + which) * (V_WIDTH + 4)
    wait_for_turn(OVERLAPS)
    totals = tl.load(parts[:, None] + es[None, :], which[:, None] < splits, other=0)
    tops = tl.load(parts + V_WIDTH, which < splits, other=LOWEST)
    weights = tl.load(parts + V_WIDTH + 1, which < splits, other=0)
    top = tl.max(tops)
    factors = exp(tops - top)
    weight = tl.sum(weights * factors)
    if sinks is not None:
        weight += exp(converted(tl.load(sinks + head * sink_step), tl.float32) - top)
    result = tl.sum(totals * factors[:, None], 0) * tl.where(weight == 0, 0.0, 1 / weight)
    dst += es * dst_steps[0] + query * dst_steps[1] + head * dst_steps[2] + image * dst_steps[3]
    if tl.min(is_finite(result).to(tl.int32)) == 0:
        result = attend_row(query, head, image, given, Q, K, V, MASK, KEYS, K_WIDTH, V_WIDTH, HAS_CAP)
    tl.store(dst, result, es < v_width)


def launch(split: SplitAttention, call: Call) -> Replay:
    task = split.task
    tile = split.tile
    _, splits, rows = split.parts.sizes
    tensors = task.dst, split.parts, task.q, task.k, task.v, task.mask, task.sinks
    dst, parts, *sources, sinks = (each and typed(each.operand, call) for each in tensors)
    widths, sizes, groups, steps, *floats = numbers(task)
    sizes += hidden(splits, split.sharing)
    given, constants = careful_attention.arguments(split.sources, call)
    shared = {"INT": index_type(split.operands), "enable_fp_fusion": True}
    options = {
        **{name: constants[name] for name in ("K_WIDTH", "V_WIDTH", "HAS_CAP")},
        **dot_options(task.precision, typed(task.dst.operand, call)),
        "ROWS": tile.queries,
        "KEYS": tile.keys,
        "SHARES_MASK": task.q.sizes[1] == 1 and (not task.mask or task.mask.sizes[2] == 1),
        "MASK_UNIT": math.gcd(8, task.k.sizes[1]),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    together = task.q.sizes[1] * split.sharing
    programs = rows // together * ceil_div(together, tile.queries) * splits
    args = [parts, *sources, widths, sizes, groups, steps, *floats]
    attend = KernelLaunch(_attend, (programs,), args, shared | options)
    joining = {"SPLITS": power_of_two(splits, 8), "num_warps": 1 if splits <= 8 else 4}
    args = [dst, parts, sinks, widths[1], sizes, steps[0], steps[-1], given]
    return InTurn([attend, KernelLaunch(_join, (rows,), args, shared | constants | joining)])
