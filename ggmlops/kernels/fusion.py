"""Two tasks as one, so that what the first makes for the second never goes through memory.

One of them, the host, keeps its loops and its slots. The other's formula is restated in the host's indices.
Nothing here knows an op: whatever lowers to formulas can be fused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from .affine import Affine, position
from .expr import Expr, from_bits, to_bits
from .products import MatMul
from .tasks import FAULT, Access, Map, Operand, Task

_MOST_OPERANDS = 12  # each is a stream through memory and an argument
_MOST_WEIGHT = 600  # keeps compiling quick, and values in registers


class Fused(NamedTuple):
    """The guest's slots are raised by `shift`, except for the record of faults."""

    task: Task
    producer_is_host: bool
    shift: int


def formulas(task: Task) -> Map | None:
    """The part of a task that is written as formulas, and does all its stores."""
    return task if type(task) is Map else task.finishing if isinstance(task, MatMul) else None


@lru_cache(maxsize=4096)
def fuse(producer: Task, written: int, consumer: Task, read: tuple[tuple[int, int], ...]) -> Fused | None:
    """The producer fills its slot `written`. `read` has the consumer's slots in that memory, with offsets."""
    made, skipped = formulas(producer), dict(read)
    if made is None or type(consumer) is not Map or any(x.detail.operand.slot == written for x in made.loads):
        return None
    if made.only_if is not None or consumer.only_if is not None:
        return None
    stores = [store for store in made.stores if store.detail.operand.slot == written]
    loads = [load for load in consumer.loads if load.detail.operand.slot in skipped]
    if not all(map(_is_exact, (*stores, *loads))):
        return None
    link = _Link(made, stores, consumer, loads, skipped)

    if fused := link.into_producer(shift := _first_free_slot(producer) - FAULT):
        result = Fused(
            replace(producer, finish=fused) if isinstance(producer, MatMul) else fused, True, shift
        )
    elif producer is made and (fused := link.into_consumer(shift := _first_free_slot(consumer) - FAULT)):
        result = Fused(fused, False, shift)
    else:
        return None
    return result if len(fused.operands) <= _MOST_OPERANDS and fused.weight <= _MOST_WEIGHT else None


def _first_free_slot(task: Task) -> int:
    return max(0, *(operand.slot + 1 for operand in task.operands))


class _Link(NamedTuple):
    producer: Map
    stores: Sequence[Expr]
    consumer: Map
    loads: Sequence[Expr]
    skipped: Mapping[int, int]  # bytes, by slot

    def into_producer(self, shift: int) -> Map | None:
        """Each store goes on to do the consumer's work for its element."""
        if self.consumer.has_loops or self.consumer.transposed:
            return None
        numbering, *others = (self._address(load, self.consumer) for load in self.loads)
        if numbering is None or not numbering.fills(self._count) or any(each != numbering for each in others):
            return None
        kept = [store for store in self.producer.stores if store not in self.stores]
        for store in self.stores:
            address = self._address(store, self.producer)
            indices = address and position(address, numbering)
            values = {load: _as_loaded(store.args[1], load) for load in self.loads}
            if indices is None:
                return None
            kept += _restated(self.consumer.stores, indices | values, _as_guest(shift))
        return Map(self.producer.sizes, *kept, interior=self.producer.interior)

    def into_consumer(self, shift: int) -> Map | None:
        """Each load works its element out instead, unless the consumer would repeat that work."""
        producer, consumer = self.producer, self.consumer
        if producer.has_loops or producer.transposed or len(producer.stores) != 1:
            return None
        (store,), values = self.stores, {}
        numbering = self._address(store, producer)
        if numbering is None or not numbering.fills(self._count) or consumer.elements > self._count:
            return None
        for load in self.loads:
            address = self._address(load, consumer)
            if (indices := address and position(address, numbering)) is None:
                return None
            (made,) = _restated(store.args[1:], indices, _as_guest(shift))
            values[load] = _as_loaded(made, load)
        return Map(consumer.sizes, *_restated(consumer.stores, values), interior=consumer.interior)

    @property
    def _count(self) -> int:
        operands: list[Operand] = [store.detail.operand for store in self.stores]
        return max(operand.offset // 4 + operand.size for operand in operands)

    def _address(self, access: Expr, task: Map) -> Affine | None:
        """In 4-byte elements from the start of the memory between the two tasks."""
        operand = access.detail.operand
        start = operand.offset + (self.skipped[operand.slot] if access.op == "load" else 0)
        found = Affine.of(access.args[0], task.sizes)
        return found and found._replace(offset=found.offset + start // 4)


def _is_exact(access: Expr) -> bool:
    """Whether a load or a store is of four bytes, always happens, and neither rounds nor wraps."""
    type, is_store = access.detail.operand.type, access.op == "store"
    if len(access.args) > 1 + is_store:  # a condition could hide an address that is out of range
        return False
    if is_store and type == "i32":
        value = access.args[1]
        return value.op == "to_bits" or (value.op == "load" and value.detail.operand.type == "i32")
    return type in ("f32", "i32")


def _as_loaded(value: Expr, load: Expr) -> Expr:
    """Moves take floats as their bits."""
    return value if value.kind == load.kind else from_bits(value) if load.kind == "float" else to_bits(value)


def _as_guest(shift: int) -> Callable[[Expr], Expr]:
    def moved(expr: Expr) -> Expr:
        if expr.op == "near_edges":  # the host's interior is another
            return expr.args[0]
        if isinstance(expr.detail, Access) and (operand := expr.detail.operand).slot != FAULT:
            return Expr(expr.op, expr.kind, *expr.args, detail=Access(_shifted(operand, shift)))
        return expr

    return moved


def _shifted(operand: Operand, shift: int) -> Operand:
    return replace(operand, slot=operand.slot + shift)


def _restated(
    exprs: Sequence[Expr],
    replacements: Mapping[Expr, Expr],
    change: Callable[[Expr], Expr] = lambda same: same,
) -> list[Expr]:
    done = dict(replacements)

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = change(expr.with_args([visit(each) for each in expr.args]))
        return done[expr]

    return [visit(expr) for expr in exprs]
