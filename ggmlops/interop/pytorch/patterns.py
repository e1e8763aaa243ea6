"""Runs of operators that are one op in ggml. Each is found at its last operator, from the Values' origins."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ... import ops
from .folding import each_element, each_row
from .images import conv
from .products import attention, linear
from .reductions import folded_statistics
from .values import Computed, Constant, Value, number

Pattern = Callable[..., Value | None]
PATTERNS: defaultdict[str, list[Pattern]] = defaultdict(list)
_GATES = {
    "silu": ops.swiglu_split,
    "relu": ops.reglu_split,
    "gelu_erf": ops.geglu_erf_split,
    "gelu": ops.geglu_split,
}


def _ending_in(*names: str) -> Callable[[Pattern], Pattern]:
    def add(pattern: Pattern) -> Pattern:
        for name in names:
            PATTERNS[name].append(pattern)
        return pattern

    return add


def _operands(x: Any, name: str) -> Sequence[Any]:
    """The two of a binary operator, or None for each."""
    return (*_from(x, name), None, None)[:2]


def _from(x: Any, *names: str) -> Sequence[Any]:
    return (isinstance(x, Value) and x.made_by(*names)) or ()


def _either_way(x: Any, name: str) -> Iterator[tuple[Any, Any]]:
    if len(operands := _from(x, name)) == 2:
        yield from ((operands[0], operands[1]), (operands[1], operands[0]))


def _beside(x: Any, name: str, wanted: float) -> Any:
    """The other operand, if `x` is its sum or its product with that number."""
    return next(
        (a for a, b in _either_way(x, name) if math.isclose(number(b) or 0, wanted, rel_tol=1e-6)), None
    )


def _squared(x: Any) -> Any:
    operands = _from(x, "pow", "square", "mul")
    if len(operands) == 2 and not (
        operands[1] is operands[0] if x.made_by("mul") else number(operands[1]) == 2
    ):
        return None
    return operands[0] if operands else None


def _normed(x: Any, variance: Any) -> Value | None:
    """`x / sqrt(variance)`, if that is the mean of its squares and a number."""
    for squares, eps in _either_way(variance, "add"):
        if len(reduction := _from(squares, "mean")) == 3 and _squared(reduction[0]) is x and reduction[2]:
            if (small := number(eps)) is None or small < 0 or len(reduction[1] or ()) != 1 or not x.rank:
                return None
            whole, means = _operands(x, "sub")
            centring = _from(means, "mean")
            is_centred = (
                len(_from(x, "sub")) == 2
                and centring
                and centring[0] is whole
                and centring[1:] == reduction[1:]
            )
            builder = partial(ops.norm if is_centred else ops.rms_norm, eps=small)
            return each_row(builder, whole if is_centred else x, [reduction[1][0] % x.rank])
    return None


@_ending_in("mul")
def _norm_by_product(a: Any, b: Any) -> Value | None:
    for x, factor in ((a, b), (b, a)):
        root = _from(factor, "rsqrt", "pow")
        if root and (len(root) == 1 or number(root[1]) == -0.5) and (found := _normed(x, root[0])):
            return found
    return None


@_ending_in("div")
def _norm_by_quotient(x: Any, divisor: Any) -> Value | None:
    return _normed(x, root[0]) if (root := _from(divisor, "sqrt")) else None


@_ending_in("mul")
def _spelt_out_gelu(a: Any, b: Any) -> Value | None:
    for half, gate in ((a, b), (b, a)):
        if (x := _beside(half, "mul", 0.5)) and (angle := _from(_beside(gate, "add", 1), "tanh")):
            for first, cube in _either_way(_beside(angle[0], "mul", math.sqrt(2 / math.pi)), "add"):
                power = _from(_beside(cube, "mul", 0.044715), "pow")
                if first is x and power and power[0] is x and number(power[1]) == 3:
                    return each_element(ops.gelu, x)
        scaled = _from(gate, "sigmoid")
        if scaled and (scaled[0] is half or _beside(scaled[0], "mul", 1.702) is half):
            return each_element(ops.silu if scaled[0] is half else ops.gelu_quick, half)
    return None


@_ending_in("mul")
def _gated(a: Any, b: Any) -> Value | None:
    for gate, value in ((a, b), (b, a)):
        given = _from(gate, "silu", "relu", "gelu")
        if given and isinstance(value, Computed) and gate.shape == value.shape and gate.kind == "float":
            return each_element(_GATES[gate.base.op.name.lower()], given[0], value)
    return None


def _is_half_of(part: Any, x: Computed, which: int) -> bool:
    half = x.narrow(-1, which * x.shape[-1] // 2, x.shape[-1] // 2)
    assert isinstance(half, Computed)
    if not isinstance(part, Computed) or part.base is not x.base:
        return False
    return (part.shape, part.strides, part.probe.storage_offset()) == (
        half.shape,
        half.strides,
        half.probe.storage_offset(),
    )


@_ending_in("add")
def _rotated(a: Any, b: Any) -> Value | None:
    """`x * cos + rotate_half(x) * sin` of heads `[B,H,T,D]`, at the positions 0, 1, 2 and so on."""
    (x, cosines), (turned, sines) = (_operands(each, "mul") for each in (a, b))
    halves, axis = _from(turned, "cat") or [[], 0]
    if not (isinstance(x, Computed) and x.rank == 4 and len(halves) == 2 and axis in (-1, 3)):
        return None
    *_, tokens, size = x.shape
    if not (_is_half_of((*_from(halves[0], "neg"), None)[0], x, 1) and _is_half_of(halves[1], x, 0)):
        return None
    if not all(isinstance(each, Constant) and each.shape[-2:] == (tokens, size) for each in (cosines, sines)):
        return None
    given = torch.complex(cosines.data.double(), sines.data.double()).reshape(-1, tokens, size)
    steps = given[0, min(1, tokens - 1), : size // 2].angle()
    wanted = torch.exp(1j * torch.arange(tokens)[:, None] * steps.repeat(2))
    if size < 4 or not (steps > 0).all() or not (given - wanted).abs().max() < 1e-6 + 3e-7 * tokens:
        return None
    base = float(steps[-1] ** (-size / (size - 2)))
    factors = base ** (-torch.arange(0, size, 2) / size).double() / steps
    uneven = None if (factors - 1).abs().max() < 1e-6 else Constant(factors.float()).tensor()
    positions = Constant(torch.arange(tokens, dtype=torch.int32)).tensor()
    by_token = x.moved(1, 2)
    result = ops.rope_ext(by_token.tensor(), positions, uneven, size, "neox", freq_base=base)
    return Computed.of(result, by_token.shape).moved(2, 1)


@_ending_in("matmul", "bmm")
def _spelt_out_attention(weights: Value, v: Value) -> Value | None:
    scores, axis, *_ = _from(weights, "softmax", "_softmax") or (None, 0)
    if scores is None or axis not in (-1, weights.rank - 1):
        return None
    for product, mask in ((scores, None), *_either_way(scores, "add")):
        scale = 1.0
        while len(step := _from(product, "mul", "div")) == 2 and (factor := number(step[1])):
            scale *= factor if product.made_by("mul") else 1 / factor
            product = step[0]
        q, k = _from(product, "matmul", "bmm") or (None, None)
        if not (q and k and product.shape == weights.shape and math.isfinite(scale)):
            continue
        if min(q.rank, k.rank, v.rank) >= 3 and (mask is None or getattr(mask, "kind", "") == "float"):
            swapped = _from(k, "transpose")
            is_plain = swapped and {axis % k.rank for axis in swapped[1:]} == {k.rank - 2, k.rank - 1}
            return attention(q, swapped[0] if is_plain else k.moved(-1, -2), v, mask, scale=scale)
    return None


@_ending_in("batch_norm")
def _folded_batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    means: Value,
    variances: Value,
    is_training: bool,
    _: float,
    eps: float,
    *__: bool,
) -> Value | None:
    given, kernels, shift, *steps = _from(x, "conv1d", "conv2d", "conv3d", "linear") or list[Any]([None] * 3)
    if is_training or not (isinstance(kernels, Constant) and isinstance(shift, Constant | None)):
        return None
    if x.rank != kernels.rank or not (folded := folded_statistics(weight, bias, means, variances, eps)):
        return None
    factors, terms = folded
    scaled = Constant((kernels.data * factors.data.reshape(-1, *[1] * (x.rank - 1))).float(), kernels.name)
    terms = Constant(terms.data + factors.data * shift.data, shift.name) if shift else terms
    return conv(given, scaled, terms, *steps) if steps else linear(given, scaled, terms)
