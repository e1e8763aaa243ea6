"""The one order of the sorts, and their results as operands."""

from math import inf, nan

import numpy as np
import pytest

import ggmlops as gg
from support import run_on


@pytest.mark.parametrize("padding", [0, 300])  # a long row takes other kernels
def test_ties_zeros_and_nan(device, padding):
    row = gg.tensor([0.0, nan, -0.0, inf, -nan, 1.0, 1.0, *[-inf] * padding])
    rest = [*range(7, 7 + padding)]
    assert run_on(device, gg.argsort(row, "asc")).tolist() == [*rest, 0, 2, 5, 6, 3, 1, 4]
    assert run_on(device, gg.argsort(row, "desc")).tolist() == [1, 4, 3, 5, 6, 0, 2, *rest]
    assert run_on(device, gg.top_k(row, 4)).tolist() == [1, 4, 3, 5]
    assert run_on(device, gg.argmax(row)) == 1


def test_a_row_wider_than_a_work_group(device):
    row = gg.tensor(np.arange(2049.0)[::-1])
    assert run_on(device, gg.argsort(row, "asc")).tolist() == [*range(2048, -1, -1)]


@pytest.mark.parametrize(("count", "k"), [(33, 33), (5000, 40), (4100, 1000), (4100, 1100), (40000, 2)])
def test_long_rows_with_many_ties(device, count, k):
    rows = np.random.default_rng(0).integers(-20, 20, (2, count)).astype(np.float32)
    wanted = np.argsort(-rows, kind="stable")[:, :k]
    np.testing.assert_array_equal(run_on(device, gg.top_k(gg.tensor(rows), k)), wanted)


def test_indices_feed_arithmetic_in_one_graph(device):
    scores = gg.tensor([[1.0, 9.0, 3.0, 8.0], [7.0, 2.0, 7.0, 0.0]])
    picks = gg.argmax(scores), gg.top_k(scores, 2), gg.argsort_top_k(scores, 2)
    plan = gg.plan([gg.cast(each, "f32") * 10 + 0.5 for each in picks], device=device, fallback="allow")
    assert {node.op.name for node, _ in plan.fallbacks} <= {"CPY"}  # two backends refuse the cast
    best, *top_two = plan.run()
    assert best.tolist() == [10.5, 0.5]
    assert [each.tolist() for each in top_two] == [[[10.5, 30.5], [0.5, 20.5]]] * 2


@pytest.mark.parametrize("builder", [gg.top_k, gg.argsort_top_k])
@pytest.mark.parametrize("k", [-1, 5, 1.5])
def test_k_must_fit_the_row(builder, k):
    with pytest.raises(gg.GraphError, match="k must be"):
        builder(gg.new_tensor("f32", [4]), k)


@pytest.mark.parametrize("place", [5, 4100])
def test_either_part_of_a_long_row_may_hold_its_largest(device, place):
    values = np.linspace(1, 2, 4107)
    values[place] = 3
    assert run_on(device, gg.argmax(gg.tensor(values))).item() == place
