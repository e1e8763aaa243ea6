"""Building nodes: op_params, ranks, tensors from arrays, and what bad input is told."""

import inspect
import struct

import ml_dtypes
import numpy as np
import pytest

import ggmlops as gg
from ggmlops.core.params import Param
from support import iota, need_module


def t(*ne, type="f32"):
    return gg.new_tensor(type, ne)


def bits(number):
    return struct.unpack("<i", struct.pack("<f", number))[0]


A = t(4, 3)
SCORES = t(4, 6), t(2, 3, 2), t(2, 3, 2)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (gg.pad(A, 1, 2, 3, 4), [0, 1, 0, 2, 0, 3, 0, 4, 0]),
        (gg.pad_circular(A, 1, 2), [0, 1, 0, 2, 0, 0, 0, 0, 1]),
        (gg.pad_ext(A, -1, 2, 3, 4, 5, 6, 7, 8), [-1, 2, 3, 4, 5, 6, 7, 8, 0]),
        (gg.pad_ext_circular(A, 1, 2, 3, 4, 5, 6, 7, 8), [1, 2, 3, 4, 5, 6, 7, 8, 1]),
        (gg.pad_reflect_1d(A, 1, 2), [1, 2]),
        (gg.clamp(A, -0.5, 255), [bits(-0.5), bits(255)]),
        (gg.scale_bias(A, 0.1, -2), [bits(0.1), bits(-2)]),
        (gg.win_part(t(8, 5, 7, 2), 3), [2, 3, 3]),
        (gg.win_unpart(t(8, 3, 3, 6), 5, 7, 3), [3]),
        (gg.add_rel_pos(*SCORES), [0]),
        (gg.add_rel_pos_inplace(*SCORES), [1]),
        (gg.conv_2d_dw_direct(t(2, 2), t(20, 20), 1, 2, 3, 4, 5, 6), [1, 2, 3, 4, 5, 6]),
        (gg.permute(A, 2, 0, 3, 1), [2, 0, 3, 1]),
        (gg.view_1d(t(2**31), 1, 2**32 + 8), [8, 1]),
        (gg.cast(A, "f16"), []),
        (gg.repeat(A, [8, 3]), []),
    ],
    ids=repr,
)
def test_op_params_are_ggmls_words(node, words):
    assert list(node.op_params) == words + [0] * (16 - len(words))


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        (t(4, 3, 1), (1, 3, 4)),
        (gg.tensor(2.0), ()),
        (gg.clamp(t(4, 1, 1), 0, 1), (1, 1, 4)),
        (t(4) + t(4, 1), (1, 4)),
        (gg.pad(t(4), 1), (5,)),
        (gg.pad(t(4), 0, 0, 1), (2, 1, 4)),
        (gg.repeat(t(4), [4, 1]), (1, 4)),
        (gg.repeat_back(A, [4]), (4,)),
        (gg.transpose(t(4)), (4, 1)),
        (gg.permute(A, 2, 0, 1, 3), (4, 1, 3)),
        (gg.reshape_3d(A, 12, 1, 1), (1, 1, 12)),
        (gg.cpy(A, t(12)), (12,)),
        (gg.win_part(t(8, 3, 3), 3), (1, 3, 3, 8)),
        (gg.win_unpart(t(8, 3, 3, 1), 2, 2, 3), (2, 2, 8)),
        (gg.win_unpart_ext(t(8, 3, 3, 1), 2, 2, 1, 3), (1, 2, 2, 8)),
        (gg.get_rel_pos(t(8, 1), 1, 1), (1, 1, 8)),
        (gg.conv_2d_dw_direct(t(3, 3, 1, 1), t(5, 4, 1, 1)), (1, 1, 2, 3)),
    ],
    ids=repr,
)
def test_rank_never_follows_from_sizes(node, shape):
    assert node.shape == shape


def test_a_node_shows_its_parts():
    node = gg.pad_ext_circular(A, lp0=1)
    assert (node.op.name, node.src, node.type) == ("PAD", (A,), "f32")
    assert (node.ne, node.nb) == ((5, 3, 1, 1), (4, 20, 60, 60))
    assert (node.params["lp0"], node.params.circular) == (1, True)
    cast = gg.cast(A, "f16")
    assert cast.src == (A, cast)
    with pytest.raises(AttributeError):
        node.rank = 1


def test_every_builder_is_documented_and_typed():
    for name, builder in inspect.getmembers(gg.ops, inspect.isfunction):
        signature = inspect.signature(builder)
        assert getattr(gg, name) is builder and builder.__doc__, name
        assert all(each.annotation is not each.empty for each in signature.parameters.values()), name


