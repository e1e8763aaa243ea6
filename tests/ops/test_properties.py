"""Nodes that no sample lists: a sample with other sizes, parameters and layouts, drawn from its descriptor.

Each layout costs a compile, so only some ops are run. GGMLOPS_TEST_DRAWS=N runs N nodes of every op.
"""

import json
import os
import random
from functools import cache, partial
from itertools import permutations

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import ggmlops as gg
from ggmlops.checking.cases import Case, from_record
from ggmlops.checking.check import check_case
from ggmlops.core.layout import Layout
from ggmlops.core.types import TYPES
from ggmlops.interop.records import to_record
from ggmlops.ops.common.samples import permuted, windowed
from ggmlops.ops.view import strided
from ggmlops.runtime.discovery import open_device, target

DRAWS = int(os.environ.get("GGMLOPS_TEST_DRAWS", 0))
COMPUTING = [name for name, op in gg.registry.items() if not op.is_view]
RUN = COMPUTING if DRAWS else sorted(random.Random(0).sample(COMPUTING, 32))
MOST_ELEMENTS = 50_000
SIZES = st.sampled_from([3, 1, 2, 4, 5, 7, 8, 15, 16, 17, 31, 33, 64, 65, 130])
seeded = partial(
    settings,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would compile hundreds of kernels; `ggmlops check` shrinks a case
    suppress_health_check=list(HealthCheck),
)


def is_small(node):
    return node.layout.count > 0 and all(each.layout.count <= MOST_ELEMENTS for each in (node, *node.parents))


@cache
def starts(op):
    """Samples with data stay as they are: their values are their point."""
    nodes = gg.registry[op].samples()
    return [node for node in nodes if is_small(node) and not any(each.root.store for each in node.parents)]


def changed(node, source=lambda same: same, **options):
    """The node with each source mapped and some options replaced, if that builds and is small."""
    kept = {
        "type": node.type,
        "ne": node.ne,
        "in_place": node.in_place and node.op.has_inplace,
        **node.params,
    }
    try:
        new = {each: source(each) for each in node.parents}
        made = node.op(*(each and new[each] for each in node.src if each is not node), **kept | options)
    except gg.GraphError:
        return node
    return made if is_small(made) else node


def resized(node, old, new, axes):
    """Sizes that must agree are equal, so all of one value change together, also among the parameters."""

    def ne(tensor):
        return [new if n == old and axis in axes else n for axis, n in enumerate(tensor.ne)]

    def source(tensor):
        return gg.new_tensor(tensor.type, ne(tensor))

    if (made := changed(node, source, ne=ne(node))) is not node:
        return made
    counts = {
        each.name: new for each in node.op.params if each.kind == "int" and node.params[each.name] == old
    }
    return changed(node, source, ne=ne(node), **counts)


def values(param, now):
    if param.modes:
        return st.sampled_from(param.modes)
    if param.kind == "float":
        return st.sampled_from([now, now / 2, now * 1.5] if now else [0.0, 0.25, 2.0])
    return st.sampled_from([now, now + 1, now - 1, now + 4, now * 2, now // 2, 0, 1, 2, 3])


def repeating(type, ne, axis):
    nb = Layout.of(type, ne).nb
    return strided(Layout.of(type, ne, [*nb[:axis], 0, *nb[axis + 1 :]]))


def layouts(op):
    kinds = [
        st.just(gg.new_tensor),
        st.just(windowed),
        st.sampled_from([partial(permuted, axes=axes) for axes in permutations(range(4))]),
    ]
    # Values that an op draws for itself, such as distinct indices, cannot share memory.
    return st.one_of(
        *kinds, *([] if op.draw else [st.builds(partial, st.just(repeating), axis=st.integers(0, 3))])
    )


@st.composite
def nodes(draw, op):
    node = start = draw(st.sampled_from(starts(op)))
    for old in sorted({n for each in (node, *node.parents) for n in each.ne}, reverse=True):
        for axes in draw(st.sampled_from([[], [range(4)], [[0], [1], [2], [3]]])):
            block = max(TYPES[each.type].block for each in (node, *node.parents))
            node = resized(node, old, draw(SIZES) * (1 if old % block else block), axes)
    for param in node.op.params:
        node = changed(node, **{param.name: draw(values(param, node.params[param.name]))})
    for index in range(len(node.parents)):
        which, make = node.parents[index], draw(layouts(node.op))
        node = changed(node, partial(relaid, which, make))
    node = changed(node, in_place=draw(st.booleans()))
    assume(to_record(node) != to_record(start))
    return node


def relaid(which, make, source):
    return make(source.type, source.ne) if source is which else source


@pytest.mark.parametrize("op", COMPUTING)
def test_the_cpu_accepts_and_lowers_every_node_and_a_file_keeps_it(op):
    @seeded(max_examples=DRAWS or 5)
    @given(nodes(op))
    def holds(node):
        assert gg.supports_op("cpu-numba", node)
        assert target("cpu-numba").backend.tasks(node)
        case = from_record(to_record(node))
        assert case.node and case.node.op_params == node.op_params, case.problem

    holds()


@pytest.mark.slow
@pytest.mark.parametrize("op", RUN)
def test_the_cpu_equals_the_reference(op):
    @seeded(max_examples=DRAWS or 3)
    @given(nodes(op))
    def holds(node):
        outcome = check_case(Case.of(node), open_device("cpu-numba"))
        assert outcome.status == "passed", f"{outcome.detail}\n{json.dumps(to_record(node))}"

    holds()
