"""Functions of one element: activations and their gradients, roundings, SCALE, CLAMP, and mathematics."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from ..core.descriptors import ROUNDED_ONCE, Draft, Op, Result, registry, require, unless_packed
from ..core.errors import unknown
from ..core.params import Param, Params
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array
from .common.backward import backward_op
from .common.gradients import gradient_of, wide
from .common.samples import ORDINARY, extremes, few_sources, layouts, sources, spread
from .leaves import new_tensor

# fmt: off
__all__ = [
    "abs", "abs_inplace", "ceil", "ceil_inplace", "clamp", "clamp_inplace", "cos", "cos_inplace", "elu",
    "elu_inplace", "exp", "exp_inplace", "expm1", "expm1_inplace", "floor", "floor_inplace", "gelu",
    "gelu_erf", "gelu_erf_inplace", "gelu_inplace", "gelu_quick", "gelu_quick_inplace", "hardsigmoid",
    "hardswish", "leaky_relu", "log", "log_inplace", "neg", "neg_inplace", "relu", "relu_inplace", "round",
    "round_inplace", "scale", "scale_bias", "scale_bias_inplace", "scale_inplace", "sgn", "sgn_inplace",
    "sigmoid", "sigmoid_back", "sigmoid_inplace", "silu", "silu_back", "silu_inplace", "sin", "sin_inplace",
    "softplus", "softplus_inplace", "sqr", "sqr_inplace", "sqrt", "sqrt_inplace", "step", "step_inplace",
    "tanh", "tanh_inplace", "trunc", "trunc_inplace", "unary", "unary_inplace", "xielu",
]
# fmt: on

_IN_EVERY_LAYOUT = ("RELU", "GELU_ERF")  # these stand for the family: each layout is one more compile


def infer_unary(draft: Draft) -> Result:
    return Result.like(draft.src[0])


class Builder(Protocol):
    def __call__(self, a: Tensor) -> Tensor: ...


def sub_op(name: str, number: int) -> Param:
    """Word 0 of a UNARY or GLU node."""
    return Param("op", 0, "enum", default=name.lower(), choices={name.lower(): number})


def member(group: str, name: str) -> Op:
    """A sub-op by its name."""
    names = [op.name.lower() for op in registry.values() if op.group == group]
    require(str(name).lower() in names, unknown(f"{group} op", name, names))
    return registry[name]


def _rows_beyond_ggml(node: Tensor) -> str | None:
    (a,) = node.src
    is_packed = a.ne[0] == 1 or a.layout.strides[0] == 1
    return None if is_packed else f"ggml's UNARY needs contiguous rows, not {a.layout}"


def _op(
    name: str,
    number: int | None,
    summary: str,
    function: Callable[..., Array],
    params: tuple[Param, ...] = (),
    example: Mapping[str, Any] = {},
    exact: bool = False,
    positive: bool = False,
    terms: Callable[..., Array] | None = None,
    infer: Callable[[Draft], Result] = infer_unary,
) -> Op:
    """`number` is the op's among ggml's UNARY, if it is one of them. `function` takes `params` by name."""

    def samples() -> Iterator[Tensor]:
        is_typical = name in _IN_EVERY_LAYOUT
        yield from (op(a, **example) for a in (sources(FLOATS) if is_typical else few_sources()))
        targets = layouts("f32") if is_typical else [new_tensor("f32", ORDINARY)]
        yield from (op(a, in_place=True, **example) for a in targets if op.has_inplace)
        yield from (op(extremes(type), **example) for type in (FLOATS if is_typical else ["f32"]))

    def draw(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
        values = spread(node, random)
        return {0: np.abs(values) + 1e-3 if positive else values}

    op = Op(
        name,
        summary,
        ("a",),
        infer,
        lambda node, a: function(a.astype(np.float64), **{p.name: node.params[p.name] for p in params}),
        samples,
        params=params if number is None else (sub_op(name, number), *params),
        tolerance=0 if exact else 1e-7,
        draw=draw,
        unbounded=(0,),
        terms=terms,
        beyond_ggml=(lambda node: None) if number is None or params else _rows_beyond_ggml,
        benchmarks=lambda: [op(new_tensor("f32", [3072, 4096]), **example)],
        has_inplace=name != "XIELU",
        group=None if number is None else "UNARY",
    )
    return registry.add(op)


def _builder(op: Op, in_place: bool = False) -> Builder:
    def build(a: Tensor) -> Tensor:
        return op(a, in_place=in_place)

    build.__name__ = build.__qualname__ = op.name.lower() + "_inplace" * in_place
    build.__doc__ = f"`{op.name.lower()}`, written into `a`." if in_place else op.summary
    return build


def _both(op: Op) -> tuple[Builder, Builder]:
    return _builder(op), _builder(op, in_place=True)


def logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def through(x: Array, gate: Array) -> Array:
    """`x * gate`, with the limit at -inf."""
    return np.where(gate == 0, 0, x * gate)


def _hardsigmoid(x: Array) -> Array:
    return np.asarray(np.clip((x + 3) / 6, 0, 1))


def _gelu(x: Array) -> Array:
    return through(x, logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _gelu_erf(x: Array) -> Array:
    erfc = np.fromiter(map(math.erfc, (x / -math.sqrt(2)).flat), np.float64, x.size)
    return through(x, erfc.reshape(x.shape) / 2)


def _gelu_terms(node: Tensor, x: Array) -> Array:
    """Far below 0, the tanh or the erf cancels the 1 that it is added to."""
    return np.asarray(np.abs(x) / 2 * ROUNDED_ONCE)


def _gelu_quick(x: Array) -> Array:
    return through(x, logistic(1.702 * x))


def _elu(x: Array) -> Array:
    return np.where(x > 0, x, np.expm1(x))


def _round(x: Array) -> Array:
    return np.asarray(np.trunc(x + np.copysign(0.5, x)))


def _xielu(x: Array, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Array:
    return np.asarray(
        beta * x + np.where(x > 0, alpha_p * x * x, alpha_n * (np.expm1(np.minimum(x, eps)) - x))
    )


abs, abs_inplace = _both(_op("ABS", 0, "The absolute value.", np.abs, exact=True))
sgn, sgn_inplace = _both(
    _op("SGN", 1, "1 above zero, -1 below, else 0.", lambda x: 1.0 * (x > 0) - (x < 0), exact=True)
)
neg, neg_inplace = _both(_op("NEG", 2, "-x.", np.negative, exact=True))
step, step_inplace = _both(_op("STEP", 3, "1 above zero, else 0.", lambda x: 1.0 * (x > 0), exact=True))
tanh, tanh_inplace = _both(_op("TANH", 4, "The hyperbolic tangent.", np.tanh))
elu, elu_inplace = _both(_op("ELU", 5, "x above zero, else exp(x) - 1.", _elu))
relu, relu_inplace = _both(
    _op("RELU", 6, "max(x, 0). NaN stays NaN.", lambda x: np.maximum(x, 0), exact=True)
)
sigmoid, sigmoid_inplace = _both(_op("SIGMOID", 7, "1 / (1 + exp(-x)).", logistic))
gelu, gelu_inplace = _both(_op("GELU", 8, "GELU in its tanh form.", _gelu, terms=_gelu_terms))
gelu_quick, gelu_quick_inplace = _both(_op("GELU_QUICK", 9, "x * sigmoid(1.702 * x).", _gelu_quick))
silu, silu_inplace = _both(_op("SILU", 10, "x * sigmoid(x).", lambda x: through(x, logistic(x))))
hardswish = _builder(_op("HARDSWISH", 11, "x * hardsigmoid(x).", lambda x: through(x, _hardsigmoid(x))))
hardsigmoid = _builder(_op("HARDSIGMOID", 12, "(x + 3) / 6, limited to 0 and 1.", _hardsigmoid))
exp, exp_inplace = _both(_op("EXP", 13, "e to the power x.", np.exp))
expm1, expm1_inplace = _both(_op("EXPM1", 14, "exp(x) - 1, accurate near zero too.", np.expm1))
softplus, softplus_inplace = _both(_op("SOFTPLUS", 15, "log(1 + exp(x)).", lambda x: np.logaddexp(0, x)))
gelu_erf, gelu_erf_inplace = _both(
    _op("GELU_ERF", 16, "x * (1 + erf(x / sqrt(2))) / 2.", _gelu_erf, terms=_gelu_terms)
)
floor, floor_inplace = _both(_op("FLOOR", 18, "Round down.", np.floor, exact=True))
ceil, ceil_inplace = _both(_op("CEIL", 19, "Round up.", np.ceil, exact=True))
round, round_inplace = _both(_op("ROUND", 20, "Round to nearest; halves away from zero.", _round, exact=True))
trunc, trunc_inplace = _both(_op("TRUNC", 21, "Round toward zero.", np.trunc, exact=True))
sqr, sqr_inplace = _both(_op("SQR", None, "x * x.", np.square))
sqrt, sqrt_inplace = _both(_op("SQRT", None, "The square root.", np.sqrt, positive=True))
log, log_inplace = _both(_op("LOG", None, "The natural logarithm.", np.log, positive=True))
sin, sin_inplace = _both(_op("SIN", None, "The sine of x radians.", np.sin))
cos, cos_inplace = _both(_op("COS", None, "The cosine of x radians.", np.cos))


def unary(a: Tensor, op: str) -> Tensor:
    """The sub-op of UNARY that has this name, such as "gelu"."""
    return member("UNARY", op)(a)


def unary_inplace(a: Tensor, op: str) -> Tensor:
    """`unary`, written into `a`."""
    return member("UNARY", op)(a, in_place=True)


LEAKY_RELU = _op(
    "LEAKY_RELU",
    None,
    "x above zero, else negative_slope * x.",
    lambda x, negative_slope: np.where(x < 0, negative_slope * x, x),
    params=(Param("negative_slope", 0, "float", default=0),),
    example={"negative_slope": 0.1},
)


def leaky_relu(a: Tensor, negative_slope: float, inplace: bool = False) -> Tensor:
    """`x` above zero, else `negative_slope * x`."""
    return LEAKY_RELU(a, negative_slope=negative_slope, in_place=inplace)


_XIELU_PARAMS = tuple(
    Param(name, word, "float", default=0)
    for word, name in enumerate(("alpha_n", "alpha_p", "beta", "eps"), 1)
)
XIELU = _op(
    "XIELU",
    17,
    "beta*x + (x > 0 ? alpha_p*x*x : alpha_n*(expm1(min(x, eps)) - x)).",
    _xielu,
    params=_XIELU_PARAMS,
    example={"alpha_n": 0.8, "alpha_p": 0.7, "beta": 0.5, "eps": -1e-6},
)


def xielu(a: Tensor, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Tensor:
    """xIELU from a model's raw weights: the node holds `beta + softplus(alpha_n)` and `softplus(alpha_p)`."""

    def softplus_in_f32(x: float) -> float:  # rounded where ggml rounds, so that op_params are equal
        return x if x > 20 else float(np.float32(math.log(np.float32(math.exp(x)) + np.float32(1))))

    raw = XIELU(a, alpha_n=alpha_n, alpha_p=alpha_p, beta=beta, eps=eps).params
    negative = raw.beta + softplus_in_f32(raw.alpha_n)
    positive = softplus_in_f32(raw.alpha_p)
    return XIELU(a, alpha_n=negative, alpha_p=positive, beta=beta, eps=eps)


