"""Seeded graphs against the reference run node by node.

Those of random_graphs.py have most ops. Those here are exact, and run in turns on state that they share.
"""

import random
from collections import Counter
from copy import copy
from dataclasses import replace

import numpy as np
import pytest

import ggmlops as gg
import random_graphs
from ggmlops.checking.reference import evaluate
from ggmlops.core.graph import in_order
from ggmlops.core.reference import stored_results
from ggmlops.interop import own_ops
from ggmlops.interop.own_ops import NumpyBackend
from ggmlops.planning import bind
from ggmlops.runtime.backend import Backend, Device, Verdict
from ggmlops.runtime.discovery import open_device
from ggmlops.runtime.store import Store
from support import INTERPRETER, need_device

N = 4
SEEDS = {"cpu-numba": 4, INTERPRETER: 2}  # few, since each new fused chain is a compile
TAKE_ALL = ("cpu-numba", "webgpu")
QUICK = (39, 8, 3, 47)  # small ones; the first two have fusion, aliased writes and fallback


class Fickle(Backend):
    """The CPU's kernels with memory of their own, behind a gate that refuses nodes at random."""

    def __init__(self, name, seed):
        super().__init__()
        self.name, self.dice, self.verdicts = name, random.Random(f"{name}{seed}"), {}
        self.cpu = open_device("cpu")
        self.tasks, self.scratch_bytes = self.cpu.backend.tasks, self.cpu.backend.scratch_bytes

    def supports_op(self, node, which=None):
        return self.verdicts.setdefault(node, Verdict(self.dice.random() < 0.5, "by chance"))

    def discover(self):
        yield replace(self.cpu.info, name=self.name, backend=self.name)

    def connect(self, info):
        device = copy(self.cpu)
        Device.__init__(device, self, info)
        device.uses_host_memory = False
        device.allocate = self.poisoned
        return device

    def poisoned(self, nbytes):
        memory = self.cpu.allocate(nbytes)
        memory[:] = 0xFF
        return memory


def part(a, row):
    """Two rows of the memory behind `a`."""
    return gg.view_2d(a.root, N, 2, 4 * N, 4 * N * row)


