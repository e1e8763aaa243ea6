"""Rules for arithmetic, activations, comparisons and choices. Truth values are 0 and 1 in f32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ... import ops
from ...core.descriptors import require
from ...core.tensor import Tensor
from .folding import broadcast, each_element, known
from .table import rule
from .values import EXACT_INTEGERS, Computed, Constant, Value, as_value, kind_of, number

for _name in [
    "abs",
    "neg",
    "tanh",
    "relu",
    "sigmoid",
    "silu",
    "hardswish",
    "hardsigmoid",
    "exp",
    "expm1",
    "floor",
    "ceil",
    "trunc",
    "sqrt",
    "log",
    "sin",
    "cos",
]:
    rule(_name)(partial(each_element, getattr(ops, _name)))
rule("sign sgn")(partial(each_element, ops.sgn))
rule("square")(partial(each_element, ops.sqr))


def _kind(x: Any) -> str:
    return x.kind if isinstance(x, Value) else type(x).__name__


def _number_beside(x: Any, other: Any) -> float | None:
    """A number that an op can take as a parameter."""
    found = number(x)
    if found is None or math.isnan(found) or not isinstance(other, Value):
        return None
    require(abs(found) <= EXACT_INTEGERS or "float" in (_kind(x), other.kind), f"f32 cannot hold {found:.0f}")
    return found


def affine(x: Value, scale: float, bias: float = 0) -> Value:
    return x if (scale, bias) == (1, 0) else each_element(lambda a: ops.scale_bias(a, scale, bias), x)


def _commuting(op: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any) -> Value:
    """ggml tiles only the second."""
    a, b = sorted(map(as_value, (a, b)), key=lambda each: -each.unexpanded().count)
    for x, other in ((a, b), (b, a)):
        if (found := _number_beside(other, x)) is not None:
            return (affine(x, 1, found) if op is ops.add else affine(x, found)).expand(*broadcast(a, b))
    return each_element(op, a, b, tiles=True)


@rule("mul multiply")
def mul(a: Any, b: Any) -> Value:
    return _commuting(ops.mul, a, b)


@rule("add")
def add(a: Any, b: Any, alpha: float = 1) -> Value:
    if _kind(a) == _kind(b) == "bool":
        return either(a, mul(b, alpha))
    return _commuting(ops.add, a, b if alpha == 1 else mul(b, alpha) if isinstance(b, Value) else b * alpha)


@rule("sub")
def sub(a: Any, b: Any, alpha: float = 1) -> Value:
    a, b = as_value(a), as_value(b)
    if (found := _number_beside(b, a)) is not None:
        return affine(a, 1, -alpha * found).expand(*broadcast(a, b))
    if (found := _number_beside(a, b)) is not None:
        return affine(b, -alpha, found).expand(*broadcast(a, b))
    return each_element(ops.sub, a, affine(b, alpha), tiles=True)


@rule("rsub")
def rsub(a: Value, b: Any, alpha: float = 1) -> Value:
    return sub(b, a, alpha)


@rule("div true_divide")
def div(a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    a, b = as_value(a), as_value(b)
    found = _number_beside(b, a)
    if found and math.frexp(found)[0] == 0.5 and abs(math.log2(found)) < 100:  # else a product rounds twice
        quotient = affine(a, 1 / found).expand(*broadcast(a, b))
    else:
        quotient = each_element(ops.div, a, b, tiles=True)
    if rounding_mode == "floor":
        require("float" not in (a.kind, b.kind), "only integers are divided with rounding down")
    return each_element(getattr(ops, rounding_mode), quotient) if rounding_mode else quotient


rule("floor_divide")(partial(div, rounding_mode="floor"))
rule("remainder")(lambda a, b: sub(a, mul(div(a, b, "floor"), b)))
rule("reciprocal")(lambda x: div(1.0, x))
rule("rsqrt")(lambda x: div(1.0, each_element(ops.sqrt, x)))
rule("log2")(lambda x: affine(each_element(ops.log, x), 1 / math.log(2)))
rule("log10")(lambda x: affine(each_element(ops.log, x), 1 / math.log(10)))
rule("mish")(lambda x: mul(x, each_element(lambda a: ops.tanh(ops.softplus(a)), x)))
rule("relu6")(lambda x: each_element(lambda a: ops.clamp(a, 0, 6), x))
rule("log_sigmoid")(lambda x: each_element(lambda a: ops.neg(ops.softplus(ops.neg(a))), x))


@rule("pow")
def power(x: Any, exponent: Any) -> Value:
    if (n := number(exponent)) is None:
        require(
            (base := number(x)) is not None and 0 < base < math.inf and base != 1,
            "needs a constant base or exponent",
        )
        require("float" in (_kind(x), exponent.kind), "a power of integers would not be exact")
        return each_element(ops.exp, affine(exponent, math.log(base or 1))).expand(
            *broadcast(as_value(x), exponent)
        )
    x = x.expand(*broadcast(x, as_value(exponent)))
    require(math.isfinite(n) and (n >= 0 or "float" in (x.kind, _kind(exponent))), f"cannot raise to {n}")
    if n == 0:
        return Constant(torch.ones(()).expand(x.shape))
    if n < 0:
        return div(1.0, power(x, -n))
    if n % 1:
        return each_element(ops.sqrt if n == 0.5 else lambda a: ops.exp(ops.scale(ops.log(a), n)), x)
    squares = x if n == 1 else each_element(ops.sqr, power(x, n // 2))
    return mul(squares, x) if n > 1 and n % 2 else squares


@rule("gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    return each_element(ops.gelu if approximate == "tanh" else ops.gelu_erf, x)


@rule("glu")
def glu(x: Value, axis: int) -> Value:
    value, gate = x.viewed(lambda data: data.chunk(2, axis))
    return each_element(lambda a, b: ops.mul(a, ops.sigmoid(b)), value, gate)


@rule("elu")
def elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if (alpha, input_scale) == (1, 1):
        return affine(each_element(ops.elu, x), scale)
    below = each_element(ops.expm1, affine(clamp(x, None, 0), input_scale))
    return affine(add(each_element(ops.relu, x), below, alpha), scale)


@rule("leaky_relu")
def leaky_relu(x: Value, slope: float) -> Value:
    return each_element(lambda a: ops.leaky_relu(a, slope), x)


@rule("softplus")
def softplus(x: Value, beta: float, threshold: float) -> Value:
    smooth = affine(each_element(ops.softplus, affine(x, beta)), 1 / beta)
    return smooth if threshold >= 20 else where(greater(affine(x, beta), threshold), x, smooth)


@rule("round.default")
def round_to_even(x: Value) -> Value:
    """ggml's halves go away from zero."""
    away = each_element(ops.round, x)
    even = affine(each_element(ops.round, affine(x, 0.5)), 2)
    return where(equal(each_element(ops.abs, sub(away, x)), 0.5), even, away)


