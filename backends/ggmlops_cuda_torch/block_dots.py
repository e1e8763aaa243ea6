"""Dot products with quantised blocks as they lie in memory: each lane takes a few words of one block.

Converting integers to floats would be the slowest step. Instead, a field that is masked in place is read
as a subnormal float, which is its value times a power of two, and the other factor is scaled to make up.
"""

from typing import Any, NamedTuple

import triton.language as tl

from .compiler import jit

_LIFT = tl.constexpr(80)  # the sums keep f32's precision for factors from 2**-57 to 2**47
RESTORE = tl.constexpr(2.0 ** (149 - _LIFT.value))


@jit
def _x(x: tl.tensor, at: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    return tl.load(x + at, is_real, other=0)


@jit
def _plus(total: tl.tensor, word: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """`total` plus x times the field of BITS bits at bit AT, which must end below bit 24."""
    field = (word & (((1 << BITS) - 1) << AT)).to(tl.float32, bitcast=True)
    return tl.fma(field, x * 2.0 ** (_LIFT - AT), total)


@jit
def _times(count: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """`count * x`, on the scale of `_plus`."""
    return x * (count / RESTORE)


@jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def _word(place: tl.tensor) -> tl.tensor:
    return tl.load(place).to(tl.int32)


@jit
def _q8_0(
    so_far: tl.tensor, block: tl.tensor, lane: tl.tensor, x: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    x += 2 * lane
    a, b, c, d = _x(x, 0, is_real), _x(x, 1, is_real), _x(x, 16, is_real), _x(x, 17, is_real)
    early, late = _word(block + 1 + lane) ^ 0x8080, _word(block + 9 + lane) ^ 0x8080
    total = _plus(_plus(_times(-128, a + b + c + d), early, 0, 8, a), early, 8, 8, b)
    return tl.fma(_plus(_plus(total, late, 0, 8, c), late, 8, 8, d), _half(tl.load(block)), so_far)


@jit
def _q8_0_pair(
    so_far: tl.tensor, block: tl.tensor, lane: tl.tensor, x: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    """Two blocks, in words of four bytes. The first two codes take the place of the second scale."""
    is_second, part = lane >= 4, lane % 4
    head, first = tl.load(block + lane // 4 * 8), lane // 4 * 8 + part
    total, weight = 0.0, 0.0
    for half in tl.static_range(2):
        word, early = (
            tl.load(block + 1 + first + 4 * half),
            4 * (first + 4 * half) + tl.where(is_second, 0, 2),
        )
        late = early + 2
        if half == 1:
            word, late = (
                tl.where(lane == 3, word & 0xFFFF | head & -65536, word),
                tl.where(lane == 3, 0, late),
            )
        word ^= -0x7F7F7F80
        a, b, c, d = (
            _x(x, early, is_real),
            _x(x, early + 1, is_real),
            _x(x, late, is_real),
            _x(x, late + 1, is_real),
        )
        total = _plus(
            _plus(_plus(_plus(total, word, 0, 8, a), word, 8, 8, b), word, 16, 8, c), word >> 8, 16, 8, d
        )
        weight += a + b + c + d
    return tl.fma(total + _times(-128, weight), _half(head >> (lane // 4 * 16)), so_far)


@jit
def _nibbles(
    so_far: tl.tensor,
    block: tl.tensor,
    lane: tl.tensor,
    x: tl.tensor,
    is_real: tl.tensor,
    FIFTH_BITS: tl.constexpr,
) -> tl.tensor:
    """Byte j has element j in its low half and element j + 16 in its high one."""
    total, weight = 0.0, 0.0
    for half in tl.static_range(2):
        first = 8 * half + 2 * lane
        codes = _word(block + (3 if FIFTH_BITS else 1) + 4 * half + lane)
        for k in tl.static_range(4):
            factor = _x(x + first, k // 2 + k % 2 * 16, is_real)
            total, weight = _plus(total, codes, 4 * k, 4, factor), weight + factor
            if FIFTH_BITS:
                total = _plus(total, _word(block + 1 + k % 2) >> first, k // 2, 1, factor * 16)
    return tl.fma(total + _times(-16 if FIFTH_BITS else -8, weight), _half(tl.load(block)), so_far)


@jit
def _q4_0(
    so_far: tl.tensor, block: tl.tensor, lane: tl.tensor, x: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    return _nibbles(so_far, block, lane, x, is_real, False)


@jit
def _q5_0(
    so_far: tl.tensor, block: tl.tensor, lane: tl.tensor, x: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    return _nibbles(so_far, block, lane, x, is_real, True)


@jit
def _q4_K(
    so_far: tl.tensor, block: tl.tensor, lane: tl.tensor, x: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    """Words are of four bytes. A lane has eight elements of each of two neighbouring groups of 32."""
    pair, quarter = lane // 4, lane % 4
    shift, is_late = pair % 2 * 16, pair >= 2
    low_scales, low_mins, rest = (
        tl.load(block + 1) >> shift,
        tl.load(block + 2) >> shift,
        tl.load(block + 3) >> shift,
    )
    scales = tl.where(is_late, (rest & 0x0F0F) | (low_scales >> 2 & 0x3030), low_scales)
    mins = tl.where(is_late, (rest >> 4 & 0x0F0F) | (low_mins >> 2 & 0x3030), low_mins)
    x += 64 * pair + 4 * quarter
    low, high, low_weight, high_weight = 0.0, 0.0, 0.0, 0.0
    for j in tl.static_range(8):
        codes = tl.load(block + 4 + 8 * pair + quarter + j // 4 * 4) >> (j % 4 // 2 * 16)
        early, late = _x(x, j // 4 * 16 + j % 4, is_real), _x(x, j // 4 * 16 + j % 4 + 32, is_real)
        low, high = _plus(low, codes, j % 2 * 8, 4, early), _plus(high, codes, j % 2 * 8 + 4, 4, late)
        low_weight, high_weight = low_weight + early, high_weight + late
    scaled = tl.fma(low, (scales & 63).to(tl.float32), high * (scales >> 8 & 63).to(tl.float32))
    lowered = _plus(_plus(0.0, mins, 0, 6, -low_weight), mins, 8, 6, -high_weight)
    factors = tl.load(block)
    return tl.fma(scaled, _half(factors), tl.fma(lowered, _half(factors >> 16), so_far))


@jit
def _q6_K(
    so_far: tl.tensor, block: tl.tensor, lane: tl.tensor, x: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    """A lane has four elements of each of the four groups of 32 in one half of the block."""
    half, pair = lane // 8, lane % 8 // 4 * 8 + lane % 4
    total = 0.0
    for group in tl.static_range(4):
        codes, weight = 0.0, 0.0
        for j in tl.static_range(4):
            factor = _x(x + 128 * half + 2 * pair, 32 * group + j // 2 * 8 + j % 2, is_real)
            low = _word(block + 32 * half + pair + group % 2 * 16 + j // 2 * 4)
            high = _word(block + 64 + 16 * half + pair + j // 2 * 4)
            codes = _plus(codes, low, j % 2 * 8 + group // 2 * 4, 4, factor)
            codes, weight = _plus(codes, high, j % 2 * 8 + 2 * group, 2, factor * 16), weight + factor
        scale = (_word(block + 96 + 4 * half + group) >> (pair // 8 * 8)).to(tl.int8).to(tl.float32)
        total = tl.fma(codes + _times(-32, weight), scale, total)
    return tl.fma(total, _half(tl.load(block + 104)), so_far)


class BlockDot(NamedTuple):
    """`function(so_far, block, lane, x, is_real)` adds a lane's share, divided by RESTORE."""

    function: Any
    lanes: int


BLOCK_DOTS = {
    "q8_0": BlockDot(_q8_0, 8),
    "q4_0": BlockDot(_q4_0, 4),
    "q5_0": BlockDot(_q5_0, 4),
    "q4_K": BlockDot(_q4_K, 16),
    "q6_K": BlockDot(_q6_K, 16),
}
Q8_0_PAIRS = BlockDot(_q8_0_pair, 8)
