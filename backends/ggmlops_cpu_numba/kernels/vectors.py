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
from .simd import BIT, F32, F64, I32, I64, float_intrinsic, llvm_call

I8 = ir.IntType(8)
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

    def sealed(self) -> Vec:
        """Hides how it was made. With AVX-512, LLVM would merge its shuffles with later ones, into more."""
        shape = self.value.type
        if not has("avx512bw") or shape.count * _width(shape.element) not in (128, 256, 512):
            return self
        assembly = ir.InlineAsm(ir.FunctionType(shape, [shape]), "", "=v,0")
        return self.made(self.builder.call(assembly, [self.value], attrs=("readnone", "nounwind")))

    def from_f16(self) -> Vec:
        count = self.value.type.count
        wide = self.made(widen(self.builder, self[[lane % count for lane in range(16)]].value, "f16"))
        return wide[range(count)]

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

    def singly(self, element: Any, offsets: Sequence[int]) -> Vec:
        found = ir.VectorType(element, max(len(offsets), 128 // element.width))(0)
        for lane, offset in enumerate(offsets):
            place = self.builder.bitcast((self + offset).pointer, element.as_pointer())
            found = self.builder.insert_element(found, self.builder.load(place, align=1), I32(lane))
        return Vec(self.builder, found).sealed()[range(len(offsets))]

    def store(self, vector: Vec, offset: int = 0) -> None:
        place = self.builder.bitcast((self + offset).pointer, vector.value.type.as_pointer())
        self.builder.store(vector.value, place, align=1)


def in_pieces(words: int, instruction: Callable[..., Any], *operands: Vec) -> Vec:
    """For an instruction that takes fewer words than the operands have."""
    whole = [each.view(I32) for each in operands]
    pieces = [
        whole[0].made(instruction(*(each[range(first, first + words)].value for each in whole)))
        for first in range(0, whole[0].value.type.count, words)
    ]
    return concatenated(pieces)


def concatenated(pieces: Sequence[Vec]) -> Vec:
    """Of a power of two."""
    while len(pieces) > 1:
        pieces = [*map(Vec.joined, pieces[::2], pieces[1::2])]
    return pieces[0]


def crossed(vectors: Sequence[Vec], word: int) -> Vec:
    """In each sixteen bytes, that word of each of four vectors: a line of their transpose."""
    a, b, c, d = vectors
    count = a.value.type.count

    def woven(early: Vec, late: Vec, *lanes: int) -> Vec:
        return early.joined(late, [first + lane for first in range(0, count, 4) for lane in lanes])

    pair, half = word // 2 * 2, word % 2 * 2
    early, late = (woven(x, y, pair, count + pair, pair + 1, count + pair + 1) for x, y in ((a, b), (c, d)))
    return woven(early, late, half, half + 1, count + half, count + half + 1)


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
        return in_pieces(4, partial(neon.looked_up, builder, levels), nibbles)
    return _chosen([picks.filled(level) for level in levels], picks).view(I32)


def bits_of(numbers: Vec) -> Vec:
    """The 64 bits of eight bytes. Without mask registers LLVM would take them one by one."""
    if has("avx512bw"):
        return numbers.view(BIT)
    return has_bits(
        numbers.view(I8)[[lane // 8 for lane in range(64)]], [1 << lane % 8 for lane in range(64)]
    )


def has_bits(numbers: Vec, bits: list[int]) -> Vec:
    kept = numbers & bits
    return kept.made(kept.builder.icmp_unsigned("==", kept.value, kept.value.type(bits)))


def _chosen(choices: Sequence[Vec], numbers: Vec, bit: int = 0) -> Vec:
    """In each lane, the choice that the number's bits name, from that one up."""
    if len(choices) == 1:
        return choices[0]
    is_set = (numbers >> bit).cast("trunc", BIT)
    halved = [is_set.choose(odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return _chosen(halved, numbers, bit + 1)


def constant(builder: Any, name: str, table: bytes) -> Bytes:
    if name not in builder.module.globals:
        cgutils.global_constant(builder.module, name, cgutils.make_bytearray(table)).align = 8
    return Bytes(builder, builder.module.globals[name]) + 0


def gathered(table: Bytes, entries: Vec) -> Vec:
    """Eight entries of eight bytes, for a CPU that GATHERS."""
    shape, lanes = ir.VectorType(I64, 8), ir.VectorType(BIT, 8)(1)
    operands = shape(0), table.pointer, entries.cast("zext", I32).value, lanes, I32(8)
    found = llvm_call(table.builder, "llvm.x86.avx512.mask.gather.dpq.512", shape, *operands)
    return entries.made(found).view(I32)


def loaded_singly(table: Bytes, entries: Sequence[Vec]) -> Vec:
    """64 bytes, from eight or sixteen entries of one lane each."""
    builder = table.builder
    shape = ir.VectorType(F64 if len(entries) == 8 else I32, len(entries))  # LLVM loads a float into place
    start = builder.bitcast(table.pointer, shape.element.as_pointer())
    found = shape(0)
    for lane, entry in enumerate(entries):
        number = builder.zext(builder.extract_element(entry.value, I32(0)), I64)
        found = builder.insert_element(found, builder.load(builder.gep(start, [number])), I32(lane))
    return Vec(builder, builder.bitcast(found, ir.VectorType(I32, 16)))


def picked(table: Sequence[int], entries: Vec) -> Vec:
    """32 entries of a table of 16-bit numbers, with AVX-512. Each permute picks among 64."""
    builder, shape = entries.builder, entries.value.type
    choices = []
    for first in range(0, len(table), 64):
        early, late = (shape(list(table[at : at + 32])) for at in (first, first + 32))
        name = "llvm.x86.avx512.vpermi2var.hi.512"
        choices.append(entries.made(llvm_call(builder, name, shape, early, entries.value, late)))
    return _chosen(choices, entries, bit=6)
