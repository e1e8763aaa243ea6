"""A tensor with data has one value, in every plan and on every device."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.reference import evaluate
from ggmlops.runtime.discovery import open_device
from support import BACKENDS, iota, need_device, run_on


def test_effects_run_first_and_return_nothing(device):
    cache, x = gg.tensor(np.zeros((2, 2)), "f16"), gg.new_tensor("f32", [2], "x")
    write = gg.cpy(x, gg.view_1d(cache, 2, 4))
    assert gg.plan(cache + 1, device=device, effects=[write]).run(x=[5, 6]).tolist() == [[1, 1], [6, 7]]
    assert gg.compute([], {x: [7, 8]}, device=device, effects=write) == []
    assert cache.numpy().tolist() == [[0, 0], [7, 8]]


def test_planning_writes_nothing(device):
    counter = gg.tensor([1.0])
    gg.plan(gg.scale_inplace(counter, 2), device=device)
    assert counter.numpy().tolist() == [1]


@pytest.mark.parametrize("other", BACKENDS)
def test_a_write_is_seen_by_every_plan(device, other):
    counter = gg.tensor([0.0, 10.0])
    read = gg.plan(counter * 1, device=need_device(other))
    mine, theirs = (
        gg.plan(gg.scale_bias_inplace(counter, 1, step), device=where)
        for step, where in ((1, device), (100, need_device(other)))
    )
    assert read.run().tolist() == [0, 10]
    for plan in (mine, mine, theirs, mine):
        plan.launch()
    assert read.run().tolist() == [103, 113]
    assert counter.numpy().tolist() == [103, 113]
    assert mine.run().tolist() == read.run().tolist() == [104, 114]


def test_state_written_on_both_sides_of_a_split(device):
    state = gg.tensor([1.0, 0.0])
    effects = [gg.scale_inplace(state, 2), gg.cpy(gg.tensor([7]), gg.view_1d(state, 1, 4))]
    plan = gg.plan(state + 0, device=device, fallback="allow", effects=effects)
    assert [plan.run().tolist() for _ in range(3)] == [[2, 7], [4, 7], [8, 7]]


def test_assign_reaches_every_plan(device):
    weights = iota(2)
    read, write = gg.plan(weights * 2, device=device), gg.plan(gg.scale_inplace(weights, 3), device=device)
    assert read.run().tolist() == [0, 2]
    weights.assign([5, 6])
    assert read.run().tolist() == [10, 12]
    write.launch()
    weights.assign([1, 2])
    assert write.run().tolist() == [3, 6]
    with pytest.raises(gg.GraphError):
        weights.assign([1, 2, 3])
    assert weights.numpy().tolist() == [3, 6]


def test_data_is_uploaded_once_for_all_plans(accelerator, monkeypatch):
    opened, sizes, weights = open_device(accelerator), [], iota(100)
    write = opened.write
    monkeypatch.setattr(opened, "write", lambda *args: (sizes.append(args[2].size), write(*args)))
    counter = gg.tensor([0.0])
    step = gg.scale_bias_inplace(counter, 1, 1)
    for plan in [gg.plan(weights * n, device=accelerator, effects=step) for n in (1, 2)] * 3:
        plan.run()
    assert sorted(sizes) == [4, 400]
    assert counter.numpy().tolist() == [6]


def test_the_callers_array_is_never_written_or_read_again(device):
    array = np.array([1, 2], np.float32)
    weights = gg.tensor(array)
    array[0] = 50
    assert gg.compute(gg.scale_inplace(weights, 2), device=device).tolist() == [2, 4]
    weights.numpy()[:] = 0
    assert (array.tolist(), weights.numpy().tolist()) == ([50, 2], [2, 4])


@pytest.mark.parametrize("change", ["in place", "assign"])
def test_mapped_weights_stay_mapped_until_written(device, tmp_path, change):
    path, values = tmp_path / "weights", np.arange(101, dtype=np.float32)
    values.tofile(path)
    mapped = np.memmap(path, np.float32, "r", offset=4)  # off every vector's alignment
    weights = gg.tensor(mapped)
    read = gg.plan(weights * 1, device=device)
    assert read.run().tolist() == values[1:].tolist()
    assert np.shares_memory(weights.store.read(), mapped)

    if change == "assign":
        weights.assign(-mapped)
    else:
        gg.compute(gg.scale_inplace(weights, -1), device=device)
    assert read.run().tolist() == weights.numpy().tolist() == (-values[1:]).tolist()
    assert path.read_bytes() == values.tobytes()


def test_a_scatter_reads_its_rows_before_it_writes_any(device):
    rows = gg.tensor([[1.0], [2.0], [3.0]])
    assert run_on(device, gg.set_rows(rows, rows, gg.tensor([1, 2, 0]))).tolist() == [[3], [1], [2]]


@pytest.mark.parametrize(
    "build",
    [
        lambda: gg.set_rows(a := gg.tensor([[1], [2], [0]]), a, gg.reshape(a, [3])),
        lambda: gg.set_inplace(a := iota(1, 3, 3), a, 12, 4, 36, 0),
        lambda: gg.acc_inplace(a := iota(1, 3, 3), a, 12, 4, 36, 0),
        lambda: gg.rope_ext_inplace(a := iota(128) + 1, gg.tensor([50]), a, 128),
    ],
    ids=["indices", "set", "acc", "factors"],
)
def test_any_source_may_be_what_the_op_writes(device, build):
    node = build()
    (wanted,) = evaluate([node])
    np.testing.assert_allclose(run_on(device, node), wanted, atol=1e-3)
