"""Equivalents in other ops, for devices that refuse a node."""

import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ggmlops as gg
from ggmlops.checking.fixture import noise
from ggmlops.checking.reference import evaluate
from ggmlops.core.graph import in_order
from ggmlops.core.types import FLOATS, round_to
from ggmlops.ops.window import WIN_PART
from ggmlops.planning.rewrites import rewrite_of
from support import iota, need_device, python

REWRITTEN = ["GET_REL_POS", "PAD", "WIN_PART", "WIN_UNPART"]


@pytest.fixture(params=["opencl", "sycl-dpctl"])
def refuser(request):
    return need_device(request.param)


def drawn_inputs(*outputs):
    random = np.random.default_rng(0)
    inputs = [node for node in in_order(outputs) if node.is_input]
    return {each: round_to(noise(each, random), each.type).reshape(each.shape) for each in inputs}


def rewritable_samples(op):
    return [node for node in gg.registry[op].samples() if op != "PAD" or node.params.circular]


def run_rewritten(device, outputs):
    """With no fallback, and equal to the references of the graph as it was built."""
    inputs = drawn_inputs(*outputs)
    want = evaluate(outputs, inputs)
    plan = gg.plan(outputs, device=device, fallback="error", rewrite=True)
    for got, right in zip(plan.run(inputs), want, strict=True):
        assert_array_equal(got, right, strict=True)
    return plan


def test_every_op_with_a_rewrite_is_tested_here():
    assert [name for name, op in gg.registry.items() if any(map(rewrite_of, op.samples()))] == REWRITTEN


@pytest.mark.parametrize("op", REWRITTEN)
def test_a_rewrite_equals_the_reference_on_every_sample(op):
    for node in rewritable_samples(op):
        inputs = drawn_inputs(node)
        want, got = evaluate([node, rewrite_of(node).result], inputs)
        assert_array_equal(got.reshape(want.shape), want, strict=True, err_msg=repr(node))


@pytest.mark.parametrize("op", REWRITTEN)
@pytest.mark.slow
def test_every_sample_runs_rewritten(refuser, op):
    samples = rewritable_samples(op)
    plan = run_rewritten(refuser, samples)
    assert plan.rewritten == samples
    assert {plan.device_of(node) for node in samples} == {refuser}


@pytest.mark.parametrize("type", FLOATS)
def test_a_batch_of_windows_and_back(refuser, type):
    windows = gg.win_part(gg.new_tensor(type, [8, 9, 7, 2]), 4)
    positions = gg.get_rel_pos(gg.new_tensor(type, [8, 7]), 4, 4)
    assert len(run_rewritten(refuser, [gg.win_unpart_ext(windows + positions, 9, 7, 2, 4)]).rewritten) == 3


@pytest.mark.parametrize(
    "build",
    [
        lambda x: gg.pad_circular(x),  # these two equal their sources, and must still be copies
        lambda x: gg.pad_ext_circular(x, -1, 0),
        lambda x: gg.pad_ext_circular(x, 9, 2, 1, 1),
        lambda x: gg.win_part(x, 1),
        lambda x: gg.win_unpart(x, 2, 1, 2),  # a crop that stays contiguous
        lambda x: gg.win_unpart(x, 2, 2, 2),
    ],
)
def test_views_and_writes_around_a_rewritten_node(refuser, build):
    x = gg.neg(gg.new_tensor("f32", [4, 2, 2]))
    node = build(gg.neg_inplace(x))
    part = gg.neg_inplace(gg.view_1d(node, 3, 4))
    plan = run_rewritten(refuser, [part, gg.abs_inplace(x), gg.transpose(node), node, build(x)])
    assert len(plan.rewritten) == 2


def test_a_rewritten_result_can_cross_devices(refuser):
    node = gg.pad_ext_circular(gg.tensor([1.0, 2.0]), 3)
    pixels = gg.cast(node, "i32")
    with pytest.warns(gg.FallbackWarning, match="refuses 1 of") as caught:
        plan = gg.plan(pixels, device=refuser, rewrite=True)
    assert "rewrite" not in str(caught[0].message)
    assert (plan.device_of(node), plan.device_of(pixels)) == (refuser, "cpu-numba")
    assert plan.run().tolist() == [2, 1, 2, 1, 2]


def test_rewrites_are_off_by_default_and_the_warning_offers_them(refuser):
    node = gg.win_part(iota(2, 3, 3), 2)
    with pytest.warns(gg.FallbackWarning, match=f"rewrite=True .* would run it on {refuser} as PAD, CONT"):
        plan = gg.plan(node, device=refuser)
    assert (plan.device_of(node), plan.rewritten) == ("cpu-numba", [])
    assert_array_equal(gg.compute(node, device=refuser, rewrite=True, fallback="error"), plan.run())


def test_a_device_with_the_kernel_keeps_it():
    assert gg.plan(gg.win_part(iota(2, 3, 3), 2), rewrite=True).rewritten == []


@pytest.mark.parametrize("rewrite", [False, True])
def test_an_equivalent_that_is_partly_refused_is_neither_used_nor_offered(refuser, rewrite):
    op = replace(WIN_PART, rewrite=lambda node: gg.cast(gg.cast(WIN_PART.rewrite(node), "i32"), "f32"))
    plan = gg.plan(op(iota(2, 3, 3), w=2), device=refuser, fallback="allow", rewrite=rewrite)
    assert len(plan.fallbacks) == 1
    assert "rewrit" not in str(plan)


def test_mistakes_are_named(refuser):
    with pytest.raises(gg.GraphError, match="rewrite must be True or False"):
        gg.plan(iota(2), rewrite="no")
    op = replace(WIN_PART, rewrite=lambda node: node.src[0])
    with pytest.raises(gg.GraphError, match=r"WIN_PART: its rewrite gives f32\[2,3,3\], not f32\[2,2,2,4\]"):
        gg.plan(op(iota(2, 3, 3), w=2), device=refuser, rewrite=True)


def test_explain(tmp_path):
    file = tmp_path / "model.py"
    file.write_text("import ggmlops as gg\ndef graph(): return gg.pad_circular(gg.new_tensor('f32', [4]), 1)")
    command = ("-m", "ggmlops", "explain", f"{file}:graph", "--device", "opencl", "--format", "json")

    refused = python(*command)
    assert refused.returncode == 1
    assert "(--rewrite) would run it on opencl as CONCAT" in json.loads(refused.stdout)["nodes"][-1]["reason"]

    rewritten = python(*command, "--rewrite")
    nodes = json.loads(rewritten.stdout)["nodes"]
    assert rewritten.returncode == 0
    assert [(node["op"], node["device"], node["rewritten_as"]) for node in nodes[1:]] == [
        ("VIEW", "opencl", None),
        ("CONCAT", "opencl", None),
        ("PAD", "opencl", 2),
    ]