def test_operators():
    x = gg.tensor([1.0, 2.0, 4.0])
    nodes = [x + x, x - 1, 1 - x, 3 * x, np.float32(3) * x, x / 2, 2 / x, -x, x * x]
    assert [each.tolist() for each in gg.compute(nodes)] == [
        *([2, 4, 8], [0, 1, 3], [0, -1, -3], [3, 6, 12], [3, 6, 12]),
        *([0.5, 1, 2], [2, 1, 0.5], [-1, -2, -4], [1, 4, 16]),
    ]


@pytest.mark.parametrize(
    ("data", "type"),
    [
        ([1, 2], "i32"),
        ([1.5, 2], "f32"),
        (np.array([1, 2]), "i64"),
        (np.array([1.0, 2.0]), "f32"),
        (np.array([1, 2], np.float16), "f16"),
        (np.array([1, 2], ml_dtypes.bfloat16), "bf16"),
        (np.array([1, 255], np.uint8), "i32"),
        (np.array([1, 2**32 - 1], np.uint32), "i64"),
        (np.array([True, False]), "i32"),
        (np.array([1, 2], ">f4"), "f32"),
        (np.arange(6, dtype=np.int16).reshape(2, 3).T[::-1], "i16"),
        (np.broadcast_to(np.float32(7), (2, 3)), "f32"),
        (np.zeros((0, 3)), "f32"),
        (np.float32(3), "f32"),
    ],
)
def test_tensor_keeps_the_values(data, type):
    made = gg.tensor(data)
    assert (made.type, made.numpy().tolist()) == (type, np.asarray(data).tolist())


def test_tensor_takes_torch_and_dlpack():
    torch = need_module("torch")

    class OnlyDlpack:
        array = np.arange(3, dtype=np.float32)
        __dlpack__, __dlpack_device__ = staticmethod(array.__dlpack__), staticmethod(array.__dlpack_device__)

    for dtype, type in ((torch.float32, "f32"), (torch.bfloat16, "bf16")):
        made = gg.tensor(torch.tensor([[1, 2], [3, 4]], dtype=dtype, requires_grad=True).T)
        assert (made.type, made.numpy().tolist()) == (type, [[1, 3], [2, 4]])
    assert gg.tensor(OnlyDlpack()).numpy().tolist() == [0, 1, 2]


