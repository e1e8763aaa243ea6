"""Vectors for Numba: sixteen lanes, with operators, on any CPU that LLVM knows.

Every function here also takes plain numbers, which stand for the same value in each lane.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

LANES = 16
BIT, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
F32 = ir.FloatType()
F64 = ir.DoubleType()
_ELEMENTS = {"float": F32, "int": I64, "bool": BIT}
_SCALARS = {"float": types.float32, "int": types.int64, "bool": types.boolean}

Lanes = Any  # in annotations: a vector, a ramp or a number


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str) -> None:
        self.kind = kind
        super().__init__(f"vector({kind})")


class Ramp(types.Type):  # type: ignore[misc]
    """The integers n, n + 1, ... n + 15, held as n. Loading at a ramp needs no gather."""


RAMP = Ramp("ramp")
register_model(Vector)(lambda dmm, type: models.PrimitiveModel(dmm, type, wide(_ELEMENTS[type.kind])))
register_model(Ramp)(lambda dmm, type: models.PrimitiveModel(dmm, type, I64))


def wide(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def like(value: Any, element: Any) -> Any:
    """The LLVM type with the shape of `value` and another element."""
    return wide(element) if isinstance(value.type, ir.VectorType) else element


def iota(element: Any = I64) -> Any:
    return ir.Constant(wide(element), list(range(LANES)))


def repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(wide(value.type), None), value, I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(wide(I32), None))


def llvm_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def suffix(type: Any) -> str:
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{suffix(type.element)}"
    return str(type.intrinsic_name)


def kind_of(type: Any) -> str:
    if isinstance(type, Vector):
        return type.kind
    return "float" if isinstance(type, types.Float) else "bool" if isinstance(type, types.Boolean) else "int"


def has_lanes(*args: Any) -> bool:
    return any(isinstance(type, Vector | Ramp) for type in args)


def numba_type(kind: str, lanes: bool) -> Any:
    return Vector(kind) if lanes else _SCALARS[kind]


def coerce(context: Any, builder: Any, value: Any, type: Any, kind: str, lanes: bool) -> Any:
    if isinstance(type, Vector):
        return value
    if isinstance(type, Ramp):
        return builder.add(repeated(builder, value), iota())
    scalar = context.cast(builder, value, type, _SCALARS[kind])
    return repeated(builder, scalar) if lanes else scalar


def _shared_kind(args: Sequence[Any]) -> str:
    kinds = {kind_of(type) for type in args}
    return "float" if "float" in kinds else "int" if "int" in kinds else "bool"


def _quotient(builder: Any, a: Any, b: Any) -> Any:
    """No CPU divides integer vectors. Through f64 it is exact from 0 to 2**50."""
    middle = builder.fadd(builder.sitofp(a, wide(F64)), wide(F64)(0.5))
    inverse = builder.fdiv(wide(F64)(1.0), builder.sitofp(b, wide(F64)))
    return builder.fptosi(builder.fmul(middle, inverse), wide(I64))


def _compare_ramp(builder: Any, symbol: str, distance: Any) -> Any:
    """`lane <symbol> distance`, in 32 bits, which fit one register."""
    distance = llvm_call(builder, "llvm.smax.i64", I64, distance, I64(-1))
    distance = llvm_call(builder, "llvm.smin.i64", I64, distance, I64(LANES))
    return builder.icmp_signed(symbol, iota(I32), repeated(builder, builder.trunc(distance, I32)))


_INSTRUCTIONS = {
    "+": {"float": "fadd", "int": "add"},
    "-": {"float": "fsub", "int": "sub"},
    "*": {"float": "fmul", "int": "mul"},
    "/": {"float": "fdiv"},
    "&": {"int": "and_", "bool": "and_"},
    "|": {"int": "or_", "bool": "or_"},
    "^": {"int": "xor"},
    "<<": {"int": "shl"},
    ">>": {"int": "ashr"},
}
_MIRRORED = {"<": ">", "<=": ">=", "==": "==", ">": "<", ">=": "<="}


def _define_operator(symbol: str, *functions: Any) -> None:
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: Any, _: Any) -> Any:
            if not has_lanes(*args):
                return None
            a, b = args
            if symbol in _MIRRORED:
                return signature(Vector("bool"), a, b)
            shifts_ramp = (a == RAMP and not has_lanes(b)) or (
                symbol == "+" and b == RAMP and not has_lanes(a)
            )
            return signature(RAMP if symbol in "+-" and shifts_ramp else Vector(_shared_kind(args)), a, b)

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        kind = _shared_kind(sig.args)
        typed = list(zip(values, sig.args, strict=True))
        if sum(map(has_lanes, sig.args)) == 1 and RAMP in sig.args:
            a, b = (v if t == RAMP else coerce(context, builder, v, t, "int", False) for v, t in typed)
            if sig.return_type == RAMP:
                return builder.add(a, b) if symbol == "+" else builder.sub(a, b)
            if symbol in _MIRRORED:
                if sig.args[0] == RAMP:
                    return _compare_ramp(builder, symbol, builder.sub(b, a))
                return _compare_ramp(builder, _MIRRORED[symbol], builder.sub(a, b))
        a, b = (coerce(context, builder, value, type, kind, True) for value, type in typed)
        if symbol in _MIRRORED:
            return (builder.fcmp_ordered if kind == "float" else builder.icmp_signed)(symbol, a, b)
        if symbol in ("//", "%"):
            quotient = _quotient(builder, a, b)
            return quotient if symbol == "//" else builder.sub(a, builder.mul(quotient, b))
        return getattr(builder, _INSTRUCTIONS[symbol][kind])(a, b)

    for function in functions:
        infer_global(function)(Typing)
        for lanes in (Vector, Ramp):
            for other in (Vector, Ramp, types.Number, types.Boolean):
                lower_builtin(function, lanes, other)(emit)
            for other in (types.Number, types.Boolean):
                lower_builtin(function, other, lanes)(emit)


for _symbol, _name in zip(
    ("+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>"),
    ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"),
    strict=True,
):
    _define_operator(_symbol, getattr(operator, f"__{_name}__"), getattr(operator, f"__i{_name}__"))
for _symbol, _name in zip(_MIRRORED, ("lt", "le", "eq", "gt", "ge"), strict=True):
    _define_operator(_symbol, getattr(operator, _name))


def lanewise(args: Sequence[Any], kinds: Sequence[str], result: str, emit: Callable[..., Any]) -> Any:
    """An intrinsic's definition: `emit(builder, *values)`, on vectors if any argument has lanes."""
    lanes = has_lanes(*args)

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        given = zip(values, args, kinds, strict=True)
        return emit(builder, *(coerce(context, builder, *each, lanes) for each in given))

    return numba_type(result, lanes)(*args), codegen


