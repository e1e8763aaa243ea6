"""Whether a node's result is right: each row by its own size, or by what rounding its terms can do to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from typing import Literal

import numpy as np

from ..core.reference import differences, exact_values, operands, rounded
from ..core.tensor import Tensor
from ..core.types import FLOATS, Array, round_to
from ..quants import decode
from .known import excused, ggmls_rounding
from .reference import CHUNK, nmse
from .rounding import Rounding, documented_rounding, shaken

_TRIALS = 32  # one trial can leave a short row where it was by chance, but not so many
_MARGIN = 4  # on squares. A trial that tips a near tie moves a row just as far as a right kernel does.
_FEW_TRIALS = 4  # where the answer is "passed" or else "differs", neither of which is a fault
_NOTHING = 2.0**-90  # less than this may be what is left of a term that underflowed f32
_NARROW = {"f16": (11, 2.0**-14), "bf16": (8, 2.0**-126)}  # significant bits, and the least normal number


@dataclass(frozen=True)
class Judgement:
    """`nmse` is that of the whole result."""

    status: Literal["passed", "failed", "differs"]
    detail: str = ""
    nmse: float = 0.0

    @property
    def is_fault(self) -> bool:
        return self.status == "failed"


def tolerance(node: Tensor, max_nmse: float | None = None) -> float:
    """A case's own limit holds, except that what is exact stays exact."""
    return node.op.tolerance if max_nmse is None or not node.op.tolerance else max_nmse


def judge(
    node: Tensor,
    sources: Sequence[Array | None],
    result: Array,
    updated: Sequence[Array] = (),
    *,
    max_nmse: float | None = None,
    as_whole: bool = False,
    by_ggml: bool = False,
) -> Judgement:
    """Hold a result, and the sources that the node updated, against the reference.

    `sources` are four-axis arrays as they were before the node ran, with quantised ones as blocks. Results
    are decoded. A row is right if its NMSE is within the op's tolerance, or if the reference itself moves as
    far when the sources are shaken by the rounding that the op allows. `as_whole` also demands the tolerance
    of the whole result, with no such floor. Only a result `by_ggml` can get "differs".
    """
    limit = tolerance(node, max_nmse)
    found = []
    exact = exact_values(node, operands(node, sources))
    for slot, got in enumerate((result, *updated)):
        answer = _Answer(node, sources, slot, exact[slot], limit)
        judgement = answer.judge(got.reshape(answer.target.ne[::-1]), as_whole, by_ggml)
        place = f"in the source {node.op.sources[node.op.updates[slot - 1]]}: " if slot else ""
        found.append(replace(judgement, detail=judgement.detail and place + judgement.detail))
    return max(found, key=lambda each: ("passed", "differs", "failed").index(each.status))


def compare(got: Array, want: Array, limit: float) -> Judgement:
    """ggml's test, by the NMSE of the whole, for two results of which neither is the reference's."""
    wrong = differences(got, want)
    if not wrong.any():
        return Judgement("passed")
    error = nmse(got, want)
    if limit and error <= limit and got.dtype.kind != "i":
        return Judgement("passed", nmse=error)
    return Judgement("failed", f"NMSE {error:.2g} is over {limit:g}; {_worst(got, want, wrong)}", error)


def _worst(got: Array, want: Array, wrong: Array) -> str:
    with np.errstate(all="ignore"):
        distance = np.abs(got[wrong].astype(np.float64) - want[wrong].astype(np.float64))
    worst = np.unravel_index(np.flatnonzero(wrong)[np.argmax(distance)], wrong.shape)
    return f"at [{','.join(str(index) for index in worst[::-1])}] got {got[worst]}, expected {want[worst]}"