def _scale_samples() -> Iterator[Tensor]:
    yield from (scale_bias(a, 1.5, -0.25) for a in sources(FLOATS))
    yield from (scale_inplace(a, -3) for a in layouts("f32"))


SCALE = registry.add(
    Op(
        "SCALE",
        "a * s + b, for numbers s and b.",
        ("a",),
        infer_unary,
        lambda node, a: a * node.params.s + node.params.b,
        _scale_samples,
        params=(Param("s", 0, "float", default=1), Param("b", 1, "float", default=0)),
        beyond_ggml=lambda node: unless_packed(node, rows_only=True),
        benchmarks=lambda: [scale(new_tensor("f32", [4096, 4096, 2]), 0.125)],
        has_inplace=True,
    )
)


def scale(a: Tensor, s: float) -> Tensor:
    """`a * s`."""
    return SCALE(a, s=s)


def scale_inplace(a: Tensor, s: float) -> Tensor:
    """`scale`, written into `a`."""
    return SCALE(a, s=s, in_place=True)


def scale_bias(a: Tensor, s: float, b: float) -> Tensor:
    """`a * s + b`."""
    return SCALE(a, s=s, b=b)


def scale_bias_inplace(a: Tensor, s: float, b: float) -> Tensor:
    """`scale_bias`, written into `a`."""
    return SCALE(a, s=s, b=b, in_place=True)


