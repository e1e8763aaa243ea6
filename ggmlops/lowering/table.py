"""The shared table."""

from collections.abc import Callable
from typing import TypeVar

from ..runtime.task import Lowering

LOWERINGS: dict[str, Lowering] = {}
_AnyLowering = TypeVar("_AnyLowering", bound=Lowering)


def lowers(ops: str) -> Callable[[_AnyLowering], _AnyLowering]:
    """Register the shared lowering of some ops, separated by spaces."""

    def register(lowering: _AnyLowering) -> _AnyLowering:
        LOWERINGS.update(dict.fromkeys(ops.split(), lowering))
        return lowering

    return register
