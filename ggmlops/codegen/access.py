"""Loads and stores of the plain types, by address."""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

from ..core.types import FLOATS
from ..runtime.task import Operand
from .expr import COLUMN, Expr, Kind, Value, lift, maximum, to_float, to_int, where


class Access(NamedTuple):
    """The detail of a load or a store, whose arguments end with an optional condition."""

    operand: Operand
    # Set if the load is transposed: packed from row to row, and this far apart from column to column.
    pitch: Expr | None = None


def all_of(conditions: Sequence[Expr | None]) -> Expr | None:
    present = [condition for condition in conditions if condition is not None]
    present.sort(key=lambda condition: COLUMN in condition.free)
    return reduce(and_, present) if present else None


def converted_to(value: Expr, type: str) -> Expr:
    if (value.kind == "float") == (type in FLOATS):
        return value
    if value.kind == "float":
        inside = where(value.equals(value), maximum(value, -(2.0**31)), 0)
        return where(value >= 2.0**31, 2**31 - 1, to_int(where(value >= 2.0**31, 0, inside)))
    if type == "bf16":  # fold the bits that f32 would round away into one, so that only bf16 rounds
        sticky = (value & -256) | where((value & 255).equals(0), 0, 256)
        value = where((value < 2**24) & (value > -(2**24)), value, sticky)
    return to_float(value)


def load_at(operand: Operand, address: Expr, when: Expr | None = None, pitch: Expr | None = None) -> Expr:
    kind: Kind = "float" if operand.type in FLOATS else "int"
    return Expr("load", kind, address, *([] if when is None else [when]), detail=Access(operand, pitch))


def store_at(operand: Operand, address: Expr, value: Value, when: Expr | None = None) -> Expr:
    converted = converted_to(lift(value), operand.type)
    args = (address, converted, *([] if when is None else [when]))
    return Expr("store", converted.kind, *args, detail=Access(operand))
