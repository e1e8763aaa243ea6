"""A graph as ggml 1.0.0 can run it. Its gates say yes to much that then aborts, so only known forms stay."""

import math
from collections.abc import Callable

from .. import ops
from ..core.descriptors import rebuilt, require
from ..core.errors import GraphError
from ..core.graph import Graph, in_order, with_sources
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED, TYPES
from ..ops.leaves import set_name
from ..ops.view import by_strides, part
from .upstream import RELEASED

_COPIES = ("CPY", "CONT", "DUP")
# These read rows at any distance. All others need their sources packed.
_BY_ROWS = """ADD SUB MUL DIV MUL_MAT MUL_MAT_ID FLASH_ATTN_EXT ROPE ROPE_BACK NORM RMS_NORM
CONCAT REPEAT GET_ROWS SET_ROWS"""
# The sources, by position, that may be of other types than f32 and the integers.
_NARROW = {
    **{(op, slot): FLOATS + QUANTISED for op in _COPIES for slot in (0, 1)},
    **{(op, 0): FLOATS + QUANTISED for op in ("MUL_MAT", "MUL_MAT_ID", "GET_ROWS")},
    **{
        (op, 0): ("f16",)
        for op in ("CONV_2D", "CONV_3D", "CONV_TRANSPOSE_1D", "CONV_TRANSPOSE_2D", "GET_REL_POS", "IM2COL")
    },
    **{("FLASH_ATTN_EXT", slot): ("f16", "bf16", "q8_0", "q4_0") for slot in (1, 2)},
    ("FLASH_ATTN_EXT", 3): ("f16",),
    ("LIGHTNING_INDEXER", 3): ("f16",),
    ("SOFT_MAX", 1): ("f16",),
    ("SET_ROWS", 2): FLOATS + QUANTISED,
    ("OUT_PROD", 0): QUANTISED,
}


def for_ggml(graph: Graph) -> Graph:
    """With the same values. Each output has memory of its own, as ggml's allocator needs."""
    copies: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        try:
            copies[node] = _fitted(with_sources(node, copies))
            if node.op.name == "ARGMAX" and node.layout.count:
                copies[node] = _first_of_ties(copies[node])
            require(copies[node].layout.same_places(node.layout), "its result would be laid out differently")
        except GraphError as error:
            raise GraphError(f"ggml 1.0.0 cannot run {node!r}: {error.args[0]}") from None
    outputs = [copies[each] for each in graph.outputs]
    owning = [x if x.computes and not x.view_src else set_name(ops.cont(x), x.name) for x in outputs]
    return Graph(owning, [copies[each] for each in graph.effects if each.parents or each.is_input])


def _fitted(node: Tensor) -> Tensor:
    if not node.computes:
        return _view(node)
    is_foreign = node.op.name == "GET_REL_POS" or not RELEASED.has(node.op)  # ggml's gives f16
    needs_another_way = (is_foreign or node.op.beyond_ggml(node) or _is_wrong(node)) and not node.in_place
    if needs_another_way and (other := _OTHER_WAYS.get(node.op.name, node.op.rewrite)(node)):
        copies = {source: source for source in node.parents}
        for each in in_order([other], node.parents):
            copies[each] = _fitted(with_sources(each, copies))
        made = copies[other]
        return set_name(made if made.computes and made not in node.parents else ops.cont(made), node.name)
    require(RELEASED.has(node.op), "it has no such op")
    sources = {each: _source(node, slot) for slot, each in enumerate(node.src) if each and each is not node}
    made = node
    if any(new is not old for old, new in sources.items()):
        written = node.src[node.op.writes or 0]
        require(not node.in_place or sources[written] is written, f"it cannot write into {written.layout}")
        made = set_name(rebuilt(node, sources), node.name)
    require(not (obstacle := made.op.beyond_ggml(made) or _is_wrong(made)), obstacle or "")
    return made if made.type == node.type else ops.cast(made, node.type)


