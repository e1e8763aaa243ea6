"""Operands with axes, which formulas load from and store to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from ..core.tensor import Tensor
from ..core.types import QUANTISED, TYPES
from ..runtime.task import DST, SCRATCH, Operand
from .access import all_of, converted_to, load_at, store_at
from .blocks import SPAN, Block, bits
from .decoders import DECODERS, Place, Scaled, from_f8_e4m3
from .encoders import f8_e4m3
from .expr import COLUMN, INDEX, ROW, Expr, Value, arg, lift, maximum, minimum, near_edges, stride


@dataclass(frozen=True)
class Strided:
    """An operand with axes. Strides count elements, or the blocks of a quantised type."""

    operand: Operand
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    is_aligned: bool = True  # whether it starts on a multiple of 16 bytes

    @classmethod
    def of(cls, slot: int, tensor: Tensor) -> Strided:
        size = tensor.layout.nbytes // TYPES[tensor.type].size
        layout = tensor.layout
        return cls(Operand(slot, tensor.type, size), layout.ne, layout.strides, tensor.view_offs % 16 == 0)

    @classmethod
    def scratch(cls, type: str, sizes: Sequence[int], offset: int = 0) -> Strided:
        strides = tuple(math.prod(sizes[:axis]) for axis in range(len(sizes)))
        return cls(Operand(SCRATCH, type, math.prod(sizes), offset), tuple(sizes), strides)

    @property
    def block(self) -> int:
        """Elements in a block. Blocks run along the first axis, which must therefore stay the first."""
        return TYPES[self.operand.type].block

    @property
    def bits(self) -> Strided:
        """As integers of the same width: a move keeps every bit, and one kernel serves several types.

        A block becomes several integers, on a new first axis.
        """
        if self.block > 1:
            size = TYPES[self.operand.type].size
            width = math.gcd(size, 4)
            count = size // width
            sizes = (self.sizes[0] // self.block, *self.sizes[1:])
            operand = replace(self.operand, type=f"i{8 * width}", size=self.operand.size * count)
            return Strided(operand, (count, *sizes), (1, *(count * n for n in self.strides)), self.is_aligned)
        return replace(self, operand=replace(self.operand, type=f"i{8 * TYPES[self.operand.type].size}"))

    @property
    def words(self) -> Strided | None:
        """Packed rows of a narrow type as i32, if each is whole words: moves of those are wider."""
        per_word = 4 // TYPES[self.operand.type].size
        width, *heights = self.sizes
        if per_word < 2 or self.strides[0] != 1 or not self.is_aligned:
            return None
        if any(count % per_word for count in (width, *self.strides[1:])):
            return None
        operand = replace(self.operand, type="i32", size=self.operand.size // per_word)
        return Strided(
            operand, (width // per_word, *heights), (1, *(n // per_word for n in self.strides[1:]))
        )

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> Strided:
        """The same memory with other (size, stride) pairs."""
        return replace(self, sizes=tuple(n for n, _ in axes), strides=tuple(step for _, step in axes))

    def part(self, axis: int, start: int, size: int) -> Strided:
        """`size` positions of one axis, from `start` on."""
        skipped = (start if axis else start // self.block) * self.strides[axis]
        whole = self.operand
        nbytes = skipped * TYPES[whole.type].size
        operand = replace(whole, size=whole.size - skipped, offset=whole.offset + nbytes)
        sizes = (*self.sizes[:axis], size, *self.sizes[axis + 1 :])
        return Strided(operand, sizes, self.strides, self.is_aligned and nbytes % 16 == 0)

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.sizes, self.strides, strict=True))

    @property
    def moves(self) -> tuple[int, ...]:
        """The strides, with 0 for each outer axis of one position, which then spoils no alignment."""
        return (self.strides[0], *(0 if n == 1 else step for n, step in self.axes[1:]))

    @property
    def transposed(self) -> Strided:
        """With the first two axes swapped."""
        columns, rows, *outer = self.axes
        return self.with_axes([rows, columns, *outer])

    @cached_property
    def _steps(self) -> list[int | Expr]:
        # Which axes are packed or repeated belongs to the layout that a kernel is compiled for.
        return [step if step in (0, 1) else stride(step) for step in self.strides]

    @cached_property
    def _limits(self) -> list[Expr]:
        # Made once, since a compiler shares the work between taps only where it sees the same argument.
        return [arg(n) for n in self.sizes]

    def nearest(self, index: Sequence[Expr], axes: Sequence[int]) -> list[Expr]:
        """The index, moved to the nearer edge on those of these axes where it lies outside."""
        return [
            minimum(maximum(at, 0), self._limits[axis] - 1) if axis in axes else at
            for axis, at in enumerate(index)
        ]

    def address(self, index: Sequence[Value]) -> Expr:
        pairs = zip(index, self.strides, self._steps, strict=False)
        terms = [lift(position) * step for position, raw, step in pairs if raw]
        # The column goes last, so that the rest is worked out once a row.
        terms.sort(key=lambda term: COLUMN in term.free)
        return reduce(Expr.__add__, terms) if terms else lift(0)

    def contains(self, index: Sequence[Expr], axes: Sequence[int]) -> Expr | None:
        """Whether the index lies inside on these axes. Along the columns, it must in the task's interior."""
        tests = [(index[axis] >= 0) & (index[axis] < self._limits[axis]) for axis in axes]
        return all_of([near_edges(test, True) if COLUMN in test.free else test for test in tests])

    def load(self, index: Sequence[Value], when: Expr | None = None) -> Expr:
        """The element, as a float or an integer; 0, with no access to memory, unless `when` holds."""
        if self.operand.type in QUANTISED:
            return _element(self, [lift(position) for position in index], when)
        is_transposed = when is None and self._is_transposed(index)
        pitch = lift(self._steps[0]) if is_transposed else None
        return load_at(self.operand, self.address(index), when, pitch)

    def _is_transposed(self, index: Sequence[Value]) -> bool:
        if len(self.sizes) < 2 or min(self.sizes[:2]) < 8 or self.strides[0] <= 1 or self.strides[1] != 1:
            return False
        outer = [lift(position).free for position in index[2 : len(self.sizes)]]
        return index[0] is COLUMN and index[1] is ROW and all(free <= set(INDEX[2:]) for free in outer)

    def store(self, index: Sequence[Value], value: Value, when: Expr | None = None) -> Expr:
        """Write the value, converted with one rounding. Blocks are written whole: see `quantised.encoded`."""
        assert self.block == 1
        if self.operand.type in QUANTISED:
            return self.bits.store(index, f8_e4m3(converted_to(lift(value), "f32")), when)
        return store_at(self.operand, self.address(index), value, when)


