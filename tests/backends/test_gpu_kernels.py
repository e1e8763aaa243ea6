"""The products and the attention of `codegen.gpu`, in both wordings."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.checking.reference import evaluate, nmse
from ggmlops.codegen.expr import variable
from ggmlops.codegen.gpu.attention import GroupAttention
from ggmlops.codegen.gpu.short_attention import is_short
from ggmlops.codegen.gpu.spans import in_blocks
from ggmlops.codegen.map import Map
from ggmlops.codegen.strided import Strided
from ggmlops.core.types import QUANTISED
from ggmlops.runtime.discovery import open_device
from ggmlops_webgpu.kernels.dispatch import program_for
from support import need_device, run_on

F32_ERROR = 1e-10


def product(type, k, m, n):
    return gg.mul_mat(gg.new_tensor(type, [k, m]), gg.new_tensor("f32", [k, n]))


def assert_exact(device, node):
    outcome = check_case(Case.of(node), device)
    assert outcome.status == "passed" and outcome.nmse < F32_ERROR, outcome.detail


@pytest.mark.parametrize(("type", "loads"), [("q4_K", 12), ("q8_0", 10), ("q6_K", 21)])
def test_a_span_takes_few_loads(type, loads):
    weights = Strided.of(0, gg.new_tensor(type, [512, 3]))
    assert len(Map((1,), *in_blocks(weights, variable(), range(2), [variable()])).loads) == loads


@pytest.mark.slow
@pytest.mark.parametrize("type", QUANTISED)
def test_each_type_is_read_from_words(type):
    """Rows of three blocks start at each alignment."""
    device = open_device(need_device("webgpu"))
    assert_exact(device, product(type, 768, 5, 1))


@pytest.mark.slow
def test_a_whole_group_takes_a_long_row_of_floats():
    assert_exact(open_device(need_device("webgpu")), product("f16", 70_001, 3, 5))


def tiny_products(type="f32"):
    """Each matrix of `a` serves six of `b`, and the last group is not full."""
    a = gg.transpose(gg.new_tensor(type, [3, 5, 67, 1]))
    return gg.mul_mat(a, gg.new_tensor("f32", [5, 13, 134, 3]))


@pytest.mark.parametrize("type", ["f32", "f16"])
def test_tiny_products_share_their_groups(type):
    device, node = open_device(need_device("webgpu")), tiny_products(type)
    (task,) = device.backend.tasks(node)
    assert program_for(task, 2**14).groups == 62
    assert_exact(device, node)


def masked_attention(queries, size, keys=1100):
    q, kv = gg.new_tensor("f32", [size, queries, 2]), gg.new_tensor("f16", [size, keys, 1])
    return gg.flash_attn_ext(q, kv, kv, gg.new_tensor("f16", [keys, queries]), 0.5)


NODES = {
    "floats": product("f16", 300, 21, 1),
    "several columns": product("q6_K", 1280, 21, 3),
    "large tiles": product("q4_0", 32, 2000, 2000),
    "a long sum": product("f32", 20_000, 5, 13),
    "tiny products": tiny_products(),
    "split keys": masked_attention(3, 20),
    "few keys": masked_attention(3, 128, 400),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NODES)
def test_in_opencl_c(clc_as_gpu, name):
    assert_exact(clc_as_gpu, NODES[name])


@pytest.mark.slow
def test_in_a_small_group(clc_as_gpu):
    clc_as_gpu._tuning = clc_as_gpu._tuning_for.func(False, "", 16)
    assert_exact(clc_as_gpu, product("q4_0", 96, 37, 20))
    assert_exact(clc_as_gpu, masked_attention(9, 20))
    assert_exact(clc_as_gpu, masked_attention(9, 20, 70))


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "launches"), [(1, 1), (1024, 1), (1025, 2)])
def test_few_keys_take_one_launch(keys, launches):
    device, node = open_device(need_device("webgpu")), masked_attention(3, 64, keys)
    assert len(device.backend.tasks(node)) == launches
    assert_exact(device, node)


SHAPES = {"short": (2, 70), "split": (2, 1100), "few rows in a band": (2, 60), "bands": (70, 70)}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_masked", [False, True])
def test_each_kernel_of_attention_has_every_option(shape, is_masked):
    queries, keys = SHAPES[shape]
    heads = 132 if shape == "few rows in a band" else 6
    q, k = gg.new_tensor("f32", [21, queries, heads]), gg.new_tensor("f16", [21, keys, heads // 2])
    v = gg.transpose(gg.new_tensor("f16", [keys, 10, heads // 2]))
    mask = gg.new_tensor("f16", [keys, queries, heads]) if is_masked else None
    node = gg.flash_attn_ext(q, k, v, mask, 0.5, 8 * is_masked, 3, sinks=gg.new_tensor("f32", [heads]))
    device = open_device(need_device("webgpu"))
    (kernel,) = (each for each in device.backend.tasks(node) if isinstance(each, GroupAttention))
    assert (is_short(kernel.task), bool(kernel.parts)) == (shape == "short", shape == "split")
    assert_exact(device, node)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [5, 1100])
def test_the_lowest_finite_bias_hides_no_key(keys):
    random = np.random.default_rng(0)
    q, kv = (gg.tensor(random.normal(size=(rows, 8))) for rows in (1, keys))
    mask = np.full((1, keys), np.finfo(np.float32).min)
    mask[:, 1] = -np.inf
    seen = np.delete(kv.numpy(), 1, axis=0)
    node = gg.flash_attn_ext(q, kv, kv, gg.tensor(mask), 0.5)
    assert nmse(run_on(need_device("webgpu"), node).ravel(), seen.mean(0)) < F32_ERROR


def step_of_a_layer():
    """Three products of one norm, whose values' squares overflow, and a store of one of them by an index."""
    random = np.random.default_rng(0)
    x = gg.rms_norm(gg.tensor(random.normal(size=2112) * 1e25), 1e-6) * gg.tensor(random.normal(size=2112))
    q, k, v = (gg.mul_mat(gg.tensor(random.normal(size=(m, 2112)), "q8_0"), x) for m in (70, 8, 8))
    cache = gg.set_rows(gg.tensor(np.zeros((3, 8)), "f32"), v, gg.tensor([1], "i64"))
    return [gg.sin(gg.roll(q, 1)), gg.sum(k), cache]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["webgpu", "clc"])
