"""Rules for matrix products and attention."""

import math

import torch

from ... import ops
from ...core.descriptors import require
from ...core.tensor import Tensor
from .elementwise import add, affine, sub
from .folding import each_element
from .reductions import total, vector_norm
from .table import rule
from .values import Computed, Constant, Value, inverse, memory_order, merged


def as_weights(x: Value) -> Value:
    """16-bit weights stay so."""
    return x if isinstance(x, Constant) and x.data.dtype in (torch.float16, torch.bfloat16) else x.floats()


def _by_rows(x: Value, weights: Value) -> Value:
    """Each row of `x` times each row of the matrix `weights`."""
    order = [*memory_order(x, range(x.rank - 1)), x.rank - 1]
    turned = x.floats().permute(order)
    outer = merged(turned.shape[:-1], turned.strides[:-1])
    rows = turned.in_four(1) if len(outer) > 3 else turned.reshape(*outer, x.shape[-1])
    product = ops.mul_mat(as_weights(weights).tensor(), rows.tensor())
    return Computed.of(product, (*turned.shape[:-1], weights.shape[0])).permute(inverse(order))


@rule("linear")
def linear(x: Value, weights: Value, bias: Value | None) -> Value:
    product = _by_rows(x, weights) if weights.rank == 2 else matmul(x, weights)
    return add(product, bias) if bias else product


@rule("matmul mm bmm mv dot")
def matmul(a: Value, b: Value) -> Value:
    require(a.kind == b.kind == "float", "a product of integers would not be exact")
    if b.rank == 1:
        return _by_rows(a, b.reshape(1, -1)).reshape(*a.shape[:-1])
    if b.rank == 2:
        return _by_rows(a, b.moved(0, 1))
    if a.rank == 1:
        return matmul(a.reshape(1, -1), b).reshape(*b.shape[:-2], -1)
    batch = tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    rows, columns = a.floats().expand(*batch, *a.shape[-2:]), as_weights(b).expand(*batch, *b.shape[-2:])
    if len(batch) > 2:
        outer = merged(batch, rows.strides, columns.strides)
        rows, columns = (
            x.reshape(*(outer if len(outer) <= 2 else [-1]), *x.shape[-2:]) for x in (rows, columns)
        )
    shared = columns.moved(-1, -2).unexpanded()  # one matrix serves its neighbours
    shared = shared.expand(*shared.shape[:-2], b.shape[-1], b.shape[-2])
    return Computed.of(ops.mul_mat(shared.tensor(), rows.tensor()), (*batch, a.shape[-2], b.shape[-1]))


@rule("addmm baddbmm addmv")
def add_product(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = affine(matmul(a, b), alpha)
    return add(product, bias, beta) if beta else product


@rule("cdist _cdist_forward")
def distances(a: Value, b: Value, order: float, mode: int | None) -> Value:
    """By a product where PyTorch uses one, though that cancels for near points."""
    if order != 2 or mode == 2 or (not mode and max(a.shape[-2], b.shape[-2]) <= 25):
        pairs = sub(a.viewed(lambda x: x.unsqueeze(-2)), b.viewed(lambda x: x.unsqueeze(-3)))
        return vector_norm(pairs, order, -1, False)
    across, down = (total(each_element(ops.sqr, each), -1, True) for each in (b, a))
    if isinstance(b, Constant):
        across = Constant(b.data.float().square().sum(-1, keepdim=True))
    squares = add(add(affine(matmul(a, b.moved(-1, -2)), -2), down), across.moved(-1, -2))
    return each_element(lambda x: ops.sqrt(ops.relu(x)), squares)


def _shared_heads(x: Value) -> Value:
    """The heads that a model has repeated for their groups, once each."""
    if (reshaping := x.made_by("reshape", "view")) and x.rank == 4:
        groups: Value = reshaping[0]
        if (
            groups.rank == 5
            and not groups.strides[2]
            and groups.shape[3:] == x.shape[2:]
            and groups.shape[0] == x.shape[0]
        ):
            return groups.narrow(2, 0, 1).reshape(*groups.shape[:2], *x.shape[2:])
    return x


def _mask(mask: Value, queries: int, keys: int) -> Tensor | None:
    """As ggml has it: in f16, unless that would round it."""
    once = mask.unexpanded()
    if isinstance(once, Constant):
        bias = once.data.float().log() if once.kind == "bool" else once.data.float()
        if not bias.any():
            return None
        if (bias > -1e4).any(-1).all():  # the lowest float then hides a key, as -inf does
            bias = bias.masked_fill(bias < -1e30, -math.inf)
        bias = bias.half() if torch.equal(bias.half().float(), bias) else bias
        return Constant(bias, once.name).expand(*once.shape[:-2], queries, keys).tensor()
    if once.kind != "bool":
        return once.expand(*once.shape[:-2], queries, keys).tensor()
    return ops.cast(each_element(ops.log, once).expand(*once.shape[:-2], queries, keys).tensor(), "f16")


@rule("scaled_dot_product_attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    require(not dropout, "its dropout is random; call the module's eval() first")
    queries, keys = q.shape[-2], k.shape[-2]
    if is_causal:
        require(mask is None, "it has both a mask and is_causal")
        mask = Constant(torch.ones(queries, keys, dtype=torch.bool).tril())
    batch = q.shape[:-2] if enable_gqa else tuple(torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v))))
    q = q.expand(*batch, *q.shape[-2:])
    if len(batch) > 2:  # the axes before the heads become one
        k, v = (x.expand(*batch[:-1], *x.reshape(*[1] * (3 - x.rank), *x.shape).shape[-3:]) for x in (k, v))
        mask = mask and mask.expand(*batch, queries, keys).reshape(-1, batch[-1], queries, keys)
        q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
    sources = [each.floats().in_four(3).tensor() for each in (q, _shared_heads(k), _shared_heads(v))]
    bias = _mask(mask.in_four(3), queries, keys) if mask else None
    result = ops.flash_attn_ext(
        sources[0], sources[1], sources[2], bias, q.shape[-1] ** -0.5 if scale is None else scale
    )
    by_query = Computed.of(result, (*batch[:-1], queries, *batch[-1:], v.shape[-1]))
    return by_query.moved(-3, -2) if batch else by_query
