"""What samples cannot show of ROPE, SET, ACC, ADD_ID, FILL and their kin: refusals, and whole graphs."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.reference import evaluate
from support import iota, run_on

HEADS, POSITIONS = gg.new_tensor("f32", [8, 2, 3]), gg.new_tensor("i32", [3])
FOUR_POSITIONS, ROW = gg.new_tensor("i32", [12]), gg.new_tensor("f32", [8])
REFUSED = {
    "needs 3 positions": lambda: gg.rope(HEADS, FOUR_POSITIONS, 8),
    "must be even": lambda: gg.rope(HEADS, POSITIONS, 5),
    "from offset=2 exceeds": lambda: gg.rope(HEADS, POSITIONS, 8, offset=2),
    "needs sections": lambda: gg.rope(HEADS, FOUR_POSITIONS, 8, "mrope"),
    "half of ne": lambda: gg.rope_multi(HEADS, FOUR_POSITIONS, None, 8, [2, 2], "vision"),
    "c must have 4 factors": lambda: gg.rope_ext(HEADS, POSITIONS, gg.new_tensor("f32", [3]), 8),
    "beta_fast must be positive": lambda: gg.rope_ext(HEADS, POSITIONS, None, 8, ext_factor=1),
    "ends at byte 196": lambda: gg.set_1d(HEADS, ROW, 164),
    "multiple of 4 bytes": lambda: gg.set_1d(HEADS, ROW, 2),
    "elements of b overlap": lambda: gg.acc(HEADS, HEADS, 16, 64, 192, 0),
    "in place, a must be contiguous": lambda: gg.set_inplace(gg.transpose(HEADS), ROW, 0, 0, 0, 0),
    "cannot put i32 into f32": lambda: gg.set_1d(HEADS, POSITIONS, 0),
    "in steps of 0": lambda: gg.arange(0, 1, 0),
    "n_groups must be at least 1": lambda: gg.group_norm(HEADS, 0, 0),
}


@pytest.mark.parametrize("words", REFUSED)
def test_an_invalid_node_is_refused_with_its_cause(words):
    with pytest.raises(gg.GraphError, match=words):
        REFUSED[words]()


@pytest.mark.parametrize("index", [-2, 2])
def test_add_id_reports_an_unknown_id(device, index):
    with pytest.raises(gg.GraphError, match=f"the id {index} is neither -1 nor one of the 2 rows"):
        run_on(device, gg.add_id(iota(4, 2), iota(4, 2), gg.tensor([-1, index])))


@pytest.mark.parametrize("fill", [gg.fill, gg.fill_inplace])
def test_an_input_that_is_only_filled_needs_no_value(device, fill):
    assert run_on(device, fill(gg.new_tensor("f32", [3]), 2)).tolist() == [2, 2, 2]


def test_filling_a_view_keeps_the_rest(device):
    a = iota(4)
    run_on(device, gg.fill_inplace(gg.view_1d(a, 2, 4), 9))
    assert a.numpy().tolist() == [0, 9, 9, 3]


def test_acc_adds_a_tensor_to_its_own_transpose(device):
    a = iota(3, 4, 4)
    before = a.numpy()
    result = run_on(device, gg.acc_inplace(a, a, a.nb[2], a.nb[1], a.nb[3], 0))
    np.testing.assert_array_equal(result, before + before.swapaxes(0, 1))


def test_rope_in_place_and_out_of_place_are_lowered_apart(device):
    positions = gg.tensor([1, 2, 3])
    for rope in (gg.rope_inplace, gg.rope):
        node = rope(iota(40, 2, 3), positions, 36, offset=2)
        (wanted,) = evaluate([node])
        np.testing.assert_allclose(run_on(device, node), wanted, atol=1e-3)


def test_the_ops_fuse_with_their_neighbours(device):
    x, positions = iota(36, 2, 3) * 0.01, gg.tensor([5, 0, 9])
    middles = [
        *(
            gg.rope(x * 2, positions, n_dims, mode)
            for n_dims, mode in ((36, "normal"), (36, "neox"), (20, "neox"))
        ),
        gg.roll(x * 2, 5, 1),
        gg.tri(x * 2, "lower"),
        gg.acc(x * 2, iota(4) * 3, 0, 0, 0, 8),
        gg.fill(x * 2, 3),
        gg.mean(x * 2),
        gg.group_norm(x * 2, 2, 1e-6),
        gg.timestep_embedding(gg.arange(0, 5), 36),
    ]
    outputs = [middle * 3 for middle in middles]
    for got, wanted in zip(
        gg.compute(outputs, device=device, fallback="error"), evaluate(outputs), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
