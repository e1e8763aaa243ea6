"""Gradients against differences, and optimisers' state from run to run."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.checking.reference import evaluate
from ggmlops.codegen.map import Map
from ggmlops.runtime.discovery import open_device
from support import backend_of, run_on

SHAPE = (2, 3, 8)
LABELS = gg.tensor(np.random.default_rng(1).dirichlet(np.ones(8), SHAPE[:2]))
POSITIONS = gg.tensor([3, 11])
YARN = {"n_ctx_orig": 64, "freq_scale": 0.5, "ext_factor": 1, "beta_fast": 8, "beta_slow": 1, "offset": 2}

# The forward op of x, and the gradient of x from that of the result.
GRADIENTS = {
    "silu": (gg.silu, gg.silu_back),
    "sigmoid": (gg.sigmoid, gg.sigmoid_back),
    "rms_norm": (lambda x: gg.rms_norm(x, 0.1), lambda dy, x: gg.rms_norm_back(dy, x, 0.1)),
    "soft_max": (
        lambda x: gg.soft_max_ext(x, None, 2),
        lambda dy, x: gg.soft_max_ext_back(dy, gg.soft_max_ext(x, None, 2), 2),
    ),
    "rope": (
        lambda x: gg.rope_ext(x, POSITIONS, None, 6, **YARN),
        lambda dy, x: gg.rope_ext_back(dy, POSITIONS, None, 6, **YARN),
    ),
    "get_rows": (
        lambda x: gg.get_rows(gg.reshape_2d(x, 8, 6), gg.tensor([4, 1, 4])),
        lambda dy, x: gg.reshape(gg.get_rows_back(dy, gg.tensor([4, 1, 4]), [8, 6]), x),
    ),
    "cross_entropy_loss": (
        lambda x: gg.cross_entropy_loss(x, LABELS),
        lambda dy, x: gg.cross_entropy_loss_back(dy, x, LABELS),
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_is_the_slope_of_its_op(name):
    (forward, backward), random = GRADIENTS[name], np.random.default_rng(0)
    x, direction = random.normal(size=(2, *SHAPE))
    above, below = (evaluate([forward(gg.tensor(x + step * direction))])[0] for step in (1e-2, -1e-2))
    dy = random.normal(size=above.shape)
    (gradient,) = evaluate([backward(gg.tensor(dy), gg.tensor(x))])
    assert (gradient * direction).sum() == pytest.approx((dy * (above - below)).sum() / 2e-2, rel=2e-3)


def settings(step):
    return np.array([0.1, 0.9, 0.99, 1e-8, 0.5, 1 / (1 - 0.9**step), 1 / (1 - 0.99**step)])


def adamw_by_hand(w, steps):
    """On the loss w ** 2."""
    m = v = 0
    for step in range(1, steps + 1):
        m, v = 0.9 * m + 0.1 * 2 * w, 0.99 * v + 0.01 * (2 * w) ** 2
        w = 0.95 * w - 0.1 * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.99**step)) + 1e-8)
    return w, m, v


def test_adamw_keeps_its_moments_across_runs_and_devices(device):
    start, zeros = np.linspace(1, 3, 40, dtype=np.float32), np.zeros(40, np.float32)
    zeros.flags.writeable = False
    w, m, v = gg.tensor(start), gg.tensor(zeros), gg.tensor(zeros)
    step = gg.opt_step_adamw(w, w * 2, m, v, gg.new_tensor("f32", [7], name="settings"))
    here, on_cpu = gg.plan(step, device, fallback="error"), gg.plan(step)
    reader = gg.plan(m * 1, device)
    assert here.device_of(step) == backend_of(device)
    for count, plan in enumerate((here, here, on_cpu, here), 1):
        plan.run(settings=settings(count))
        np.testing.assert_allclose(reader.run(), adamw_by_hand(start, count)[1], 1e-5)
    np.testing.assert_allclose([w.numpy(), m.numpy(), v.numpy()], adamw_by_hand(start, 4), 1e-5)
    assert not zeros.any()


def test_the_moments_are_read_in_order_around_a_step(device):
    w, gradient, m, v = (gg.tensor(np.full(5, value)) for value in (1.0, 2.0, 3.0, 4.0))
    before = m * 10
    step = gg.opt_step_adamw(w, gradient, m, v, gg.tensor(settings(1)))
    outputs = [before + step * 0, gg.pad_circular(m, 1)]  # some devices send the second to the CPU
    wanted = evaluate(outputs)
    for got in (wanted, gg.compute(outputs, device=device, fallback="allow")):
        np.testing.assert_allclose([got[0], got[1][1:]], [[30] * 5, [2.9] * 5], 1e-6)


def test_a_gradient_may_lie_across_a_moment(device):
    w, v, memory = gg.tensor(np.ones(40)), gg.tensor(np.ones(40)), gg.tensor(np.arange(41.0))
    gradient, m = (gg.view_1d(memory, 40, offset) for offset in (0, 4))
    run_on(device, gg.opt_step_adamw(w, gradient, m, v, gg.tensor(settings(1))))
    np.testing.assert_allclose(m.numpy(), np.arange(40) + 0.9, 1e-6)


def test_one_tensor_cannot_be_both_moments():
    w, gradient, m = (gg.new_tensor("f32", [7]) for _ in range(3))
    with pytest.raises(gg.GraphError, match="cannot write both m and v"):
        gg.opt_step_adamw(w, gradient, m, m, gg.new_tensor("f32", [7]))
    with pytest.raises(gg.GraphError, match="adamw_params must not share memory"):
        gg.opt_step_adamw(w, gradient, m, gg.new_tensor("f32", [7]), m)


def test_check_finds_a_moment_that_was_not_written(monkeypatch):
    device, op = open_device("cpu-numba"), gg.registry["OPT_STEP_ADAMW"]
    node = next(iter(op.samples()))
    (task,) = device.backend.tasks(node)
    monkeypatch.setattr(device, "_tasks", lambda node: [Map(task.sizes, *task.stores[:2])])
    outcome = check_case(Case.of(node), device)
    assert outcome.status == "failed" and outcome.detail.startswith("in the source v: NMSE")


@pytest.mark.parametrize("index", [-1, 3])
def test_get_rows_back_reports_an_index_outside(device, index):
    node = gg.get_rows_back(gg.tensor(np.ones((2, 4))), gg.tensor([0, index]), [4, 3])
    with pytest.raises(gg.GraphError, match=f"the index {index} is outside the 3 rows of c"):
        run_on(device, node)
