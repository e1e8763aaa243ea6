"""webgpu's quantised products in bytes, and the path for an adapter without integer dot products."""

import re
from dataclasses import replace

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.checking.reference import evaluate, nmse
from ggmlops.codegen.gpu.pack import Pack
from ggmlops.codegen.gpu.together import Together
from ggmlops.core.types import QUANTISED, TYPES
from ggmlops_webgpu.kernels.dispatch import program_for
from support import run_on

pytestmark = pytest.mark.slow
F32_ERROR = 1e-10


def product(type, k, m, n, **precision):
    return gg.mul_mat(gg.new_tensor(type, [k, m]), gg.new_tensor("f32", [k, n]), **precision)


def error_of(device, node):
    outcome = check_case(Case.of(node), device)
    assert outcome.status == "passed", outcome.detail
    return outcome.nmse


def packs(device, node):
    return any(isinstance(task, Pack) for task in device.backend.tasks(node))


@pytest.mark.parametrize("type", [each for each in QUANTISED if TYPES[each].block > 1])
def test_each_type_is_multiplied_in_bytes(webgpu, type):
    node = product(type, 512 + TYPES[type].block, 131, 19)
    assert packs(webgpu, node)
    assert error_of(webgpu, node) < 1e-4


EXPERTS = gg.mul_mat_id(
    gg.new_tensor("q4_0", [512, 128, 3]), gg.new_tensor("f32", [512, 1, 40]), gg.new_tensor("i32", [2, 40])
)
BATCHES = gg.mul_mat(gg.new_tensor("q8_0", [512, 128, 2]), gg.new_tensor("f16", [512, 40, 4, 2]))


@pytest.mark.parametrize(
    "node",
    [EXPERTS, BATCHES, product("q4_0", 32, 2100, 300), product("q4_0", 20_000, 5, 13)],
    ids=["experts", "batches", "large tiles", "a long sum"],
)
def test_other_shapes_in_bytes(webgpu, node):
    assert packs(webgpu, node)
    assert error_of(webgpu, node) < 1e-4


@pytest.mark.parametrize("columns", [1, 19])
def test_without_integer_dots_nothing_is_rounded(webgpu, columns):
    limits = replace(webgpu.info.capabilities, has_integer_dots=False)
    plain = webgpu.backend.connect(replace(webgpu.info, capabilities=limits))
    node = product("q4_K", 512, 131, columns)
    assert all("dot4" not in program_for(task, 2**15).code for task in plain.backend.tasks(node))
    assert error_of(plain, node) < F32_ERROR
    assert error_of(webgpu, product("q4_K", 512, 131, columns, prec_src="f16")) < F32_ERROR


@pytest.mark.parametrize("rows", [1100, 2100, 4200, 8300])
@pytest.mark.parametrize("type", ["q4_0", "iq4_nl"])
def test_each_share_of_rows_for_one_column(webgpu, type, rows):
    assert error_of(webgpu, product(type, 32 * 70, rows, 1)) < F32_ERROR


def cancelled(random, size):
    half = gg.tensor(random.uniform(-1, 1, (128, 256)), "q8_0").numpy()
    return np.hstack([half, -half]), random.normal(np.tile(random.normal(0, size, (19, 256)), 2), 1)


def leaning(random):
    """Each span has the same errors, and the weights have a mean."""
    return random.uniform(0, 1, (16, 4096)), np.tile([2.996, -1, -1, -0.996], (19, 1024))


def beside_an_outlier(random):
    """The large weights are those that meet the outlier's neighbours."""
    weights, x = random.normal(size=(64, 4096)), random.normal(size=(19, 4096))
    weights[:, 1:32] *= 10
    x[:, 0] = 50
    return weights, x


HARD = {
    "beside an outlier": beside_an_outlier,
    "for a second pass": lambda random: cancelled(random, 30),
    "for f32": lambda random: cancelled(random, 1e4),
    "errors that add up": leaning,
}


@pytest.mark.parametrize(("gain", "shared"), [(1, 2**15), (1e-22, 2**15), (1e25, 2**15), (1, 48 * 2**10)])
@pytest.mark.parametrize("name", HARD)
def test_sums_that_are_small_beside_the_rounding(webgpu, monkeypatch, name, gain, shared):
    """With more shared memory, the operands have two copies. Those of so small a tile fit in any case."""
    monkeypatch.setattr(webgpu, "_program_for", lambda task, aligned: program_for(task, shared, aligned))
    weights, x = HARD[name](np.random.default_rng(0))
    x[0] = 0
    node = gg.mul_mat(gg.tensor(weights, "q8_0"), gg.tensor(x * gain, "f32"))
    assert packs(webgpu, node)
    (zeros, *got), (_, *wanted) = run_on(webgpu.name, node), evaluate([node])[0].reshape(len(x), -1)
    assert not zeros.any() and max(map(nmse, np.float64(got), wanted)) < 5e-4


def test_an_infinity_reaches_its_own_column_only(webgpu):
    x = np.ones((19, 512))
    x[3, 40] = -np.inf
    got = run_on(webgpu.name, gg.mul_mat(gg.tensor(np.full((128, 512), 127), "q8_0"), gg.tensor(x)))
    assert set(got[3]) == {-np.inf} and set(np.delete(got, 3, 0).flat) == {127 * 512}


def launched_by(device, monkeypatch, nodes):
    tasks, original = [], device._program_for
    monkeypatch.setattr(
        device, "_program_for", lambda task, *more: tasks.append(task) or original(task, *more)
    )
    assert max(map(nmse, gg.compute(nodes, device=device.name, fallback="error"), evaluate(nodes))) < 1e-4
    return tasks


def test_products_of_one_input_share_their_pack_and_a_launch(webgpu, monkeypatch):
    random = np.random.default_rng(0)
    x = gg.tensor(random.normal(size=(19, 512)))
    q, k = (gg.mul_mat(gg.tensor(random.normal(size=(m, 512)), "q8_0"), x) for m in (200, 128))
    tasks = launched_by(webgpu, monkeypatch, [q + gg.tensor(random.normal(size=(19, 200))), k])
    assert [*map(type, tasks)] == [Pack, Together]


@pytest.mark.parametrize("limit", [2**14, 2**15, 40 * 2**10, 48 * 2**10])
def test_kernels_keep_within_the_shared_memory(webgpu, monkeypatch, limit):
    random = np.random.default_rng(0)
    normed, two = gg.norm(gg.tensor(random.normal(size=64)), 1e-6), gg.tensor(random.normal(size=(2, 64)))
    pairs = ("q4_1", normed), ("q4_1", two), ("f16", two), ("iq4_nl", two)
    siblings = [gg.mul_mat(gg.tensor(random.normal(size=(2**14, 64)), type), x) for type, x in pairs]
    tasks = launched_by(webgpu, monkeypatch, siblings)
    for type in ("q4_K", "f16"):
        for m, n in ((2**11, 1), (2**14, 1), (2**14, 2), (2**14, 4), (2**14, 40), (2**14, 512)):
            tasks += webgpu.backend.tasks(product(type, 4096, m, n))
    for task in tasks:
        arrays = re.findall(r"var<workgroup> \w+: (?:array<(\S+), (\d+)>)?", program_for(task, limit).code)
        assert sum((16 if "vec4" in entry else 4) * int(count or 1) for entry, count in arrays) <= limit
