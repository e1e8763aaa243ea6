"""LLVM vectors of any shape with operators, for kernels that are written as IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ..compiler import has
from . import neon
from .halves import widen
from .simd import BIT, F32, I16, I32, I64, float_intrinsic, llvm_call

I8 = ir.IntType(8)
_SHORTS = ir.VectorType(I16, 16)
SATURATES = has("avx2") and not has("avx512vnni")  # see `byte_dots`
IS_SIGNED = has("neon")  # likewise
GATHERS = has("avx512fp16")  # from Sapphire Rapids on; those of AMD and of earlier Xeons are slow
Operand = Any  # a Vec, a number for every lane, or a list with a number for each


@dataclass(frozen=True)
class Vec:
    builder: Any
    value: Any

    def _other(self, other: Operand) -> Any:
        return other.value if isinstance(other, Vec) else self.value.type(other)

    def _with(self, of_integers: str, of_floats: str, other: Operand) -> Vec:
        name = of_floats if self.value.type.element == F32 else of_integers
        return self.made(getattr(self.builder, name)(self.value, self._other(other)))

    def __add__(self, other: Operand) -> Vec:
        return self._with("add", "fadd", other)

    def __sub__(self, other: Operand) -> Vec:
        return self._with("sub", "fsub", other)

    def __mul__(self, other: Operand) -> Vec:
        return self._with("mul", "fmul", other)

    def __and__(self, other: Operand) -> Vec:
        return self._with("and_", "", other)

    def __or__(self, other: Operand) -> Vec:
        return self._with("or_", "", other)

    def __lshift__(self, other: Operand) -> Vec:
        return self._with("shl", "", other)

    def __rshift__(self, other: Operand) -> Vec:
        return self._with("lshr", "", other)

    def __getitem__(self, lanes: Iterable[int]) -> Vec:
        return self.joined(self, list(lanes))

    def made(self, value: Any) -> Vec:
        return Vec(self.builder, value)

    def filled(self, number: float) -> Vec:
        return self.made(self.value.type(number))

    def joined(self, other: Vec, lanes: Sequence[int] | None = None) -> Vec:
        """The lanes of both, or some of them."""
        lanes = list(range(2 * self.value.type.count) if lanes is None else lanes)
        order = ir.VectorType(I32, len(lanes))(lanes)
        return self.made(self.builder.shuffle_vector(self.value, other.value, order))

    def view(self, element: Any) -> Vec:
        bits = self.value.type.count * _width(self.value.type.element)
        return self.made(self.builder.bitcast(self.value, ir.VectorType(element, bits // _width(element))))

    def cast(self, instruction: str, element: Any) -> Vec:
        shape = ir.VectorType(element, self.value.type.count)
        return self.made(getattr(self.builder, instruction)(self.value, shape))

    def choose(self, if_set: Vec, otherwise: Vec) -> Vec:
        """Of a vector of bits."""
        return self.made(self.builder.select(self.value, if_set.value, otherwise.value))

    def from_f16(self) -> Vec:
        count = self.value.type.count
        return self.made(widen(self.builder, self[[lane % count for lane in range(16)]].value, "f16"))

    def fma(self, factor: Operand, addend: Operand) -> Vec:
        operands = self.value, self._other(factor), self._other(addend)
        return self.made(float_intrinsic("fmuladd")(self.builder, *operands))


def _width(element: Any) -> int:
    return 32 if element == F32 else int(element.width)


@dataclass(frozen=True)
class Bytes:
    """An address, with offsets in bytes. Nothing needs to be aligned."""

    builder: Any
    pointer: Any

    def __add__(self, offset: Any) -> Bytes:
        start = self.builder.bitcast(self.pointer, I8.as_pointer())
        return Bytes(
            self.builder, self.builder.gep(start, [I64(offset) if isinstance(offset, int) else offset])
        )

    def load(self, element: Any, count: int, offset: int = 0) -> Vec:
        place = self.builder.bitcast((self + offset).pointer, ir.VectorType(element, count).as_pointer())
        return Vec(self.builder, self.builder.load(place, align=1))

    def store(self, vector: Vec, offset: int = 0) -> None:
        place = self.builder.bitcast((self + offset).pointer, vector.value.type.as_pointer())
        self.builder.store(vector.value, place, align=1)


def _by_quarters(instruction: Callable[..., Any], *operands: Vec) -> Vec:
    """Sixteen words, from an instruction that takes four."""
    a, b, c, d = (
        operands[0].made(instruction(*(each.view(I32)[range(first, first + 4)].value for each in operands)))
        for first in range(0, 16, 4)
    )
    return a.joined(b).joined(c.joined(d))


def looked_up(levels: Sequence[int], nibbles: Vec) -> Vec:
    """Each of 64 bytes, which is under 16, picks one of the levels. They come as sixteen words."""
    builder = nibbles.builder
    picks = nibbles.view(I8)
    if has("avx512bw"):
        table = picks.value.type([*levels] * 4)
        return picks.made(
            llvm_call(builder, "llvm.x86.avx512.pshuf.b.512", table.type, table, picks.value)
        ).view(I32)
    if has("avx2"):
        table = ir.VectorType(I8, 32)([*levels] * 2)
        low, high = (
            picks.made(llvm_call(builder, "llvm.x86.avx2.pshuf.b", table.type, table, picks[lanes].value))
            for lanes in (range(32), range(32, 64))
        )
        return low.joined(high).view(I32)
    if has("neon"):
        return _by_quarters(partial(neon.looked_up, builder, levels), nibbles)
    return _chosen([picks.filled(level) for level in levels], picks).view(I32)


def bits_of(numbers: Vec) -> Vec:
    """The 64 bits of eight bytes. Without mask registers LLVM would take them one by one."""
    if has("avx512bw"):
        return numbers.view(BIT)
    places = [1 << lane % 8 for lane in range(64)]
    kept = numbers.view(I8)[[lane // 8 for lane in range(64)]] & places
    return kept.made(kept.builder.icmp_unsigned("==", kept.value, kept.value.type(places)))


def _chosen(choices: Sequence[Vec], numbers: Vec, bit: int = 0) -> Vec:
    """In each lane, the choice that the number's bits name, from that one up."""
    if len(choices) == 1:
        return choices[0]
    is_set = (numbers >> bit).cast("trunc", BIT)
    halved = [is_set.choose(odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return _chosen(halved, numbers, bit + 1)


def gathered(name: str, table: bytes, entries: Vec) -> Vec:
    """64 bytes, from as many entries of the table. Without GATHERS they are loaded singly."""
    builder = entries.builder
    count = entries.value.type.count
    if name not in builder.module.globals:
        cgutils.global_constant(builder.module, name, cgutils.make_bytearray(table)).align = 8
    shape = ir.VectorType(ir.IntType(512 // count), count)
    start = builder.bitcast(builder.module.globals[name], shape.element.as_pointer())
    if GATHERS:
        name = f"llvm.x86.avx512.mask.gather.dp{'q' if count == 8 else 'i'}.512"
        table_at = builder.bitcast(start, cgutils.voidptr_t)
        indices = entries.value if entries.value.type.element == I32 else entries.cast("zext", I32).value
        operands = shape(0), table_at, indices, ir.VectorType(BIT, count)(1), I32(64 // count)
        return entries.made(llvm_call(builder, name, shape, *operands)).view(I8)
    found = shape(0)
    for lane in range(count):
        entry = builder.zext(builder.extract_element(entries.value, I32(lane)), I64)
        found = builder.insert_element(found, builder.load(builder.gep(start, [entry])), I32(lane))
    return entries.made(found).view(I8)


def picked(table: Sequence[int], entries: Vec) -> Vec:
    """32 entries of a table of 16-bit numbers, with AVX-512. Each permute picks among 64."""
    builder, shape = entries.builder, entries.value.type
    choices = []
    for first in range(0, len(table), 64):
        early, late = (shape(list(table[at : at + 32])) for at in (first, first + 32))
        name = "llvm.x86.avx512.vpermi2var.hi.512"
        choices.append(entries.made(llvm_call(builder, name, shape, early, entries.value, late)))
    return _chosen(choices, entries, bit=6)


def byte_dots(total: Vec, unsigned: Vec, signed: Vec) -> Vec:
    """`total` plus the dot product of the four bytes in each of sixteen words.

    If the CPU `SATURATES`, two neighbouring products must add up within 16 bits. If it `IS_SIGNED`, it takes
    the first bytes for signed too.
    """
    builder = total.builder
    shape = total.value.type
    if IS_SIGNED:
        return _by_quarters(partial(neon.byte_dots, builder), total, unsigned, signed)
    if has("avx512vnni"):
        return total.made(
            llvm_call(
                builder, "llvm.x86.avx512.vpdpbusd.512", shape, total.value, unsigned.value, signed.value
            )
        )
    if not has("avx2"):
        products = unsigned.view(I8).cast("zext", I32) * signed.view(I8).cast("sext", I32)
        return sum((products[range(first, 64, 4)] for first in range(4)), total)
    return _widened(total, _pair_sums(unsigned, signed))


def several_byte_dots(
    totals: Sequence[Vec], words: int, operands: Callable[[int], Sequence[tuple[Vec, Vec]]], largest: int
) -> list[Vec]:
    """`byte_dots` for each total and word. Signed bytes with a small `largest` add up in 16 bits."""
    if not SATURATES:
        for word in range(words):
            totals = [byte_dots(total, *pair) for total, pair in zip(totals, operands(word), strict=True)]
        return list(totals)
    together = 2**15 // (2 * 255 * largest)
    for first in range(0, words, together):
        shorts: list[Vec] = []
        for word in range(first, min(first + together, words)):
            halves = [half for pair in operands(word) for half in _pair_sums(*pair)]
            shorts = [*map(in_order, map(Vec.__add__, shorts, halves) if shorts else halves)]
        totals = [_widened(total, shorts[2 * k : 2 * k + 2]) for k, total in enumerate(totals)]
    return list(totals)


def in_order(total: Vec) -> Vec:
    """With AVX2, LLVM would finish one sum before the next, and keep all their operands on the stack."""
    shape = total.value.type
    if not SATURATES:
        return total
    if shape.element == I32 and shape.count == 16:
        return in_order(total[range(8)]).joined(in_order(total[range(8, 16)]))
    return total.made(total.builder.asm(ir.FunctionType(shape, [shape]), "", "=x,0", [total.value], True))


def _pair_sums(unsigned: Vec, signed: Vec) -> list[Vec]:
    """Each half's sums of two neighbouring products, in 16 bits."""
    halves = []
    for lanes in (range(8), range(8, 16)):
        operands = (each[lanes].view(I8).value for each in (unsigned, signed))
        halves.append(signed.made(llvm_call(signed.builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, *operands)))
    return halves


def _widened(total: Vec, halves: Sequence[Vec]) -> Vec:
    name = "llvm.x86.avx2.pmadd.wd"
    shape = ir.VectorType(I32, 8)
    low, high = (total.made(llvm_call(total.builder, name, shape, x.value, _SHORTS(1))) for x in halves)
    return total + low.joined(high)


def signed_dots(total: Vec, weights: Vec, x: Vec) -> Vec:
    """`byte_dots` of signed bytes, for a CPU that `SATURATES` or `IS_SIGNED`. No `x` may be -128."""
    if IS_SIGNED:
        return byte_dots(total, weights, x)
    builder = total.builder
    shape = ir.VectorType(I8, 32)
    halves = []
    for lanes in (range(8), range(8, 16)):
        operands = (each[lanes].view(I8).value for each in (x, weights))
        halves.append(total.made(llvm_call(builder, "llvm.x86.avx2.psign.b", shape, *operands)).view(I32))
    codes = weights.view(I8).value
    sizes = total.made(llvm_call(builder, "llvm.abs.v64i8", codes.type, codes, BIT(0)))
    return byte_dots(total, sizes.view(I32), halves[0].joined(halves[1]))
