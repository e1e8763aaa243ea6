import numpy as np
import pytest
import torch

import ggmlops as gg
import torch_models
from ggmlops import extend
from ggmlops.checking.gradients import check_gradient, gradient_samples
from ggmlops.checking.reference import evaluate, nmse
from ggmlops.runtime.discovery import open_device
from support import iota

WITH_A_RULE = [name for name, op in gg.registry.items() if op.gradient]


def noise(*ne, seed=0):
    return gg.tensor(np.random.default_rng(seed).normal(size=ne[::-1]))


class ByReferences:
    """In a plan's place, so that every sample is judged and nothing compiled."""

    fallbacks = ()

    def __init__(self, graph, *_):
        self.run = lambda: evaluate(graph.outputs)


@pytest.mark.parametrize("op", WITH_A_RULE)
def test_each_rule_meets_finite_differences(op, monkeypatch):
    monkeypatch.setattr("ggmlops.checking.gradients.Plan", ByReferences)
    outcomes = [check_gradient(case, open_device("cpu")) for case in gradient_samples([gg.registry[op]])]
    assert [each for each in outcomes if each.status not in ("passed", "skipped")] == []
    assert any(each.status == "passed" for each in outcomes)


def test_check_finds_a_wrong_rule(cli, monkeypatch):
    assert cli("check --grad --op SQR --shard 1/4").status == 0
    monkeypatch.setitem(vars(gg.registry["SQR"]), "gradient", lambda node, dy: [dy * node.src[0]])
    done = cli("check --grad --op SQR --shard 1/4")
    assert done.status == 1 and "the gradient of a has an NMSE of 0.25" in done.out
    assert "has no rule" in cli("check --grad --op SOLVE_TRI --format json").out


def test_a_broadcast_falls_back_where_ggml_does():
    bias = gg.new_tensor("f32", [3])
    gradient = gg.grad(gg.sum(iota(3, 2) + bias), bias)
    refused = {
        d: [x.op.name for x in gg.Graph(gradient).nodes if not gg.supports_op(d, x)]
        for d in ("opencl", "sycl")
    }
    assert refused == {"opencl": ["REPEAT_BACK"], "sycl": []}
    assert gg.compute(gradient).tolist() == [2, 2, 2]


def test_a_seed_and_a_list():
    a, b = gg.tensor([1.0, 2.0]), gg.tensor([3.0, 4.0])
    assert np.array(evaluate(gg.grad(a * b, [a, b], gg.tensor([1.0, 10.0])))).tolist() == [[3, 40], [1, 20]]
    with pytest.raises(gg.GraphError, match="needs a seed"):
        gg.grad(a * b, a)


def test_no_silent_zero():
    x, other = noise(4, 4), noise(4)
    for output, wrt, words in [
        (gg.sum(x), other, "does not depend on"),
        (gg.sum(gg.cast(gg.argmax(x), "f32")) + gg.sum(other), [other, x], "only through integers"),
        (gg.sum(gg.set_name(gg.solve_tri(x, x), "solved")), x, "SOLVE_TRI 'solved'.*no rule"),
        (gg.cross_entropy_loss(noise(4), other), other, "no rule for b"),
    ]:
        with pytest.raises(gg.GraphError, match=words):
            gg.grad(output, wrt)


def test_a_value_that_is_overwritten_is_named():
    x = noise(4)
    doubled = x * 2
    with pytest.raises(gg.GraphError, match=r"SIN 'waves'.* has overwritten"):
        gg.grad(gg.sum(gg.set_name(gg.sin(doubled), "waves") + gg.relu_inplace(doubled)), x)
    with pytest.raises(gg.GraphError, match=r"after <RELU.* overwrote it"):
        gg.grad(gg.sum(gg.relu_inplace(doubled) + doubled), x)
    (got,) = evaluate([gg.grad(gg.sum(gg.relu_inplace(doubled)), x)])  # which needs only its result
    np.testing.assert_array_equal(got, 2 * (x.numpy() > 0))


