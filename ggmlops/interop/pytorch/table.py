"""The rule for each of ATen's operators. It takes the operator's arguments, with Values for tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(names: str) -> Callable[[_Rule], _Rule]:
    """For the operators, with spaces between. An overload, such as `max.dim`, wins over its operator."""

    def add(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys((f"aten.{name}" for name in names.split()), function))
        return function

    return add
