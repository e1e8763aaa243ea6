"""Sorts, in stages that give each element a thread of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..codegen.elementwise import elementwise
from ..codegen.expr import (
    COLUMN,
    INDEX,
    Expr,
    Value,
    arg,
    fold,
    least_of_row,
    lift,
    minimum,
    stride,
    where,
)
from ..codegen.map import Map
from ..codegen.strided import Strided, optional_view, views
from ..core.arrays import aligned
from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .table import lowers

# The bits of a float type without the sign, and those of its infinity.
MAGNITUDES = {"f32": (0x7FFFFFFF, 0x7F800000), "f16": (0x7FFF, 0x7C00), "bf16": (0x7FFF, 0x7F80)}
_ONE_STAGE = 256
_FIRST_RUN = 32
_RUNS_MERGED = 5
ARGMAX_PART = 4096
_LAST = 2**31 - 1  # after every key and every index
_OUTER = INDEX[1:4]


@dataclass(frozen=True)
class Entries:
    """Rows of keys, which ascend in the order wanted, and the index in the source that each came from."""

    count: int
    key: Callable[..., Expr]  # (position, outer indices, when=None)
    index: Callable[..., Expr]

    @classmethod
    def of(cls, src: Strided, descends: bool) -> "Entries":
        magnitude, infinity = MAGNITUDES[src.operand.type]
        words = src.bits

        def key(*place: Expr, when: Expr | None = None) -> Expr:
            bits = words.load(place, when)
            size = bits & magnitude
            low, high = (size, 0 - size) if descends else (0 - size, size)
            return where(
                size > infinity, -infinity - 1 if descends else infinity + 1, where(bits < 0, low, high)
            )

        return cls(src.sizes[0], key, lambda position, *outer, when=None: position)


def _reader(tensor: Strided) -> Callable[..., Expr]:
    return lambda *at, when=None: tensor.load(at, when)


class Spare:
    """Scratch memory for the entries that a stage writes: two halves, used in turn."""

    def __init__(self, outer: tuple[int, ...]) -> None:
        self._outer = outer
        self._size = 0
        self._turn = 1

    def take(self, count: int) -> tuple[Entries, Strided, Strided]:
        sizes = (count, *self._outer)
        self._size = self._size or aligned(4 * Strided.scratch("i32", sizes).operand.size)  # none is larger
        self._turn = 1 - self._turn
        keys, indices = (Strided.scratch("i32", sizes, (2 * self._turn + k) * self._size) for k in range(2))
        return Entries(count, _reader(keys), _reader(indices)), keys, indices


def _place(entries: Entries, key: Expr, run: int, runs: int) -> tuple[Value, Expr]:
    """The group of `runs` runs that this column is in, and its rank there."""
    count, length, end = arg(entries.count), arg(run), arg(entries.count - 1)
    group = 0 if run * runs >= entries.count else COLUMN // arg(run * runs)
    first = lift(0) if isinstance(group, int) else group * arg(run * runs)

    def goes_before(position: Expr, stop: Expr) -> Expr:
        other = entries.key(minimum(position, end), *_OUTER)
        return (position < stop) & ((other < key) | (other.equals(key) & (position < COLUMN)))

    if run == 1:
        return group, fold(arg(runs), 0, lambda rank, k: rank + where(goes_before(first + k, count), 1, 0))
    own = (COLUMN - first) // length

    def add_other_run(rank: Expr, k: Expr) -> Expr:
        start = first + where(k < own, k, k + 1) * length
        halvings = run.bit_length()
        stop = minimum(start + length, count)
        top = arg(1 << (halvings - 1))

        def halve(found: Expr, level: Expr) -> Expr:
            further = found + (top >> level)
            return where(goes_before(start + further - 1, stop), further, found)

        return rank + fold(arg(halvings), 0, halve)

    return group, fold(arg(runs - 1), COLUMN % length, add_other_run)


def _largest(dst: Strided, entries: Entries, part: int) -> list[Map]:
    """The index of each row's first entry. A long row goes in parts, and then their winners do."""
    tasks: list[Map] = []
    spare = Spare(dst.sizes[1:])
    outer = INDEX[2:5]
    while True:
        width = min(entries.count, part)
        parts = ceil_div(entries.count, width)
        position = INDEX[1] * stride(width) + COLUMN
        exists = position < stride(entries.count) if entries.count % width else None
        key = entries.key(position, *outer, when=exists)
        key = key if exists is None else where(exists, key, _LAST)
        least = least_of_row(key)
        found = entries.index(position, *outer, when=exists)
        index = least_of_row(where(key.equals(least), found, _LAST))
        sizes = (width, parts, *dst.sizes[1:])
        at = INDEX[1:5]
        if parts == 1:
            return [*tasks, Map(sizes, dst.store(at, index))]
        entries, keys, indices = spare.take(parts)
        tasks.append(Map(sizes, keys.store(at, least), indices.store(at, index)))