@dataclass(frozen=True)
class _Answer:
    """The reference's values for one of the tensors that a node writes."""

    node: Tensor
    sources: Sequence[Array | None]
    slot: int
    exact: Array
    limit: float

    @cached_property
    def target(self) -> Tensor:
        return (self.node, *self.node.updated)[self.slot]

    def judge(self, got: Array, as_whole: bool, by_ggml: bool) -> Judgement:
        node = self.node
        want = decode(rounded(node, self.target, self.exact, got), self.target.type)
        ours = documented_rounding(node)
        if not by_ggml:
            return self._judge(got, want, ours, as_whole)
        theirs, rounds = ggmls_rounding(node)
        if not (found := self._judge(got, want, ours, as_whole, _FEW_TRIALS if theirs else _TRIALS)).is_fault:
            return found
        rest, words = excused(node, self.sources, got, want)
        left = self._judge(rest, want, ours | theirs, as_whole and not theirs) if words or theirs else found
        return left if left.is_fault else Judgement("differs", words or rounds, found.nmse)

    def _judge(
        self, got: Array, want: Array, rounding: Mapping[int, Rounding], as_whole: bool, trials: int = _TRIALS
    ) -> Judgement:
        whole = compare(got, want, self.limit)
        if not self.limit or got.dtype.kind == "i" or not got.size:
            return whole
        with np.errstate(all="ignore"):
            row = self._wrong_row(_rows(got), _rows(want), islice(self._trials(rounding), trials))
        if row is None:
            return whole if as_whole else Judgement("passed", nmse=whole.nmse)
        wrong = differences(got, want) & (np.arange(len(_rows(got))) == row).reshape(*got.shape[:3], 1)
        if whole.is_fault:
            size = f"NMSE {whole.nmse:.2g}"
        else:
            size = f"NMSE {nmse(_rows(got)[row], _rows(want)[row]):.2g} of a row"
        return Judgement("failed", f"{size} is over {self.limit:g}; {_worst(got, want, wrong)}", whole.nmse)

    def _wrong_row(self, got: Array, want: Array, trials: Iterator[Array]) -> int | None:
        """The row that is furthest over both its limit and its floor."""
        exact = _rows(self.exact) if self.target.type in FLOATS else want
        rows, errors = self._suspects(got, want, exact)
        if not rows.size:
            return None
        got = got[rows]
        want = want[rows]
        exact = exact[rows]
        unmatched = differences(got, want) & ~(np.isfinite(got) & np.isfinite(want))
        floors = self._least_floors(rows)
        for trial in trials:
            moved = _rows(trial)[rows]
            # Where rounding decides whether a value overflows, either answer is right.
            is_finite = np.isfinite(
                round_to(moved, self.target.type) if self.target.type in FLOATS else moved
            )
            unmatched &= is_finite == np.isfinite(want)
            distances = np.where(np.isfinite(want), np.nan_to_num(moved - exact, nan=np.inf), 0)
            floors = np.maximum(floors, _MARGIN * np.square(distances).sum(1))
            excess = np.where(unmatched.any(1), np.inf, np.where(errors > floors, errors / floors, 0))
            if not excess.any():
                return None
        return int(rows[excess.argmax()])

    def _suspects(self, got: Array, want: Array, exact: Array) -> tuple[Array, Array]:
        """The rows that are over the limit for their own size, and their squared errors."""
        rows = np.flatnonzero(differences(got, want).any(1))
        errors, is_over = np.empty(rows.size), np.empty(rows.size, bool)
        step = max(CHUNK // got.shape[1], 1)
        for part in (slice(start, start + step) for start in range(0, rows.size, step)):
            mine, right = (each[rows[part]].astype(np.float64) for each in (got, want))
            is_finite = np.isfinite(mine) & np.isfinite(right)
            differs = differences(mine, right)
            beyond = np.abs(mine - exact[rows[part]]) - _half_step(mine, self.target.type)
            errors[part] = np.square(np.where(is_finite & differs, beyond.clip(0), 0)).sum(1)
            sizes = np.square(np.where(is_finite, right, 0)).sum(1)
            is_over[part] = (errors[part] > self.limit * sizes) | (differs & ~is_finite).any(1)
        return rows[is_over], errors[is_over]

    def _least_floors(self, rows: Array) -> Array:
        if self.slot or not self.node.op.terms:
            return np.zeros(rows.size)
        terms = self.node.op.terms(self.node, *operands(self.node, self.sources))
        sizes = _rows(np.broadcast_to(np.nan_to_num(terms, posinf=0), self.exact.shape))[rows]
        return np.asarray(self.limit * np.square(sizes).sum(1))

    def _trials(self, rounding: Mapping[int, Rounding]) -> Iterator[Array]:
        given = operands(self.node, self.sources)
        random = np.random.default_rng(0)
        for trial in count():
            moved = shaken(self.node, given, rounding, random, by_value=trial % 2 == 1)
            yield exact_values(self.node, moved)[self.slot]


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _half_step(values: Array, type: str) -> Array | float:
    """How far an exact result may be from a value of the type and still round to it."""
    if type not in _NARROW:
        return _NOTHING
    bits, least_normal = _NARROW[type]
    _, exponents = np.frexp(np.maximum(np.abs(values), least_normal))
    return np.asarray(np.ldexp(1.0, exponents - bits - 1) + _NOTHING)
