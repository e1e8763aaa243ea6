"""`Words.folded` restates integer formulas, and must keep their values."""

import operator
from itertools import product

from ggmlops.codegen.expr import apply, restated, variable
from ggmlops.codegen.gpu.words import Words

OWN = variable()
OPERATORS = {"add": operator.add, "mul": operator.mul, "and": operator.and_}


def value_of(expr, own):
    if not expr.args:
        return own if expr is OWN else expr.detail
    operation = operator.rshift if expr.op in ("shr", "shr32") else OPERATORS[expr.op]
    return operation(*(value_of(each, own) for each in expr.args))


def assert_kept(expr, owns):
    (folded,) = restated([expr], {}, Words(is_aligned=True).folded)
    assert [value_of(folded, own) for own in owns] == [value_of(expr, own) for own in owns]


def test_the_bits_of_a_lane():
    for count, k, number in product((2, 4, 6, 8), range(-1, 10), (1, 2, 3, 4, 7, 15)):
        assert_kept(OWN * count + k >> number, range(-3, 9))
        assert_kept(OWN * count + k & number, range(-3, 9))


def test_a_shift_by_a_sum():
    for start, more in product((OWN, OWN & 15, OWN & -2), (-8, 0, 3)):
        assert_kept(apply("shr32", 0x12345678, start + more), range(8, 16))
