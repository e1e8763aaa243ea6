"""Seeded graphs of views, in-place ops and splits, against the reference run node by node."""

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
]


def compare(seed, devices):
    dice, values = random.Random(seed), np.random.default_rng(seed).integers(-9, 9, (4, N, N))
    inputs = {gg.new_tensor("f32", [N, N]): each for each in values[:2]}
    data = [gg.tensor(each, "f32") for each in values[2:]]
    graphs = [random_graph(dice, [*inputs, *data]) for _ in range(2)]
    plans = [gg.plan(outputs, devices, "allow", effects) for outputs, effects in graphs]
    for turn, which in enumerate((0, 1, 0, 0, 1)):
        outputs, effects = graphs[which]
        used = {key: value for key, value in inputs.items() if key in in_order(effects + outputs)}
        wanted = evaluate(effects + outputs + data, used)[len(effects) :]
        got = plans[which].run(used if turn < 2 else None)
        got += [each.numpy() for each in data if turn % 2 == 0]  # reading brings the value to the host
        for mine, right in zip(got, wanted, strict=False):
            assert mine.tolist() == right.tolist(), f"seed {seed}, turn {turn}\n{plans[which]}"
    return sum(len(plan.fallbacks) for plan in plans)


def test_on_each_device(device):
    fallbacks = sum(compare(seed, device) for seed in range(3 if device == INTERPRETER else 25))
    assert bool(fallbacks) == (device != "cpu-numba")


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_with_splits_everywhere(first):
    for seed in range(first, first + 50):
        for name in ("one", "two"):
            gg.register_backend(Fickle(name, seed))
        compare(seed, ["one", "two"])