def left_of(count: int, piece: int, kept: int) -> int:
    """The entries that remain if each piece keeps at most so many."""
    return count // piece * kept + min(count % piece, kept)


def descends(node: Tensor) -> bool:
    return bool(node.params.get("order", "desc") == "desc")


def sort_views(node: Tensor) -> tuple[Strided, Strided]:
    """The result, with a row for each row of the source, and the source."""
    dst, src = views(node)
    return dst.with_axes([(1, 1), *dst.axes[:3]]) if node.op.name == "ARGMAX" else dst, src


@lowers("ARGMAX ARGSORT TOP_K", (*FLOATS, "i32"), order=("asc", "desc"))
def sort(node: Tensor, argmax_part: int = ARGMAX_PART) -> list[Map]:
    dst, src = sort_views(node)
    entries = Entries.of(src, descends(node))
    if dst.sizes[0] == 1:
        return _largest(dst, entries, argmax_part)
    return merged(dst, entries, Spare(dst.sizes[1:]))


def merged(dst: Strided, entries: Entries, spare: Spare, run: int = 1) -> list[Map]:
    """The stages that finish a sort, when each `run` entries are in order."""
    wanted, *outer = dst.sizes
    tasks: list[Map] = []
    while True:
        if run == 1:
            runs = entries.count if entries.count <= _ONE_STAGE else _FIRST_RUN
        else:
            runs = min(_RUNS_MERGED, ceil_div(entries.count, run))
        key = entries.key(*INDEX[:4])
        index = entries.index(*INDEX[:4])
        group, rank = _place(entries, key, run, runs)
        sizes = (entries.count, *outer)
        kept = min(run * runs, wanted)
        is_kept = rank < arg(kept)
        if isinstance(group, int):
            return [*tasks, Map(sizes, dst.store([rank, *_OUTER], index, is_kept))]
        entries, keys, indices = spare.take(left_of(entries.count, run * runs, kept))
        at = [group * arg(kept) + rank, *_OUTER]
        tasks.append(Map(sizes, keys.store(at, key, is_kept), indices.store(at, index, is_kept)))
        run = kept


@lowers("TOP_K_MASK", (*FLOATS, "i32"))
def top_k_mask(node: Tensor, ored: type[Map] | None = None) -> list[Map]:
    """Fill with -inf, and then copy the kept cells. Threads that share a cell write the same value.

    `ored` is a kind of Map whose stores set bits. Then each kept cell is only marked, and the whole mask is
    passed over in order. Its rows must divide into 32 parts, each of which has one bit of the marks.
    """
    dst, mask, picks, *_ = views(node)
    score, blocks, extra = (optional_view(node, slot) for slot in (2, 3, 4))
    member = INDEX[1]
    outer = INDEX[2:5]
    part = dst.sizes[0] // 32
    marks = Strided.scratch("i32", [part, *dst.sizes[1:]])
    heights = list(zip(mask.sizes[1:], dst.sizes[1:], strict=True))

    def tiled(row: Sequence[Expr]) -> list[Expr]:
        return [i if m == n else i % arg(m) for i, (m, n) in zip(row, heights, strict=True)]

    def below(value: Expr, count: int) -> Expr:
        return (value >= 0) & (value < arg(count))

    def keep(cell: Expr, is_live: Expr | None, columns: int, members: int = 1) -> Map:
        exists = below(cell, dst.sizes[0]) if is_live is None else below(cell, dst.sizes[0]) & is_live
        sizes = (columns, members, *dst.sizes[1:])
        if ored:
            return ored(sizes, marks.store([cell % arg(part), *outer], lift(1) << cell // arg(part), exists))
        value = mask.bits.load([cell, *tiled(outer)], exists)
        return Map(sizes, dst.bits.store([cell, *outer], value, exists))

    tasks = [elementwise(marks, [], lambda: 0) if ored else elementwise(dst, [], lambda: -float("inf"))]
    if all(each.operand.size for each in (picks, score, blocks) if each):
        pick = picks.load([COLUMN, *outer])
        is_live = below(pick, blocks.sizes[1] if blocks else (score or dst).sizes[0])
        if score:
            is_live &= score.load([pick, *outer], is_live) > -float("inf")
        cell = blocks.load([member, pick], is_live) if blocks else pick
        tasks.append(keep(cell, is_live, picks.sizes[0], blocks.sizes[0] if blocks else 1))
    if extra and extra.operand.size:
        tasks.append(keep(extra.load([COLUMN, *outer]), None, extra.sizes[0]))
    if ored:
        magnitude, infinity = MAGNITUDES[dst.operand.type]
        cell = INDEX[1] * stride(part) + COLUMN
        is_kept = (marks.load([COLUMN, *outer]) >> INDEX[1] & 1) > 0
        value = where(is_kept, mask.bits.load([cell, *tiled(outer)]), infinity + ~magnitude)
        tasks.append(Map((part, 32, *dst.sizes[1:]), dst.bits.store([cell, *outer], value)))
    return tasks
