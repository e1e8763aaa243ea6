"""What the tasks that make and decode long runs of blocks have in common."""

from dataclasses import dataclass

from ...runtime.task import Operand
from ..strided import Strided


@dataclass(frozen=True)
class Conversion:
    """`dst` starts on a word, and is a whole number of them. `src` is one packed row."""

    dst: Operand
    src: Strided

    @property
    def operands(self) -> list[Operand]:
        return [self.dst, self.src.operand]
