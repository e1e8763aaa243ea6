"""Each op on a few values that are written out. These are also the examples in the docs.

A file in op_examples has a function for each op, named after it, which returns a node and its values.
"""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.reference import evaluate
from op_pages import EXAMPLES
from support import run_on

PLACES = 1e-4  # the values are written to four decimal places


def test_every_op_has_an_example():
    assert sorted(EXAMPLES) == list(gg.registry)


@pytest.mark.parametrize("op", EXAMPLES)
def test_the_reference_gives_the_written_values(op):
    node, values = EXAMPLES[op]()
    assert node.op is gg.registry[op]
    np.testing.assert_allclose(
        evaluate([node])[0].astype(float), np.array(values, float), 0, PLACES, strict=True
    )


@pytest.mark.parametrize("op", EXAMPLES)
def test_the_device_gives_the_written_values(device, op):
    node, values = EXAMPLES[op]()
    np.testing.assert_allclose(run_on(device, node).astype(float), np.array(values, float), 0, PLACES)
