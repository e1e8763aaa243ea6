"""The kernels that cuda-torch chooses by size, which the samples that an interpreter can run do not reach."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.runtime.discovery import open_device
from ggmlops_cuda_torch import backend
from ggmlops_cuda_torch.kernels import im2col
from ggmlops_cuda_torch.kernels.map_tiles import Periodic
from support import need_device


def f32(*ne):
    return gg.new_tensor("f32", ne)


def checked_tasks(node):
    """Its launches, once they have met the reference and left the guard bytes alone."""
    outcome = check_case(Case.of(node), open_device(need_device("cuda-torch")), large=True)
    assert outcome.status == "passed", outcome.detail
    return backend.tasks(node)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(im2col, "_WORTH_A_KERNEL", 0)
    monkeypatch.setattr(backend, "_lowered", {})


@pytest.mark.parametrize(
    ("taps", "image", "steps", "type", "period"),
    [
        ((3, 3), f32(9, 7, 35, 2), (1, 1, 1, 1, 1, 1), "f16", 9),  # over a whole cycle of tiles
        ((3, 2), f32(13, 23, 7, 1), (2, 1, 3, 2, 2, 3), "f32", 6),
        ((7, 7), f32(12, 9, 6, 1), (2, 2, 3, 3, 1, 1), "f16", 7),
        ((1, 1), f32(5, 4, 40, 2), (1, 1, 0, 0, 1, 1), "f32", 1),
        ((3, 3), gg.permute(f32(5, 9, 7, 2), 2, 0, 1, 3), (1, 1, 0, 1, 1, 1), "f16", 9),
    ],
)
def test_patches_with_constant_taps(as_if_large, taps, image, steps, type, period):
    (task,) = checked_tasks(gg.im2col(f32(*taps, image.ne[2], 1), image, *steps, True, type))
    assert isinstance(task, Periodic)
    assert task.period == period


def test_patches_of_signals_and_volumes_with_constant_taps(as_if_large):
    signals = gg.im2col(f32(3, 37, 1), f32(50, 37, 3), 2, 0, 1, 0, 1, 0, False, "f16")
    volumes = gg.im2col_3d(f32(3, 3, 3, 12), f32(5, 4, 3, 24), 12, 1, 1, 1, 1, 1, 2, 1, 1, 2, "f16")
    assert [task.period for node in (signals, volumes) for task in checked_tasks(node)] == [3, 9]


@pytest.mark.parametrize(("height", "steps"), [(16, (1, 1, 1, 1, 1, 1)), (11, (2, 2, 1, 0, 1, 1))])
@pytest.mark.slow
def test_patches_are_folded_back_in_bands(as_if_large, height, steps):
    kernel, images = f32(3, 3, 5, 1), f32(18, height, 5, 2)
    gradient = f32(*gg.im2col(kernel, images, *steps, True, "f32").ne)
    (task,) = checked_tasks(gg.im2col_back(gradient, kernel, images.ne, *steps, True))
    assert len(task.stores) == 8


@pytest.mark.parametrize("build", [gg.group_norm, gg.group_norm_inplace])
@pytest.mark.parametrize(("width", "launches"), [(64, 2), (63, 3)])
def test_few_pieces_of_a_group_need_no_launch_to_merge_them(build, width, launches):
    assert len(checked_tasks(build(f32(width, 49, 6, 2), 2, 1e-6))) == launches


@pytest.mark.parametrize(
    "node",
    [
        gg.sum(f32(17000)),
        gg.mean(f32(16500)),
        gg.count_equal(gg.new_tensor("i32", [17000]), gg.new_tensor("i32", [17000])),
        gg.argmax(f32(9000, 2)),
    ],
    ids=lambda node: node.op.name,
)
def test_a_small_long_row_is_spread_over_many_programs(node):
    first, _ = checked_tasks(node)
    assert first.sizes[0] <= 2048


@pytest.mark.parametrize(
    "rows",
    [f32(9000, 2), gg.new_tensor("bf16", [4097, 2, 3, 2]), gg.transpose(gg.new_tensor("f16", [3, 6144]))],
)
def test_long_running_sums_take_one_launch(rows):
    assert len(checked_tasks(gg.cumsum(rows))) == 1


def test_running_sums_keep_nothing_of_an_earlier_run():
    rows = gg.new_tensor("f32", [9000, 2], name="rows")
    plan = gg.plan(gg.cumsum(rows), need_device("cuda-torch"), fallback="error")
    for first in (np.nan, -3, np.inf, 5):
        values = np.ones((2, 9000), np.float32)
        values[0, 0] = first
        np.testing.assert_array_equal(plan.run(rows=values), values.cumsum(1))
