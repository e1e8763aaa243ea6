"""Products of one input, such as attention's Q, K and V, on a backend that runs launches side by side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..codegen.matmul import MatMul
from ..runtime.kernel_table import fusion_of
from ..runtime.task import SCRATCH
from .arena import Block
from .steps import Place, Run, Step


def with_siblings_together(steps: Sequence[Step]) -> list[Step]:
    """Each such product moves up to the first. Alive at once, their results then share no memory."""
    if all(
        fusion_of(device.backend).side_by_side == 1 for device in {step.device for step in steps} if device
    ):
        return list(steps)
    steps = _prepared_once(steps)
    turns: list[int] = []
    last_write: dict[Block, int] = {}
    last_use: dict[Block, int] = {}
    first_reader: dict[Place, int] = {}
    sharing = Counter[int]()
    for turn, step in enumerate(steps):
        if isinstance(step, Run) and isinstance(step.task, MatMul) and (room := _side_by_side(step)) > 1:
            ready = max(
                *(last_write.get(block, 0) for block in step.blocks),
                *(last_use.get(block, 0) for block in step.written),
            )
            b = step.places[step.task.b.operand.slot]
            if b not in first_reader or first_reader[b] < ready or sharing[first_reader[b]] == room:
                first_reader[b] = turn
            turn = first_reader[b]
            sharing[turn] += 1
        turns.append(turn)
        last_write |= dict.fromkeys(step.written, turn)
        last_use |= {block: max(turn, last_use.get(block, 0)) for block in step.blocks}
    return [step for _, step in sorted(zip(turns, steps, strict=True), key=lambda pair: pair[0])]


def _side_by_side(run: Run) -> int:
    return fusion_of(run.device.backend).side_by_side


def _prepared_once(steps: Sequence[Step]) -> list[Step]:
    """Without the launches that would only fill their node's scratch with what an earlier one's holds."""
    writers = Counter(block for step in steps for block in step.written)
    versions = Counter[Block]()
    filled: dict[object, Block] = {}
    replaced: dict[Block, Block] = {}
    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Run) and step.task and _side_by_side(step) > 1:
            scratch = step.places.get(SCRATCH)
            if (
                scratch
                and step.written == [scratch.block]
                and writers[scratch.block] == 1
                and not step.index_reader
            ):
                sources = [
                    (*place, versions[place.block]) for slot, place in step.places.items() if slot >= 0
                ]
                earlier = filled.setdefault((step.task, *sources), scratch.block)
                if earlier is not scratch.block:
                    replaced[scratch.block] = earlier
                    continue
            places = {
                slot: Place(replaced.get(block, block), offset)
                for slot, (block, offset) in step.places.items()
            }
            step = replace(step, places=places)
        kept.append(step)
        versions.update(step.written)
    return kept