def test_a_write_that_a_wider_view_sees_is_named():
    x, memory = noise(2), noise(4)
    late, early = gg.cpy(x, gg.view_1d(memory, 2, 8)), gg.cpy(noise(2), gg.view_1d(memory, 2))
    with pytest.raises(gg.GraphError, match="overwrote it"):
        gg.grad(gg.sum(late) + gg.sum(gg.view_1d(early, 4)), x)


def test_a_gradient_alone_keeps_the_order_of_writes():
    x = gg.tensor([1.0, -2.0])
    copy = x * 1.0
    gradient = gg.grad(gg.sum(gg.sqr(copy * 3) + gg.sqr(gg.relu_inplace(copy))), x)
    assert gg.compute(gradient).tolist() == [20, -36]


def test_each_gradient_has_its_own_memory():
    a, b, seed = noise(2), noise(2), gg.tensor([2.0, 4.0])
    halves = [gg.scale_inplace(each, 0.5) for each in gg.grad(a + b, [a, b], seed)]
    assert np.array(gg.compute([*halves, seed])).tolist() == [[1, 2], [1, 2], [2, 4]]


def test_heads_of_a_part_of_a_fused_product():
    x = noise(12, 2)
    keys = gg.view_2d(x, 4, 2, 48, 16)
    (got,) = evaluate([gg.grad(gg.sum(gg.view_3d(keys, 2, 2, 2, 8, 48)), x)])
    assert got.tolist() == [[0] * 4 + [1] * 4 + [0] * 4] * 2
    with pytest.raises(gg.GraphError, match="one of its source's"):
        gg.grad(gg.sum(gg.view_1d(keys, 6)), x)


def test_a_masked_row_and_a_fading_seed():
    logits = gg.tensor([[0, 0], [-np.inf, -np.inf]])
    loss = gg.cross_entropy_loss(logits, gg.tensor([[1.0, 0], [0, 0]]))
    assert gg.compute(gg.grad(loss, logits)).tolist() == [[-0.25, 0.25], [0, 0]]
    x, seed = noise(40), 0.5 ** np.arange(40)
    got = gg.compute(gg.grad(gg.cumsum(x), x, gg.tensor(seed)))
    np.testing.assert_allclose(got, seed[::-1].cumsum()[::-1], 1e-6)


def test_two_optimisers_on_one_loss():
    a, b = gg.tensor([1.0]), gg.tensor([2.0])
    first, second = (gg.sgd(a * b, each, rate) for each, rate in ((a, 0.25), (b, 0.5)))
    gg.compute([], effects=[*first.gradients, *second.gradients, *first.steps, *second.steps])
    assert (a.numpy(), b.numpy()) == (0.5, 1.5)
    narrow = gg.tensor([1.0], "bf16")
    with pytest.raises(gg.GraphError, match="in f32"):
        gg.adamw(gg.cast(narrow, "f32"), narrow, 1e-3)


def test_an_op_of_ones_own_has_a_rule(monkeypatch):
    monkeypatch.setattr(gg.registry, "_ops", dict(gg.registry._ops))
    cube = extend.Op(
        "CUBE",
        "x * x * x.",
        ("a",),
        lambda draft: extend.Result.like(draft.src[0]),
        lambda node, a: a**3,
        gradient=lambda node, dy: [dy * gg.sqr(node.src[0]) * 3],
    )
    x = gg.tensor([1.0, 2.0])
    assert evaluate([gg.grad(gg.sum(extend.register_op(cube)(x)), x)])[0].tolist() == [3, 12]


def test_attention_never_holds_all_the_scores():
    q, k, v = (gg.new_tensor("f32", [32, 4096, 4]) for _ in range(3))
    gradients = gg.grad(gg.sum(gg.flash_attn_ext(q, k, v, None, 0.2)), [q, k, v])
    assert gg.plan(gradients).memory["cpu-numba"].arena < 4 * 4 * 4096**2 / 8


