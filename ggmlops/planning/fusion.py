"""Which launches become one: a launch joins the only reader of what it makes."""

from collections import Counter
from collections.abc import Collection, Sequence

from ..codegen.fusion import formulas, fuse, pair
from ..codegen.matmul import MatMul
from ..runtime.kernel_table import KernelBackend, fusion_of
from ..runtime.task import SCRATCH
from .arena import Block
from .steps import Move, Run, Step

_MOST_NODES = 16  # a longer chain would gain little, and its formula would nest too deeply to print


def fused(steps: Sequence[Step], outputs: Collection[Block]) -> list[Step]:
    """The same work in fewer launches. A producer waits for its consumer, unless what it reads changes."""
    launches = [launch for step in steps for launch in _launches(step)]
    users = Counter(block for launch in launches for block in launch.blocks)
    order: dict[int, Step] = {}
    last_write: dict[Block, int] = {}

    def producer_for(consumer: Run, block: Block) -> Run | None:
        is_private = users[block] == 2 and not (block.stored or block.pinned or block in outputs)
        if not is_private or block not in last_write or block in consumer.written:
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
            if (producer := producer_for(consumer, block)) and (both := _joined(producer, consumer, block)):
                del order[last_write[block]]
                users.subtract(set(producer.blocks) & set(consumer.blocks))
                return grown(both)
        return consumer

    for now, launch in enumerate(launches):
        order[now] = grown(launch) if isinstance(launch, Run) else launch
        last_write |= dict.fromkeys(launch.written, now)
    return list(order.values())


def _launches(step: Step) -> list[Step]:
    """A node's tasks one by one, on a backend that takes fused ones."""
    if isinstance(step, Move) or not isinstance(backend := step.device.backend, KernelBackend):
        return [step]
    if not backend.fusion.producers:
        return [step]
    launches: list[Step] = []
    for task in backend.tasks(step.nodes[0]):
        slots = {operand.slot for operand in task.operands}
        made = formulas(task)
        places = {slot: place for slot, place in step.places.items() if slot in slots}
        stored = {store.detail.operand.slot for store in made.stores} if made else step.stored
        launches.append(step._replace(places=places, stored=stored, task=task))
    return launches


def _share_an_input(*launches: Run) -> bool:
    first, second = (isinstance(x.task, MatMul) and x.places.get(x.task.b.operand.slot) for x in launches)
    return bool(first) and first == second


def _joined(producer: Run, consumer: Run, between: Block) -> Run | None:
    fusion = fusion_of(consumer.device.backend)
    if not isinstance(producer.task, fusion.producers):
        return None
    written, read = (
        {slot: place.offset for slot, place in each.places.items() if place.block is between}
        for each in (producer, consumer)
    )
    if list(written.values()) != [0] or SCRATCH in written:  # scratch may be written in part
        return None
    if producer.index_reader and consumer.index_reader:  # a launch has one record of a bad index
        return None
    are_products = _share_an_input(producer, consumer)
    if are_products and not (fusion.can_pair(producer.task) and fusion.can_pair(consumer.task)):
        return None
    join = pair if are_products else fuse
    if (both := join(producer.task, *written, consumer.task, tuple(read.items()))) is None:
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
