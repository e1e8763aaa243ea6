"""Dot products of the four bytes in each word, for vectors of eight words or sixteen."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir

from ..compiler import has
from . import neon
from .simd import BIT, I16, I32, llvm_call
from .vectors import I8, Vec, in_pieces

SATURATES = has("avx2") and not (has("avx512vnni") or has("avxvnni"))  # see `byte_dots`
IS_SIGNED = has("neon")  # likewise
TAKES_ANY_BYTE = not (SATURATES or IS_SIGNED)
_FEW_REGISTERS = has("avx2") and not has("avx512vnni")
_ONES = 0x01010101
_SHORTS, _WORDS, _BYTES = ir.VectorType(I16, 16), ir.VectorType(I32, 8), ir.VectorType(I8, 32)


def byte_dots(total: Vec, unsigned: Vec, signed: Vec) -> Vec:
    """`total` plus the dot products.

    If the CPU `SATURATES`, two neighbouring products must add up within 16 bits. If it `IS_SIGNED`, it takes
    the first bytes for signed too.
    """
    builder, words = total.builder, total.value.type.count
    if IS_SIGNED:
        return in_pieces(4, partial(neon.byte_dots, builder), total, unsigned, signed)
    if SATURATES:
        return _widened(total, _pair_sums(unsigned, signed))
    if has("avx2"):
        words = words if has("avx512vnni") else 8
        dots = partial(
            llvm_call, builder, f"llvm.x86.avx512.vpdpbusd.{32 * words}", ir.VectorType(I32, words)
        )
        return in_pieces(words, dots, total, unsigned, signed)
    products = unsigned.view(I8).cast("zext", I32) * signed.view(I8).cast("sext", I32)
    return sum((products[range(first, 4 * words, 4)] for first in range(4)), total)


def sums_of_words(pieces: Sequence[Vec]) -> Vec:
    """Of signed bytes, over all the pieces."""
    total = pieces[0].filled(0)
    for each in pieces:
        total = byte_dots(total, total.filled(_ONES), each)
    return total


class Chain(NamedTuple):
    """Dot products that add up over several pieces. Their unsigned bytes lie around a zero."""

    pieces: int
    zero: int
    largest_unsigned: int  # distance from the zero
    largest_signed: int

    @property
    def _is_short(self) -> bool:
        """Whether the sum fits 16 bits once the zero is made up for, so that it may wrap on its way."""
        return SATURATES and 2 * self.pieces * self.largest_unsigned * self.largest_signed < 2**15

    def start(self, signed: Sequence[Vec]) -> Vec:
        """What makes up for the zero."""
        if not self._is_short:
            return sums_of_words(signed) * -self.zero
        shorts = [_pair_sums(each.filled(_ONES), each) for each in signed]
        return (reduce(Vec.__add__, shorts) * -self.zero).view(I32)

    def sums(self, starts: Sequence[Vec], operands: Callable[[int], Sequence[tuple[Vec, Vec]]]) -> list[Vec]:
        """For each start. `operands` gives a piece's unsigned and signed bytes for each."""
        totals = list(starts)
        if not SATURATES:
            for piece in range(self.pieces):
                pairs = zip(totals, operands(piece), strict=True)
                totals = [in_order(byte_dots(total, *pair)) for total, pair in pairs]
            return totals
        if self._is_short:
            shorts = _added([start.view(I16) for start in starts], map(operands, range(self.pieces)))
            return [_widened(start.filled(0), each) for start, each in zip(starts, shorts, strict=True)]
        together = 2**15 // (2 * (self.zero + self.largest_unsigned) * self.largest_signed)
        for first in range(0, self.pieces, together):
            pieces = range(first, min(first + together, self.pieces))
            shorts = _added([start.filled(0).view(I16) for start in starts], map(operands, pieces))
            totals = [*map(_widened, totals, shorts)]
        return totals


def _added(shorts: list[Vec], pieces: Iterable[Sequence[tuple[Vec, Vec]]]) -> list[Vec]:
    for operands in pieces:
        shorts = [in_order(total + _pair_sums(*pair)) for total, pair in zip(shorts, operands, strict=True)]
    return shorts


def in_order(total: Vec) -> Vec:
    """With AVX2, LLVM would finish one sum before the next, and keep all their operands on the stack."""
    if not _FEW_REGISTERS:
        return total
    pinned = partial(total.builder.asm, ir.FunctionType(_WORDS, [_WORDS]), "", "=x,0", side_effect=True)
    return in_pieces(8, lambda piece: pinned([piece]), total).view(total.value.type.element)


def _avx2(name: str, takes: Any, gives: Any, *operands: Vec) -> Vec:
    builder = operands[0].builder

    def instruction(*pieces: Any) -> Any:
        return llvm_call(
            builder, f"llvm.x86.avx2.{name}", gives, *(builder.bitcast(x, takes) for x in pieces)
        )

    return in_pieces(8, instruction, *operands)


def _pair_sums(unsigned: Vec, signed: Vec) -> Vec:
    """The sums of two neighbouring products, in 16 bits."""
    return _avx2("pmadd.ub.sw", _BYTES, _SHORTS, unsigned, signed)


def _widened(total: Vec, shorts: Vec) -> Vec:
    return total + _avx2("pmadd.wd", _SHORTS, _WORDS, shorts, shorts.filled(1))


def signed_dots(total: Vec, weights: Vec, x: Vec) -> Vec:
    """`byte_dots` of signed bytes, for a CPU that `SATURATES` or `IS_SIGNED`. No `x` may be -128."""
    if IS_SIGNED:
        return byte_dots(total, weights, x)
    codes = weights.view(I8).value
    sizes = total.made(llvm_call(total.builder, f"llvm.abs.v{codes.type.count}i8", codes.type, codes, BIT(0)))
    return byte_dots(total, sizes, _avx2("psign.b", _BYTES, _BYTES, x, weights))
