"""Typed op parameters, and their place in ggml's sixteen `op_params` words."""

import numbers
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from .errors import GraphError, one_of, unknown
from .layout import integer

WORDS = 16
_FORMATS = {"int": "<i", "float": "<f", "bool": "<i", "enum": "<i", "size": "<q"}


def flag(value: Any, what: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (False, True):
        raise GraphError(f"{what} must be true or false, got {value!r}")
    return bool(value)


def _as_f32(value: Any, what: str) -> float:
    if not isinstance(value, numbers.Real) or value != value:
        raise GraphError(f"{what} must be a number, got {value!r}")
    try:
        with np.errstate(over="ignore"):
            return float(np.float32(float(value)))
    except OverflowError:
        raise GraphError(f"{what} is too large for a float") from None


@dataclass(frozen=True)
class Param:
    """One parameter. A "size" takes two words; an "enum" is stored as its number in `choices`."""

    name: str
    word: int
    kind: Literal["int", "float", "bool", "enum", "size"] = "int"
    default: Any = None
    choices: Mapping[str, int] = field(default_factory=dict)
    minimum: float | None = None
    bits: range | None = None  # its part of a word that several share

    @property
    def modes(self) -> tuple[Any, ...]:
        """The values of a flag or an enum, the plain one first. A kernel must list those that it handles."""
        return (False, True) if self.kind == "bool" else tuple(self.choices)

    def checked(self, value: Any) -> Any:
        if value is None:
            raise GraphError(f"a value for {self.name} is needed")
        if self.kind == "enum":
            return one_of(self.name, value, self.choices)
        if self.kind == "bool":
            return flag(value, self.name)
        is_float = self.kind == "float"
        number = _as_f32(value, self.name) if is_float else integer(value, self.name)
        # A float's bound is rounded as the float is, so that the bound itself passes.
        if self.minimum is not None and number < (
            _as_f32(self.minimum, "minimum") if is_float else self.minimum
        ):
            raise GraphError(f"{self.name} must be at least {self.minimum}, got {value}")
        bits = 64 if self.kind == "size" else 32
        if not is_float and not -(2 ** (bits - 1)) <= number < 2 ** (bits - 1):
            raise GraphError(f"{self.name} must fit {bits} bits, got {number}")
        return number


class Params(Mapping[str, Any]):
    """A node's parameters: `params["lp0"]` or `params.lp0`."""

    __slots__ = ("_values", "_words")

    def __init__(self, declared: Sequence[Param], given: Mapping[str, Any]) -> None:
        names = [param.name for param in declared]
        for name in given:
            if name not in names:
                raise GraphError(unknown("parameter", name, names))
        self._values = {param.name: param.checked(given.get(param.name, param.default)) for param in declared}
        self._words = encode(declared, self._values)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def encode(declared: Sequence[Param], values: Mapping[str, Any]) -> tuple[int, ...]:
    raw = bytearray(4 * WORDS)
    for param in declared:
        value = values[param.name]
        stored = param.choices[value] if param.kind == "enum" else value
        if param.bits:
            stored = stored << param.bits.start | struct.unpack_from("<i", raw, 4 * param.word)[0]
        struct.pack_into(_FORMATS[param.kind], raw, 4 * param.word, stored)
    return struct.unpack(f"<{WORDS}i", raw)


def decode(declared: Sequence[Param], words: Sequence[int]) -> dict[str, Any]:
    """The values in `words`. A word that no parameter explains could be a mode we would ignore: an error."""
    padded = (*words, *[0] * (WORDS - len(words)))
    try:
        raw = struct.pack(f"<{WORDS}i", *padded)
    except struct.error:
        raise GraphError(f"op_params must be at most {WORDS} int32 words, got {list(words)}") from None
    values = {}
    for param in declared:
        (value,) = struct.unpack_from(_FORMATS[param.kind], raw, 4 * param.word)
        if param.bits:
            value = value % 2**param.bits.stop >> param.bits.start
        names = {number: name for name, number in param.choices.items()}
        values[param.name] = param.checked(names.get(value, value))
    for index, (given, understood) in enumerate(zip(padded, encode(declared, values), strict=True)):
        if given != understood:
            raise GraphError(f"op_params[{index}] = {given} has no meaning for this op")
    return values
