"""The Attention task, which each backend writes by hand."""

import math
from dataclasses import dataclass

from ..runtime.task import Operand
from .expr import Expr, arg, real, to_float, where
from .functions import exp
from .strided import Strided


@dataclass(frozen=True)
class Attention:
    """FLASH_ATTN_EXT at any strides. No size is 0. `dst` has the axes of `q`: size, query, head, batch.

    Neighbouring heads and batches share one of `k` and of `v`, as in MatMul; `mask` is tiled over them.
    """

    dst: Strided
    q: Strided
    k: Strided
    v: Strided
    mask: Strided | None
    sinks: Strided | None
    scale: float
    max_bias: float
    softcap: float
    precision: str  # q, k, v and the weights may be rounded to this type

    @property
    def flops(self) -> int:
        """With nothing masked."""
        return 2 * (math.prod(self.q.sizes) + math.prod(self.dst.sizes)) * self.k.sizes[1]

    @property
    def operands(self) -> list[Operand]:
        return [each.operand for each in (self.dst, self.q, self.k, self.v, self.mask, self.sinks) if each]


def alibi_slope(head: Expr, heads: int, max_bias: float) -> Expr:
    """What a head multiplies its mask by."""
    whole = 1 << (heads.bit_length() - 1)
    steps = where(head < arg(whole), to_float(head) + 1, to_float(head - arg(whole)) + 0.5)
    return exp(steps * real(-max_bias / whole * math.log(2)))