@rule("clamp clip hardtanh")
def clamp(x: Value, low: Any, high: Any) -> Value:
    limits = [
        fallback if each is None else _number_beside(each, x)
        for each, fallback in ((low, -math.inf), (high, math.inf))
    ]
    if limits[0] is None or limits[1] is None:
        raised = x if low is None else _extreme(greater, x, low)
        return raised if high is None else _extreme(less, raised, high)
    shape = broadcast(x, *(each for each in (low, high) if isinstance(each, Value)))
    bottom, top = min(limits[0], limits[1]), limits[1]
    return each_element(lambda a: ops.clamp(a, bottom, top), x).expand(*shape)


def _extreme(beats: Callable[[Any, Any], Value], a: Value, b: Any) -> Value:
    return where(either(beats(a, b), is_nan(a)), a, b)


rule("clamp_min maximum max.other")(lambda x, low: clamp(x, low, None))
rule("clamp_max minimum min.other")(lambda x, high: clamp(x, None, high))


@rule("gt greater")
def greater(a: Any, b: Any) -> Value:
    return each_element(ops.step, sub(a, b))


@rule("lt less")
def less(a: Any, b: Any) -> Value:
    return greater(b, a)


def _is_a_number(x: Value) -> Value:
    return each_element(lambda a: ops.step(ops.scale_bias(ops.abs(a), 1, 1)), x)


def _unless_nan(truth: Value, *operands: Any) -> Value:
    for x in map(as_value, operands):
        if x.kind == "float" and (not isinstance(x, Constant) or x.data.isnan().any()):
            truth = mul(truth, _is_a_number(x))
    return truth