def float_intrinsic(name: str) -> Callable[..., Any]:
    return lambda builder, *xs: llvm_call(builder, f"llvm.{name}.{suffix(xs[0].type)}", xs[0].type, *xs)


def builtin(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's `intrinsic`: the definition gets argument types, and returns a signature and its codegen."""
    made: Callable[..., Any] = intrinsic(prefer_literal=True)(definition)
    return made


@builtin
def ramp(_: Any, first: Any) -> Any:
    return RAMP(types.int64), lambda context, builder, sig, values: values[0]


@builtin
def splat(_: Any, x: Any) -> Any:
    kind = kind_of(x)
    return Vector(kind)(x), lambda context, builder, sig, values: coerce(
        context, builder, values[0], x, kind, True
    )


@builtin
def where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    kind = _shared_kind([yes, no])
    return lanewise(
        [condition, yes, no], ["bool", kind, kind], kind, lambda builder, *xs: builder.select(*xs)
    )


@builtin
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return lanewise([a, b, c], ["float"] * 3, "float", float_intrinsic("fmuladd"))


@builtin
def to_float(_: Any, x: Any) -> Any:
    return lanewise([x], ["int"], "float", lambda builder, x: builder.sitofp(x, like(x, F32)))


@builtin
def to_int(_: Any, x: Any) -> Any:
    return lanewise([x], ["float"], "int", lambda b, x: b.sext(b.fptosi(x, like(x, I32)), like(x, I64)))


@builtin
def from_bits(_: Any, x: Any) -> Any:
    return lanewise([x], ["int"], "float", lambda b, x: b.bitcast(b.trunc(x, like(x, I32)), like(x, F32)))


@builtin
def to_bits(_: Any, x: Any) -> Any:
    return lanewise([x], ["float"], "int", lambda b, x: b.sext(b.bitcast(x, like(x, I32)), like(x, I64)))


@builtin
def shr32(_: Any, x: Any, count: Any) -> Any:
    """Shifts the lowest 32 bits. Told so, LLVM keeps all sixteen lanes in one register."""

    def emit(builder: Any, *values: Any) -> Any:
        return builder.zext(builder.lshr(*(builder.trunc(v, like(v, I32)) for v in values)), values[0].type)

    return lanewise([x, count], ["int", "int"], "int", emit)


def _across(x: Any, combine: Callable[[Any, Any, Any], Any]) -> Any:
    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        vector = values[0]
        for distance in (8, 4, 2, 1):
            partners = ir.Constant(wide(I32), [lane ^ distance for lane in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
        return builder.extract_element(vector, I32(0))

    return _SCALARS[x.kind](x), codegen


@builtin
def lane_sum(_: Any, x: Any) -> Any:
    return _across(x, lambda builder, a, b: builder.fadd(a, b) if x.kind == "float" else builder.add(a, b))


@builtin
def lane_max(_: Any, x: Any) -> Any:
    def larger(builder: Any, a: Any, b: Any) -> Any:
        compare = builder.fcmp_ordered if x.kind == "float" else builder.icmp_signed
        return builder.select(compare(">", a, b), a, b)

    return _across(x, larger)


@builtin
def lane_bits(_: Any, mask: Any) -> Any:
    """A bit for each lane, the first lowest."""
    return types.int64(mask), lambda c, builder, s, xs: builder.zext(builder.bitcast(xs[0], I16), I64)
