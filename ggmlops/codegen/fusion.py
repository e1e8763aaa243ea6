"""Two tasks as one, so that what the first makes for the second never goes through memory.

One of them, the host, keeps its loops and its slots. The other's formula is restated in the host's indices.
Nothing here knows an op: whatever lowers to formulas can be fused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Protocol, runtime_checkable

from ..core.types import TYPES
from ..runtime.task import BAD_INDEX, Operand, Task
from .access import Access
from .affine import Affine, position
from .expr import COLUMN, INDEX, Expr, as_f16, from_bits, lift, restated, to_bits
from .map import Map
from .matmul import PRODUCT, SECOND_PRODUCT, MatMul
from .strided import Strided

_MOST_OPERANDS = 12  # each is a stream through memory and an argument
_MOST_WEIGHT = 600  # keeps compiling quick, and values in registers


class Fused(NamedTuple):
    """The guest's slots are raised by `shift`, except for the record of a bad index."""

    task: Task
    producer_is_host: bool
    shift: int


@runtime_checkable
class Reader(Task, Protocol):
    """A hand-written task that can work one of its sources out by a formula."""

    @property
    def reading(self) -> Map | None:
        """The load of that source, in place of a store."""

    def reading_by(self, formula: Map) -> Task: ...


@runtime_checkable
class RowReader(Task, Protocol):
    """A hand-written task that can work out a source of one row, by a formula that may sum over it."""

    @property
    def row(self) -> Strided | None: ...

    def row_by(self, formula: Map) -> Task: ...


def formulas(task: Task) -> Map | None:
    """The part of a task that is written as formulas, and does all its stores."""
    return task if type(task) is Map else task.epilogue_or_store if isinstance(task, MatMul) else None


@lru_cache(maxsize=4096)
def fuse(producer: Task, written: int, consumer: Task, read: tuple[tuple[int, int], ...]) -> Fused | None:
    """The producer fills its slot `written`. `read` has the consumer's slots in that memory, with offsets."""
    made = formulas(producer)
    skipped = dict(read)
    wanted = consumer if type(consumer) is Map else consumer.reading if isinstance(consumer, Reader) else None
    if made is None or wanted is None or any(x.detail.operand.slot == written for x in made.loads):
        return None
    if made.only_if is not None or wanted.only_if is not None:
        return None
    stores = [store for store in made.stores if store.detail.operand.slot == written]
    loads = [load for load in wanted.loads if load.detail.operand.slot in skipped]
    link = _Link(made, stores, wanted, loads, skipped)
    if isinstance(consumer, Reader):
        return _into_reader(link, consumer) if producer is made else None
    if not (link.is_in("f32", "i32") or link.is_in("i16")):
        return None

    if fused := link.into_producer(shift := _first_free_slot(producer) - BAD_INDEX):
        result = Fused(
            replace(producer, epilogue=fused) if isinstance(producer, MatMul) else fused, True, shift
        )
    elif producer is made and (fused := link.into_consumer(shift := _first_free_slot(consumer) - BAD_INDEX)):
        result = Fused(fused, False, shift)
    else:
        return None
    return result if _is_light(fused) else None


@lru_cache(maxsize=4096)
def pair(producer: MatMul, written: int, consumer: MatMul, read: tuple[tuple[int, int], ...]) -> Fused | None:
    """As `fuse`, for two products of the same `b`, where the second's epilogue reads the first's result.

    Any routes must be the same too, so the second's report of a bad one serves both.
    """
    if producer.second_a or consumer.second_a or _form(producer) != _form(consumer):
        return None
    made = producer.epilogue_or_store
    wanted = consumer.epilogue_or_store
    skipped = dict(read)
    loads = [load for load in wanted.loads if load.detail.operand.slot in skipped]
    stores = [store for store in made.stores if not producer.routes or store.detail.operand.slot != BAD_INDEX]
    link = _Link(made, stores, wanted, loads, skipped)
    shift = _first_free_slot(consumer) - BAD_INDEX
    if len(stores) != 1 or not link.is_in("f32") or not link.is_in_step:
        return None
    if any(x.detail.operand.slot == written for x in made.loads) or consumer.a.operand.slot in skipped:
        return None
    (value,) = restated(stores[0].args[1:], {PRODUCT: SECOND_PRODUCT}, _as_guest(shift))
    epilogue = Map(wanted.sizes, *restated(wanted.stores, dict.fromkeys(loads, value)))
    both = replace(consumer, epilogue=epilogue, second_a=_shifted(producer.a.operand, shift))
    return Fused(both, False, shift) if _is_light(epilogue) else None


@lru_cache(maxsize=4096)
def into_row(producer: Task, written: int, reader: Task, read: tuple[tuple[int, int], ...]) -> Fused | None:
    """As `fuse`, for a producer of one row, such as a norm."""
    if type(producer) is not Map or not isinstance(reader, RowReader) or (row := reader.row) is None:
        return None
    only_sums = all((each.detail, each.kind) == ("sum", "float") for each in producer.reductions)
    if not only_sums or producer.has_folds or len(producer.stores) != 1 or producer.only_if is not None:
        return None
    wanted = Map(row.sizes[:1], row.load([COLUMN]))
    link = _Link(producer, producer.stores, wanted, wanted.loads, dict(read))
    is_whole = producer.elements == producer.sizes[0] == row.sizes[0] and row.operand.slot in link.skipped
    if not (is_whole and link.is_in("f32") and link.is_in_step and _is_light(producer)):
        return None
    if any(x.detail.operand.slot == written for x in producer.loads):
        return None
    shift = max(_first_free_slot(reader), row.operand.slot + 1) - BAD_INDEX
    value = restated(producer.stores[0].args[1:], dict.fromkeys(INDEX[1:], lift(0)), _as_guest(shift))
    task = reader.row_by(Map(row.sizes[:1], *value))
    is_still_read = any(operand.slot in link.skipped for operand in task.operands)
    return None if is_still_read else Fused(task, False, shift)


