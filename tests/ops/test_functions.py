"""The accuracy of the functions of one element, over the whole range of f32."""

import numpy as np
import pytest

import ggmlops as gg
from support import need_module, python, run_on

ULPS = {
    "EXP": 2,
    "LOG": 2,
    "SQRT": 0.5,
    "SIN": 3,
    "COS": 3,
    "EXPM1": 3,
    "TANH": 4,
    "SIGMOID": 3,
    "SOFTPLUS": 4,
    "GELU_ERF": 8,
}
TINY = float(np.finfo(np.float32).tiny)


def arguments():
    random = np.random.default_rng(0)
    any_size = random.integers(2**32, size=20_000, dtype=np.uint32).view(np.float32)
    near_zeros_of_sine = [*np.arange(1, 500) * np.pi / 2, 16367173 * 2.0**72]  # the last is the nearest
    special = [0, -0.0, 1, 1e-45, 88.72, 88.73, -103.9, 3.4028234e38, np.inf, -np.inf, np.nan]
    parts = (
        any_size,
        np.linspace(-110, 110, 10_001),
        random.normal(0, 2, 10_000),
        near_zeros_of_sine,
        special,
    )
    return np.concatenate(parts, dtype=np.float32)


def worst_ulps(name, device):
    """Results that are not finite must be equal. Near and below TINY, they need only be that small."""
    x, op = arguments(), gg.registry[name]
    node = op(gg.tensor(x))
    got = run_on(device, node)
    with np.errstate(all="ignore"):
        exact = op.reference(node, x)
        want = exact.astype(np.float32)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    if device == "webgpu":  # WGSL may flush a subnormal to zero
        finite &= (np.abs(exact) >= TINY) | (got != 0)
    ulp = 2.0 ** (np.frexp(np.maximum(np.abs(exact[finite]), 16 * TINY))[1] - 24)
    return (np.abs(got[finite] - exact[finite]) / ulp).max()


@pytest.mark.parametrize("name", ULPS)
def test_the_cpu_is_within_a_few_ulp(name):
    assert worst_ulps(name, "cpu-numba") <= ULPS[name]


@pytest.mark.parametrize("name", ULPS)
def test_other_devices_keep_their_relative_accuracy(accelerator, name):
    # A GPU's exp multiplies by log2(e) in f32 first, which costs up to 100 ulp at the ends of its range.
    assert worst_ulps(name, accelerator) <= (16 if name in ("LOG", "SQRT", "SIN", "COS") else 128)


def test_a_cpu_without_vector_extensions_is_accurate_too(request):
    script = (
        "from test_functions import *; print(max(worst_ulps(n, 'cpu-numba') for n in ('EXP', 'LOG', 'SIN')))"
    )
    prefix = f"import sys; sys.path += {list(map(str, request.path.parents[:2]))!r}; "
    done = python("-c", prefix + script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) <= 3


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        *((name, name, {}) for name in ("elu", "silu", "hardswish", "hardsigmoid", "softplus", "sigmoid")),
        ("gelu", "gelu", {"approximate": "tanh"}),
        ("gelu_erf", "gelu", {}),
    ],
)
def test_activations_equal_torch(name, theirs, options):
    torch, x = need_module("torch"), np.linspace(-9, 9, 181, dtype=np.float32)
    want = getattr(torch.nn.functional, theirs)(torch.from_numpy(x).double(), **options)
    np.testing.assert_allclose(gg.compute(gg.unary(gg.tensor(x), name)), want, rtol=1e-5, atol=1e-12)
