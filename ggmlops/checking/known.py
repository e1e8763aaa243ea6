"""Where ggml's answer is defined but other than ours, or where ggml leaves the choice to each backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..graph import Tensor
from ..quants import decode
from ..types import Array, round_to


class Difference(NamedTuple):
    words: str
    # (node, ggml's result, the reference's, *sources) -> where ggml's is allowed although it is not ours
    excuses: Callable[..., Array]


def _clamped_otherwise(node: Tensor, got: Array, want: Array, a: Array) -> Array:
    low, high = round_to(np.array([node.params.min, node.params.max]), node.type)
    return np.asarray(((a != a) | (low > high)) & ((got == low) | (got == high)))


def _beyond_i32(node: Tensor, got: Array, want: Array, a: Array, *_: Array) -> Array:
    is_inside = np.abs(a.astype(np.float64)) < 2**31
    return np.asarray(~is_inside.reshape(got.shape) & (node.type == "i32" != node.src[0].type))


def _not_finite(node: Tensor, got: Array, want: Array, *sources: Array) -> Array:
    width = got.shape[-1]  # a GLU of one source reads its halves, and leaves out an odd last column
    operands = sources if sources[0].shape == got.shape else np.split(sources[0][..., : 2 * width], 2, -1)
    return np.asarray(~np.all([np.isfinite(each) for each in operands], 0))


def _wholly_masked(node: Tensor, got: Array, want: Array, *_: Array) -> Array:
    return np.asarray((np.isnan(got) & (want == 0)).all(-1, keepdims=True))


def _other_q8_tie(node: Tensor, got: Array, want: Array, *_: Array) -> Array:
    """One step off, and rarely: any other way of rounding would move far more codes."""
    theirs, ours = got.reshape(-1, 32), want.reshape(-1, 32)
    is_near = np.abs(theirs - ours) <= np.abs(ours).max(1, keepdims=True) / 126
    return np.asarray(is_near.reshape(got.shape) & ((got != want).mean() < 0.05))


def select_alike(a: Array, got: Array, want: Array, *, in_order: bool = True) -> Array:
    """For each index in `got`, whether its row is distinct indices into `a` that select what `want`'s do.

    NaN has no place in ggml's order, so in a row with one any distinct indices will do.
    """
    rows = a.reshape(-1, a.shape[-1])
    theirs, ours = (indices.reshape(len(rows), -1) for indices in (got, want))
    is_valid = (theirs >= 0) & (theirs < rows.shape[1]) & (np.diff(np.sort(theirs), prepend=-1) > 0)
    selected = [np.take_along_axis(rows, np.where(is_valid, each, 0), 1) for each in (theirs, ours)]
    first, second = selected if in_order else map(np.sort, selected)
    is_alike = (first == second) | (rows != rows).any(1, keepdims=True)
    return np.repeat((is_valid & is_alike).all(1), theirs.shape[1]).reshape(got.shape)


def _unwritten_states(node: Tensor, got: Array, *_: Array) -> Array:
    is_ssm, count = node.op.name == "SSM_SCAN", node.params.K
    values = node.src[1 if is_ssm else 2]
    outputs, tokens = values.layout.count, values.ne[2]
    written = min(tokens, count if is_ssm or tokens <= count else 1)
    end: int = outputs + written * (got.size - outputs) // count
    return np.arange(got.size).reshape(got.shape) >= end


_SNAPSHOTS = Difference("ggml leaves some snapshots of the state unwritten", _unwritten_states)
_TIES = Difference(
    "ggml puts ties and NaN in any order", lambda node, got, want, a: select_alike(a, got, want)
)
_NOT_FINITE = Difference("ggml's activations promise nothing for NaN or an infinity", _not_finite)

_Q8_TIES = Difference("ggml's fast q8_0 encoder rounds ties otherwise than its reference", _other_q8_tie)

# By the name of the op, or of its group.
DIFFERENCES = {
    "CLAMP": Difference("ggml may give either bound for NaN, or if min > max", _clamped_otherwise),
    "CPY": Difference("ggml's cast to i32 neither saturates nor turns NaN into 0", _beyond_i32),
    "SSM_SCAN": _SNAPSHOTS,
    "GATED_DELTA_NET": _SNAPSHOTS,
    "SOFT_MAX": Difference("ggml gives NaN for a wholly masked row", _wholly_masked),
    **dict.fromkeys(("UNARY", "GLU", "LEAKY_RELU"), _NOT_FINITE),
    **dict.fromkeys(("ARGMAX", "ARGSORT"), _TIES),
    "TOP_K": Difference(
        "ggml's TOP_K is in no set order",
        lambda node, got, want, a: select_alike(a, got, want, in_order=False),
    ),
}


def excused(node: Tensor, sources: Sequence[Array | None], got: Array, want: Array) -> tuple[Array, str]:
    """ggml's result with our answer wherever a known difference explains its own, and that difference."""
    is_encoding_q8 = node.type == "q8_0" and any(source.type != "q8_0" for source in node.parents)
    difference = _Q8_TIES if is_encoding_q8 else DIFFERENCES.get(node.op.group or node.op.name)
    if difference is None:
        return got, ""
    values = [
        decode(each, source.type) for source, each in zip(node.src, sources, strict=True) if each is not None
    ]
    with np.errstate(invalid="ignore"):
        return np.where(difference.excuses(node, got, want, *values), want, got), difference.words
