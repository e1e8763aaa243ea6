"""The IQ formats, whose codes pick runs of four or eight levels from a codebook."""

from collections.abc import Iterator

import numpy as np

from ggmlops.codegen.decoders import codebook

from ..compiler import has
from .simd import I16, I32, llvm_call
from .units import Unit, half_at, packed, quarters, times
from .vectors import GATHERS, I8, Bytes, Vec, bits_of, gathered, looked_up, picked

ZERO = 64  # is added to the levels, which all lie within it


def _quarter_of(vector: Vec, quarter: int) -> Vec:
    count = vector.value.type.count // 4
    return vector[range(count * quarter, count * (quarter + 1))]


def _bytes(block: Bytes, at: int, count: int) -> Vec:
    return block.load(I8, count, at).cast("zext", I32)


def _fields(words: Vec, bits: int) -> Vec:
    """The lowest four fields of each word."""
    count = words.value.type.count
    return (
        words[[lane // 4 for lane in range(4 * count)]] >> [0, bits, 2 * bits, 3 * bits] * count
        & (1 << bits) - 1
    )


def _even_signs(seven: Vec) -> Vec:
    """The eighth sign makes the number of negative ones even."""
    signs = seven.cast("trunc", I8)
    counts = signs.made(llvm_call(signs.builder, "llvm.ctpop.v32i8", signs.value.type, signs.value))
    return signs | counts << 7


def _odd(block: Bytes, numbers: Vec, unit: float) -> Vec:
    return times(half_at(block, 0) * unit, numbers * 2 + 1)


def _sizes(name: str, entries: Vec) -> list[Vec]:
    """For each quarter. A run has so few levels that it fits 16 bits, and a codebook then fits registers."""
    book = codebook(name)
    count = entries.value.type.count
    if (GATHERS and count == 32) or not has("avx512bw"):  # twice as many gathers would gain nothing
        return [gathered(name, book.tobytes(), _quarter_of(entries, quarter)) for quarter in range(4)]
    run = 256 // count
    bits = 16 // run
    levels, numbers = np.unique(book, return_inverse=True)
    table = (numbers.reshape(-1, run) << [k % 2 * 8 + k // 2 * bits for k in range(run)]).sum(1).tolist()
    words = entries.cast("zext" if entries.value.type.element == I8 else "trunc", I16)
    found = [picked(table, words[range(first, first + 32)]) for first in range(0, count, 32)]
    sizes = []
    for first in range(0, count, count // 4):
        spread = found[first // 32][[first % 32 + lane // (run // 2) for lane in range(32)]]
        fields = spread >> [lane % (run // 2) * bits for lane in range(32)] & 0x101 * ((1 << bits) - 1)
        sizes.append(looked_up(np.resize(levels, 16).tolist(), fields).view(I8))
    return sizes


def _signed(name: str, entries: Vec, signs: Vec, scales: Vec) -> Iterator[Unit]:
    all_sizes = _sizes(name, entries)

    def codes(quarter: int) -> Vec:
        sizes = all_sizes[quarter]
        return bits_of(_quarter_of(signs, quarter)).choose(sizes.filled(ZERO) - sizes, sizes + ZERO)

    return quarters(codes, scales)


def iq2_xxs(block: Bytes, _: Bytes) -> Iterator[Unit]:
    words = block.load(I32, 16, 2)
    entries = words[range(0, 16, 2)].view(I8).cast("zext", I32)
    rest = words[range(1, 16, 2)]
    return _signed("IQ2_XXS", entries, _even_signs(_fields(rest, 7)), _odd(block, rest >> 28, 1 / 8))


def iq2_xs(block: Bytes, _: Bytes) -> Iterator[Unit]:
    codes = block.load(I16, 32, 2)
    return _signed(
        "IQ2_XS", codes & 511, _even_signs(codes >> 9), _odd(block, packed(block, 66, 8, 4), 1 / 8)
    )


def iq2_s(block: Bytes, _: Bytes) -> Iterator[Unit]:
    entries = _bytes(block, 2, 32) | packed(block, 66, 8, 2) << 8
    return _signed("IQ2_S", entries, block.load(I8, 32, 34), _odd(block, packed(block, 74, 8, 4), 1 / 8))


def iq3_xxs(block: Bytes, _: Bytes) -> Iterator[Unit]:
    rest = block.load(I32, 8, 66)
    return _signed(
        "IQ3_XXS", block.load(I8, 64, 2), _even_signs(_fields(rest, 7)), _odd(block, rest >> 28, 1 / 4)
    )


def iq3_s(block: Bytes, _: Bytes) -> Iterator[Unit]:
    entries = _bytes(block, 2, 64) | packed(block, 66, 8, 1) << 8
    return _signed("IQ3_S", entries, block.load(I8, 32, 74), _odd(block, packed(block, 106, 4, 4), 1))


def _shifted(entries: Vec, is_lowered: Vec, scales: Vec) -> Iterator[Unit]:
    """Each level is raised or lowered by an eighth, so the codes count eighths."""
    raised = codebook("IQ1_S") * 8 + (ZERO + 1)
    table = raised.tobytes() + (raised - 2).tobytes()
    entries |= is_lowered << 11
    return quarters(lambda quarter: gathered("IQ1_S", table, _quarter_of(entries, quarter)), scales)


def iq1_s(block: Bytes, _: Bytes) -> Iterator[Unit]:
    high = block.load(I16, 8, 34).cast("zext", I32)
    is_lowered = (high >> 15)[[lane // 4 for lane in range(32)]]
    return _shifted(
        _bytes(block, 2, 32) | _fields(high, 3) << 8, is_lowered, _odd(block, high >> 12 & 7, 1 / 8)
    )


def iq1_m(block: Bytes, _: Bytes) -> Iterator[Unit]:
    """The top four bits of each word of scales are a quarter of `d`."""
    words = block.load(I16, 4, 48)
    parts = words >> 12 << [0, 4, 8, 12]
    d = (parts[[0]] | parts[[1]] | parts[[2]] | parts[[3]]).from_f16()
    high = packed(block, 32, 16, 4)
    scales = times(d * (1 / 8), _fields(words, 3) * 2 + 1)
    return _shifted(_bytes(block, 0, 32) | (high & 7) << 8, high >> 3, scales)
