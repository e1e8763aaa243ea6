"""A node's right answer, by its op's NumPy reference."""

from collections.abc import Sequence

import numpy as np

from ..quants import decode, encode
from .errors import GraphError
from .tensor import Tensor
from .types import INTEGERS, Array, dtype_of

_NEAR_TIE = 2**-21


def expected(node: Tensor, sources: Sequence[Array | None], got: Array | None = None) -> Array:
    """A node's result from four-axis arrays: computed in f64, and rounded once.

    Quantised sources are given as blocks, and a quantised result comes back decoded. Kernels compute in f32,
    which cannot tell on which side of a tie in f16 or bf16 a value lies if it is within a few f32 steps of
    it. There, the neighbour that `got` has is right too.
    """
    return decode(rounded(node, node, exact_values(node, operands(node, sources))[0], got), node.type)


def stored_results(node: Tensor, sources: Sequence[Array | None]) -> list[Array]:
    """The result, and then each source that the node updates, as new arrays of elements or of blocks."""
    written = zip((node, *node.updated), exact_values(node, operands(node, sources)), strict=True)
    return [rounded(node, target, exact).copy() for target, exact in written]


def _operand(node: Tensor, source: Tensor, stored: Array) -> Array:
    if not node.op.tolerance:  # an exact op moves blocks of its own type as they are
        return stored if source.type == node.type else decode(stored, source.type)
    return stored if source.type in INTEGERS else decode(stored, source.type).astype(np.float64)


def operands(node: Tensor, sources: Sequence[Array | None]) -> list[Array | None]:
    """The sources as the op's reference takes them."""
    given = zip(node.src, sources, strict=True)
    return [None if array is None else _operand(node, source, array) for source, array in given]


def exact_values(node: Tensor, given: Sequence[Array | None]) -> list[Array]:
    """The result, and then each source that the node updates, from its operands and not yet rounded."""
    assert node.op.reference is not None
    if node.layout.count == 0:
        return [np.empty(each.layout.blocks[::-1], dtype_of(each.type)) for each in (node, *node.updated)]
    with np.errstate(all="ignore"):
        values = node.op.reference(node, *given)
    return [np.asarray(each) for each in (values if node.updated else [values])]


def rounded(node: Tensor, target: Tensor, exact: Array, got: Array | None = None) -> Array:
    with np.errstate(all="ignore"):
        result = encode(exact, target.type) if target.layout.count else exact
    if result.shape != (shape := target.layout.blocks[::-1]):
        raise GraphError(f"{node.op.name}'s reference gave the shape {result.shape}, not {shape}")
    if got is not None and node.op.tolerance and target.type in ("f16", "bf16"):
        other = differences(got, result)
        low, high = (encode(exact[other] * (1 + side * _NEAR_TIE), target.type) for side in (-1, 1))
        result[other] = np.where((got[other] == low) | (got[other] == high), got[other], result[other])
    return result


def differences(got: Array, want: Array) -> Array:
    """Where the values differ. NaN equals NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray((got != want) & ((got == got) | (want == want)))
