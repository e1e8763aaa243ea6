"""A graph's right answer, by NumPy, and how far a result is from it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.arrays import checked_bytes
from ..core.graph import in_order
from ..core.reference import differences, stored_results
from ..core.tensor import Tensor
from ..core.types import Array
from ..quants import decode

CHUNK = 2**22  # elements compared at a time, to bound the f64 copies


def evaluate(outputs: Sequence[Tensor], inputs: Mapping[Tensor, Any] | None = None) -> list[Array]:
    """A whole graph by its ops' references, node by node. Tensors with data are read, never changed."""
    memory: dict[Tensor, Array] = {}

    def values(tensor: Tensor) -> Array:
        return tensor.layout.array(memory[tensor.root], tensor.view_offs)

    for node in in_order(outputs):
        if node.store:
            memory[node] = node.store.read().copy()
        elif inputs and node in inputs:
            memory[node] = checked_bytes(inputs[node], node.type, node.shape, f"input {node!r}").copy()
        elif node.root is node:
            memory[node] = np.zeros(node.layout.nbytes, np.uint8)
        if node.computes:
            results = stored_results(node, [source and values(source) for source in node.src])
            for target, result in zip((node, *node.updated), results, strict=True):
                values(target)[...] = result
    return [decode(values(output).copy(), output.type).reshape(output.shape) for output in outputs]


def nmse(got: Array, want: Array) -> float:
    """ggml's measure, sum((got - want)**2) / sum(want**2). Infinite if a non-finite value is not matched."""
    error = energy = 0.0
    got, want = got.reshape(-1), want.reshape(-1)
    for start in range(0, want.size, CHUNK):
        with np.errstate(invalid="ignore"):  # a faulty kernel can leave a signalling NaN
            mine, right = (array[start : start + CHUNK].astype(np.float64) for array in (got, want))
        if not (finite := np.isfinite(mine) & np.isfinite(right)).all():
            if differences(mine[~finite], right[~finite]).any():
                return float("inf")
            mine = mine[finite]
            right = right[finite]
        error += float(np.square(mine - right).sum())
        energy += float(np.square(right).sum())
    return error / energy if energy else float("inf") if error else 0.0
