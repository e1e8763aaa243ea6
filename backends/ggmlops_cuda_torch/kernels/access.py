"""Loads, stores and conversions for Triton kernels."""

import triton.language as tl

from ggmlops.core.integers import ceil_div

from ..compiler import jit

_FEW_PROGRAMS = tl.constexpr(128)  # about one for each multiprocessor


@jit
def load(place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The pointers and the mask may differ in shape."""
    place, mask = tl.broadcast(place, mask)
    return tl.load(place, mask, other=0)


@jit
def store(place: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    place, mask = tl.broadcast(place, mask)
    place, value = tl.broadcast(place, value)
    tl.store(place, value, mask)


@jit
def set_bits(place: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    place, mask = tl.broadcast(place, mask)
    place, bits = tl.broadcast(place, bits.to(tl.int32))
    tl.atomic_or(place, bits, mask, sem="relaxed")


@jit
def store_pair(
    place: tl.tensor, first: tl.tensor, second: tl.tensor, has_first: tl.tensor, has_second: tl.tensor
) -> None:
    """Two stores with gaps would each write half of every sector, which is several times slower."""
    values = tl.join(tl.broadcast_to(first, place.shape), tl.broadcast_to(second, place.shape))
    has_first = has_first[:, :, None]
    has_second = has_second[:, :, None]
    which = tl.arange(0, 2)[None, None, :]
    store(place[:, :, None] + which, values, tl.where(which == 0, has_first, has_second))


@jit
def one_each(pointer: tl.tensor, offset: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Places that neighbouring threads take one by one, along the axis that is given as 2.

    Triton lays threads along the axis with the longest runs that it knows of, or else down the rows.
    Claiming a run is harmless here: with no alignment, it never makes a wide access of it.
    """
    return tl.max_contiguous(tl.multiple_of(pointer + offset, [1, 1]), [ROWS, COLUMNS])


@jit
def shared_by_rows(values: tl.tensor) -> tl.tensor:
    """A value that is the same for each row as a scalar, which ties the tile to no layout."""
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == 0, values, 0))


@jit
def from_bf16(value: tl.tensor) -> tl.tensor:
    """By its bits, since the interpreter mishandles bf16's subnormals."""
    return (value.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@jit
def to_bf16(value: tl.tensor) -> tl.tensor:
    """To nearest even, by its bits, since the interpreter would truncate."""
    bits = value.to(tl.int32, bitcast=True)
    rounded = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)


@jit
def converted(value: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """From one float type to another."""
    if value.dtype != TYPE:
        value = from_bf16(value) if value.dtype == tl.bfloat16 else value.to(tl.float32)
        value = to_bf16(value) if tl.bfloat16 == TYPE else value.to(TYPE)
    return value


@jit
def divided(number: tl.tensor, magic: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """An i32 that is not negative, over the divisor that `reciprocal` was given."""
    doubled = tl.cast(number, tl.uint32) << 1
    return (tl.umulhi(doubled, magic.to(tl.uint32)) >> shift.to(tl.uint32)).to(tl.int32)


def reciprocal(divisor: int) -> tuple[int, int]:
    """A GPU takes some thirty instructions to divide, and three to do the same by these two numbers."""
    shift = (divisor - 1).bit_length()
    return ceil_div(2 ** (31 + shift), divisor) - 2**32, shift


def hidden(*counts: int) -> tuple[int, ...]:
    """Triton compiles anew when a tuple's member becomes 1 or a multiple of 16. These never are."""
    return tuple(2 * count + 3 for count in counts)


@jit
def revealed(counts: tl.tuple) -> tl.tuple:
    return [(count - 3) >> 1 for count in counts]


@jit
def _let_next_start_early() -> None:
    """Only a small launch does: behind a large one, the waiting kernels would crowd out the working one."""
    if tl.num_programs(0) <= _FEW_PROGRAMS:
        tl.extra.cuda.gdc_launch_dependents()


@jit
def wait_for_turn(OVERLAPS: tl.constexpr) -> None:
    """A kernel that overlaps starts while the one before it runs, and must touch no memory until this."""
    if OVERLAPS:
        _let_next_start_early()
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@jit
def wait_when_ready(OVERLAPS: tl.constexpr, ready: tl.tensor) -> None:
    """`wait_for_turn`, with `ready` worked out first. The assembler moves a plain wait to the top."""
    if OVERLAPS:
        _let_next_start_early()
        tl.inline_asm_elementwise(
            "{.reg .pred p; setp.ne.b32 p, $1, 0; @p griddepcontrol.wait; @!p griddepcontrol.wait;} // $0",
            "=r,r",
            [ready.to(tl.int32)],
            tl.int32,
            False,
            1,
        )
        tl.extra.cuda.gdc_launch_dependents()


@jit
def prefetch_rows(
    a: tl.tensor, second_a: tl.tensor, starts: tl.tensor, length: tl.tensor, LINES: tl.constexpr
) -> None:
    """Their first lines go to the L2 cache, which all kernels share: it is safe before `wait_for_turn`."""
    line: tl.constexpr = 8 * 128 // a.dtype.element_ty.primitive_bitwidth
    places = starts + tl.minimum(tl.arange(0, LINES)[:, None] * line, length - 1)
    _prefetch(a + places)
    if second_a is not None:
        _prefetch(second_a + places)


@jit
def _prefetch(place: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [place], tl.int32, False, 1)
