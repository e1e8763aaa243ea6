"""LLVM IR that converts f16 and bf16 bits to and from f32, for scalars and vectors alike."""

from typing import Any

from llvmlite import ir

from ..compiler import has
from .simd import F32, I16, I32, float_intrinsic, like

# Elsewhere LLVM would call a runtime library that the process may not have.
_HAS_F16 = has("f16c") or has("fp-armv8")
_REBIAS = (127 - 15) << 23


def widen(builder: Any, bits: Any, type: str) -> Any:
    integer, real = like(bits, I32), like(bits, F32)
    if type == "f16" and has("f16c") and bits.type == I16:
        return _widen_one(builder, bits)
    if type == "f16" and _HAS_F16:
        return builder.fpext(builder.bitcast(bits, like(bits, ir.HalfType())), real)
    top = builder.shl(builder.zext(bits, integer), integer(16))
    if type == "bf16":
        return builder.bitcast(top, real)
    moved = builder.lshr(builder.and_(top, integer(0x7FFF0000)), integer(3))
    finite = builder.bitcast(builder.fmul(builder.bitcast(moved, real), real(2.0**112)), integer)
    is_special = builder.icmp_unsigned(">=", moved, integer(0x1F << 23))
    magnitude = builder.select(is_special, builder.or_(moved, integer(0xFF << 23)), finite)
    return builder.bitcast(builder.or_(magnitude, builder.and_(top, integer(1 << 31))), real)


def _widen_one(builder: Any, bits: Any) -> Any:
    """Empty assembly stops LLVM from inserting the bits into a busy register, which it would wait for."""
    eight = ir.VectorType(I16, 8)
    first = builder.insert_element(ir.Constant(eight, None), bits, I32(0))
    copies = builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, 8), None))
    opaque = builder.asm(ir.FunctionType(eight, [eight]), "", "=x,0", [copies], False)
    halves = builder.bitcast(opaque, ir.VectorType(ir.HalfType(), 8))
    return builder.fpext(builder.extract_element(halves, I32(0)), F32)


def narrow(builder: Any, value: Any, type: str) -> Any:
    """To nearest, ties to even."""
    short, integer, real = like(value, I16), like(value, I32), like(value, F32)
    if type == "f16" and _HAS_F16:
        return builder.bitcast(builder.fptrunc(value, like(value, ir.HalfType())), short)
    bits = builder.bitcast(value, integer)
    is_nan = builder.fcmp_unordered("uno", value, value)
    if type == "bf16":
        return builder.trunc(builder.select(is_nan, integer(0x7FC0), _drop_bits(builder, bits, 16)), short)
    size = float_intrinsic("fabs")(builder, value)
    normal = _drop_bits(builder, builder.sub(builder.bitcast(size, integer), integer(_REBIAS)), 13)
    # Next to 0.5, f32's steps are those of f16's subnormals, so the addition does the rounding.
    subnormal = builder.and_(builder.bitcast(builder.fadd(size, real(0.5)), integer), integer(0x7FF))
    half = builder.select(builder.fcmp_ordered("<", size, real(2.0**-14)), subnormal, normal)
    half = builder.select(builder.fcmp_ordered(">=", size, real(65520.0)), integer(0x7C00), half)
    sign = builder.and_(builder.lshr(bits, integer(16)), integer(0x8000))
    return builder.trunc(builder.select(is_nan, integer(0x7E00), builder.or_(half, sign)), short)


def _drop_bits(builder: Any, bits: Any, count: int) -> Any:
    integer = bits.type
    is_odd = builder.and_(builder.lshr(bits, integer(count)), integer(1))
    return builder.lshr(
        builder.add(builder.add(bits, integer((1 << (count - 1)) - 1)), is_odd), integer(count)
    )
