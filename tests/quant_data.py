"""Data for the tests of quantised types."""

import numpy as np

from ggmlops.core.types import TYPES


def any_bytes(type, elements):
    """Every field is random, so scales are also huge, subnormal and NaN."""
    nbytes = elements // TYPES[type].block * TYPES[type].size
    return np.random.default_rng(1).integers(256, size=nbytes, dtype=np.uint8)


def hard_values(type, rows):
    """Rows of 32: noise of many sizes, ties of every kind, and zeros of both signs."""
    random = np.random.default_rng(2)
    noise = random.normal(size=(rows, 32)) * 10 ** random.uniform(-6, 4, (rows, 1))
    ties = [random.integers(-n, n + 1, (rows // 8, 32)) / 2 for n in (1, 16, 32, 254)]
    zeros = random.choice([0.0, -0.0], (8, 32))
    parts = [noise, *ties, np.abs(ties[0]), np.where(ties[0][:8] > 0, 1, zeros), zeros, np.full((1, 32), -3)]
    if type == "f8_e4m3":
        parts.append(np.arange(0, 2**16, 8, dtype=np.uint16).view(np.float16).reshape(-1, 32))
    with np.errstate(invalid="ignore"):
        return np.concatenate(parts, dtype=np.float32)


def assert_same_floats(got, want):
    """Bit for bit, but that every NaN is alike."""
    got, want = (np.where(np.isnan(each), np.float32("nan"), each).view(np.uint32) for each in (got, want))
    np.testing.assert_array_equal(got, want)
