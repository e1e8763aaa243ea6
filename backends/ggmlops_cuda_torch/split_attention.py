"""Attention for a few queries, as in decoding: the keys are split over programs, whose parts are then joined.

A part is a row of f32: the weighted sum of its values, its highest score, and the sum of its weights.
"""

import triton.language as tl

from ggmlops.backend import Call, Replay

from .access import converted, hidden, revealed, wait_for_turn
from .compiler import KernelLaunch, in_turn, index_type, jit, typed
from .scores import LOG2_E, LOWEST, mask_factor, numbers, scaled
from .tasks import SplitAttention, padded
from .tiling import power_of_two


@jit
def _attend(
    parts: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor,
    widths: tl.tuple, sizes: tl.tuple, groups: tl.tuple, steps: tl.tuple,
    scale: tl.tensor, max_bias: tl.tensor, softcap: tl.tensor,
    KEYS: tl.constexpr, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, HAS_CAP: tl.constexpr,
    INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    k_width, v_width = widths
    queries, keys, heads, splits = revealed(sizes)
    k_group, v_group, mask_planes = revealed(groups[0]), revealed(groups[1]), revealed(groups[2])
    _, q_steps, k_steps, v_steps, mask_steps, _ = steps
    # The first keys go first, since the later ones are more often masked.
    rows = tl.num_programs(0) // splits
    row, split = (tl.program_id(0) % rows).to(INT), tl.program_id(0) // rows
    query, head, image = row % queries, row // queries % heads, row // queries // heads
    ds, es = tl.arange(0, K_WIDTH)[None, :].to(INT), tl.arange(0, V_WIDTH)[None, :].to(INT)
    q += ds * q_steps[0] + query * q_steps[1] + head * q_steps[2] + image * q_steps[3]
    k += ds * k_steps[0] + head // k_group[0] * k_steps[2] + image // k_group[1] * k_steps[3]
    v += es * v_steps[0] + head // v_group[0] * v_steps[2] + image // v_group[1] * v_steps[3]
    if mask is not None:
        mask += query * mask_steps[1] + head % mask_planes[0] * mask_steps[2]
        mask += image % mask_planes[1] * mask_steps[3]
        slope = mask_factor(head, heads, max_bias)
    wait_for_turn(OVERLAPS)

    question = converted(tl.load(q, ds < k_width, other=0), tl.float32)
    top, weight = tl.cast(LOWEST, tl.float32), tl.cast(0.0, tl.float32)
    total = tl.zeros((V_WIDTH,), tl.float32)
    for start in range(split * KEYS, keys, splits * KEYS):
        at = start + tl.arange(0, KEYS).to(INT)
        bias = tl.where(at < keys, 0.0, -float("inf"))
        if mask is not None:
            bias += slope * converted(tl.load(mask + at * mask_steps[0], at < keys, other=0), tl.float32)
        is_read = bias != -float("inf")
        if tl.max(is_read.to(tl.int32)) > 0:
            key = tl.load(k + at[:, None] * k_steps[1], is_read[:, None] & (ds < k_width), other=0)
            value = tl.load(v + at[:, None] * v_steps[1], is_read[:, None] & (es < v_width), other=0)
            scores = scaled(tl.sum(converted(key, tl.float32) * question, 1), scale, softcap, HAS_CAP) + bias
            new_top = tl.maximum(top, tl.max(scores))
            weights, decay = tl.exp2(scores - new_top), tl.exp2(top - new_top)
            top, weight = new_top, weight * decay + tl.sum(weights)
            total = total * decay + tl.sum(weights[:, None] * converted(value, tl.float32), 0)
    parts += (row * splits + split) * (V_WIDTH + 4)
    tl.store(parts + tl.arange(0, V_WIDTH), total)
    tl.store(parts + V_WIDTH, top)
    tl.store(parts + V_WIDTH + 1, weight)


@jit
def _join(
    dst: tl.tensor, parts: tl.tensor, sinks: tl.tensor, v_width: tl.tensor, sizes: tl.tuple,
    dst_steps: tl.tuple, sink_step: tl.tensor,
    SPLITS: tl.constexpr, V_WIDTH: tl.constexpr, INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    queries, _, heads, splits = revealed(sizes)
    row = tl.program_id(0).to(INT)
    query, head, image = row % queries, row // queries % heads, row // queries // heads
    which, es = tl.arange(0, SPLITS), tl.arange(0, V_WIDTH).to(INT)
    parts += (row * splits + which) * (V_WIDTH + 4)
    wait_for_turn(OVERLAPS)

    totals = tl.load(parts[:, None] + es[None, :], which[:, None] < splits, other=0)
    tops = tl.load(parts + V_WIDTH, which < splits, other=LOWEST)
    weights = tl.load(parts + V_WIDTH + 1, which < splits, other=0)
    top = tl.max(tops)
    factors = tl.exp2(tops - top)
    weight = tl.sum(weights * factors)
    if sinks is not None:
        weight += tl.exp2(converted(tl.load(sinks + head * sink_step), tl.float32) * LOG2_E - top)
    result = tl.sum(totals * factors[:, None], 0) * tl.where(weight == 0, 0.0, 1 / weight)
    dst += es * dst_steps[0] + query * dst_steps[1] + head * dst_steps[2] + image * dst_steps[3]
    tl.store(dst, converted(result, dst.dtype.element_ty), es < v_width)


def launch(split: SplitAttention, call: Call) -> Replay:
    task, (_, splits, rows) = split.task, split.parts.sizes
    tensors = task.dst, split.parts, task.q, task.k, task.v, task.mask, task.sinks
    dst, parts, *sources, sinks = (each and typed(each.operand, call) for each in tensors)
    widths, sizes, groups, steps, *floats = numbers(task)
    sizes += hidden(splits)
    shared = {"V_WIDTH": padded(task.v.sizes[0]), "INT": index_type(split.operands), "enable_fp_fusion": True}
    options = {"KEYS": split.keys, "K_WIDTH": padded(task.k.sizes[0]), "HAS_CAP": task.softcap != 0}
    args = [parts, *sources, widths, sizes, groups, steps, *floats]
    attend = KernelLaunch(
        _attend, (rows * splits,), args, shared | options | {"num_warps": 8, "num_stages": 1}
    )
    joining = shared | {
        "SPLITS": power_of_two(splits, 8),
        "num_warps": 1 if splits <= 8 else 4,
    }
    args = [dst, parts, sinks, widths[1], sizes, steps[0], steps[-1]]
    return in_turn([attend, KernelLaunch(_join, (rows,), args, joining)])
