"""Where ggml's answer is defined but other than ours, or where ggml leaves the choice to each backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.reference import differences
from ..core.tensor import Tensor
from ..core.types import QUANTISED, TYPES, Array, round_to
from ..quants import decode
from .rounding import Rounding

_F16_MAX = 65504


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


def _halves(got: Array, sources: Sequence[Array]) -> Sequence[Array]:
    width = got.shape[-1]  # a GLU of one source reads its halves, and leaves out an odd last column
    return sources if sources[0].shape == got.shape else np.split(sources[0][..., : 2 * width], 2, -1)


def _not_finite(node: Tensor, got: Array, want: Array, *sources: Array) -> Array:
    return np.asarray(~np.all([np.isfinite(each) for each in _halves(got, sources)], 0))


def _within_table(node: Tensor, got: Array, want: Array, *sources: Array) -> Array:
    """The argument, the table's entry and a product are each rounded. No entry exceeds its argument."""
    halves = [np.abs(each.astype(np.float64)) for each in _halves(got, sources)]
    gate, *rest = halves[::-1] if node.params.get("swapped") and len(sources) == 1 else halves
    value = rest[0] if rest else np.ones_like(gate)
    allowed = (gate * 2**-9 + 2**-24) * value + 2**-24 * (node.type == "f16")
    overflows = (gate > _F16_MAX) & ~np.isfinite(got)
    return np.asarray((np.abs(got.astype(np.float64) - want) <= allowed) | overflows)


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
    is_ssm = node.op.name == "SSM_SCAN"
    count = node.params.K
    values = node.src[1 if is_ssm else 2]
    outputs = values.layout.count
    tokens = values.ne[2]
    written = min(tokens, count if is_ssm or tokens <= count else 1)
    end: int = outputs + written * (got.size - outputs) // count
    return np.arange(got.size).reshape(got.shape) >= end


_SNAPSHOTS = Difference("ggml leaves some snapshots of the state unwritten", _unwritten_states)
_TIES = Difference(
    "ggml puts ties and NaN in any order", lambda node, got, want, a: select_alike(a, got, want)
)
_NOT_FINITE = Difference("ggml's activations promise nothing for NaN or an infinity", _not_finite)

_Q8_TIES = Difference("ggml's fast q8_0 encoder rounds ties otherwise than its reference", _other_q8_tie)

_TABLE = Difference("ggml takes this activation from a table of f16", _within_table)

# By the name of the op, or of its group.
DIFFERENCES = {
    "CLAMP": Difference("ggml may give either bound for NaN, or if min > max", _clamped_otherwise),
    "CPY": Difference("ggml's cast to i32 neither saturates nor turns NaN into 0", _beyond_i32),
    "SSM_SCAN": _SNAPSHOTS,
    "GATED_DELTA_NET": _SNAPSHOTS,
    "SOFT_MAX": Difference("ggml gives NaN for a wholly masked row", _wholly_masked),
    **dict.fromkeys(("UNARY", "GLU", "LEAKY_RELU"), _NOT_FINITE),
    **dict.fromkeys(("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK"), _TABLE),
    **dict.fromkeys(("ARGMAX", "ARGSORT"), _TIES),
    "TOP_K": Difference(
        "ggml's TOP_K is in no set order",
        lambda node, got, want, a: select_alike(a, got, want, in_order=False),
    ),
}


def excused(node: Tensor, sources: Sequence[Array | None], got: Array, want: Array) -> tuple[Array, str]:
    """ggml's result with our answer wherever a known difference explains its own, and that difference."""
    is_encoding_q8 = node.type == "q8_0" and any(source.type != "q8_0" for source in node.parents)
    listed = [DIFFERENCES[name] for name in (node.op.group, node.op.name) if name in DIFFERENCES]
    rest = got
    words = []
    for difference in [_Q8_TIES] if is_encoding_q8 else listed:
        given = zip(node.src, sources, strict=True)
        values = [decode(each, source.type) for source, each in given if each is not None]
        with np.errstate(all="ignore"):
            where = difference.excuses(node, got, want, *values) & differences(rest, want)
        if where.any():
            rest = np.where(where, want, rest)
            words.append(difference.words)
    return rest, "; ".join(words)


def ggmls_rounding(node: Tensor) -> tuple[dict[int, Rounding], str]:
    """How ggml rounds a product's activations to suit its weights, and that in words. Ours may not so."""
    if not (rounded := node.op.rounds(node)):
        return {}, ""
    activations = min(rounded)
    weights = node.src[1 if activations == 0 else 0].type
    if weights in QUANTISED:  # the scale of a group is f16, and so is the sum that some types need
        group = max(TYPES[weights].block, 32)
        overflow = _F16_MAX / 32 if weights in ("q4_1", "q5_1") else _F16_MAX * 127
        found = {activations: Rounding(1 / 254, group, 127 * 2**-25, overflow)}
        words = [f"rounds activations to 8 bits in groups of {group}"]
    elif weights != "f32":
        found = {activations: Rounding(2**-11, 1, 2**-25, _F16_MAX) if weights == "f16" else Rounding(2**-8)}
        words = [f"rounds activations to {weights}"]
    else:
        found = {}
        words = []
    if node.op.name == "FLASH_ATTN_EXT" and node.src[2].type == "f16":
        keys = max(node.src[2].ne[1], 1)
        found[2] = Rounding(2**-11 * keys**0.5, 1, 2**-25 * keys**0.5, _F16_MAX / keys)
        words.append("sums the values in f16")
    return found, f"ggml {' and '.join(words)}"