@rule("isnan")
def is_nan(x: Value) -> Value:
    return affine(_is_a_number(x), -1, 1)


@rule("eq")
def equal(a: Any, b: Any) -> Value:
    return _unless_nan(each_element(lambda x: ops.scale_bias(ops.step(ops.abs(x)), -1, 1), sub(a, b)), a, b)


rule("ne")(lambda a, b: affine(equal(a, b), -1, 1))
rule("ge")(lambda a, b: _unless_nan(affine(less(a, b), -1, 1), a, b))
rule("le")(lambda a, b: _unless_nan(affine(greater(a, b), -1, 1), a, b))


def truth(x: Any) -> Value:
    value = as_value(x)
    if isinstance(value, Constant):
        return Constant(value.data != 0)
    return value if value.kind == "bool" else affine(equal(value, 0), -1, 1)


def either(a: Any, b: Any) -> Value:
    return each_element(ops.step, _commuting(ops.add, a, b))


def _on_truths(function: Callable[..., Value], *given: Any) -> Value:
    require(all(_kind(each) == "bool" for each in given), "ggml has no operations on the bits of integers")
    return function(*given)


_LOGIC: dict[str, Callable[..., Value]] = {
    "and": mul,
    "or": either,
    "xor": lambda a, b: each_element(ops.abs, sub(a, b)),
    "not": lambda x: affine(x, -1, 1),
}
for _name, _function in _LOGIC.items():
    rule(f"bitwise_{_name} __{_name}__")(partial(_on_truths, _function))
    rule(f"logical_{_name}")(partial(lambda function, *given: function(*map(truth, given)), _function))


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(condition: Value, yes: Any, no: Any) -> Value:
    """By GET_ROWS from each pair: a product with 0 would not hide NaN or an infinity."""
    yes, no = as_value(yes).floats(), as_value(no).floats()
    shape = broadcast(condition, yes, no)
    if (data := known(condition)) is not None and (data.all() or not data.any()):
        chosen: Value = yes if data.all() else no
        return chosen.expand(*shape)
    if all(isinstance(each, Constant) and each.data.isfinite().all() for each in (yes, no)):
        return add(mul(condition, yes), mul(affine(condition, -1, 1), no)).expand(*shape)
    if {number(yes), number(no)} == {0, -math.inf}:
        return each_element(ops.log, affine(condition, -1, 1) if number(yes) else condition).expand(*shape)
    picks = condition.stored_as("i32").expand(*shape)
    outer = max((axis + 1 for axis, n in enumerate(shape) if n > 1 and picks.strides[axis]), default=0)
    row = math.prod(shape[outer:])
    first, second = (each.expand(*shape).reshape(-1, 1, row).tensor() for each in (no, yes))
    picks = picks.viewed(lambda x: x[(slice(None),) * outer + (0,) * (len(shape) - outer)]).reshape(-1, 1)
    return Computed.of(ops.get_rows(ops.concat(first, second, 1), picks.tensor()), shape)


rule("masked_fill")(lambda x, mask, value: where(mask, converted(as_value(value), x.kind), x))


def converted(x: Value, kind: str) -> Value:
    """Floats stay f32, whichever of PyTorch's types they take."""
    if kind == "bool":
        return truth(x)
    if isinstance(x, Constant) and (x.kind, kind) == ("float", "int"):
        return Constant(x.data.long())
    return each_element(ops.trunc, x) if (x.kind, kind) == ("float", "int") else x


@rule("to _to_copy")
def to(x: Value, *targets: Any, dtype: torch.dtype | None = None, **_: Any) -> Value:
    kinds = [kind_of(each) for each in (*targets, dtype) if isinstance(each, torch.dtype)]
    return converted(x, [*kinds, *(each.kind for each in targets if isinstance(each, Value)), x.kind][0])


rule("type_as")(to)
rule("copy")(lambda x, source, _: converted(source, x.kind).expand(*x.shape))
rule("fill")(lambda x, value: converted(as_value(value), x.kind).expand(*x.shape))
rule("clone contiguous detach alias lift_fresh lift_fresh_copy positive resolve_conj resolve_neg")(
    lambda x: x
)


DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout"


@rule(DROPOUTS)
def dropout(x: Value, share: float, is_training: bool) -> Value:
    require(not (is_training and share), "it is random in training; call the module's eval() first")
    return x
