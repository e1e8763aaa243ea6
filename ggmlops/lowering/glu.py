"""The gated linear units."""

from collections.abc import Callable

from ..codegen import functions as f
from ..codegen.elementwise import elementwise
from ..codegen.expr import Expr, minimum, real
from ..codegen.map import Map
from ..codegen.strided import views
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .table import lowers
from .unary import UNARY


def _gated_by(activation: str) -> Callable[[Tensor, Expr, Expr], Expr]:
    return lambda node, gate, value: UNARY[activation](node, gate) * value


def _limited_swiglu(node: Tensor, gate: Expr, value: Expr, alpha: Expr | int, bias: int) -> Expr:
    limit = real(node.params.limit)
    gate = minimum(limit, gate)
    return f.times_gate(gate, f.sigmoid(gate * alpha)) * (f.clamp(value, -limit, limit) + bias)


GLU: dict[str, Callable[[Tensor, Expr, Expr], Expr]] = {
    "REGLU": _gated_by("RELU"),
    "GEGLU": _gated_by("GELU"),
    "SWIGLU": _gated_by("SILU"),
    "GEGLU_ERF": _gated_by("GELU_ERF"),
    "GEGLU_QUICK": _gated_by("GELU_QUICK"),
    "SWIGLU_OAI": lambda node, gate, value: _limited_swiglu(node, gate, value, real(node.params.alpha), 1),
    "SWIGLU_CLAMP": lambda node, gate, value: _limited_swiglu(node, gate, value, 1, 0),
}


@lowers(" ".join(GLU), FLOATS, swapped=(False, True))
def glu(node: Tensor) -> list[Map]:
    dst, *sources = views(node)
    if len(sources) == 1:
        halves = [sources[0].part(0, start, node.ne[0]) for start in (0, node.ne[0])]
        sources = halves[::-1] if node.params.swapped else halves
    return [elementwise(dst, sources, lambda gate, value: GLU[node.op.name](node, gate, value))]
