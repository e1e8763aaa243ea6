"""Runs a program's graphs: a schedule for each structure, bound to each set of addresses that it comes with.

Weights, caches, inputs and wanted results stay where the program put them. Everything else lies in an arena
of ours, so the way in which ggml reuses its memory does not hinder fusion.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeVar

from ..core.errors import GraphError
from ..core.tensor import Tensor
from ..planning.arena import Arena
from ..planning.bad_indices import BadIndices
from ..planning.bind import Binder, Buffers
from ..planning.placement import Placement, place
from ..planning.schedule import Schedule
from ..runtime.backend import Copy, Device, Replay, Target
from ..runtime.discovery import open_device, targets
from .graphs import Imported, Root, Sent, import_graph
from .memory import Memory

_MOST_GRAPHS = 64  # that are kept, planned and bound
_Value = TypeVar("_Value")


class Planned(NamedTuple):
    imported: Imported
    placement: Placement
    schedule: Callable[[tuple[Tensor, ...]], Schedule]  # by the roots that are worked on in a copy


class Bound(NamedTuple):
    replays: Sequence[Replay]
    bad_indices: BadIndices
    placement: Placement
    nodes: int
    addresses: Sequence[int]

    def run(self) -> None:
        self.bad_indices.expect()
        for replay in self.replays:
            replay()


class Runner:
    def __init__(self, device: Device, memory: Memory) -> None:
        self._device = device
        self._memory = memory
        self._targets = [device.target, *(open_device(each).target for each in targets(device.name)[1:])]
        self._arenas: dict[Target, Buffers] = {}  # all graphs share them, since they take turns
        self._planned: OrderedDict[Hashable, Planned] = OrderedDict()
        self._bound: OrderedDict[Hashable, Bound] = OrderedDict()
        self._by_digest: OrderedDict[Hashable, Hashable] = OrderedDict()
        self._running: set[BadIndices] = set()

    def start(self, bound: Bound) -> None:
        self._running.add(bound.bad_indices)
        bound.run()

    def wait(self) -> None:
        """For all that is queued. Raises if a graph has met a bad index."""
        running, self._running = self._running, set()
        if not running:
            self._device.wait()
        if words := [found for each in running if (found := each.wait())]:
            raise GraphError(words[0])

    def seen_before(self, digest: int) -> Bound | None:
        if (key := self._by_digest.get(digest)) not in self._bound:
            return None
        self._bound.move_to_end(key)
        return self._bound[key]

    def prepare(self, sent: Sent, digest: int) -> Bound:
        planned = _kept(self._planned, sent.structure.tobytes(), partial(self._plan, sent))
        starts = sent.tensors["data"][[root.row for root in planned.imported.roots.values()]]
        addresses = dict(zip(planned.imported.roots, starts.tolist(), strict=True))
        key = planned.imported.graph, starts.tobytes()
        if digest:
            self._by_digest.pop(digest, None)  # a graph that is planned again has another key
            _kept(self._by_digest, digest, lambda: key)
        return _kept(self._bound, key, partial(self._bind, planned, addresses))

    def forget(self, freed: range) -> None:
        for key in [
            key for key, bound in self._bound.items() if any(each in freed for each in bound.addresses)
        ]:
            del self._bound[key]

    def _plan(self, sent: Sent) -> Planned:
        imported = import_graph(sent)
        placement = place(imported.nodes, self._targets)

        @cache
        def schedule(copied: tuple[Tensor, ...]) -> Schedule:
            return Schedule(placement, copied, given=imported.roots.keys() - set(copied))

        return Planned(imported, placement, schedule)

    def _bind(self, planned: Planned, addresses: Mapping[Tensor, int]) -> Bound:
        schedule = planned.schedule(_overwriting(planned.imported.roots, addresses))
        used = [each for each in self._targets if each == self._targets[0] or schedule.arenas[each].nbytes]
        devices = {target: open_device(target) for target in used}
        regions = {root: self._memory.region(start, root.layout.nbytes) for root, start in addresses.items()}
        bad_indices = BadIndices(
            {device: schedule.index_readers(each) for each, device in devices.items()}, ()
        )
        arenas = {target: self._arena(device, schedule.arenas[target]) for target, device in devices.items()}
        data = {(root, self._device.target): region for root, region in regions.items()}
        binder = Binder(devices, arenas, data, bad_indices.regions)
        inputs = [(root, block) for root, block in schedule.inputs.items() if root in regions]
        before = [Copy(binder.region(block), regions[root], block.nbytes) for root, block in inputs]
        after = [
            Copy(regions[root], binder.region(block), block.nbytes)
            for root, block in schedule.outputs.items()
        ]
        replays = [
            *([self._device.bind(before)] if before else []),
            *(replay for split in schedule.splits for replay in binder.bind(split)),
            *([self._device.bind(after)] if after else []),
        ]
        nodes = len(planned.imported.graph.effects)
        return Bound(replays, bad_indices, planned.placement, nodes, list(addresses.values()))

    def _arena(self, device: Device, arena: Arena) -> Buffers:
        if device.target not in self._arenas or self._arenas[device.target].arena.nbytes < arena.nbytes:
            self._bound.clear()  # which lets the old one go
            self._arenas.pop(device.target, None)
            self._arenas[device.target] = Buffers.on(device, arena)
        return self._arenas[device.target]


def _kept(values: OrderedDict[Hashable, _Value], key: Hashable, make: Callable[[], _Value]) -> _Value:
    if key not in values:
        values[key] = make()
        if len(values) > _MOST_GRAPHS:
            values.popitem(last=False)
    values.move_to_end(key)
    return values[key]


def _overwriting(roots: Mapping[Tensor, Root], addresses: Mapping[Tensor, int]) -> tuple[Tensor, ...]:
    """The written roots that share memory with another, in the order of their last writes.

    ggml's order keeps them apart, and a plan's need not. So they are made in the arena, and copied last.
    """
    sharing: set[Tensor] = set()
    furthest, end = None, 0
    for root in sorted(addresses, key=addresses.__getitem__):
        if furthest and addresses[root] < end:
            sharing |= {root, furthest}
        if addresses[root] + root.layout.nbytes > end:
            furthest, end = root, addresses[root] + root.layout.nbytes
    written = [root for root in roots if root in sharing and roots[root].written_at >= 0]
    return tuple(sorted(written, key=lambda root: roots[root].written_at))