def _view(node: Tensor) -> Tensor:
    require(node.parents or node.layout.is_contiguous, "a tensor that it loads or is given must be packed")
    if node.op.name != "VIEW":
        return node
    require(node.layout.packed_bytes + node.view_offs <= node.root.layout.nbytes, "its elements overlap")
    if node.nb[0] == TYPES[node.type].size:
        return node
    view = by_strides(node.src[0], node.ne, node.layout.strides, node.params.offset // TYPES[node.type].size)
    require(view, "a view's first stride is that of its type")
    assert view
    return view


def _source(node: Tensor, slot: int) -> Tensor:
    source: Tensor = node.src[slot]
    name = node.op.name
    if source.type in FLOATS[1:] + QUANTISED and source.type not in _NARROW.get((name, slot), ()):
        return ops.cast(source, "f32")
    has_rows = source.nb[0] == TYPES[source.type].size and source.nb[0] <= source.nb[1]
    is_mask = (name, slot) == ("FLASH_ATTN_EXT", 3)
    if name in _COPIES or (
        has_rows and (source.layout.is_contiguous or (name in _BY_ROWS.split() and not is_mask))
    ):
        return source
    return ops.cont(source)


def _is_wrong(node: Tensor) -> str | None:
    """Forms that ggml builds, and computes otherwise."""
    name = node.op.name
    if name == "PAD" and node.params.circular:
        reaches = (
            max(node.params[f"lp{axis}"], node.params[f"rp{axis}"]) > n
            for axis, n in enumerate(node.src[0].ne)
        )
        return "it reads outside the source" if any(reaches) else None
    if name in ("PAD", "ROLL", "REPEAT_BACK", "TRI", "DIAG") and node.type not in FLOATS:
        return f"it aborts on {node.type}"
    if name == "CONV_TRANSPOSE_2D" and node.ne[3] > 1:
        return "it takes one image"
    if name == "XIELU":
        return "its builder takes a model's raw weights"
    return "its indices are in no order" if name == "TOP_K" else None


def _spelt_out_attention(node: Tensor) -> Tensor | None:
    """ggml's mask is f16, which would round this one."""
    q, k, v = node.parents[:3]
    mask, sinks, rows = (*node.src, None, None, None)[3:6]
    if rows:
        return None
    scale = node.params.scale
    scores = ops.mul_mat(k, q)
    if cap := node.params.logit_softcap:
        scores, scale = ops.tanh(ops.scale(scores, scale / cap)), cap
    weights = ops.soft_max_ext(scores, mask, scale, node.params.max_bias, sinks=sinks)
    values = ops.cast(v, "f32") if v.type in QUANTISED else v
    return ops.permute(ops.mul_mat(ops.transpose(values), weights), 0, 2, 1, 3)


def _image_by_image(node: Tensor) -> Tensor | None:
    a, b = node.src
    axis = 3 if node.op.name == "CONV_TRANSPOSE_2D" else 2
    if node.params.get("d0", 1) != 1:
        return None
    crop = node.params.get("p0", 0)
    steps = node.params if axis == 3 else {"s0": node.params.s0}
    result, *others = (
        part(node.op(a, part(b, axis, k, 1), **steps), 0, crop, node.ne[0]) for k in range(b.ne[axis])
    )
    for other in others:
        result = ops.concat(result, other, axis)
    return result


def _first_of_ties(node: Tensor) -> Tensor:
    """ggml's CPU takes the last of equal values, and its GPUs any. A second ARGMAX meets no tie."""
    (rows,) = node.src
    width, count = rows.ne[:2]
    largest = ops.get_rows(ops.reshape_3d(rows, 1, width, count), ops.reshape_2d(node, 1, count))
    is_less = ops.step(ops.neg(ops.sub(rows, ops.reshape_2d(largest, 1, count))))
    return set_name(ops.argmax(ops.sub(ops.scale(is_less, -width), ops.arange(0, width, 1))), node.name)


def _shorter_roll(node: Tensor) -> Tensor | None:
    shifts = [shift % n for shift, n in zip(node.params.values(), node.ne, strict=True)]
    return ops.roll(node.src[0], *shifts) if shifts != list(node.params.values()) else None


def _spelt_out_xielu(node: Tensor) -> Tensor:
    x, p = node.src[0], node.params
    below = (ops.expm1(ops.clamp(x, -math.inf, min(p.eps, 0))) - x) * (1 - ops.step(x))
    return x * p.beta + ops.sqr(ops.relu(x)) * p.alpha_p + below * p.alpha_n  # type: ignore[no-any-return]


_OTHER_WAYS: dict[str, Callable[[Tensor], Tensor | None]] = {
    "FLASH_ATTN_EXT": _spelt_out_attention,
    "CONV_TRANSPOSE_1D": _image_by_image,
    "CONV_TRANSPOSE_2D": _image_by_image,
    "ROLL": _shorter_roll,
    "XIELU": _spelt_out_xielu,
    "TOP_K": lambda node: ops.argsort_top_k(node.src[0], node.ne[0]),
}
