"""Pooling, 3D and transposed convolutions beside torch, and MUL_MAT_ID's indices as data."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.lowering import conv
from support import need_module, run_on


def exact(*shape):
    """Values that f16 holds, and whose products add up exactly."""
    return np.random.default_rng(shape).integers(-16, 17, shape).astype(np.float32) / 16


def test_conv_3d_is_torchs(monkeypatch):
    monkeypatch.setattr(conv, "_BOX_BYTES", 2**14)  # so that a slice is made in parts
    torch, kernels, volumes = need_module("torch"), exact(4, 3, 2, 3, 3), exact(2, 3, 4, 9, 21)
    want = torch.conv3d(*map(torch.from_numpy, (volumes, kernels)), None, (2, 1, 1), (0, 2, 1), (1, 2, 1))
    a, b = (gg.tensor(each.reshape(-1, *each.shape[2:])) for each in (kernels, volumes))
    steps = 1, 1, 2, 1, 2, 0, 1, 2, 1
    for node in (gg.conv_3d(a, b, 3, *steps), gg.conv_3d_direct(a, b, *steps, 3, 2, 4)):
        np.testing.assert_array_equal(run_on("cpu-numba", node), want.flatten(0, 1))


def test_conv_transpose_1d_is_torchs():
    torch, kernels, signals = need_module("torch"), exact(9, 3, 5), exact(2, 9, 21)
    want = torch.conv_transpose1d(*map(torch.from_numpy, (signals, kernels)), None, 2, 3, dilation=3)
    node = gg.conv_transpose_1d(gg.tensor(kernels), gg.tensor(signals), 2, 3, 3)
    np.testing.assert_array_equal(run_on("cpu-numba", node), want)


@pytest.mark.parametrize("op", ["max", "avg"])
def test_pooling_and_its_gradient_are_torchs(op):
    torch, images, gradient = need_module("torch"), exact(2, 3, 9, 41), exact(2, 3, 5, 21)
    given = torch.tensor(images, requires_grad=True)
    pooled = getattr(torch.nn.functional, f"{op}_pool2d")(given, 3, 2, 1)
    pooled.backward(torch.from_numpy(gradient))
    a, settings = gg.tensor(images), (op, 3, 3, 2, 2, 1, 1)
    np.testing.assert_allclose(run_on("cpu-numba", gg.pool_2d(a, *settings)), pooled.detach(), atol=1e-6)
    back = gg.pool_2d_back(gg.tensor(gradient), a, *settings)
    np.testing.assert_allclose(run_on("cpu-numba", back), given.grad, atol=1e-6)


def test_a_maximum_keeps_nan():
    node = gg.pool_1d(gg.tensor([np.nan, 1, 2, np.nan, 3, 4]), "max", 2, 2)
    np.testing.assert_array_equal(run_on("cpu-numba", node), [np.nan, np.nan, 4])


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("type", ["f16", "q8_0"])
def test_experts_are_chosen_at_each_run(device, type, tokens):
    weights, rows = exact(5, 37, 96), exact(tokens, 1, 96)
    weights[..., ::32] = rows[..., ::32] = 127 / 16  # each block's scale is then 1/16, so 8 bits are exact
    experts, ids = gg.tensor(weights, type), gg.new_tensor("i32", [2, tokens])
    plan = gg.plan(gg.mul_mat_id(experts, gg.tensor(rows), ids), device=device, fallback="error")
    chosen = np.random.default_rng(0).integers(5, size=(tokens, 2), dtype=np.int32)
    for outside in (5, -2):
        wrong = chosen.copy()
        wrong[-1, -1] = outside
        with pytest.raises(gg.GraphError, match=f"index {outside} is outside the 5 experts"):
            plan.run({ids: wrong})
    want = np.einsum("tumk,tk->tum", experts.numpy().astype(np.float32)[chosen], rows[:, 0])
    np.testing.assert_allclose(plan.run({ids: chosen}), want, atol=0.01)
    chosen[0, 1], want[0, 1] = -1, 0
    np.testing.assert_allclose(plan.run({ids: chosen}), want, atol=0.01)
