"""Seeded graphs of 10 to 60 nodes, run fused on a device and held to the reference taken node by node.

python tests/random_graphs.py -d DEVICE --first 0 --count 200 --jobs 16
"""

import argparse
import math
import multiprocessing
import os
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import numpy as np

import ggmlops as gg
from ggmlops.core.arrays import to_bytes
from ggmlops.core.graph import in_order
from ggmlops.core.types import FLOATS, TYPES
from graph_steps import SMOOTH, STEPS, WEIGHTS
from shadows import Shadows, UnsoundError

FEWEST, MOST = 10, 60  # nodes, without the leaves
SIZES = (2, 3, 4, 5, 7, 8, 16, 17, 32, 33, 64, 96)
LONG = 1100  # kernels have other loops for long rows, and for many
MOST_ELEMENTS = 30_000


class Graph:
    """Each graph draws a few families of ops, a few sizes and its habits, so that rare pairs meet often."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.random = np.random.default_rng(seed)
        self.shadows = Shadows(self.random)
        self.nodes = []  # in running order, without the leaves
        self.leaves = {}  # with their bytes
        self.narrow = self.choose("f16", "f16", "bf16")
        self.sizes = [*[1] * self.choose(1, 1, 3), *self.dice.sample(SIZES, 3), *[LONG] * self.chance(0.1)]
        self._in_place = self.choose(0.1, 0.3, 0.6)
        self._favourites = {}
        self._floats = []

        families = ["elementwise", "views", *self.dice.sample(sorted(STEPS), 3)]
        fusing = self.choose(0, 0.2, 0.5)
        count = round(FEWEST * (MOST / FEWEST) ** self.dice.random())
        while len(self.nodes) < count:
            with suppress(gg.GraphError, UnsoundError):
                result = self.choose(*STEPS[self.choose(*families)])(self, self._operand())
                if self.chance(fusing):  # nothing else will read the result, so its launch can join this one
                    self._add(getattr(gg, self.favourite(*SMOOTH))(result), hidden=result)
                else:
                    self._add(result)
        read = {source for node in self.nodes for source in node.parents}
        ends = [node for node in self.nodes if node not in read]
        self.outputs = list(dict.fromkeys([*ends, self.choose(*self.nodes)]))

    def _operand(self):
        if not self._floats or self.chance(0.05):
            ne = [self.size() for _ in range(self.choose(1, 2, 2, 3, 4))]
            return self.leaf(self.noise(ne), self.narrow if self.chance(0.15) else "f32")
        return self._floats[-1] if self.chance(0.6) else self.choose(*self._floats)

    def _add(self, result, hidden=None):
        """All of a step, or nothing."""
        new = in_order([result], [*self.nodes, *self.shadows.memory])
        made = [node for node in new if node.parents]
        if len(self.nodes) + len(made) > MOST or not all(0 < x.layout.count <= MOST_ELEMENTS for x in new):
            raise UnsoundError
        shadows = self.shadows.copy()
        for node in new:
            if node in self.leaves:
                shadows.start(node, self.leaves[node])
            elif node.computes:
                shadows.run(node)
        self.shadows = shadows
        self.nodes += made
        floats = [node for node in new if node.type in FLOATS and node is not hidden]
        self._floats += [node for node in floats if np.isfinite(shadows.values(node)).all()]

    # What steps draw from.

    def choose(self, *choices):
        return self.dice.choice(choices)

    def chance(self, probability):
        return self.dice.random() < probability

    def favourite(self, *choices):
        """Mostly the same one in a graph, as in a model, whose layers then share their kernels."""
        index = self._favourites.setdefault(len(choices), self.dice.randrange(len(choices)))
        return choices[index] if self.chance(0.7) else self.choose(*choices)

    def builder(self, name):
        return getattr(gg, f"{name}_inplace" if self.chance(self._in_place) else name)

    def size(self):
        return self.choose(*self.sizes)

    def divisors(self, ne):
        """Sizes that tile to `ne`."""
        if self.chance(0.6):
            return list(ne)
        return [self.choose(1, n, n, n // 2 if n % 2 == 0 else 1) for n in ne]

    def noise(self, ne):
        if math.prod(ne) > MOST_ELEMENTS:
            raise UnsoundError
        return self.random.uniform(-2, 2, ne[::-1])

    def leaf(self, values, type):
        """An input, or a tensor with data."""
        values = np.asarray(values)
        leaf = gg.tensor(values, type) if self.chance(0.5) else gg.new_tensor(type, values.shape[::-1])
        self.leaves[leaf] = to_bytes(values, type, "leaf")
        return leaf

    def like(self, ne, type=None, near=None):
        """A node of these sizes: a view of the memory of `near` or of any node, a node, or a new leaf."""
        fitting = [x for x in self._floats if type in (None, x.type) and x.root.layout.count >= math.prod(ne)]
        same = [x for x in fitting if x.ne == (*ne, 1, 1, 1)[:4]]
        if near and near in fitting and self.chance(0.35):
            return self._view(near.root, ne)
        if same and self.chance(0.7):
            return self.choose(*same)
        if fitting and self.chance(0.4):
            return self._view(self.choose(*fitting).root, ne)
        return self.leaf(self.noise(ne), type or "f32")

    def _view(self, root, ne):
        is_transposed = len(ne) > 1 and self.chance(0.2)
        ne = (*([ne[1], ne[0], *ne[2:]] if is_transposed else ne), 1, 1, 1)[:4]
        size = TYPES[root.type].size
        start = self.choose(0, self.dice.randint(0, root.layout.count - math.prod(ne)))
        view = gg.view_4d(root, *ne, *(size * math.prod(ne[:axis]) for axis in (1, 2, 3)), size * start)
        return gg.transpose(view) if is_transposed else view

    def in_blocks(self, a):
        """With rows that quantised weights can have."""
        return a if a.ne[0] % 32 == 0 else self.like([self.choose(32, 64), *a.ne[1:]], near=a)

    def weights(self, ne):
        type = self.favourite(*WEIGHTS)
        return self.leaf(self.noise(ne) * ne[0] ** -0.5, "f16" if ne[0] % TYPES[type].block else type)

    def mask(self, ne, near=None):
        """None, one that is worked out, or one that hides keys."""
        if self.chance(0.25):
            return None
        if self.chance(0.4):
            return gg.cast(self.like(ne, near=near), "f16") if self.chance(0.5) else self.like(ne, near=near)
        return self.leaf(np.where(self.noise(ne) > 1, -np.inf, 0), self.favourite("f16", "f32"))


def check(seed, device, fuse=True):
    """Raise an AssertionError if the graph goes wrong. Gives counts of what it held."""
    graph = Graph(seed)
    leaves = {leaf: raw.tobytes() for leaf, raw in graph.leaves.items() if leaf in graph.shadows.memory}
    data = [leaf for leaf in leaves if not leaf.is_input]
    # As effects the nodes run in the order of their making, and none is kept from fusing.
    plan = gg.plan(graph.outputs, device, "allow", graph.nodes, rewrite=seed % 4 == 3, fuse=fuse)
    for turn in range(2):  # the second finds the first's bytes in the arena, and keeps its inputs
        results = plan.run(None if turn else {leaf: raw for leaf, raw in leaves.items() if leaf.is_input})
        results += [leaf.numpy() for leaf in data]
        for tensor, got in zip([*graph.outputs, *data], results, strict=True):
            right = graph.shadows.values(tensor).reshape(got.shape)
            bound = graph.shadows.bound(tensor).reshape(got.shape)
            with np.errstate(invalid="ignore"):
                wrong = ~((got == right) | (np.abs(got.astype(np.float64) - right) <= bound))
            assert not wrong.any(), (
                f"run {turn}: {wrong.sum()} of {wrong.size} elements of {tensor!r} are wrong, such as "
                f"{got[wrong][0]} for {right[wrong][0]:.7g} ± {bound[wrong][0]:.2g}\n{plan}"
            )
        for leaf in data:
            leaf.assign(leaves[leaf])
    writes = [node for node in graph.nodes if node.in_place]
    return Counter(
        {
            "nodes": len(graph.nodes),
            "in place": len(writes),
            "aliased": sum(sum(each.overlaps(node) for each in node.src if each) > 1 for node in writes),
            "fused": str(plan).count("fused into"),
            "fell back": len(plan.fallbacks),
        }
    )


def work_through(seeds, device, report):
    """Check seeds in a process of its own, and in another if that one dies."""
    pool = None
    for seed in seeds:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=100)
        try:
            report(seed, "passed", pool.submit(check, seed, device).result())
        except BrokenProcessPool:
            report(seed, "crashed", "the process died")
            pool = None
        except Exception as error:
            report(seed, "failed", f"{type(error).__name__}: {error}")
    if pool:
        pool.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-d", "--device", default="cpu-numba")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the plan of a graph that fails")
    args = parser.parse_args()
    for name in ("GGMLOPS_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, str(max(os.cpu_count() // args.jobs, 1)))
    outcomes = Counter(passed=0, failed=0, crashed=0)
    held = Counter()
    lock = threading.Lock()
    start = time.monotonic()

    def summarise():
        outcome, contents = (", ".join(f"{n} {key}" for key, n in x.items()) for x in (outcomes, held))
        seconds = time.monotonic() - start
        print(
            f"{args.device}: {outcomes.total()} graphs, {outcome} in {seconds:.0f} s; {contents}", flush=True
        )

    def report(seed, outcome, detail):
        with lock:
            outcomes[outcome] += 1
            if outcome == "passed":
                held.update(detail)
            else:
                print(
                    f"seed {seed} {outcome}: {detail if args.verbose else detail.splitlines()[0]}", flush=True
                )
            if outcomes.total() % 25 == 0 or outcomes.total() == args.count:
                summarise()

    seeds = iter(range(args.first, args.first + args.count))
    with ThreadPoolExecutor(args.jobs) as threads:
        for job in [threads.submit(work_through, seeds, args.device, report) for _ in range(args.jobs)]:
            job.result()
    sys.exit(outcomes["passed"] != args.count)


if __name__ == "__main__":
    main()
