"""Fusion changes the launches, and nothing else."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.reference import evaluate, nmse
from ggmlops.planning.plan import schedule
from ggmlops.runtime.discovery import targets
from support import backend_of, run_on


def data(*ne, type="f32"):
    return gg.tensor(np.random.default_rng(ne).uniform(-1, 1, ne[::-1]), type)


def launches(outputs, device="cpu-numba", effects=()):
    """The ops of each launch."""
    steps = schedule(outputs, targets(device), effects).steps
    return ["+".join(node.op.name for node in step.nodes) for step in steps if hasattr(step, "nodes")]


def chain():
    return gg.relu(data(33, 5, 2) * 2 + data(33)) * data(33, 5, 2)


def diamond():
    x = data(40, 3) + 1
    return x * gg.sigmoid(x)


def norm_with_scale():
    return gg.cast(gg.norm(data(132, 3, 2), 1e-5) * data(132) + data(132, 1, 2), "f16")


def into_a_norm():
    return gg.rms_norm(data(48, 6) + data(48), 1e-5)


def across_a_permutation():
    heads = gg.reshape(gg.rms_norm(data(16, 12), 1e-5), [16, 3, 4])
    return gg.cont(gg.permute(heads, 0, 2, 1, 3))


def copy_into_its_reader():
    return gg.soft_max(gg.cont(gg.permute(data(20, 3, 4), 0, 2, 1, 3)))


def after_a_window():
    image = gg.pad_ext(data(37, 6, 2), 2, 2, 1, 1)
    return gg.clamp(image + data(41), -0.5, 0.5)


def after_a_transpose():
    return gg.cont(gg.transpose(data(40, 70))) * data(70)


def after_a_lookup():
    return gg.get_rows(data(24, 9), gg.tensor([8, 0, 3])) + data(24, 3)


FUSED = {
    chain: ["SCALE+ADD+RELU+MUL"],
    diamond: ["SCALE+SIGMOID+MUL"],
    norm_with_scale: ["NORM+MUL+ADD+CPY"],
    into_a_norm: ["ADD+RMS_NORM"],
    across_a_permutation: ["RMS_NORM+CONT"],
    copy_into_its_reader: ["CONT+SOFT_MAX"],
    after_a_window: ["PAD+ADD+CLAMP"],
    after_a_transpose: ["CONT+MUL"],
    after_a_lookup: ["GET_ROWS+ADD"],
}


@pytest.mark.parametrize("build", FUSED, ids=lambda build: build.__name__)
def test_one_launch_gives_what_several_do(device, build):
    result = build()
    assert launches([result], device) == FUSED[build]
    fused, apart = (gg.compute(result, device=device, fallback="error", fuse=fuse) for fuse in (True, False))
    np.testing.assert_array_equal(fused, apart)
    assert nmse(fused, evaluate([result])[0]) < 1e-7


@pytest.mark.parametrize("columns", [1, 37])
def test_a_product_takes_its_bias_activation_and_residual(device, columns):
    result = gg.gelu(gg.mul_mat(data(24, 40), data(24, columns, 2)) + data(40)) + data(40, columns, 2)
    if backend_of(device) in ("cpu-numba", "cuda-torch"):
        assert launches([result], device) == ["MUL_MAT+ADD+GELU+ADD"]
    assert launches([result], device)[-1].endswith("ADD+GELU+ADD")
    fused, apart = (gg.compute(result, device=device, fallback="error", fuse=fuse) for fuse in (True, False))
    np.testing.assert_array_equal(fused, apart)


def test_an_output_is_not_fused_away():
    first = data(8) * 2
    assert launches([first, first + 1]) == ["SCALE", "SCALE"]


def test_a_rounding_between_two_nodes_is_kept(device):
    narrow = gg.cast(gg.tensor([1 + 2**-12]), "f16")
    assert gg.compute(gg.cast(narrow, "f32"), device=device).tolist() == [1]


def test_a_node_does_not_wait_past_a_write_to_its_source(device):
    state = gg.tensor([1.0, 2.0])
    result = state * 10 + gg.scale_inplace(state, 2)
    assert gg.compute(result, device=device).tolist() == [12, 24]


def test_a_node_is_not_fused_into_a_write_to_its_source(device):
    square = gg.tensor(np.arange(1600.0).reshape(40, 40))
    gg.compute(gg.cpy(gg.scale(gg.transpose(square), 2), square), device=device)
    np.testing.assert_array_equal(square.numpy(), 2 * np.arange(1600).reshape(40, 40).T)


def test_a_fused_lookup_still_reports_its_index(device):
    with pytest.raises(gg.GraphError, match=r"GET_ROWS.* 9"):
        gg.compute(gg.get_rows(data(24, 9), gg.tensor([9])) * 2, device=device)


def test_fusion_keeps_to_one_device():
    result = gg.pad_circular(data(8) * 2, 1) * 3
    assert launches([result], "opencl") == ["SCALE", "PAD", "SCALE"]


def test_a_long_chain_is_cut_into_kernels_of_a_bounded_size():
    result = data(8)
    for _ in range(1000):
        result += 1
    assert 5 < len(launches([result])) < 200
    np.testing.assert_allclose(gg.compute(result), data(8).numpy() + 1000, atol=1e-3)


def test_a_plan_shows_what_it_fused():
    assert "fused into 4" in str(gg.plan(gg.relu(data(8, 2) * 2 + data(8))))
    assert "fused" not in str(gg.plan(gg.relu(data(8, 2) * 2 + data(8)), fuse=False))


def attention_with(mask, heads=2):
    q, k, v = data(16, 24, heads), data(16, 128, heads, type="f16"), data(32, 128, heads, type="f16")
    return gg.flash_attn_ext(q, k, v, mask, 0.25)


def relative_positions():
    return gg.add_rel_pos(data(128, 24, 2, type="f16"), data(64, 4, 6, 2), data(2, 4, 6, 2))


def a_hidden_block_and_row():
    """The large values become -inf only when they are rounded to f16."""
    values = data(128, 24, 2).numpy().copy()
    values[0, :, :64] = values[1, 0, :] = -1e9
    return gg.cast(gg.tensor(values), "f16")


@pytest.mark.parametrize(
    ("build", "op"), [(relative_positions, "ADD_REL_POS"), (a_hidden_block_and_row, "CPY")]
)
def test_attention_works_out_its_own_mask(device, build, op):
    result = attention_with(build())
    if backend_of(device) == "cuda-torch":
        assert launches([result], device) == [f"{op}+FLASH_ATTN_EXT"]
    fused, apart = (gg.compute(result, device=device, fallback="error", fuse=fuse) for fuse in (True, False))
    assert nmse(fused, apart) < 1e-9
    assert nmse(fused, evaluate([result])[0]) < 1e-6


def test_a_mask_that_heads_share_is_made_once():
    result = attention_with(gg.cast(data(128, 24), "f16"))
    assert launches([result], "cuda-torch") == ["CPY", "FLASH_ATTN_EXT"]


@pytest.mark.parametrize("type", ["f16", "q8_0", "q4_0"])
def test_products_that_share_an_input_are_one_launch(device, type):
    x, up = data(192, 1, 2), gg.tensor(np.random.default_rng(1).normal(size=(2, 21, 192)), type)
    result = gg.swiglu_split(gg.mul_mat(data(192, 21, 2, type=type), x) + data(21), gg.mul_mat(up, x) * 2)
    if backend_of(device) == "cuda-torch":
        assert launches([result], device) == ["MUL_MAT+SCALE+MUL_MAT+ADD+SWIGLU"]
    fused, apart = (gg.compute(result, device=device, fallback="error", fuse=fuse) for fuse in (True, False))
    assert nmse(fused, apart) < 1e-12
    assert nmse(fused, evaluate([result])[0]) < 5e-4


def test_products_of_other_inputs_or_orders_stay_apart():
    x, gate, up = data(64), data(64, 6, type="f16"), data(64, 6, type="f16")
    assert len(launches([gg.mul_mat(gate, x) * gg.mul_mat(up, data(64))], "cuda-torch")) == 2
    turned = gg.transpose(gg.reshape(gg.mul_mat(up, x), [2, 3]))
    assert len(launches([gg.reshape(gg.mul_mat(gate, x), [3, 2]) * turned], "cuda-torch")) > 1


@pytest.mark.parametrize("shape", [(3, 1), (1, 1)])
@pytest.mark.parametrize("function", [gg.tanh, gg.gelu, gg.exp])
def test_a_function_of_a_moved_column(device, function, shape):
    """A loop over the one column would store to one place, which crashes Intel's compiler."""
    ones = gg.tensor(np.ones(shape))
    for moved in (gg.pad(ones, 0, 1), gg.roll(ones, 0, 1)):
        node = function(moved)
        np.testing.assert_allclose(run_on(device, node), evaluate([node])[0], rtol=1e-6)
