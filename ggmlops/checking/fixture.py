"""One node's memory, filled with valid inputs and fenced with guard bytes."""

import zlib

import numpy as np

from ..core.arrays import ALIGNMENT
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED, Array, dtype_of
from ..quants import decode, encode
from ..quants.noise import random_blocks
from ..runtime.backend import BAD_INDEX_BYTES, Call, Device, Region, Replay
from .values import POISON, UNIFORM, Kind, change

GUARD = 4 * ALIGNMENT  # bytes on each side of every buffer


def noise(tensor: Tensor, random: np.random.Generator) -> Array:
    shape = tensor.layout.blocks[::-1]
    dtype = dtype_of(tensor.type)
    if tensor.type in QUANTISED:
        return random_blocks(tensor.type, shape, random)
    if tensor.type in FLOATS:
        values = random.random(shape, np.float32)
        values *= 2
        values -= 1
        return values
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


class Fixture:
    """Poison lies wherever no source does: in guards, in the gaps of views, and in a new result."""

    def __init__(self, node: Tensor, seed: int = 0) -> None:
        self.node = node
        self.updated: list[Array] = []  # what the last run left in the sources that the node updates
        roots = dict.fromkeys(tensor.root for tensor in (*node.parents, node))
        self.memory = {root: np.full(root.layout.nbytes + 2 * GUARD, POISON, np.uint8) for root in roots}
        self._seed = seed
        self._bound: dict[Device, tuple[Call, Replay | None]] = {}
        self.draw(UNIFORM)

    def draw(self, kind: Kind) -> None:
        """Fill the sources. The same node gets the same values wherever it stands in a run."""
        node = self.node
        random = np.random.default_rng([self._seed, zlib.crc32(repr((node.op.name, node.layout)).encode())])
        drawn = node.op.draw(node, random) if node.op.draw else {}
        for index, source in enumerate(node.src):
            if source is None or source is node:
                continue
            if source.root.store:
                self.memory[source.root][GUARD:-GUARD] = source.root.store.read()
            else:
                values = drawn[index] if index in drawn else noise(source, random)
                self.values(source)[...] = encode(np.asarray(values), source.type)
        change(node, self.sources, kind, random)

    def values(self, tensor: Tensor) -> Array:
        """A tensor's elements, or its quantised blocks, before the node runs."""
        return tensor.layout.array(self.memory[tensor.root], GUARD + tensor.view_offs)

    @property
    def sources(self) -> list[Array | None]:
        return [source and self.values(source) for source in self.node.src]

    def upload(self, device: Device) -> Call:
        def put(data: Array) -> Region:
            buffer = device.allocate(data.size)
            device.write(buffer, 0, data)
            return Region(buffer, GUARD)

        regions = {root: put(data) for root, data in self.memory.items()}
        dst, *src = (
            regions[each.root].moved(each.view_offs) if each else None for each in (self.node, *self.node.src)
        )
        assert dst
        scratch_bytes = device.backend.scratch_bytes(self.node)
        scratch = put(np.full(scratch_bytes + 2 * GUARD, POISON, np.uint8)) if scratch_bytes else None
        fault = put(np.zeros(GUARD + BAD_INDEX_BYTES, np.uint8)) if self.node.can_fault else None
        return Call(self.node, dst, src, scratch, fault, device=device)

    def _ready(self, device: Device) -> tuple[Call, Replay | None]:
        """The node is bound once on each device. Later runs only set its memory again."""
        if device not in self._bound:
            call = self.upload(device)
            self._bound[device] = call, device.bind([call]) if self.node.layout.count else None
            return self._bound[device]
        call, _ = self._bound[device]
        for root, region in self._regions(call).items():
            device.write(region.buffer, 0, self.memory[root])
        if call.scratch:
            device.write(*call.scratch, np.full(device.backend.scratch_bytes(self.node), POISON, np.uint8))
        return self._bound[device]

    def _regions(self, call: Call) -> dict[Tensor, Region]:
        tensors = zip((self.node, *self.node.src), (call.dst, *call.src), strict=True)
        return {tensor.root: region for tensor, region in tensors if region}

    def run(self, device: Device) -> tuple[Array, str | None]:
        """The device's result, and what it wrote that it should not have."""
        node = self.node
        call, replay = self._ready(device)
        if replay:
            replay()
        device.wait()
        after = {
            root: device.read(region.buffer, 0, self.memory[root].size)
            for root, region in self._regions(call).items()
        }
        results = []
        for target in (node, *node.updated):
            written = target.layout.array(after[target.root], GUARD + target.view_offs)
            results.append(decode(written.copy(), target.type))
            written[...] = self.values(target)
        result, *self.updated = results
        places = [("outside the result", node)]
        for index, (name, source) in enumerate(zip(node.op.sources, node.src, strict=False)):
            places.append(
                (f"{'outside' if index in node.op.updates else 'into'} the source {name.rstrip('?')}", source)
            )
        for place, tensor in places:
            if tensor and not np.array_equal(after[tensor.root], before := self.memory[tensor.root]):
                return result, f"wrote {place}, {_first_change(after[tensor.root], before)}"
        if call.scratch:
            ends = (0, GUARD + device.backend.scratch_bytes(node))
            if any((device.read(call.scratch.buffer, end, GUARD) != POISON).any() for end in ends):
                return result, "wrote outside its scratch memory"
        if call.fault and device.read(call.fault.buffer, 0, GUARD + BAD_INDEX_BYTES).any():
            return result, "reported an index out of range"
        return result, None


def _first_change(after: Array, before: Array) -> str:
    return f"first at byte {int(np.argmax(after != before)) - GUARD}"
