"""Attention with a running softmax: each program takes one block of queries through the keys.

Q, K and V are read at their own strides, as tiles for the tensor cores. An earlier launch marks the blocks of
the mask that let any score through, and the others are skipped. `careful_attention` follows.
"""

import math

import triton.language as tl

from ggmlops.core.integers import ceil_div
from ggmlops.runtime.backend import Call, Replay

from ..attention_lowering import TiledAttention, padded
from ..compiler import InTurn, KernelLaunch, dot_options, index_type, jit, typed
from . import careful_attention, map, map_tiles
from .access import converted, hidden, revealed, wait_for_turn
from .scores import LIFT, LOG2_E, LOWEST, exp, mask_factor, narrowed_queries, numbers, scaled

_MARKS_AT_ONCE = tl.constexpr(128)
_MANY_BLOCKS = 8192  # for which starting a program each would cost more than the marking


@jit
def _entries(
    mask: tl.tensor, sizes: tl.tuple, steps: tl.tuple, block: tl.tensor, ks: tl.tensor, qs: tl.tensor,
    formula_args: tl.tuple, FORMULA: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether these places in a block of the mask let their scores through."""
    keys, queries, heads, _ = sizes
    across, down = tl.cdiv(keys, KEYS), tl.cdiv(queries, QUERIES)
    key = block % across * KEYS + ks
    query = block // across % down * QUERIES + qs
    plane = block // (across * down)
    head = plane % heads
    image = plane // heads
    inside = (key < keys) & (query < queries)
    if FORMULA is None:
        mask += key * steps[0] + query * steps[1] + head * steps[2] + image * steps[3]
        entries = converted(tl.load(mask, inside), tl.float32)
    else:
        entries = FORMULA(ks, block % across, query, head, image, key < keys, query < queries, *formula_args)
    return inside & (entries != -float("inf"))


@jit
def _mark_blocks(
    marks: tl.tensor, mask: tl.tensor, sizes: tl.tuple, steps: tl.tuple,
    formula_args: tl.tuple, FORMULA: tl.constexpr, RUN: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Whether each of a run of blocks lets any score through. Their first entries usually tell."""
    wait_for_turn(OVERLAPS)
    sizes = revealed(sizes)
    first = tl.program_id(0).to(INT) * RUN
    run = tl.minimum(first + tl.arange(0, RUN), sizes[3] - 1)
    is_open = _entries(mask, sizes, steps, run, 0 * run, 0 * run, formula_args, FORMULA, QUERIES, KEYS).to(
        tl.int32
    )
    if tl.min(is_open) == 0:
        ks, qs = tl.arange(0, KEYS)[None, :].to(INT), tl.arange(0, QUERIES)[:, None].to(INT)
        for block in range(first, tl.minimum(first + RUN, sizes[3])):
            if tl.max(tl.where(run == block, is_open, 0)) == 0:
                opens = _entries(mask, sizes, steps, block, ks, qs, formula_args, FORMULA, QUERIES, KEYS)
                is_open = tl.where(run == block, tl.max(opens.to(tl.int32)), is_open)
    tl.store(marks + run, is_open)


@jit
def _marked_range(marks: tl.tensor, blocks: tl.tensor) -> tl.tuple:
    """Never empty: NVIDIA's assembler stops overlapping the products of a loop that might not run."""
    first, last = tl.cast(blocks - 1, tl.int32), tl.cast(0, tl.int32)
    for start in range(0, blocks, _MARKS_AT_ONCE):
        which = start + tl.arange(0, _MARKS_AT_ONCE)
        is_open = tl.load(marks + which, which < blocks, other=0) != 0
        first = tl.minimum(first, tl.min(tl.where(is_open, which, first)))
        last = tl.maximum(last, tl.max(tl.where(is_open, which + 1, 0)))
    return first, tl.maximum(last, first + 1)


@jit
def _attend(
    dst: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor,
    mask: tl.tensor, marks: tl.tensor, sinks: tl.tensor,
    widths: tl.tuple, sizes: tl.tuple, groups: tl.tuple, steps: tl.tuple,
    scale: tl.tensor, max_bias: tl.tensor, softcap: tl.tensor,
    formula_args: tl.tuple, FORMULA: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    MASK_UNIT: tl.constexpr, WHOLE_BLOCKS: tl.constexpr, HAS_CAP: tl.constexpr, UNIT: tl.constexpr,
    OPERAND: tl.constexpr, METHOD: tl.constexpr, INT: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn(OVERLAPS)
    k_width, v_width = widths
    queries, keys, heads = revealed(sizes)
    k_group, v_group, mask_planes = revealed(groups[0]), revealed(groups[1]), revealed(groups[2])
    dst_steps, q_steps, k_steps, v_steps, mask_steps, sink_step = steps
    keys = keys // MASK_UNIT * MASK_UNIT  # no change, but it shows that the mask's loads can be wide
    down = tl.cdiv(queries, QUERIES)
    blocks = tl.cdiv(keys, KEYS)
    program = tl.program_id(0).to(INT)
    band, head, image = program % down, program // down % heads, program // down // heads
    qs = band * QUERIES + tl.arange(0, QUERIES)[:, None]
    ks = tl.arange(0, KEYS).to(INT)
    ds, es = tl.arange(0, K_WIDTH).to(INT), tl.arange(0, V_WIDTH)[None, :].to(INT)

    q += ds[None, :] * q_steps[0] + qs * q_steps[1] + head * q_steps[2] + image * q_steps[3]
    query = tl.load(q, (qs < queries) & (ds[None, :] < k_width), other=0)
    query, scale = narrowed_queries(query, scale, OPERAND)
    k += head // k_group[0] * k_steps[2] + image // k_group[1] * k_steps[3] + ds[:, None] * k_steps[0]
    v += head // v_group[0] * v_steps[2] + image // v_group[1] * v_steps[3] + es * v_steps[0]
    first = 0
    last = blocks
    if marks is not None:
        plane, volume = head % mask_planes[0], image % mask_planes[1]
        if FORMULA is None:
            row_starts = qs * mask_steps[1] + plane * mask_steps[2] + volume * mask_steps[3]
            mask += row_starts // MASK_UNIT * MASK_UNIT
        marks += ((volume * mask_planes[0] + plane) * down + band) * blocks
        first, last = _marked_range(marks, blocks)
        slope = mask_factor(head, heads, max_bias) * UNIT

    top = tl.full((QUERIES,), LOWEST, tl.float32)
    weight = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, V_WIDTH), tl.float32)
    tl.assume(first < last)
    for block in range(first, last):
        at = block * KEYS + ks
        is_key = (at < keys) | WHOLE_BLOCKS
        is_read = is_key
        if marks is not None:
            is_read = at < keys * tl.load(marks + block)
        key = tl.load(k + at[None, :] * k_steps[1], is_read[None, :] & (ds[:, None] < k_width), other=0)
        scores = tl.dot(query, converted(key, OPERAND), input_precision=METHOD)
        scores = scaled(scores, scale, softcap, HAS_CAP, UNIT)
        if FORMULA is not None:
            columns = ks[None, :]
            scores += slope * FORMULA(
                columns, block, qs, head, image, columns < KEYS, qs < queries, *formula_args
            )
        elif mask is not None:
            bias = tl.load(mask + at[None, :] * mask_steps[0], is_key[None, :] & (qs < queries), other=0)
            scores += slope * converted(bias, tl.float32)
        scores = tl.where(is_key[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) - LIFT * UNIT / LOG2_E)
        weights = exp(scores - new_top[:, None], UNIT)
        decay = exp(top - new_top, UNIT)
        top = new_top
        weight = weight * decay + tl.sum(weights, 1)
        value = tl.load(v + at[:, None] * v_steps[1], is_read[:, None] & (es < v_width), other=0)
        total = tl.dot(
            weights.to(OPERAND), converted(value, OPERAND), total * decay[:, None], input_precision=METHOD
        )

    if sinks is not None:
        weight += exp(converted(tl.load(sinks + head * sink_step), tl.float32) * UNIT - top, UNIT)
    total *= tl.where(weight == 0, 0.0, 1 / weight)[:, None]
    dst += es * dst_steps[0] + qs * dst_steps[1] + head * dst_steps[2] + image * dst_steps[3]
    tl.store(dst, converted(total, dst.dtype.element_ty), (qs < queries) & (es < v_width))