BAD = [
    (lambda: gg.new_tensor("f23", [4]), "new_tensor", "'f23'", "did you mean"),
    (lambda: gg.new_tensor(np.float32, [4]), "new_tensor", "type"),
    (lambda: gg.new_tensor("f32", [4, -1]), "ne", "-1"),
    (lambda: gg.new_tensor("f32", [1] * 5), "ne", "1 to 4"),
    (lambda: gg.new_tensor("f32", 4), "ne", "4"),
    (lambda: gg.new_tensor("f32", [2.5]), "ne[0]", "2.5"),
    (lambda: gg.new_tensor("f32", [2**40, 2**40]), "64 bits"),
    (lambda: gg.new_tensor("q4_0", [33]), "multiple of 32", "33"),
    (lambda: gg.new_tensor("f32", [4], name=3), "name", "3"),
    (lambda: gg.tensor("text"), "tensor", "real numbers"),
    (lambda: gg.tensor(None), "tensor", "real numbers"),
    (lambda: gg.tensor([1j]), "tensor", "complex"),
    (lambda: gg.tensor([[1], [1, 2]]), "tensor", "cannot read"),
    (lambda: gg.tensor(np.zeros([1] * 5)), "at most 4 axes"),
    (lambda: gg.tensor([1.5], "i32"), "i32 cannot hold", "1.5"),
    (lambda: gg.tensor([300], "i8"), "i8 cannot hold", "300"),
    (lambda: gg.tensor([2**40]), "i32 cannot hold"),
    (lambda: gg.tensor(np.array([2**63], np.uint64)), "i64 cannot hold"),
    (lambda: gg.tensor([2.0**63], "i64"), "i64 cannot hold"),
    (lambda: gg.pad(np.zeros(3), 1), "PAD", "a must be a Tensor", "ndarray"),
    (lambda: gg.pad(A, 1.5), "PAD", "rp0", "1.5"),
    (lambda: gg.pad(A, 2**31), "PAD", "rp0", "32 bits"),
    (lambda: gg.pad_ext(A, -3, -2), "PAD", "lp0=-3", "crop"),
    (lambda: gg.pad_circular(t(0), 1), "PAD", "empty axis"),
    (lambda: gg.pad_reflect_1d(A, 4), "PAD_REFLECT_1D", "p0", "got 4"),
    (lambda: gg.pad_reflect_1d(A, 0, -1), "PAD_REFLECT_1D", "p1", "-1"),
    (lambda: gg.clamp(A, "low", 1), "CLAMP", "min", "'low'"),
    (lambda: gg.clamp(A, 0, np.nan), "CLAMP", "max", "nan"),
    (lambda: gg.clamp(t(4, type="i32"), 0, 1), "CLAMP", "a must be of type", "i32"),
    (lambda: gg.cast(A, "i8"), "CPY", "f32 to i8"),
    (lambda: gg.cast(A, "float16"), "CPY", "float16"),
    (lambda: gg.cpy(A, t(11)), "CPY", "11"),
    (lambda: gg.cpy(A, None), "CPY", "b must be a Tensor"),
    (lambda: gg.cpy(A, gg.view_2d(A, 4, 3, 0)), "CPY", "overlap"),
    (lambda: gg.repeat(A, [6, 3]), "REPEAT", "[6, 3]"),
    (lambda: gg.repeat(A, 8), "REPEAT", "8"),
    (lambda: gg.repeat_back(A, [3]), "REPEAT_BACK", "[3]"),
    (lambda: A + t(3), "ADD", "b's ne=[3, 1, 1, 1]"),
    (lambda: A * "2", "MUL", "b must be a Tensor", "str"),
    (lambda: np.ones(4) - A, "SUB", "a must be a Tensor"),
    (lambda: gg.reshape(A, [5, 2]), "RESHAPE", "10 elements"),
    (lambda: gg.reshape(gg.transpose(A), [12]), "RESHAPE", "gg.cont"),
    (lambda: gg.view_1d(A, 12, 4), "VIEW", "offset=4", "48"),
    (lambda: gg.view_1d(A, 1, 2), "VIEW", "multiple of 4", "2"),
    (lambda: gg.view_1d(A, 1, -4), "VIEW", "offset", "-4"),
    (lambda: gg.view_1d(gg.view_1d(A, 2, 40), 3), "VIEW", "has 8"),
    (lambda: gg.view_2d(A, 4, 3, 20), "VIEW", "ends at byte 56"),
    (lambda: gg.view_2d(A, 2, 2, -8), "VIEW", "nb", "-8"),
    (lambda: gg.permute(A, 0, 1, 1, 3), "PERMUTE", "[0, 1, 1, 3]"),
    (lambda: gg.win_part(A, 0), "WIN_PART", "w", "0"),
    (lambda: gg.win_unpart(t(8, 3, 3, 4), 7, 6, 3), "WIN_UNPART", "w0=7", "[C,3,3,6]"),
    (lambda: gg.get_rel_pos(t(8, 6), 3, 3), "GET_REL_POS", "[C,5]"),
    (lambda: gg.add_rel_pos(t(5, 6), *SCORES[1:]), "ADD_REL_POS", "[4, 6, 1, 1]"),
    (lambda: gg.conv_2d_dw_direct(t(3, 3, 1, 2), t(8, 8, 3)), "CONV_2D_DW", "[KW,KH,1,3]"),
    (lambda: gg.conv_2d_dw_direct(t(3, 3), t(2, 8)), "CONV_2D_DW", "spans 3"),
    (lambda: gg.conv_2d_dw_direct(t(3, 3), t(8, 8), 0), "CONV_2D_DW", "stride0", "0"),
    (lambda: gg.registry["PDA"], "did you mean 'PAD'"),
    (lambda: A.numpy(), "has no data"),
    (lambda: (iota(3) * 2).numpy(), "gg.compute"),
    (lambda: A.assign(np.zeros((3, 4))), "gg.tensor"),
    (lambda: iota(4, 3).assign(np.zeros((4, 3))), "(3, 4)", "(4, 3)", "reversed"),
    (lambda: gg.supports_op("cpu", "PAD"), "must be a Tensor"),
]


@pytest.mark.parametrize("case", BAD, ids=lambda case: " ".join(case[1:]))
def test_bad_input_names_the_cause(case):
    build, *words = case
    with pytest.raises(gg.GraphError) as caught:
        build()
    assert all(word in str(caught.value) for word in words), caught.value


def test_a_float_is_held_to_its_minimum():
    rate = Param("rate", 0, "float", minimum=0.7)
    assert rate.checked(0.7) == np.float32(0.7)
    with pytest.raises(gg.GraphError, match=r"rate must be at least 0\.7, got 0\.5"):
        rate.checked(0.5)
