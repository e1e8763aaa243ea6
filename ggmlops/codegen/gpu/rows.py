"""A row that a kernel works out by a formula, such as a norm's, a quad at a time."""

from collections.abc import Iterator

from ..expr import COLUMN, Expr, arg, minimum, restated, variable
from ..map import Map
from .words import from_words


class RowFormula:
    """The parts that sum over the row have variables in their place, so that its loads can start first."""

    def __init__(self, value: Expr, length: int) -> None:
        self._value = value
        self._last = arg(length // 4 - 1)
        self.summed = {
            part: variable(part.kind) for part in _row_wide(value, set()) if Map((1,), part).reductions
        }

    def quad(self, number: Expr) -> list[Expr]:
        """One beyond the row repeats the last."""
        start = minimum(number, self._last) * 4
        values = [restated([self._value], self.summed | {COLUMN: start + k})[0] for k in range(4)]
        return from_words(values, is_aligned=False)


def _row_wide(value: Expr, seen: set[Expr]) -> Iterator[Expr]:
    """The largest parts that are the same in every column."""
    if value not in seen:
        seen.add(value)
        yield from (
            (x for each in value.args for x in _row_wide(each, seen)) if COLUMN in value.free else [value]
        )
