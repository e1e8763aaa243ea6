"""The IQ formats, whose codes pick entries of four or eight levels from a codebook.

Each has a function for its codes, as levels around `zero`, and one for its scales.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ggmlops.codegen.decoders import codebook
from ggmlops.core.types import Array

from ..compiler import has
from .simd import I16, I32, llvm_call
from .units import STEP, Runs, Words, times
from .vectors import GATHERS, I8, Bytes, Vec, constant, gathered, loaded_singly, looked_up, picked

_Entries = Callable[[Bytes, Sequence[int]], Vec]  # some of a block's, by their places in it


def _numbers(block: Bytes, element: Any, at: int, places: Sequence[int]) -> Vec:
    """Some of those that lie from `at` on. One alone has 32 bits, and others 16."""
    if len(places) == 1:
        return block.load(element, 1, at + places[0] * element.width // 8).cast("zext", I32)
    first = min(places)
    found = block.load(element, max(places) + 1 - first, at + first * element.width // 8)
    return found[[place - first for place in places]].cast("zext", I16)


def _two_parts(low: int, high: int, count: int, bits: int, block: Bytes, places: Sequence[int]) -> Vec:
    """A byte at `low`, and its higher bits at `high`, where each 16-bit number has `count` of them."""
    tops = _numbers(block, I16, high, [place // count for place in places])
    tops = tops >> [place % count * bits for place in places] & (1 << bits) - 1
    return _numbers(block, I8, low, places) | tops << 8


def _even_signs(sevens: Vec) -> Vec:
    """Eight words, from seven bits in each byte. The eighth sign makes the number of negative ones even."""
    signs = sevens.view(I8)
    counts = signs.made(llvm_call(signs.builder, "llvm.ctpop.v32i8", signs.value.type, signs.value))
    return (signs | counts << 7).view(I32)


def _in_bytes(words: Vec) -> Vec:
    """The lowest four fields of seven bits."""
    halves = words & 0x3FFF | words << 2 & 0x3FFF0000
    return halves + (halves & 0x3F803F80)


def _odd(runs: Runs, numbers: Vec, unit: float) -> Vec:
    return times(runs.half(0) * unit, numbers * 2 + 1)


def _levels(words: Words, name: str, book: Array, entries: _Entries) -> Vec:
    block, size = words.block, book.shape[-1]
    if has("avx512bw") and size == 4:
        return words.of_units(lambda _, quarter: _from_registers(book, partial(entries, block), quarter))
    table = constant(block.builder, name, book.tobytes())
    if GATHERS:
        numbers = entries(block, range(STEP // size))
        return words.entries(lambda places: gathered(table, numbers[places]), size)
    return words.entries(lambda places: loaded_singly(table, [entries(block, [k]) for k in places]), size)


def _from_registers(book: Array, entries: Callable[[range], Vec], quarter: int) -> Vec:
    """Four levels fit 16 bits, and a codebook then fits registers."""
    levels, numbers = np.unique(book, return_inverse=True)
    table = (numbers.reshape(-1, 4) << [0, 8, 4, 12]).sum(1).tolist()
    half, first = quarter // 2 * 32, quarter % 2 * 16
    found = picked(table, entries(range(half, half + 32)))
    fields = found[[first + lane // 2 for lane in range(32)]] >> [0, 4] * 16 & 0x0F0F
    return looked_up(np.resize(levels, 16).tolist(), fields)


def _signed(words: Words, name: str, entries: _Entries, signs: Vec, zero: int) -> Vec:
    book = codebook(name).reshape(-1, 4 if name.startswith("IQ3") else 8)
    sizes = _levels(words, name, book, entries).view(I8)
    return words.bits(signs).choose(sizes.filled(zero) - sizes, sizes + zero).view(I32)


def _iq2_xxs_rest(block: Bytes) -> Vec:
    """Each group has a word of entries, and then this one, of signs and a scale."""
    return block.load(I32, 16, 2)[range(1, 16, 2)]


def _iq2_xxs_entries(block: Bytes, places: Sequence[int]) -> Vec:
    return _numbers(block, I8, 2, [place // 4 * 8 + place % 4 for place in places])


def iq2_xxs(words: Words, zero: int) -> Vec:
    signs = _even_signs(_in_bytes(_iq2_xxs_rest(words.block)))
    return _signed(words, "IQ2_XXS", _iq2_xxs_entries, signs, zero)


def iq2_xxs_scales(runs: Runs) -> Vec:
    return _odd(runs, runs.spread(_iq2_xxs_rest(runs.block)) >> 28, 1 / 8)


def iq2_xs(words: Words, zero: int) -> Vec:
    signs = _even_signs((words.block.load(I16, 32, 2) >> 9).cast("trunc", I8))
    return _signed(words, "IQ2_XS", lambda block, places: _numbers(block, I16, 2, places) & 511, signs, zero)


def iq2_s(words: Words, zero: int) -> Vec:
    return _signed(words, "IQ2_S", partial(_two_parts, 2, 66, 8, 2), words.block.load(I32, 8, 34), zero)


def iq2_scales(at: int, runs: Runs) -> Vec:
    return _odd(runs, runs.packed(at, 4, lambda run: 4 * run), 1 / 8)


def iq3_xxs(words: Words, zero: int) -> Vec:
    signs = _even_signs(_in_bytes(words.block.load(I32, 8, 66)))
    return _signed(words, "IQ3_XXS", lambda block, places: _numbers(block, I8, 2, places), signs, zero)


def iq3_xxs_scales(runs: Runs) -> Vec:
    return _odd(runs, runs.spread(runs.block.load(I32, 8, 66)) >> 28, 1 / 4)


def iq3_s(words: Words, zero: int) -> Vec:
    return _signed(words, "IQ3_S", partial(_two_parts, 2, 66, 16, 1), words.block.load(I32, 8, 74), zero)


def iq3_s_scales(runs: Runs) -> Vec:
    return _odd(runs, runs.packed(106, 4, lambda run: run // 2 * 4), 1)


def _eighths(zero: int) -> Array:
    """The IQ1 formats raise or lower each level by an eighth. These are the raised ones."""
    raised: Array = codebook("IQ1_S").reshape(-1, 8) * 8 + (zero + 1)
    return raised


def iq1_s(words: Words, zero: int) -> Vec:
    is_lowered = words.spread(words.block.load(I16, 8, 34)).cast("sext", I32) >> 16 & 0x0202
    raised = _levels(words, "IQ1_S", _eighths(zero), partial(_two_parts, 2, 34, 4, 3))
    return raised - (is_lowered | is_lowered << 16)


def iq1_s_scales(runs: Runs) -> Vec:
    return _odd(runs, runs.spread(runs.block.load(I16, 8, 34)).cast("zext", I32) >> 12 & 7, 1 / 8)


def iq1_m(words: Words, zero: int) -> Vec:
    """An entry's top bit lowers it."""
    book = np.concatenate([_eighths(zero), _eighths(zero) - 2])
    return _levels(words, "IQ1_M", book, partial(_two_parts, 0, 32, 4, 4))


def iq1_m_scales(runs: Runs) -> Vec:
    """The top four bits of each word of scales are a quarter of `d`."""
    parts = runs.block.load(I16, 4, 48) >> 12 << [0, 4, 8, 12]
    d = runs.spread(parts[[0]] | parts[[1]] | parts[[2]] | parts[[3]]).from_f16()
    return times(d * (1 / 8), runs.packed(48, 3, lambda run: run // 4 * 16 + run % 4 * 3) * 2 + 1)
