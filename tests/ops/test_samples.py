"""Samples of every op, on every backend. A new op is covered as soon as it is registered.

Most samples cost a compile, so these are a seeded few. `ggmlops check --device D` runs them all.
"""

import random

import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case, from_record, samples
from ggmlops.checking.check import check_case
from ggmlops.interop.records import to_record
from ggmlops.runtime.discovery import open_device
from support import BACKENDS, INTERPRETER, need_device

COMPUTING = [name for name, op in gg.registry.items() if not op.is_view]
INTERPRETED_ELEMENTS = 10_000  # Triton's interpreter runs each program in Python
# Which of each op's samples.
QUICK = pytest.param(BACKENDS[0], slice(1), id=BACKENDS[0])
SLOW = [
    pytest.param(
        each, slice(1, 6) if each == BACKENDS[0] else slice(2), id=f"{each}-more", marks=pytest.mark.slow
    )
    for each in BACKENDS
]


def elements(node):
    return max(tensor.layout.count for tensor in (node, *node.parents))


@pytest.mark.parametrize("op", COMPUTING)
@pytest.mark.parametrize(("backend", "some"), [QUICK, *SLOW])
def test_samples_equal_the_reference(backend, some, op):
    device = need_device(backend)
    cases, opened = samples([gg.registry[op]]), open_device(device)
    if device == INTERPRETER:
        cases = [case for case in cases if elements(case.node) <= INTERPRETED_ELEMENTS]
    cases = [case for case in cases if opened.target.supports_op(case.node) and elements(case.node) < 2**24]
    random.Random(f"{device} {op}").shuffle(cases)
    outcomes = [check_case(case, opened) for case in cases[some]]

    faults = [
        f"{each.case.name}: {each.status}, {each.detail}" for each in outcomes if each.status != "passed"
    ]
    assert not faults, "\n".join(faults)
    has_kernel = opened.backend.coverage(gg.registry[op]).level != "no"
    assert bool(outcomes) == has_kernel


@pytest.mark.parametrize("op", COMPUTING)
def test_samples_survive_a_file_of_cases(op):
    for node in gg.registry[op].samples():
        case = from_record(to_record(node))
        assert case.node is not None, case.problem
        assert (case.node.op, case.node.op_params) == (node.op, node.op_params)
        assert case.node.layout.same_places(node.layout)


@pytest.mark.parametrize("op", COMPUTING)
def test_every_op_that_computes_has_a_benchmark(op):
    assert list(gg.registry[op].benchmarks()), "give the descriptor `benchmarks`"


def test_an_emulated_device_skips_what_would_seem_to_hang():
    case = Case.of(gg.clamp(gg.new_tensor("f32", [2**15 + 1]), 0, 1))
    emulated = open_device(need_device(INTERPRETER))
    assert check_case(case, emulated).status == "skipped"
    assert check_case(case, emulated, large=True).status == "passed"
    assert check_case(case, open_device("cpu-numba")).status == "passed"
