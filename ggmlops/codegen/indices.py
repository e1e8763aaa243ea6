"""The guard for an index that comes from a tensor's data."""

from ..runtime.backend import BAD_INDEX_BYTES
from ..runtime.task import BAD_INDEX, Operand
from .expr import Expr, arg
from .functions import clamp
from .strided import Strided

_RECORD = Strided(Operand(BAD_INDEX, "i32", BAD_INDEX_BYTES // 4), (BAD_INDEX_BYTES // 4,), (1,))


def checked(index: Expr, count: int, may_skip: bool = False) -> tuple[Expr, list[Expr]]:
    """Whether an index lies below `count`, and the stores that report one that does not. See `Op.fault`.

    With `may_skip`, -1 names nothing and is not reported.
    """
    limit = arg(count)
    is_outside = (index < -may_skip) | (index >= limit)
    report = [
        _RECORD.store([0], 1, is_outside),
        _RECORD.store([1], clamp(index, -(2**31), 2**31 - 1), is_outside),
    ]
    return (index >= 0) & (index < limit), report
