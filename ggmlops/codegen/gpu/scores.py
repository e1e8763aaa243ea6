"""What the kernels of attention share: a row's mask, its scores, and the gain of its sums."""

from collections.abc import Sequence

from ..attention import Attention, alibi_slope
from ..expr import Expr, arg, fma, lift, minimum, real, to_bits, where
from ..functions import LARGEST, exp, tanh
from .printer import GroupPrinter

_HIDDEN = -0x800000  # the bits of -inf


def mask_row(kernel: GroupPrinter, task: Attention, query: Expr, *outer: Expr) -> list[Expr]:
    sizes = task.mask.sizes[2:] if task.mask else (1, 1)
    return [
        query,
        *(kernel.now(at % arg(n)) if n > 1 else lift(0) for at, n in zip(outer, sizes, strict=True)),
    ]


def bias_of(task: Attention, key: Expr, row: Sequence[Expr]) -> Expr:
    """Keys beyond the end repeat the last."""
    return task.mask.load([minimum(key, arg(task.k.sizes[1] - 1)), *row]) if task.mask else lift(0.0)


def is_seen(task: Attention, key: Expr, bias: Expr) -> Expr:
    return (key < arg(task.k.sizes[1])) & ((to_bits(bias) < _HIDDEN) | (to_bits(bias) > _HIDDEN))


def slope_of(task: Attention, head: Expr) -> Expr:
    return alibi_slope(head, task.q.sizes[2], task.max_bias) if task.max_bias > 0 else lift(1.0)


def score(task: Attention, slope: Expr, product: Expr, bias: Expr, seen: Expr) -> Expr:
    scaled = product * real(task.scale / (task.softcap or 1))
    capped = tanh(scaled) * real(task.softcap) if task.softcap else scaled
    return where(seen, fma(bias, slope, capped), -LARGEST)


def gain(task: Attention, head: Expr, peak: Expr, total: Expr) -> Expr:
    """What turns a row's sums into its result. A row that sees no key is 0."""
    if task.sinks:
        total += exp(task.sinks.load([head]) - peak)
    return where(to_bits(total).equals(0), 0.0, 1 / total)