def _reference_clamp(node: Tensor, a: Array) -> Array:
    low = node.params.min
    high = node.params.max
    x = a.astype(np.float64)
    return np.where(x < low, low, np.where(x > high, high, x))


def _clamp_samples() -> Iterator[Tensor]:
    yield from (clamp(a, -0.3, 0.6) for a in sources(FLOATS))
    yield from (clamp_inplace(a, -0.5, 0.5) for a in layouts("f32"))
    yield from (clamp(extremes(type), -1, np.inf) for type in FLOATS)
    yield clamp(new_tensor("f32", [40]), 0.5, -0.5)


CLAMP = registry.add(
    Op(
        "CLAMP",
        "x < min ? min : x > max ? max : x. NaN stays NaN.",
        ("a",),
        infer_unary,
        _reference_clamp,
        _clamp_samples,
        params=(Param("min", 0, "float", default=-np.inf), Param("max", 1, "float", default=np.inf)),
        tolerance=0,
        benchmarks=lambda: [clamp(new_tensor("f32", [3072, 4096]), -8, 8)],
        has_inplace=True,
    )
)


def clamp(a: Tensor, min: float, max: float) -> Tensor:
    """Limit each element to the range from `min` to `max`. NaN stays NaN."""
    return CLAMP(a, min=min, max=max)


