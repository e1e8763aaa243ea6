"""The ops on one element, and the gradients of two activations."""

import math
from collections.abc import Callable

from ..codegen import functions as f
from ..codegen.elementwise import elementwise
from ..codegen.expr import Expr, fma, maximum, minimum, real, where
from ..codegen.functions import LARGEST, clamp, exp, fabs
from ..codegen.map import Map
from ..codegen.strided import views
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .table import lowers


def _hardsigmoid(x: Expr) -> Expr:
    return f.clamp((x + 3) / 6, 0, 1)


def _gelu(x: Expr) -> Expr:
    twice = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return f.times_gate(x, f.sigmoid(x * fma(x * x, 0.044715 * twice, twice)))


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
    "GELU_QUICK": lambda node, x: f.times_gate(x, f.sigmoid(x * 1.702)),
    "SILU": lambda node, x: f.times_gate(x, f.sigmoid(x)),
    "HARDSWISH": lambda node, x: f.times_gate(x, _hardsigmoid(x)),
    "HARDSIGMOID": lambda node, x: _hardsigmoid(x),
    "EXP": lambda node, x: f.exp(x),
    "EXPM1": lambda node, x: f.expm1(x),
    "SOFTPLUS": lambda node, x: f.softplus(x),
    "GELU_ERF": lambda node, x: f.times_gate(x, f.normal_cdf(x)),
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
    "SCALE": lambda node, x: fma(x, real(node.params.s), real(node.params.b)),
    "CLAMP": lambda node, x: f.clamp(x, real(node.params.min), real(node.params.max)),
}


@lowers(" ".join(UNARY), FLOATS)
def unary(node: Tensor) -> list[Map]:
    dst, src = views(node)
    return [elementwise(dst, [src], lambda x: UNARY[node.op.name](node, x))]


@lowers("SILU_BACK SIGMOID_BACK", FLOATS)
def activation_back(node: Tensor) -> list[Map]:
    def formula(dy: Expr, x: Expr) -> Expr:
        small = exp(-fabs(x))
        larger = 1 / (small + 1)  # of sigmoid(x) and sigmoid(-x)
        slope = small * larger * larger
        if node.op.name == "SILU_BACK":
            slope = fma(clamp(x, -LARGEST, LARGEST), slope, where(x < 0, small * larger, larger))
        return dy * slope

    dst, *sources = views(node)
    return [elementwise(dst, sources, formula)]