def test_products_work_out_their_norm_and_share_a_launch(backend, request, monkeypatch):
    device = request.getfixturevalue("clc_as_gpu") if backend == "clc" else open_device(need_device(backend))
    nodes, launched, launch = step_of_a_layer(), [], device._launch
    monkeypatch.setattr(device, "_launch", lambda *given: launched.append(given) or launch(*given))
    wanted = evaluate(nodes)
    assert max(map(nmse, gg.compute(nodes, device=device.name, fallback="error"), wanted)) < 1e-8
    assert len(launched) == 5


@pytest.mark.parametrize(("type", "terms", "batch"), [("q8_0", 64, 1), ("f32", 7, 300)])
def test_a_gate_and_its_value_share_a_launch(type, terms, batch):
    device = need_device("webgpu")
    random = np.random.default_rng(0)
    x = gg.tensor(random.normal(size=(batch, 1, terms)))
    gate, value = (gg.mul_mat(gg.tensor(random.normal(size=(batch, 9, terms)), type), x) for _ in range(2))
    node = gg.swiglu_split(gate, value) + 1
    assert len(gg.plan(node, device)._schedule.steps) == 1
    assert nmse(run_on(device, node), *evaluate([node])) < F32_ERROR


@pytest.mark.parametrize("skipped", [1, 4])
def test_quads_are_loaded_from_a_view_at_any_word(skipped):
    whole = gg.tensor(np.random.default_rng(0).normal(size=9 * 64 + 4))
    a, b = (gg.view_2d(whole, 64, rows, 4 * 64, 4 * skipped) for rows in (9, 2))
    node = gg.mul_mat(a, b)
    assert nmse(run_on(need_device("webgpu"), node), *evaluate([node])) < F32_ERROR
