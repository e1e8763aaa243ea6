"""The table that every backend's supports.py starts from."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .. import ops  # noqa: F401  # an entry is checked against its op's descriptor
from ..runtime.kernel_table import KernelTable
from ..runtime.task import Lowering

shared_table = KernelTable()
_AnyLowering = TypeVar("_AnyLowering", bound=Lowering)


def lowers(
    names: str, types: Sequence[str], /, **modes: Sequence[Any]
) -> Callable[[_AnyLowering], _AnyLowering]:
    """Enter a lowering in the shared table: for these ops, separated by spaces, in these types and modes.

    Write the modes out, and never take them from a descriptor: a new one is then refused until it is handled.
    """

    def register(lowering: _AnyLowering) -> _AnyLowering:
        shared_table.add(names, types, lowering, **modes)
        return lowering

    return register
