"""What the samples of the scans cannot show."""

from math import inf, nan

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.checking.fixture import Fixture
from ggmlops.checking.known import excused
from ggmlops.codegen.scan import WIDEST_STATE
from ggmlops.runtime.discovery import backends
from support import BACKENDS, run_on


def counter(tokens, K=1, ids=(0,), depth=1):
    """An SSM_SCAN whose state starts at 0 and gains 1 with each token."""

    def full(value, *ne):
        return gg.tensor(np.full(ne[::-1], value, np.float32))

    s, x, dt, A = full(0, depth), full(1 / 32, 1, 1, tokens), full(32, 1, tokens), full(0, 1)
    ones = full(1, depth, 1, tokens)
    return gg.ssm_scan(s, x, dt, A, ones, ones, gg.tensor(ids, "i32"), K)


@pytest.mark.parametrize(
    ("tokens", "K", "values"),
    [(4, 3, [1, 2, 3, 4, 4, 3, 2]), (2, 4, [1, 2, 2, 1, 0, 0]), (0, 2, [0, 0])],
)
def test_snapshots_go_back_in_time(device, tokens, K, values):
    assert run_on(device, counter(tokens, K)).tolist() == values


def test_only_ggmls_unwritten_snapshots_are_excused():
    node, ours = counter(2, 4), np.array([1.0, 2, 2, 1, 0, 0])
    rest, _ = excused(node, Fixture(node).sources, np.full(6, 9.0), ours)
    assert rest.tolist() == [9, 9, 9, 9, 0, 0]


@pytest.mark.parametrize("id", [-1, 1])
def test_an_id_out_of_range_raises(device, id):
    with pytest.raises(gg.GraphError, match=f"the id {id} is outside"):
        run_on(device, counter(2, ids=[id]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_launches_do_not_grow_with_the_tokens(backend):
    tasks = backends()[backend].tasks
    assert len(tasks(counter(1))) == len(tasks(counter(4096)))


def test_a_state_too_wide_for_a_gpu_runs_on_the_cpu(device):
    node = counter(2, depth=WIDEST_STATE + 1)
    assert bool(gg.supports_op(device, node)) == (device == "cpu-numba")
    assert run_on(device, node).tolist() == [WIDEST_STATE + 1, 2 * WIDEST_STATE + 2] + [2] * (
        WIDEST_STATE + 1
    )


def test_lanes_that_share_a_row_as_on_a_gpu(clc_as_gpu):
    node = next(each for each in gg.registry["RWKV_WKV7"].samples() if each.src[0].ne[0] == 20)
    outcome = check_case(Case.of(node, ""), clc_as_gpu)
    assert outcome.status == "passed", outcome.detail


def test_the_other_triangle_and_a_unit_diagonal_do_not_count(device):
    a, b = gg.tensor([[nan, inf], [3.0, nan]]), gg.tensor([[2.0], [10.0]])
    assert run_on(device, gg.solve_tri(a, b, uni=True)).tolist() == [[2], [4]]


def test_an_infinity_spoils_only_the_sums_after_it(device):
    row = np.ones(40, np.float32)
    row[20] = inf
    assert run_on(device, gg.cumsum(gg.tensor(row))).tolist() == [*range(1, 21)] + [inf] * 20
