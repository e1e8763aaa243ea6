"""Arrays as users have them, at each door: as data, as an input, and in `assign`."""

import ml_dtypes
import numpy as np
import pytest

import ggmlops as gg
from support import need_module

VALUES = np.array([[1, -2, 3], [40, 50, -60]])


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "strided": lambda a, _: np.repeat(a.astype(np.float32), 2, axis=1)[:, ::2],
    "reversed": lambda a, _: a[::-1, ::-1].astype(np.float32)[::-1, ::-1],
    "read-only": lambda a, _: read_only(a.astype(np.float32)),
    "fortran": lambda a, _: np.asfortranarray(a, np.float32),
    "read-only fortran": lambda a, _: read_only(np.asfortranarray(a, np.float32)),
    "unaligned": lambda a, _: unaligned(a.astype(np.float32)),
    **{
        dtype: lambda a, _, dtype=dtype: read_only(a.astype(dtype))
        for dtype in (">f4", ">f2", ">i4", "f8", "i8")
    },
    "bf16": lambda a, _: a.astype(ml_dtypes.bfloat16),
    "list": lambda a, _: a.tolist(),
    "torch with gradients": lambda a, torch: torch.tensor(a, dtype=torch.float32, requires_grad=True) * 1,
    "torch transposed bf16": lambda a, torch: torch.tensor(a.T.copy(), dtype=torch.bfloat16).T,
    "torch lazily negated": lambda a, torch: torch.tensor(a * -1j, dtype=torch.complex64).conj().imag,
}


@pytest.mark.parametrize("type", ["f32", "bf16", "i32"])
@pytest.mark.parametrize("form", FORMS)
def test_none_is_misread(device, form, type):
    array = FORMS[form](VALUES, need_module("torch"))
    given, assigned = gg.new_tensor(type, [3, 2]), gg.tensor(np.zeros((2, 3)), type)
    assigned.assign(array)
    copies = [gg.dup(each) for each in (given, assigned, gg.tensor(array, type))]
    results = gg.compute(copies, {given: array}, device=device, fallback="error")
    assert [each.tolist() for each in results] == [VALUES.tolist()] * 3


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([2**40]), "i32 cannot hold the value 1099511627776"),
        (np.array([0.5]), "i32 cannot hold the value 0.5"),
        (np.array([1j]), "complex128"),
        (np.array(["1"]), "<U1"),
        (np.array([None]), "object"),
        (np.ma.array([1], mask=[True]), "masked"),
    ],
)
def test_the_rest_is_refused_by_name(array, words):
    with pytest.raises(gg.GraphError, match=words):
        gg.tensor(array, "i32")
    with pytest.raises(gg.GraphError, match=words):
        gg.compute(gg.dup(gg.new_tensor("i32", [1], "x")), {"x": array})
