"""Indices that kernels found out of range. A plan with no op that can fault has nothing to check."""

import numpy as np

from ..backend import FAULT_BYTES, Device, Region
from ..errors import GraphError
from ..graph import Tensor
from ..types import Array


class FaultRecords:
    """A record for each node of one device that can fault, side by side, so that one read serves all."""

    def __init__(self, device: Device, nodes: list[Tensor]) -> None:
        self._device, self._nodes, self._nbytes = device, nodes, FAULT_BYTES * len(nodes)
        self._buffer = device.allocate(self._nbytes)
        self.regions = {node: Region(self._buffer, FAULT_BYTES * k) for k, node in enumerate(nodes)}
        self._clear()

    def start_read(self) -> Array:
        return self._device.start_read(self._buffer, 0, self._nbytes)

    def take(self, read: Array) -> GraphError | None:
        """The error for the first node that faulted since the last call, if one did."""
        if not np.count_nonzero(read):
            return None
        records = read.view(np.int32).reshape(len(self._nodes), -1)
        for which in np.flatnonzero(records[:, 0]):
            self._clear()
            node = self._nodes[which]
            assert node.op.fault
            return GraphError(f"{node!r}: {node.op.fault(node, int(records[which, 1]))}")
        return None

    def _clear(self) -> None:
        self._device.write(self._buffer, 0, np.zeros(self._nbytes, np.uint8))
