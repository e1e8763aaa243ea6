"""Typed pointers for Numba, with loads and stores of numbers and vectors.

Floats of every width arrive as f32 and integers as i64. An index that is a number reaches one element, a
ramp sixteen neighbours, and a vector any sixteen. Where the mask is false nothing is touched, and a load
gives 0.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from ggmlops.core.integers import round_up
from ggmlops.core.types import FLOATS, TYPES

from ..compiler import ROOM_BYTES, has
from .halves import narrow, widen
from .simd import (
    BIT,
    F32,
    I32,
    I64,
    LANES,
    RAMP,
    builtin,
    coerce,
    has_lanes,
    iota,
    like,
    llvm_call,
    numba_type,
    repeated,
    suffix,
    wide,
)

Address = Any  # in annotations: a Pointer


class Pointer(types.Type):  # type: ignore[misc]
    def __init__(self, type: str) -> None:
        self.type = type
        self.size = TYPES[type].size
        self.kind = "float" if type in FLOATS else "int"
        self.element = F32 if type == "f32" else ir.IntType(8 * self.size)
        super().__init__(f"pointer({type})")


register_model(Pointer)(lambda dmm, type: models.PrimitiveModel(dmm, type, type.element.as_pointer()))


class _Advance(AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: Any, _: Any) -> Any:
        return signature(args[0], args[0], types.int64) if isinstance(args[0], Pointer) else None


for _add in (operator.add, operator.iadd):
    infer_global(_add)(_Advance)
    lower_builtin(_add, Pointer, types.int64)(lambda context, builder, sig, xs: builder.gep(xs[0], [xs[1]]))


@builtin
def pointer(_: Any, address: Any, type: Any) -> Any:
    """An integer address as a pointer to elements of a ggml type."""
    result = Pointer(type.literal_value)
    return result(types.int64, type), lambda c, builder, s, xs: builder.inttoptr(
        xs[0], c.get_value_type(result)
    )


@builtin
def stack(_: Any, type: Any, count: Any) -> Any:
    """Room on this thread's stack for a constant number of elements. A launch may take 64 KiB in all."""
    result = Pointer(type.literal_value)

    def codegen(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(result.element, count.literal_value)
        room.align = 64
        return room

    return result(type, count), codegen


@builtin
def in_room(_: Any, room: Any, type: Any, count: Any) -> Any:
    """As `stack`, for a large array: a part of the launch's room that nothing else in the kernel has."""
    result = Pointer(type.literal_value)

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        start = getattr(builder.function, "room_taken", 0)
        builder.function.room_taken = start + round_up(count.literal_value * result.size, 64)
        assert builder.function.room_taken <= ROOM_BYTES
        return builder.inttoptr(builder.add(values[0], I64(start)), result.element.as_pointer())

    return result(types.int64, type, count), codegen


def _all(builder: Any, mask: Any) -> Any:
    return builder.icmp_signed("==", builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(LANES)(-1))


def _either(builder: Any, condition: Any, usual: Callable[[], Any], rare: Callable[[], Any]) -> Any:
    results = []
    with builder.if_else(condition, likely=True) as branches:
        for branch, emit in zip(branches, (usual, rare), strict=True):
            with branch:
                results.append((emit(), builder.block))
    if isinstance(results[0][0].type, ir.VoidType):
        return results[0][0]
    merged = builder.phi(results[0][0].type)
    for value, block in results:
        merged.add_incoming(value, block)
    return merged


def _vector_at(builder: Any, base: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(base, [index]), wide(base.type.pointee).as_pointer())


def _each_address(builder: Any, p: Pointer, base: Any, indices: Any) -> Any:
    addresses = builder.add(
        repeated(builder, builder.ptrtoint(base, I64)), builder.mul(indices, wide(I64)(p.size))
    )
    return builder.inttoptr(addresses, wide(p.element.as_pointer()))


def _load_run(builder: Any, p: Pointer, base: Any, first: Any, mask: Any) -> Any:
    place = _vector_at(builder, base, first)
    vector = wide(p.element)

    def masked() -> Any:
        name = f"llvm.masked.load.{suffix(vector)}.p0"
        return llvm_call(builder, name, vector, place, I32(p.size), mask, ir.Constant(vector, None))

    if has("avx512bw"):  # masks cost nothing
        return masked()
    return _either(builder, _all(builder, mask), lambda: builder.load(place, align=p.size), masked)


def _gather(builder: Any, p: Pointer, base: Any, indices: Any, mask: Any) -> Any:
    vector = wide(p.element)
    first = builder.extract_element(indices, I32(0))

    def scattered() -> Any:
        name = f"llvm.masked.gather.{suffix(vector)}.v{LANES}p0"
        places = _each_address(builder, p, base, indices)
        return llvm_call(builder, name, vector, places, I32(p.size), mask, ir.Constant(vector, None))

    def steps_by(step: int) -> Any:
        run = builder.add(repeated(builder, first), wide(I64)([step * lane for lane in range(LANES)]))
        return _all(builder, builder.or_(builder.icmp_signed("==", indices, run), builder.not_(mask)))

    def every(step: int) -> Any:
        runs = []
        for start in range(0, step * LANES, LANES):
            spread = wide(I32)([LANES if lane % step else (start + lane) // step for lane in range(LANES)])
            wanted = builder.shuffle_vector(mask, wide(BIT)(None), spread)
            runs.append(_load_run(builder, p, base, builder.add(first, I64(start)), wanted))
        evens = wide(I32)(list(range(0, 2 * LANES, 2)))
        while len(runs) > 1:
            runs = [builder.shuffle_vector(*runs[k : k + 2], evens) for k in range(0, len(runs), 2)]
        return runs[0]

    def not_a_run(step: int = 2) -> Any:
        if step > 4 or not has("avx512bw"):
            return scattered()
        return _either(builder, steps_by(step), partial(every, step), partial(not_a_run, 2 * step))

    # A computed index is often a run all the same, as inside a padded row, or has a stride of 2 or 4.
    return _either(builder, steps_by(1), lambda: _load_run(builder, p, base, first, mask), not_a_run)


def _decoded(builder: Any, p: Pointer, raw: Any) -> Any:
    if p.kind == "int":
        return builder.sext(raw, like(raw, I64))
    return raw if p.type == "f32" else widen(builder, raw, p.type)


def _encoded(builder: Any, p: Pointer, value: Any) -> Any:
    if p.kind == "int":
        return builder.trunc(value, like(value, p.element))
    return value if p.type == "f32" else narrow(builder, value, p.type)


@builtin
def load(_: Any, p: Any, index: Any, mask: Any) -> Any:
    lanes = has_lanes(index, mask)

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        base = values[0]
        wanted = coerce(context, builder, values[2], mask, "bool", lanes)
        if index == RAMP and not has_lanes(mask):  # a branch, which LLVM lifts out of the loop over columns
            whole = partial(builder.load, _vector_at(builder, base, values[1]), align=p.size)
            is_wanted = coerce(context, builder, values[2], mask, "bool", False)
            return _decoded(builder, p, _either(builder, is_wanted, whole, partial(wide(p.element), None)))
        if index == RAMP:
            return _decoded(builder, p, _load_run(builder, p, base, values[1], wanted))
        at = coerce(context, builder, values[1], index, "int", lanes)
        if lanes:
            return _decoded(builder, p, _gather(builder, p, base, at, wanted))
        raw = _either(builder, wanted, lambda: builder.load(builder.gep(base, [at])), lambda: p.element(0))
        return _decoded(builder, p, raw)

    return numba_type(p.kind, lanes)(p, index, mask), codegen


@builtin
def pick(_: Any, p: Any, index: Any) -> Any:
    """A load from a table of sixteen f32. Where that fits a register, it is one shuffle."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        at = coerce(context, builder, values[1], index, "int", has_lanes(index))
        if not has_lanes(index):
            return builder.load(builder.gep(values[0], [at]))
        whole = builder.load(_vector_at(builder, values[0], I64(0)), align=4)
        at = builder.trunc(at, wide(I32))
        if has("avx512f"):
            return llvm_call(builder, "llvm.x86.avx512.permvar.sf.512", whole.type, whole, at)
        picked = whole
        for lane in map(I32, range(LANES)):
            value = builder.load(builder.gep(values[0], [builder.extract_element(at, lane)]))
            picked = builder.insert_element(picked, value, lane)
        return picked

    return numba_type("float", has_lanes(index))(p, index), codegen


def _store_run(builder: Any, p: Pointer, place: Any, raw: Any, mask: Any, bypass: bool) -> None:
    def masked() -> Any:
        name = f"llvm.masked.store.{suffix(raw.type)}.p0"
        return llvm_call(builder, name, ir.VoidType(), raw, place, I32(p.size), mask)

    def cached() -> Any:
        if has("avx512bw"):
            return masked()
        return _either(builder, _all(builder, mask), lambda: builder.store(raw, place, align=p.size), masked)

    def streamed() -> Any:
        stored = builder.store(raw, place, align=min(p.size * LANES, 64))
        stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
        return stored

    if bypass:
        _either(builder, _all(builder, mask), streamed, masked)
    else:
        cached()


def _store(p: Pointer, index: Any, value: Any, mask: Any, bypass: bool = False) -> Any:
    lanes = has_lanes(index, value, mask)

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        base = values[0]
        wanted = coerce(context, builder, values[3], mask, "bool", lanes)
        raw = _encoded(builder, p, coerce(context, builder, values[2], value, p.kind, lanes))
        if index == RAMP:
            _store_run(builder, p, _vector_at(builder, base, values[1]), raw, wanted, bypass)
            return
        at = coerce(context, builder, values[1], index, "int", lanes)
        if lanes:
            name = f"llvm.masked.scatter.{suffix(raw.type)}.v{LANES}p0"
            places = _each_address(builder, p, base, at)
            llvm_call(builder, name, ir.VoidType(), raw, places, I32(p.size), wanted)
        else:
            with builder.if_then(wanted):
                builder.store(raw, builder.gep(base, [at]))

    return codegen


@builtin
def store(_: Any, p: Any, index: Any, value: Any, mask: Any) -> Any:
    return types.void(p, index, value, mask), _store(p, index, value, mask)


@builtin
def stream(_: Any, p: Any, index: Any, value: Any, mask: Any) -> Any:
    """A store that goes past the cache, and so does not read the line first. Its ramp must be aligned."""
    return types.void(p, index, value, mask), _store(p, index, value, mask, bypass=True)


@builtin
def misalignment(_: Any, p: Any) -> Any:
    """Elements from the last vector boundary to the pointer."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.urem(builder.udiv(builder.ptrtoint(values[0], I64), I64(p.size)), I64(LANES))

    return types.int64(p), codegen


def fetch_into(builder: Any, level: int, place: Any) -> None:
    """Start to read a line into that level of the cache."""
    place = builder.bitcast(place, cgutils.voidptr_t)
    llvm_call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(4 - level), I32(1))


@builtin
def prefetch(_: Any, p: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        fetch_into(builder, 2, values[0])

    return types.void(p), codegen


@builtin
def look_ahead(_: Any, p: Any, index: Any, nbytes: Any) -> Any:
    """Fetch what lies that far beyond a run. Any other index does nothing."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        if index == RAMP:
            start = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t)
            fetch_into(builder, 1, builder.gep(start, [values[2]]))

    return types.void(p, index, types.int64), codegen


@builtin
def transpose(_: Any, dst: Any, dst_pitch: Any, src: Any, src_pitch: Any, lines: Any, length: Any) -> Any:
    """Turn up to 16 lines of up to 16 elements into a 16 × 16 block, in registers. Zeros fill it."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        out, out_pitch, base, pitch, count, width = values
        inside = builder.icmp_signed("<", iota(), repeated(builder, width))
        rows = []
        for line in range(LANES):
            mask = builder.select(
                builder.icmp_signed("<", I64(line), count), inside, ir.Constant(wide(BIT), None)
            )
            rows.append(_load_run(builder, src, base, builder.mul(pitch, I64(line)), mask))
        for side in (1, 2, 4, 8):  # squares of each side change places, which suits narrower registers too
            early = [lane + (LANES - side if lane & side else 0) for lane in range(LANES)]
            orders = wide(I32)(early), wide(I32)([lane + side for lane in early])
            rows = [
                builder.shuffle_vector(rows[k & ~side], rows[k | side], orders[bool(k & side)])
                for k in range(LANES)
            ]
        for line, row in enumerate(rows):
            converted = row if dst == src else _encoded(builder, dst, _decoded(builder, src, row))
            place = _vector_at(builder, out, builder.mul(out_pitch, I64(line)))
            builder.store(converted, place, align=dst.size)

    return types.void(dst, types.int64, src, types.int64, types.int64, types.int64), codegen