def test_quantised_weights_are_not_copied_whole():
    x = y = gg.new_tensor("f32", [4096, 8])
    for _ in range(4):
        y = gg.mul_mat(gg.new_tensor("q4_0", [4096, 4096]), y)
    weights = 4 * 4096 * 4096 * 18 // 32
    assert gg.plan(gg.grad(gg.sum(y), x)).memory["cpu-numba"].arena < weights + 4096 * 4096


def sam_block():
    from transformers.models.sam.modeling_sam import SamVisionConfig, SamVisionLayer

    torch.manual_seed(0)
    config = SamVisionConfig(hidden_size=16, num_attention_heads=2, mlp_dim=32, attn_implementation="sdpa")
    return torch_models.randomised(SamVisionLayer(config, 3)), {"hidden_states": torch.randn(1, 5, 5, 16)}


def against_autograd(name, run):
    model, inputs = sam_block() if name == "sam" else torch_models.architecture(name)
    graph = gg.from_torch(model, (), inputs)
    output = torch.utils._pytree.tree_leaves(model(**inputs))[0]
    seed = torch.randn_like(output)
    theirs = dict(model.named_parameters())
    for key in inputs.keys() & {"pixel_values", "hidden_states"}:
        theirs[key] = inputs[key].requires_grad_()
    (torch.utils._pytree.tree_leaves(model(**inputs))[0] * seed).sum().backward()
    used = gg.Graph(graph.outputs[0]).tensors
    # A batch norm's factor is folded into its convolution, which makes that another weight.
    is_as_given = {
        key: key in used
        and (used[key].is_input or np.array_equal(used[key].numpy().ravel(), x.detach().ravel()))
        for key, x in theirs.items()
    }
    keys = [key for key in theirs if is_as_given[key]]
    gradients = gg.grad(graph.outputs[0], [used[key] for key in keys], gg.tensor(seed))
    results = run(gradients, {graph.inputs[key]: each for key, each in inputs.items()})
    wanted = [theirs[key].grad.numpy().ravel() for key in keys]
    floor = 1e-4 * max(np.abs(each).max() for each in wanted)  # a key's bias has none but for rounding
    return max(
        nmse(got, want) for got, want in zip(results, wanted, strict=True) if np.abs(want).max() > floor
    )


@pytest.mark.parametrize("name", ["llama", "resnet", "sam", "swin"])
def test_imported_models_by_the_references(name):
    assert against_autograd(name, evaluate) < 1e-9


@pytest.mark.large
@pytest.mark.parametrize("name", ["llama", "resnet", "sam"])
def test_imported_models_on_each_backend(device, name):
    assert against_autograd(name, lambda *given: gg.compute(*given, device=device, fallback="allow")) < 1e-6


@pytest.mark.slow
def test_an_imported_model_on_the_cpu():
    assert against_autograd("llama", gg.compute) < 1e-6


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_a_step_is_one_replay_and_that_of_pytorch(kind):
    weights, x = [noise(5, 5, seed=seed) for seed in (1, 2)], noise(5, 3)
    loss = gg.sum(gg.sqr(gg.mul_mat(weights[1], gg.mul_mat(weights[0], x))))
    optimiser = getattr(gg, kind)(loss, weights, 1e-3, decay=0.1)
    plan = gg.plan(loss, effects=optimiser.effects)
    theirs = [torch.tensor(each.numpy(), requires_grad=True) for each in weights]
    peer = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[kind](theirs, 1e-3, weight_decay=0.1)
    for rate in (1e-3, 2e-3, 5e-4):
        optimiser.rate.assign(rate)
        peer.param_groups[0]["lr"] = rate
        peer.zero_grad()
        wanted = (torch.tensor(x.numpy()) @ theirs[0].T @ theirs[1].T).square().sum()
        wanted.backward()
        peer.step()
        assert plan.run() == pytest.approx(wanted.item(), rel=1e-5)
    for ours, each in zip(weights, theirs, strict=True):
        np.testing.assert_allclose(ours.numpy(), each.detach(), atol=1e-6)
