"""The fields of a quantised block, and constant tables, as formulas."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.types import TYPES, Array, dtype_of
from ..runtime.backend import Call, Region
from ..runtime.task import CONSTANT, Operand
from .access import all_of, load_at, store_at
from .expr import Expr, Value, apply, from_bits, lift, to_bits

LANES = 16  # neighbours that share a scale, and whose codes mostly lie in one run of bytes
SPAN = 2 * LANES  # every block is a whole number of these


@dataclass(frozen=True)
class Table(Operand):
    """Constants that each device gets once, when a kernel first needs them."""

    values: Callable[[], Array] = field(kw_only=True)

    def region(self, call: Call) -> Region:
        assert call.device
        return call.device.constant(np.asarray(self.values(), dtype_of(self.type)).tobytes())


def table(type: str, size: int, values: Callable[[], Array]) -> Callable[[Expr], Expr]:
    """The look-up of an index. The values are not asked for until a kernel is bound."""
    operand = Table(CONSTANT, type, size, values=values)
    return lambda index: load_at(operand, index)


class Block:
    """One block of an operand, by its number. Offsets are in bytes.

    Unless `when` holds, no memory is touched and every field is 0.
    """

    def __init__(self, operand: Operand, number: Expr, when: Expr | None = None) -> None:
        self.type = operand.type
        self._operand = operand
        self._number = number
        self._when = when

    def _field(self, type: str, offset: Value) -> tuple[Operand, Expr]:
        width = TYPES[type].size
        count = TYPES[self.type].size // width
        operand = replace(self._operand, type=type, size=self._operand.size * count)
        assert not isinstance(offset, float)
        return operand, self._number * count + (offset >> width // 2)

    def load(self, type: str, offset: Value, when: Expr | None = None) -> Expr:
        """A field of one or two bytes."""
        return load_at(*self._field(type, offset), all_of([self._when, when]))

    def store(self, type: str, offset: Value, value: Expr, when: Expr | None = None) -> Expr:
        return store_at(*self._field(type, offset), value, all_of([self._when, when]))

    def u8(self, offset: Value, when: Expr | None = None) -> Expr:
        return self.load("i8", offset, when) & 0xFF

    def u16(self, offset: Value) -> Expr:
        return self.load("i16", offset) & 0xFFFF

    def word(self, offset: Value) -> Expr:
        """32 bits, for `bits` to take apart. A block is aligned to two bytes only."""
        return self.u16(offset) | self.u16(offset + 2) << 16

    def f16(self, offset: Value) -> Expr:
        return self.load("f16", offset)


def bits(value: Value, start: Value, count: int) -> Expr:
    """A field that lies within the lowest 32 bits."""
    shifted = apply("shr32", value, start) if isinstance(start, Expr) else lift(value) >> start
    return shifted & (1 << count) - 1


def counted(code: Expr, lowest: int = 0) -> Expr:
    """`lowest + code` as a float, for a code of up to 22 bits. This is cheaper than a conversion."""
    return from_bits(code | 0x4B000000) - float(2**23 - lowest)


def is_counted(level: Expr) -> bool:
    """Whether the float is made straight from an integer."""
    return level.op == "to_float" or (level.op == "sub" and level.args[0].op == "from_bits")


def as_byte(level: Expr) -> tuple[Expr, int]:
    """A whole float from -128 to 127, as a code and a number whose sum has its byte. It undoes `counted`."""
    if not is_counted(level):
        return to_bits(level + 1.5 * 2**23) & 255, 0
    if level.op == "to_float":
        return level.args[0] & 255, 0
    return level.args[0].args[0].args[0], 2**23 - int(level.args[1].detail)
