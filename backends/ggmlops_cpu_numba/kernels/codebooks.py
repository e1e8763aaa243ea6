"""The IQ formats, whose codes pick entries of four or eight levels from a codebook.

Each has a function for its codes, as levels around `zero`, and one for its scales.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from ggmlops.codegen.decoders import codebook
from ggmlops.core.types import Array

from ..compiler import has
from .simd import I16, I32, llvm_call
from .units import STEP, Lanes, Words, times
from .vectors import GATHERS, I8, Bytes, Vec, constant, gathered, in_memory, loaded_singly, looked_up, picked

_Entries = Callable[[Bytes], Vec]  # of a block, in 16 bits


def _bytes(block: Bytes, at: int, count: int) -> Vec:
    return block.load(I8, count, at).cast("zext", I16)


def _fields(numbers: Vec, count: int, bits: int) -> Vec:
    """So many of each 16-bit number, each moved to bit 8. A product is a quick shift."""
    spread = numbers[[lane for lane in range(numbers.value.type.count) for _ in range(count)]]
    factors = [1 << 16 - bits * (k + 1) for k in range(count)] * numbers.value.type.count
    moved: Vec = spread * factors
    return moved >> 16 - bits << 8


def _even_signs(sevens: Vec) -> Vec:
    """Eight words, from seven bits in each byte. The eighth sign makes the number of negative ones even."""
    signs = sevens.view(I8)
    counts = signs.made(llvm_call(signs.builder, "llvm.ctpop.v32i8", signs.value.type, signs.value))
    return (signs | counts << 7).view(I32)


def _in_bytes(words: Vec) -> Vec:
    """The lowest four fields of seven bits."""
    halves = words & 0x3FFF | words << 2 & 0x3FFF0000
    return halves + (halves & 0x3F803F80)


def _odd(lanes: Lanes, numbers: Vec, unit: float) -> Vec:
    return times(lanes.half(0) * unit, numbers * 2 + 1)


@lru_cache(maxsize=1)
def _stored(entries: _Entries, block: Bytes) -> Bytes:
    """Once for all four units."""
    return in_memory(entries(block))


def _levels(words: Words, name: str, book: Array, entries: _Entries) -> Vec:
    size = book.shape[-1]
    if has("avx512bw") and name != "IQ1_S" and not (GATHERS and size == 8):  # more gathers would gain nothing
        return words.of_units(lambda block, quarter: _from_registers(book, entries(block), quarter))
    table = constant(words.block.builder, name, book.tobytes())
    if GATHERS:
        numbers = entries(words.block)
        return words.entries(lambda lanes: gathered(table, numbers[lanes]), size)
    return words.entries(partial(loaded_singly, table, _stored(entries, words.block)), size)


def _from_registers(book: Array, entries: Vec, quarter: int) -> Vec:
    """An entry has so few levels that it fits 16 bits, and a codebook then fits registers."""
    size = book.shape[-1]
    bits = 16 // size
    levels, numbers = np.unique(book, return_inverse=True)
    table = (numbers.reshape(-1, size) << [k % 2 * 8 + k // 2 * bits for k in range(size)]).sum(1).tolist()
    first = quarter * STEP // 4 // size
    found = picked(table, entries[range(first & -32, (first & -32) + 32)])
    spread = found[[first % 32 + lane // (size // 2) for lane in range(32)]]
    fields = spread >> [lane % (size // 2) * bits for lane in range(32)] & 0x101 * ((1 << bits) - 1)
    return looked_up(np.resize(levels, 16).tolist(), fields)


def _signed(words: Words, name: str, entries: _Entries, signs: Vec, zero: int) -> Vec:
    book = codebook(name).reshape(-1, 4 if name.startswith("IQ3") else 8)
    sizes = _levels(words, name, book, entries).view(I8)
    return words.bits(signs).choose(sizes.filled(zero) - sizes, sizes + zero).view(I32)


def _iq2_xxs_words(block: Bytes, which: int) -> Vec:
    """Of each group: its entries (0), or its signs and its scale (1)."""
    return block.load(I32, 16, 2)[range(which, 16, 2)]


def _iq2_xxs_entries(block: Bytes) -> Vec:
    return _iq2_xxs_words(block, 0).view(I8).cast("zext", I16)


def iq2_xxs(words: Words, zero: int) -> Vec:
    signs = _even_signs(_in_bytes(_iq2_xxs_words(words.block, 1)))
    return _signed(words, "IQ2_XXS", _iq2_xxs_entries, signs, zero)


def iq2_xxs_scales(lanes: Lanes) -> Vec:
    return _odd(lanes, lanes.spread(_iq2_xxs_words(lanes.block, 1)) >> 28, 1 / 8)


def _iq2_xs_entries(block: Bytes) -> Vec:
    return block.load(I16, 32, 2) & 511


def iq2_xs(words: Words, zero: int) -> Vec:
    signs = _even_signs((words.block.load(I16, 32, 2) >> 9).cast("trunc", I8))
    return _signed(words, "IQ2_XS", _iq2_xs_entries, signs, zero)


def _iq2_s_entries(block: Bytes) -> Vec:
    return _bytes(block, 2, 32) | _fields(block.load(I16, 4, 66), 8, 2)


def iq2_s(words: Words, zero: int) -> Vec:
    return _signed(words, "IQ2_S", _iq2_s_entries, words.block.load(I32, 8, 34), zero)


def iq2_scales(at: int, lanes: Lanes) -> Vec:
    return _odd(lanes, lanes.packed(at, 4, lambda run: 4 * run), 1 / 8)


def _iq3_xxs_entries(block: Bytes) -> Vec:
    return _bytes(block, 2, 64)


def iq3_xxs(words: Words, zero: int) -> Vec:
    signs = _even_signs(_in_bytes(words.block.load(I32, 8, 66)))
    return _signed(words, "IQ3_XXS", _iq3_xxs_entries, signs, zero)


def iq3_xxs_scales(lanes: Lanes) -> Vec:
    return _odd(lanes, lanes.spread(lanes.block.load(I32, 8, 66)) >> 28, 1 / 4)


def _iq3_s_entries(block: Bytes) -> Vec:
    return _bytes(block, 2, 64) | _fields(block.load(I16, 4, 66), 16, 1)


def iq3_s(words: Words, zero: int) -> Vec:
    return _signed(words, "IQ3_S", _iq3_s_entries, words.block.load(I32, 8, 74), zero)


def iq3_s_scales(lanes: Lanes) -> Vec:
    return _odd(lanes, lanes.packed(106, 4, lambda run: run // 2 * 4), 1)


def _shifted(words: Words, entries: _Entries, zero: int) -> Vec:
    """Each level is raised by an eighth, or by bit 11 lowered, so the codes count eighths."""
    raised = codebook("IQ1_S").reshape(-1, 8) * 8 + (zero + 1)
    return _levels(words, "IQ1_S", np.concatenate([raised, raised - 2]), entries)


def _iq1_s_entries(block: Bytes) -> Vec:
    high = block.load(I16, 8, 34)
    is_lowered = high[[lane // 4 for lane in range(32)]] >> 15
    return _bytes(block, 2, 32) | _fields(high, 4, 3) | is_lowered << 11


def iq1_s(words: Words, zero: int) -> Vec:
    return _shifted(words, _iq1_s_entries, zero)


def iq1_s_scales(lanes: Lanes) -> Vec:
    return _odd(lanes, lanes.spread(lanes.block.load(I16, 8, 34)).cast("zext", I32) >> 12 & 7, 1 / 8)


def _iq1_m_entries(block: Bytes) -> Vec:
    return _bytes(block, 0, 32) | _fields(block.load(I16, 8, 32), 4, 4)


def iq1_m(words: Words, zero: int) -> Vec:
    return _shifted(words, _iq1_m_entries, zero)


def iq1_m_scales(lanes: Lanes) -> Vec:
    """The top four bits of each word of scales are a quarter of `d`."""
    parts = lanes.block.load(I16, 4, 48) >> 12 << [0, 4, 8, 12]
    d = lanes.spread(parts[[0]] | parts[[1]] | parts[[2]] | parts[[3]]).from_f16()
    return times(d * (1 / 8), lanes.packed(48, 3, lambda run: run // 4 * 16 + run % 4 * 3) * 2 + 1)