def views(node: Tensor) -> list[Strided]:
    """The result, then the sources that are present."""
    return [Strided.of(DST, node), *(Strided.of(slot, each) for slot, each in enumerate(node.src) if each)]


def optional_view(node: Tensor, slot: int) -> Strided | None:
    """A source that may be absent."""
    return Strided.of(slot, node.src[slot]) if any(node.src[slot : slot + 1]) else None


def scaled(tensor: Strided, at: Place, rows: Sequence[Value], when: Expr | None = None) -> Scaled:
    """An element of a row, where `at` counts the spans of the whole row."""
    spans = tensor.block // SPAN
    block = Block(tensor.operand, tensor.address([at.span >> spans.bit_length() - 1, *rows]), when)
    return DECODERS[block.type](block, at._replace(span=at.span & spans - 1))


def decoded(tensor: Strided, at: Place, rows: Sequence[Value], when: Expr | None = None) -> Expr:
    return scaled(tensor, at, rows, when).value


def _element(tensor: Strided, index: Sequence[Expr], when: Expr | None) -> Expr:
    """What `Strided.load` gives. For blocks, `decoded` with the lane as the column is much faster."""
    if tensor.block == 1:
        return from_f8_e4m3(tensor.bits.load(index, when))
    return decoded(tensor, Place(index[0] >> 5, bits(index[0], 4, 1), index[0] & 15), index[1:], when)
