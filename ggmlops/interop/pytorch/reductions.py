"""Rules for sums, extremes, sorts and norms."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from ... import ops
from ...core.descriptors import require
from ...core.tensor import Tensor
from .elementwise import add, affine, converted, div, mul, sub, truth
from .folding import each_element, each_row
from .movement import gather
from .table import rule
from .values import Computed, Constant, Value, kind_of, memory_order

Axes = Sequence[int] | int | None


def _axes(x: Value, axes: Axes) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted(axis % x.rank for axis in listed) if x.rank else []


def _without(x: Value, axes: Sequence[int], keeps: bool) -> Value:
    return x if keeps else x.reshape(*(n for axis, n in enumerate(x.shape) if axis not in axes))


def _typed(x: Value, dtype: torch.dtype | None) -> Value:
    return converted(x, kind_of(dtype)) if dtype else x


def _reduced(
    function: Callable[[Tensor], Tensor],
    x: Value,
    axes: Axes = None,
    keeps: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    chosen = memory_order(x, _axes(x, axes))
    return _without(each_row(function, _typed(x, dtype), chosen), chosen, keeps)


total = rule("sum")(partial(_reduced, ops.sum_rows))
mean = rule("mean")(partial(_reduced, ops.mean))


@rule("any")
def any_of(x: Value, axes: Axes = None, keeps: bool = False) -> Value:
    return truth(x) if axes == [] else each_element(ops.step, total(truth(x), axes, keeps))


@rule("all")
def all_of(x: Value, axes: Axes = None, keeps: bool = False) -> Value:
    lacking = affine(truth(x), -1, 1)
    return truth(x) if axes == [] else affine(each_element(ops.step, total(lacking, axes, keeps)), -1, 1)


@rule("var.correction")
def variance(x: Value, axes: Axes, correction: float | None = None, keepdim: bool = False) -> Value:
    squares = total(each_element(ops.sqr, sub(x, mean(x, axes, True))), axes, keepdim)
    return div(squares, max(x.count // squares.count - (1 if correction is None else correction), 0.0))


rule("std.correction")(lambda *args, **options: each_element(ops.sqrt, variance(*args, **options)))


@rule("linalg_vector_norm")
def vector_norm(x: Value, order: float, axes: Axes, keeps: bool, dtype: torch.dtype | None = None) -> Value:
    require(order in (1, 2, math.inf), f"only the norms of order 1, 2 and inf have a rule, not {order}")
    if order == 2:
        return each_element(ops.sqrt, total(each_element(ops.sqr, x), axes, keeps))
    return (total if order == 1 else largest)(each_element(ops.abs, x), axes, keeps)


def _argmax(rows: Tensor) -> Tensor:
    count = math.prod(rows.ne[1:])
    if count != rows.ne[1]:
        rows = ops.reshape(rows if rows.layout.is_contiguous else ops.cont(rows), [rows.ne[0], count])
    return ops.argmax(rows)


def _place(sign: int, x: Value, axes: Axes = None, keeps: bool = False) -> Value:
    chosen = _axes(x, axes)
    return _without(each_row(_argmax, affine(x, sign), chosen), chosen, keeps)


def _extreme(sign: int, x: Value, axes: Axes = None, keeps: bool = False) -> Value:
    def pick(rows: Tensor) -> Tensor:
        packed = rows if rows.layout.is_contiguous else ops.cont(rows)
        places = _argmax(packed if sign > 0 else ops.neg(packed))
        return ops.get_rows(
            ops.reshape(packed, [1, rows.ne[0], places.ne[0]]), ops.reshape(places, [1, places.ne[0]])
        )

    return _reduced(pick, x, axes, keeps)


largest = partial(_extreme, 1)
for _name, _sign in (("max", 1), ("min", -1)):
    rule(f"arg{_name}")(partial(_place, _sign))
    rule(f"a{_name} {_name}.default")(partial(_extreme, _sign))
    rule(f"{_name}.dim")(partial(lambda sign, *args: (_extreme(sign, *args), _place(sign, *args)), _sign))


@rule("sort")
def sort(
    x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    places = each_row(partial(ops.argsort, order="desc" if descending else "asc"), x, _axes(x, dim))
    return gather(x, dim, places), places


@rule("topk")
def top_k(x: Value, k: int, axis: int, is_largest: bool, _is_sorted: bool) -> tuple[Value, Value]:
    if is_largest or not x.rank:
        places = each_row(partial(ops.top_k, k=k), x, _axes(x, axis))
    else:
        places = sort(x, axis, False)[1].narrow(axis, 0, k)
    return gather(x, axis, places), places


@rule("cumsum")
def cumsum(x: Value, axis: int, dtype: torch.dtype | None = None) -> Value:
    return each_row(ops.cumsum, _typed(x, dtype), _axes(x, axis))


@rule("softmax _softmax _safe_softmax")
def softmax(x: Value, axis: int, *_: object) -> Value:
    return each_row(ops.soft_max, x, _axes(x, axis))


@rule("log_softmax _log_softmax")
def log_softmax(x: Value, axis: int, *_: object) -> Value:
    """Not the logarithm of SOFT_MAX, which underflows."""
    shifted = sub(x, largest(x, axis, True))
    return sub(shifted, each_element(ops.log, total(each_element(ops.exp, shifted), axis, True)))


def _scaled_and_shifted(x: Value, weight: Value | None, bias: Value | None, inner_axes: int = 0) -> Value:
    x = mul(x, weight.reshape(*weight.shape, *[1] * inner_axes)) if weight else x
    return add(x, bias.reshape(*bias.shape, *[1] * inner_axes)) if bias else x


@rule("layer_norm")
def layer_norm(
    x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float, *_: bool
) -> Value:
    normed = each_row(partial(ops.norm, eps=eps), x, range(x.rank - len(shape), x.rank))
    return _scaled_and_shifted(normed, weight, bias)


@rule("rms_norm")
def rms_norm(x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> Value:
    builder = partial(ops.rms_norm, eps=torch.finfo(torch.float32).eps if eps is None else eps)
    return _scaled_and_shifted(each_row(builder, x, range(x.rank - len(shape), x.rank)), weight, None)


@rule("group_norm")
def group_norm(
    x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, *_: bool
) -> Value:
    images = x if x.rank == 4 else x.reshape(*x.shape[:2], 1, -1)
    normed = Computed.of(ops.group_norm(images.floats().tensor(), groups, eps), x.shape)
    return _scaled_and_shifted(normed, weight, bias, x.rank - 2)


@rule("instance_norm")
def instance_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    means: Value,
    variances: Value,
    is_own: bool,
    momentum: float,
    eps: float,
    *_: bool,
) -> Value:
    if is_own:
        return group_norm(x, x.shape[1], weight, bias, eps)
    return batch_norm(x, weight, bias, means, variances, False, momentum, eps)


def folded_statistics(
    weight: Value | None, bias: Value | None, means: Value, variances: Value, eps: float
) -> tuple[Constant, Constant] | None:
    """A batch norm's one factor and one term for each channel, if they are known."""
    given = weight or Constant(torch.ones(())), bias or Constant(torch.zeros(())), means, variances
    known = [each for each in given if isinstance(each, Constant)]
    if len(known) < len(given):
        return None
    gain, shift, centre, spread = (each.data.double() for each in known)
    factors = gain / (spread + eps).sqrt()
    return Constant(factors, known[0].name), Constant(shift - centre * factors, known[1].name)


@rule("batch_norm")
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    means: Value,
    variances: Value,
    is_training: bool,
    _momentum: float,
    eps: float,
    *_: bool,
) -> Value:
    cure = "call the module's eval() first" if means else "it needs track_running_stats"
    require(not is_training, f"it takes its statistics from the batch; {cure}")
    if folded := folded_statistics(weight, bias, means, variances, eps):
        return _scaled_and_shifted(x, *folded, x.rank - 2)
    factors = div(weight or 1.0, each_element(ops.sqrt, add(variances, eps)))
    return _scaled_and_shifted(x, factors, sub(bias or 0.0, mul(means, factors)), x.rank - 2)
