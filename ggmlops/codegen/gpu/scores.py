"""What the kernels of attention share: a row's matrices, its scores, and the gain of its sums."""

import math
from collections.abc import Sequence

from ..attention import Attention
from ..expr import Expr, arg, fma, lift, minimum, real, to_bits, to_float, where
from ..functions import LARGEST, exp, tanh
from ..strided import Strided
from .printer import GroupPrinter

_HIDDEN = -0x800000  # the bits of -inf


def matrix_of(kernel: GroupPrinter, source: Strided, at: Sequence[Expr], sizes: Sequence[int]) -> list[Expr]:
    """Of K or V, for one of so many heads and images."""
    shares = (n // own for n, own in zip(sizes, source.sizes[2:], strict=True))
    return [kernel.now(each // arg(share)) for each, share in zip(at, shares, strict=True)]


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
    if task.max_bias <= 0:
        return lift(1.0)
    whole = arg(1 << int(math.log2(task.q.sizes[2])))
    rank = to_float(where(head < whole, 2 * head + 2, 2 * (head - whole) + 1))
    return exp(rank * real(-task.max_bias * math.log(2) / (2 * whole.detail)))


def score(task: Attention, slope: Expr, product: Expr, bias: Expr, seen: Expr) -> Expr:
    scaled = product * real(task.scale / (task.softcap or 1))
    capped = tanh(scaled) * real(task.softcap) if task.softcap else scaled
    return where(seen, fma(bias, slope, capped), -LARGEST)


def gain(task: Attention, head: Expr, peak: Expr, total: Expr) -> Expr:
    """What turns a row's sums into its result. A row that sees no key is 0."""
    if task.sinks:
        total += exp(task.sinks.load([head]) - peak)
    return where(to_bits(total).equals(0), 0.0, 1 / total)
