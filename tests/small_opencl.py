"""opencl on a small GPU, which Oclgrind pretends to be: `.ci/platforms oclgrind`."""

import sys
from collections import Counter

import numpy as np

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.runtime.discovery import open_device

SAMPLES_EACH = 12
MOST_ELEMENTS = 40_000  # it interprets each work item
device = open_device("opencl:emulated")
assert device.info.capabilities.largest_buffer <= 2**27 and device._tuning.group == 64

outcomes = Counter()
for op in gg.registry.values():
    small = [x for x in op.samples() if sum(each.layout.count for each in (x, *x.parents)) <= MOST_ELEMENTS]
    for position in np.random.default_rng(0).permutation(len(small))[:SAMPLES_EACH]:
        outcome = check_case(Case.of(small[position]), device)
        outcomes[outcome.status] += 1
        if outcome.is_fault:
            print(outcome.case.node, outcome.detail, flush=True)
print(dict(outcomes))
sys.exit(outcomes["failed"] + outcomes["crashed"] > 0)