def clamp_inplace(a: Tensor, min: float, max: float) -> Tensor:
    """`clamp`, written into `a`."""
    return CLAMP(a, min=min, max=max, in_place=True)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _reference_silu_back(node: Tensor, dy: Array, x: Array) -> Array:
    return np.asarray(dy * _sigmoid(x) * (1 + x.clip(-1000, 1000) * _sigmoid(-x)))


def _draw_arguments(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    return {1: spread(node.src[1], random)}


SILU_BACK = backward_op(
    "SILU_BACK", _reference_silu_back, [1536, 8192], {}, draw=_draw_arguments, unbounded=(1,)
)
SIGMOID_BACK = backward_op(
    "SIGMOID_BACK",
    lambda node, dy, x: dy * _sigmoid(x) * _sigmoid(-x),
    [1536, 8192],
    {},
    draw=_draw_arguments,
    unbounded=(1,),
)


def silu_back(a: Tensor, b: Tensor) -> Tensor:
    """The gradient `a`, times the slope of `silu` at `b`."""
    return SILU_BACK(a, b)


def sigmoid_back(a: Tensor, b: Tensor) -> Tensor:
    """The gradient `a`, times the slope of `sigmoid` at `b`."""
    return SIGMOID_BACK(a, b)


def _gelu_slope(x: Tensor) -> Tensor:
    x = clamp(x, -30, 30)  # beyond which it is 0 or 1, and a square could overflow
    gain = 2 * math.sqrt(2 / math.pi)
    inner = x * scale_bias(sqr(x), 0.044715 * gain, gain)
    return sigmoid(inner) + sigmoid_back(x * scale_bias(sqr(x), 3 * 0.044715 * gain, gain), inner)


def _gelu_erf_slope(x: Tensor) -> Tensor:
    """ggml has erf only inside this op. At a size of 1e-9 the quotient is still a half."""
    size = clamp(abs(x), 1e-9, 30)
    above_half: Tensor = gelu_erf(size) / size + size * exp(sqr(size) * -0.5) * (2 * math.pi) ** -0.5 - 0.5
    return sgn(x) * above_half + 0.5


def _is_within(x: Tensor, low: float, high: float) -> Tensor:
    """1 from `low` to `high`, both included."""
    return 1 - step(abs(x - clamp(x, low, high)))


def _xielu_slope(x: Tensor, p: Params) -> Tensor:
    below: Tensor = (step(p.eps - x) * exp(clamp(x, -math.inf, p.eps)) - 1) * p.alpha_n
    return relu(x) * float(2 * p.alpha_p) + (1 - step(x)) * below + float(p.beta)


# From the source x, the result y and the parameters. Those that need only y work in place too.
_GRADIENTS: dict[str, Callable[[Tensor, Tensor, Tensor, Params], Tensor]] = {
    "ABS": lambda dy, x, y, p: dy * sgn(x),
    "NEG": lambda dy, x, y, p: neg(dy),
    "SCALE": lambda dy, x, y, p: dy * p.s,
    "SQR": lambda dy, x, y, p: dy * x * 2,
    "SQRT": lambda dy, x, y, p: dy / y * 0.5,
    "EXP": lambda dy, x, y, p: dy * y,
    "EXPM1": lambda dy, x, y, p: dy * exp(x),
    "LOG": lambda dy, x, y, p: dy / x,
    "SIN": lambda dy, x, y, p: dy * cos(x),
    "COS": lambda dy, x, y, p: neg(dy * sin(x)),
    "TANH": lambda dy, x, y, p: dy * (1 - sqr(y)),
    "SIGMOID": lambda dy, x, y, p: sigmoid_back(dy, x),
    "SOFTPLUS": lambda dy, x, y, p: dy * sigmoid(x),
    "RELU": lambda dy, x, y, p: dy * step(y),
    "LEAKY_RELU": lambda dy, x, y, p: dy * scale_bias(step(x), 1 - p.negative_slope, p.negative_slope),
    "ELU": lambda dy, x, y, p: dy * exp(clamp(x, -math.inf, 0)),
    "XIELU": lambda dy, x, y, p: dy * _xielu_slope(x, p),
    "SILU": lambda dy, x, y, p: silu_back(dy, x),
    "GELU": lambda dy, x, y, p: dy * _gelu_slope(x),
    "GELU_ERF": lambda dy, x, y, p: dy * _gelu_erf_slope(x),
    "GELU_QUICK": lambda dy, x, y, p: silu_back(dy, x * 1.702),
    "HARDSIGMOID": lambda dy, x, y, p: dy * step(3 - abs(x)) * (1 / 6),
    "HARDSWISH": lambda dy, x, y, p: dy * (hardsigmoid(x) + x * step(3 - abs(x)) * (1 / 6)),
    "CLAMP": lambda dy, x, y, p: dy * _is_within(x, p.min, p.max) * float(p.min <= p.max),
}
gradient_of(" ".join(_GRADIENTS))(
    lambda node, dy: [_GRADIENTS[node.op.name](dy, wide(node.src[0]), wide(node), node.params)]
)
gradient_of("SGN STEP FLOOR CEIL ROUND TRUNC")(lambda node, dy: [0])
