"""Which launches become one: a launch joins the only reader of what it makes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache

from ..codegen.fusion import Fused, formulas, fuse, into_row, pair
from ..codegen.map import Map
from ..codegen.matmul import MatMul
from ..runtime.kernel_table import KernelBackend, fusion_of
from ..runtime.task import SCRATCH, Task
from .arena import Block
from .steps import Move, Place, Run, Step

_MOST_NODES = 16  # a longer chain would gain little, and its formula would nest too deeply to print


def fused(steps: Sequence[Step], outputs: Collection[Block]) -> list[Step]:
    """The same work in fewer launches. A producer waits for its consumer, unless what it reads changes."""
    launches = [launch for step in steps for launch in _launches(step)]
    users = Counter(block for launch in launches for block in launch.blocks)
    order: dict[int, Step] = {}
    last_write: dict[Block, int] = {}

    def producer_for(consumer: Run, block: Block) -> Run | None:
        if block.stored or block.pinned or block in outputs or block in consumer.written:
            return None
        producer = order[last_write[block]]
        if not isinstance(producer, Run) or producer.written != [block]:
            return None
        if len(producer.nodes) + len(consumer.nodes) > _MOST_NODES:
            return None
        for each in producer.blocks:
            if last_write.get(each, -1) > last_write[block] or each in consumer.written:
                return None
        return producer

    def grown(consumer: Run) -> Run:
        for block in consumer.blocks:
            producer = block in last_write and users[block] == 2 and producer_for(consumer, block)
            if producer and (both := _joined(producer, consumer, block)):
                del order[last_write[block]]
                for each in set(producer.blocks).intersection(consumer.blocks):
                    users[each] -= 1
                return grown(both)
        return consumer

    for now, launch in enumerate(launches):
        order[now] = grown(launch) if isinstance(launch, Run) else launch
        for block in launch.written:
            last_write[block] = now
    return list(order.values())


def with_rows_folded_in(steps: Sequence[Step], outputs: Collection[Block]) -> list[Step]:
    """A launch that makes one row goes, if each of its readers can work the row out for itself."""
    users = defaultdict(list)
    for turn, step in enumerate(steps):
        for block in step.blocks:
            users[block].append(turn)
    order = dict(enumerate(steps))
    for turn, producer in enumerate(steps):
        if not (isinstance(producer, Run) and isinstance(producer.task, Map) and len(producer.written) == 1):
            continue
        (block,) = producer.written
        first, *later = users[block]
        if (
            block.stored
            or block.pinned
            or block in outputs
            or first != turn
            or not later
            or producer.index_reader
        ):
            continue
        readers = [_folded_in(producer, order[each], block) for each in later]
        if not all(readers):
            continue
        changed = {each for step in steps[turn + 1 : later[-1] + 1] for each in step.written}
        if changed.isdisjoint(producer.blocks):
            order.update(zip(later, filter(None, readers), strict=True))
            del order[turn]
    return list(order.values())


def _folded_in(producer: Run, reader: Step, between: Block) -> Run | None:
    if not isinstance(reader, Run) or reader.device != producer.device:
        return None
    (slot, start), *others = _slots_in(producer, between)
    both = None if start or others else into_row(producer.task, slot, reader.task, _slots_in(reader, between))
    return both and _as_run(both, producer, reader, between)


def _launches(step: Step) -> list[Step]:
    """A node's tasks one by one, on a backend that takes fused ones."""
    if isinstance(step, Move) or not isinstance(backend := step.device.backend, KernelBackend):
        return [step]
    if not backend.fusion.producers:
        return [step]
    launches: list[Step] = []
    for task in backend.tasks(step.nodes[0]):
        slots, stored = _slots(task)
        places = {slot: place for slot, place in step.places.items() if slot in slots}
        launches.append(Run(step.device, step.nodes, places, stored or step.stored, task))
    return launches


@lru_cache(maxsize=4096)
def _slots(task: Task) -> tuple[set[int], set[int]]:
    """Those that it uses, and those that its formulas write."""
    stores = made.stores if (made := formulas(task)) else ()
    return {operand.slot for operand in task.operands}, {store.detail.operand.slot for store in stores}


def _inputs(launch: Run) -> list[Place]:
    """Of a product: its columns, and any routes."""
    if not isinstance(task := launch.task, MatMul):
        return []
    return [launch.places[each.operand.slot] for each in (task.b, task.routes and task.routes.table) if each]


def _slots_in(launch: Run, block: Block) -> tuple[tuple[int, int], ...]:
    """Each with its offset."""
    return tuple([(slot, offset) for slot, (each, offset) in launch.places.items() if each is block])


def _has_one_record(producer: Run, consumer: Run, are_products: bool) -> bool:
    """A launch has one record of a bad index. Two products with the same routes meet the same one."""
    if not (producer.index_reader and consumer.index_reader):
        return True
    return are_products and len(_inputs(consumer)) == 2


def _joined(producer: Run, consumer: Run, between: Block) -> Run | None:
    fusion = fusion_of(consumer.device.backend)
    if not isinstance(producer.task, fusion.producers):
        return None
    (slot, start), *others = _slots_in(producer, between)
    if start or others or slot == SCRATCH:  # scratch may be written in part
        return None
    are_products = bool(_inputs(consumer)) and _inputs(producer) == _inputs(consumer)
    if are_products and not (fusion.can_pair(producer.task) and fusion.can_pair(consumer.task)):
        return None
    join = pair if are_products else fuse
    if (both := join(producer.task, slot, consumer.task, _slots_in(consumer, between))) is None:
        return None
    return (
        _as_run(both, producer, consumer, between)
        if _has_one_record(producer, consumer, are_products)
        else None
    )


def _as_run(both: Fused, producer: Run, consumer: Run, between: Block) -> Run | None:
    if len(both.task.operands) > fusion_of(consumer.device.backend).most_operands:
        return None
    shifts = (0, both.shift) if both.producer_is_host else (both.shift, 0)
    places = {
        slot + shift: place
        for launch, shift in zip((producer, consumer), shifts, strict=True)
        for slot, place in launch.places.items()
        if place.block is not between
    }
    nodes = tuple(dict.fromkeys((*producer.nodes, *consumer.nodes)))
    stored = {slot + shifts[1] for slot in consumer.stored if slot in consumer.places}
    return Run(consumer.device, nodes, places, stored, both.task)
