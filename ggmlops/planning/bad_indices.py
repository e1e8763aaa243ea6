"""Indices that kernels found out of range. A plan with no op that reads indices has nothing to check."""

import weakref
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..core.errors import GraphError
from ..core.tensor import Tensor
from ..core.types import Array
from ..runtime.backend import BAD_INDEX_BYTES, Device, Region
from ..runtime.store import Store
from ..runtime.threads import Lock


class _Records:
    """A record for each node of one device that reads indices, side by side, so that one read serves all."""

    def __init__(self, device: Device, nodes: list[Tensor]) -> None:
        self.device = device
        self._nodes = nodes
        self._nbytes = BAD_INDEX_BYTES * len(nodes)
        self._buffer = device.allocate(self._nbytes)
        self.regions = {node: Region(self._buffer, BAD_INDEX_BYTES * k) for k, node in enumerate(nodes)}
        self._clear()

    def start_read(self) -> Array:
        return self.device.start_read(self._buffer, 0, self._nbytes)

    def take(self, read: Array) -> str | None:
        """The words for the first node that met a bad index since the last call, if one did."""
        if not np.count_nonzero(read):
            return None
        records = read.view(np.int32).reshape(len(self._nodes), -1)
        for which in np.flatnonzero(records[:, 0]):
            self._clear()
            node = self._nodes[which]
            assert node.op.fault
            return f"{node!r}: {node.op.fault(node, int(records[which, 1]))}"
        return None

    def _clear(self) -> None:
        self.device.write(self._buffer, 0, np.zeros(self._nbytes, np.uint8))


class BadIndices:
    """Those of one plan. Each is raised once, to the first who asks for anything that its launch wrote."""

    def __init__(self, nodes: Mapping[Device, list[Tensor]], written: Sequence[Store]) -> None:
        self._devices = list(nodes)
        self._records = [_Records(device, each) for device, each in nodes.items() if each]
        self.regions = {node: region for each in self._records for node, region in each.regions.items()}
        self._written = written
        self._lock = Lock()
        self.is_unchecked = False

    def expect(self) -> None:
        """Call this before a launch."""
        if self._records:
            with self._lock:
                self.is_unchecked = True
                _unchecked.add(self)
                for store in self._written:
                    store.unchecked.add(self)

    def wait(self) -> str | None:
        """Wait for the plan's devices. Gives the words for a bad index since the last call, if any."""
        with self._lock:
            reads = [each.start_read() for each in self._records] if self.is_unchecked else []
            for device in self._devices:
                device.wait()
            if not reads:
                return None
            found = [each.take(read) for each, read in zip(self._records, reads, strict=True)]
            for store in self._written:
                store.unchecked.discard(self)
            _unchecked.discard(self)
            self.is_unchecked = False
            return next(filter(None, found), None)

    def raise_earlier(self) -> None:
        if words := self.wait():
            raise GraphError(f"{words}, in an earlier launch that wrote a tensor which is now read")


_unchecked: weakref.WeakSet[BadIndices] = weakref.WeakSet()  # mostly empty, which spares a look at each store


def raise_bad_indices_behind(stores: Iterable[Store]) -> None:
    if _unchecked:
        for store in stores:
            if store.unchecked:
                store.raise_bad_indices()
