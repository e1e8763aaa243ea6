"""Arm's instructions for signed bytes. Each takes and gives registers of four words."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ..compiler import has
from .simd import I16, I32, llvm_call

WORDS = ir.VectorType(I32, 4)
_BYTES = ir.VectorType(ir.IntType(8), 16)


def _accumulated(builder: Any, extension: str, instruction: str, *operands: Any) -> Any:
    """As assembly: Numba makes machine code too, for the features that it knows of, and would abort."""
    text = f".arch_extension {extension}\n{instruction} $0.4s, $2.16b, $3.16b"
    assembly = ir.InlineAsm(ir.FunctionType(WORDS, [WORDS] * 3), text, "=w,0,w,w")
    return builder.call(assembly, operands, attrs=("readnone", "nounwind"))


def byte_dots(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """`total` plus the dot product of the four bytes in each word."""
    if has("dotprod"):
        return _accumulated(builder, "dotprod", "sdot", total, a, b)
    pair_sums = []
    for first in (0, 8):
        lanes = ir.VectorType(I32, 8)(list(range(first, first + 8)))
        halves = (builder.shuffle_vector(*[builder.bitcast(each, _BYTES)] * 2, lanes) for each in (a, b))
        products = llvm_call(builder, "llvm.aarch64.neon.smull.v8i16", ir.VectorType(I16, 8), *halves)
        pair_sums.append(llvm_call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", WORDS, products))
    return builder.add(total, llvm_call(builder, "llvm.aarch64.neon.addp.v4i32", WORDS, *pair_sums))


def byte_matrices(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Word 2i + j of `total`, plus the dot product of half i of `a` and half j of `b`."""
    return _accumulated(builder, "i8mm", "smmla", total, a, b)


def looked_up(builder: Any, levels: Sequence[int], picks: Any) -> Any:
    operands = _BYTES(list(levels)), builder.bitcast(picks, _BYTES)
    return builder.bitcast(llvm_call(builder, "llvm.aarch64.neon.tbl1.v16i8", _BYTES, *operands), WORDS)