def random_graph(dice, leaves):
    """Every node is N × N of small integers, so that any order of arithmetic gives the same bits."""
    nodes, effects = list(leaves), []
    for _ in range(dice.randint(4, 25)):
        a, b = dice.choice(nodes[-5:]), dice.choice(nodes)
        rows = dice.randrange(N - 1), dice.randrange(N - 1)
        made = dice.choice(STEPS)(a, b, rows)
        (nodes if made.ne[:2] == (N, N) else effects).append(made)
    outputs = [nodes[-1], *dice.sample(nodes + effects, 3)]
    dice.shuffle(outputs)
    return outputs, dice.sample(effects, len(effects) // 2)


STEPS = [
    lambda a, b, rows: gg.clamp(a + b, -99, 99),
    lambda a, b, rows: gg.clamp_inplace(gg.sub_inplace(a, b), -99, 99),
    lambda a, b, rows: gg.clamp_inplace(gg.add_inplace(b, part(a, rows[0])), -99, 99),
    lambda a, b, rows: gg.scale_bias_inplace(a, -1, 1),
    lambda a, b, rows: gg.transpose(a),
    lambda a, b, rows: gg.cont(b),
    lambda a, b, rows: gg.cpy(a, b),
    lambda a, b, rows: gg.cpy(gg.cast(a, "i32"), b),
    lambda a, b, rows: gg.cpy(part(a, rows[0]), part(b, rows[1])),
    lambda a, b, rows: gg.cpy(gg.cast(part(a, rows[0]), "i32"), part(b, rows[1])),
    lambda a, b, rows: gg.pad_ext_circular(a, 1, -1, -2, 2),
    lambda a, b, rows: gg.pad_ext(b, -1, 1),
    lambda a, b, rows: gg.repeat(
        gg.clamp(gg.cast(gg.repeat_back(gg.cast(a, "f16"), [N, 2]), "f32"), -99, 99), a
    ),
    lambda a, b, rows: gg.permute(a, 1, 0, 2, 3),
    lambda a, b, rows: gg.reshape(gg.reshape(gg.cont(a), [2, 2, N]), [N, N]),
    lambda a, b, rows: gg.neg_inplace(gg.abs_inplace(a)),
    lambda a, b, rows: gg.set_inplace(a.root, part(b, rows[0]), *a.root.nb[1:], 4 * N * rows[1]),
    lambda a, b, rows: gg.clamp(gg.acc_inplace(a.root, part(b, rows[0]), *a.root.nb[1:], 0), -99, 99),
    lambda a, b, rows: gg.set_rows(a, part(b, rows[0]), gg.tensor([N - 1, rows[1]])),
    # Chains that fuse: elementwise, after a product, after a look-up, after a reduction, through a view.
    lambda a, b, rows: gg.clamp(gg.relu(a * 2 - b) * b, -99, 99),
    lambda a, b, rows: gg.clamp(gg.mul_mat(a, b) + b, -99, 99),
    lambda a, b, rows: gg.clamp(gg.get_rows(a, gg.tensor([*rows, 3, 0])) - b, -99, 99),
    lambda a, b, rows: gg.clamp(b + gg.sum_rows(a * b), -99, 99),
    lambda a, b, rows: gg.clamp(gg.transpose(gg.neg(a)) + gg.roll(b, *rows), -99, 99),
    # A write between a producer and its reader, which therefore must not fuse.
    lambda a, b, rows: gg.clamp(gg.abs(a) + gg.neg_inplace(a), -99, 99),
]


def compare(seed, devices, fuse=True):
    """Gives how many nodes fell back, how many were fused, and how many plans copy between devices."""
    values = np.random.default_rng(seed).integers(-9, 9, (4, N, N))

    def made():
        dice = random.Random(seed)
        inputs = {gg.new_tensor("f32", [N, N]): each for each in values[:2]}
        data = [gg.tensor(each, "f32") for each in values[2:]]
        return inputs, data, [random_graph(dice, [*inputs, *data]) for _ in range(2)]

    # The reference has twins of the tensors, or it would follow them into a lost write.
    inputs, data, graphs = made()
    twin_inputs, twin_data, twins = made()
    plans = [gg.plan(outputs, devices, "allow", effects, fuse=fuse) for outputs, effects in graphs]
    for turn, which in enumerate((0, 1, 0, 0, 1)):
        outputs, effects = twins[which]
        wanted = evaluate(effects + outputs + twin_data, twin_inputs)[len(effects) :]
        for twin, value in zip(twin_data, wanted[len(outputs) :], strict=True):
            twin.assign(value)
        outputs, effects = graphs[which]
        used = {key: value for key, value in inputs.items() if key in in_order(effects + outputs)}
        got = plans[which].run(used if turn < 2 else None)
        if turn in (0, 4):  # reading brings the value to the host, so some turns go without
            got += [each.numpy() for each in data]
        for mine, right in zip(got, wanted[: len(got)], strict=True):
            assert mine.tolist() == right.tolist(), f"seed {seed}, turn {turn}\n{plans[which]}"
    counts = [(len(x.fallbacks), str(x).count("fused into"), "; 0 B copied" not in str(x)) for x in plans]
    return np.sum(counts, axis=0)


def test_on_each_device(device):
    seeds = range(SEEDS.get(device, 3))
    fallbacks, fused, _ = sum(compare(seed, device) for seed in seeds)
    assert bool(fallbacks) == (device not in TAKE_ALL) and fused >= len(seeds)


def test_unfused_plans_give_the_same_bits():
    assert not any(compare(seed, "cpu-numba", fuse=False)[1] for seed in range(SEEDS["cpu-numba"]))


def with_splits(seeds):
    """Gives the share of the plans that copy between devices."""
    copying = 0
    for seed in seeds:
        for name in ("one", "two"):
            gg.register_backend(Fickle(name, seed))
        copying += compare(seed, ["one", "two"])[2]
    return copying / (2 * len(seeds))


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_with_splits_everywhere(first):
    assert with_splits(range(first, first + 50)) > 0.9


@pytest.mark.parametrize(
    ("owner", "name"), [(bind, "_transfer"), (Store, "will_write")], ids=["copy", "write"]
)
def test_splits_show_what_is_lost(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: None)
    with pytest.raises(AssertionError, match="seed"):
        with_splits(range(10))


@pytest.mark.slow
def test_graphs_of_most_ops(device):
    seeds = QUICK[:2] if device == INTERPRETER else QUICK
    held = sum((random_graphs.check(seed, device) for seed in seeds), Counter())
    assert held["fused"] and held["aliased"]
    assert bool(held["fell back"]) == (device not in TAKE_ALL)


@pytest.mark.parametrize("seed", range(10))
def test_the_shadows_follow_the_reference(seed):
    graph = random_graphs.Graph(seed)
    assert 10 <= len(graph.nodes) <= 60
    inputs = {leaf: raw.tobytes() for leaf, raw in graph.leaves.items() if leaf.is_input}
    wanted = evaluate(graph.nodes + graph.outputs, inputs)[len(graph.nodes) :]
    for output, right in zip(graph.outputs, wanted, strict=True):
        assert np.array_equal(graph.shadows.values(output).reshape(right.shape), right)


def caught(seeds, spoil):
    """The share of graphs that fail on the references, if `spoil` changes the results of each node."""
    backend = NumpyBackend()
    backend.name = "planted"
    backend.ops = set(gg.registry.values())
    gg.register_backend(backend)
    failures = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own_ops, "stored_results", lambda node, src: spoil(node, stored_results(node, src)))
        for seed in seeds:
            try:
                random_graphs.check(seed, "planted")
            except AssertionError:
                failures += 1
    return failures / len(seeds)


def scaled(factor, elements):
    @np.errstate(invalid="ignore")
    def spoil(node, results):
        if node.type == "f32" and node.op.tolerance:
            results[0].reshape(-1)[elements] *= factor
        return results

    return spoil


def test_rounding_passes_and_faults_do_not():
    assert caught(range(20), scaled(1 + 2**-22, slice(None))) == 0
    assert caught(range(20), scaled(1.001, slice(None))) >= 0.8
    assert caught(range(20), scaled(0, slice(-1, None))) >= 0.9


def test_no_loop_stores_to_one_place(monkeypatch, tmp_path):
    """Intel's optimiser dies on such a loop, over one column or over one row."""
    compiler = open_device(device := need_device("sycl-dpctl"))._compiler
    ask = compiler._worker._ask
    monkeypatch.setenv("GGMLOPS_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_kernels", {})
    monkeypatch.setattr(compiler._worker, "_ask", lambda *args: ask(*args) or pytest.fail("it crashed"))
    column = gg.tanh(gg.pad(gg.tensor(np.ones((3, 1))), 0, 1))
    np.testing.assert_allclose(gg.compute(column, device=device).ravel(), np.tanh([1, 1, 1, 0]), rtol=1e-6)
    assert random_graphs.check(816, device)["fused"]
