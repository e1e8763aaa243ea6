"""Seeded graphs of views, in-place ops, fused chains and splits, against the reference run node by node."""

import random
from copy import copy
from dataclasses import replace

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.backend import Backend, Device, Verdict
from ggmlops.checking.reference import evaluate
from ggmlops.discovery import open_device
from ggmlops.graph import in_order
from support import INTERPRETER

N = 4
SEEDS = {"cpu-numba": 6, INTERPRETER: 2}  # few, since each new fused chain is a compile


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
    """Gives how many nodes fell back, and how many were fused."""
    dice, values = random.Random(seed), np.random.default_rng(seed).integers(-9, 9, (4, N, N))
    inputs = {gg.new_tensor("f32", [N, N]): each for each in values[:2]}
    data = [gg.tensor(each, "f32") for each in values[2:]]
    graphs = [random_graph(dice, [*inputs, *data]) for _ in range(2)]
    plans = [gg.plan(outputs, devices, "allow", effects, fuse=fuse) for outputs, effects in graphs]
    for turn, which in enumerate((0, 1, 0, 0, 1)):
        outputs, effects = graphs[which]
        used = {key: value for key, value in inputs.items() if key in in_order(effects + outputs)}
        wanted = evaluate(effects + outputs + data, used)[len(effects) :]
        got = plans[which].run(used if turn < 2 else None)
        got += [each.numpy() for each in data if turn % 2 == 0]  # reading brings the value to the host
        for mine, right in zip(got, wanted, strict=False):
            assert mine.tolist() == right.tolist(), f"seed {seed}, turn {turn}\n{plans[which]}"
    return np.sum([(len(plan.fallbacks), str(plan).count("fused into")) for plan in plans], axis=0)


def test_on_each_device(device):
    seeds = range(SEEDS.get(device, 3))
    fallbacks, fused = sum(compare(seed, device) for seed in seeds)
    assert bool(fallbacks) == (device != "cpu-numba") and fused >= len(seeds)


def test_unfused_plans_give_the_same_bits():
    assert not any(compare(seed, "cpu-numba", fuse=False)[1] for seed in range(SEEDS["cpu-numba"]))


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_with_splits_everywhere(first):
    for seed in range(first, first + 50):
        for name in ("one", "two"):
            gg.register_backend(Fickle(name, seed))
        compare(seed, ["one", "two"])
