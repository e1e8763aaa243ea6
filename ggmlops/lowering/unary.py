"""The formulas of the ops on one element, and of the gated linear units."""

import math
from collections.abc import Callable

from ..codegen import functions as f
from ..codegen.expr import Expr, fma, maximum, minimum, real, where
from ..core.tensor import Tensor


def _hardsigmoid(x: Expr) -> Expr:
    return f.clamp((x + 3) / 6, 0, 1)


def _gelu(x: Expr) -> Expr:
    twice = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return f.gated(x, f.sigmoid(x * fma(x * x, 0.044715 * twice, twice)))


def _xielu(node: Tensor, x: Expr) -> Expr:
    alpha_n, alpha_p, beta, eps = (real(node.params[name]) for name in ("alpha_n", "alpha_p", "beta", "eps"))
    return fma(beta, x, where(x > 0, alpha_p * x * x, (f.expm1(minimum(eps, x)) - x) * alpha_n))


UNARY: dict[str, Callable[[Tensor, Expr], Expr]] = {
    "ABS": lambda node, x: f.fabs(x),
    "SGN": lambda node, x: where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),
    "NEG": lambda node, x: -x,
    "STEP": lambda node, x: where(x > 0, 1.0, 0.0),
    "TANH": lambda node, x: f.tanh(x),
    "ELU": lambda node, x: where(x > 0, x, f.expm1(x)),
    "RELU": lambda node, x: maximum(0, x),
    "SIGMOID": lambda node, x: f.sigmoid(x),
    "GELU": lambda node, x: _gelu(x),
    "GELU_QUICK": lambda node, x: f.gated(x, f.sigmoid(x * 1.702)),
    "SILU": lambda node, x: f.gated(x, f.sigmoid(x)),
    "HARDSWISH": lambda node, x: f.gated(x, _hardsigmoid(x)),
    "HARDSIGMOID": lambda node, x: _hardsigmoid(x),
    "EXP": lambda node, x: f.exp(x),
    "EXPM1": lambda node, x: f.expm1(x),
    "SOFTPLUS": lambda node, x: f.softplus(x),
    "GELU_ERF": lambda node, x: f.gated(x, f.normal_cdf(x)),
    "XIELU": _xielu,
    "FLOOR": lambda node, x: f.floor(x),
    "CEIL": lambda node, x: -f.floor(-x),
    "ROUND": lambda node, x: f.nearest(x),
    "TRUNC": lambda node, x: f.with_sign_of(x, f.floor(f.fabs(x))),
    "SQR": lambda node, x: x * x,
    "SQRT": lambda node, x: f.sqrt(x),
    "LOG": lambda node, x: f.log(x),
    "SIN": lambda node, x: f.sin(x),
    "COS": lambda node, x: f.cos(x),
    "LEAKY_RELU": lambda node, x: where(x < 0, x * real(node.params.negative_slope), x),
}


def _gated_by(activation: str) -> Callable[[Tensor, Expr, Expr], Expr]:
    return lambda node, gate, value: UNARY[activation](node, gate) * value


def _limited_swiglu(node: Tensor, gate: Expr, value: Expr, alpha: Expr | int, bias: int) -> Expr:
    limit = real(node.params.limit)
    gate = minimum(limit, gate)
    return f.gated(gate, f.sigmoid(gate * alpha)) * (f.clamp(value, -limit, limit) + bias)


GLU: dict[str, Callable[[Tensor, Expr, Expr], Expr]] = {
    "REGLU": _gated_by("RELU"),
    "GEGLU": _gated_by("GELU"),
    "SWIGLU": _gated_by("SILU"),
    "GEGLU_ERF": _gated_by("GELU_ERF"),
    "GEGLU_QUICK": _gated_by("GELU_QUICK"),
    "SWIGLU_OAI": lambda node, gate, value: _limited_swiglu(node, gate, value, real(node.params.alpha), 1),
    "SWIGLU_CLAMP": lambda node, gate, value: _limited_swiglu(node, gate, value, 1, 0),
}

# For gate tables.
UNARY_OPS, GLU_OPS = " ".join(UNARY), " ".join(GLU)