def _form(product: MatMul) -> tuple[object, ...]:
    routes = product.routes and product.routes._replace(table=_without_slot(product.routes.table))
    return product.dst.sizes, product.precision, _without_slot(product.a), _without_slot(product.b), routes


def _without_slot(tensor: Strided) -> Strided:
    return replace(tensor, operand=replace(tensor.operand, slot=0))


def _into_reader(link: _Link, reader: Reader) -> Fused | None:
    if not link.loads or not (link.is_in("f32") or link.is_in("f16")):
        return None
    formula = link.into_consumer(shift := _first_free_slot(reader) - BAD_INDEX)
    if formula is None or not _is_light(formula):
        return None
    task = reader.reading_by(formula)
    is_still_read = any(operand.slot in link.skipped for operand in task.operands)
    return None if is_still_read else Fused(task, False, shift)


def _is_light(task: Map) -> bool:
    return len(task.operands) <= _MOST_OPERANDS and task.weight <= _MOST_WEIGHT


def _first_free_slot(task: Task) -> int:
    return max(0, *(operand.slot + 1 for operand in task.operands))


class _Link(NamedTuple):
    producer: Map
    stores: Sequence[Expr]
    consumer: Map
    loads: Sequence[Expr]
    skipped: Mapping[int, int]  # bytes, by slot

    def is_in(self, *types: str) -> bool:
        """Whether the value goes through memory only as these types, and plainly."""
        accesses = (*self.stores, *self.loads)
        return all(each.detail.operand.type in types and _is_plain(each) for each in accesses)

    @property
    def is_in_step(self) -> bool:
        """Whether each load is of the element that the producer stores at the same position."""
        stored = self._address(self.stores[0], self.producer)
        return stored is not None and all(self._address(load, self.consumer) == stored for load in self.loads)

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
            kept += restated(self.consumer.stores, indices | values, _as_guest(shift))
        return Map(self.producer.sizes, *kept, interior=self.producer.interior)

    def into_consumer(self, shift: int) -> Map | None:
        """Each load works its element out instead, unless the consumer would repeat that work."""
        producer, consumer = self.producer, self.consumer
        if producer.has_loops or producer.transposed or len(producer.stores) != 1:
            return None
        (store,) = self.stores
        values = {}
        numbering = self._address(store, producer)
        if numbering is None or not numbering.fills(self._count) or consumer.elements > self._count:
            return None
        for load in self.loads:
            address = self._address(load, consumer)
            if (indices := address and position(address, numbering)) is None:
                return None
            (made,) = restated(store.args[1:], indices, _as_guest(shift))
            values[load] = _as_loaded(made, load)
        return Map(consumer.sizes, *restated(consumer.stores, values), interior=consumer.interior)

    @property
    def _count(self) -> int:
        operands: list[Operand] = [store.detail.operand for store in self.stores]
        return max(operand.offset // TYPES[operand.type].size + operand.size for operand in operands)

    def _address(self, access: Expr, task: Map) -> Affine | None:
        """In elements from the start of the memory between the two tasks."""
        operand = access.detail.operand
        start = operand.offset + (self.skipped[operand.slot] if access.op == "load" else 0)
        found = Affine.of(access.args[0], task.sizes)
        return found and found._replace(offset=found.offset + start // TYPES[operand.type].size)


def _is_plain(access: Expr) -> bool:
    """Whether a load or a store always happens, and no integer wraps in it."""
    type = access.detail.operand.type
    is_store = access.op == "store"
    if len(access.args) > 1 + is_store:  # a condition could hide an address that is out of range
        return False
    if is_store and type in ("i32", "i16"):
        value = access.args[1]
        return (value.op, type) == ("to_bits", "i32") or (
            value.op == "load" and value.detail.operand.type == type
        )
    return True


def _as_loaded(value: Expr, load: Expr) -> Expr:
    """Moves take floats as their bits."""
    if load.detail.operand.type == "f16":
        return as_f16(value)
    return value if value.kind == load.kind else from_bits(value) if load.kind == "float" else to_bits(value)


def _as_guest(shift: int) -> Callable[[Expr], Expr]:
    def moved(expr: Expr) -> Expr:
        if expr.op == "near_edges":  # the host's interior is another
            return expr.args[0]
        if isinstance(expr.detail, Access) and (operand := expr.detail.operand).slot != BAD_INDEX:
            return Expr(expr.op, expr.kind, *expr.args, detail=Access(_shifted(operand, shift)))
        return expr

    return moved


def _shifted(operand: Operand, shift: int) -> Operand:
    return replace(operand, slot=operand.slot + shift)