def launch(tiled: TiledAttention, call: Call) -> Replay:
    task, tile = tiled.task, tiled.tile
    k_width, queries, heads, images = task.q.sizes
    v_width, keys = task.v.sizes[:2]
    mask = task.mask
    formula = None
    formula_args = (0,)
    if tiled.mask_formula:
        shape = map_tiles.Tile(tile.queries, tile.keys)
        mask = None
        formula, formula_args = map.function(tiled.mask_formula, shape, call, map.MapPrinter.value)
    tensors = task.dst, task.q, task.k, task.v, mask, tiled.marks, task.sinks
    memory = [each and typed(each.operand, call) for each in tensors]
    mask_heads, mask_steps = (task.mask.sizes[2], task.mask.moves) if task.mask else (1, (0,) * 4)
    shared = {
        "FORMULA": formula,
        "QUERIES": tile.queries,
        "KEYS": tile.keys,
        "INT": index_type(tiled.operands),
    }
    options = shared | {
        "K_WIDTH": padded(k_width),
        "V_WIDTH": padded(v_width),
        "MASK_UNIT": math.gcd(8, keys, *mask_steps[1:]),
        "WHOLE_BLOCKS": keys % tile.keys == 0,
        "HAS_CAP": task.softcap != 0,
        "UNIT": 1.0 if task.mask and task.mask.operand.type != "f16" else LOG2_E.value,
        **dot_options(task.precision, typed(task.dst.operand, call)),
        "enable_fp_fusion": True,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    programs = ceil_div(queries, tile.queries) * heads * images
    attend = KernelLaunch(
        _attend, (programs,), [*memory, *numbers(task), formula_args], options, flushes=True
    )
    mend = careful_attention.launch(tiled, call)
    if not tiled.marks:
        return InTurn([attend, mend])
    blocks = tiled.marks.operand.size
    run = 16 if blocks >= _MANY_BLOCKS else 1
    args = [memory[5], memory[4], hidden(keys, queries, mask_heads, blocks), mask_steps, formula_args]
    mark = KernelLaunch(_mark_blocks, (ceil_div(blocks, run),), args, shared | {"RUN": run})
    return InTurn([mark, attend, mend])
