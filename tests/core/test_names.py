"""Names of types, devices, ops and modes: taken in any case, and refused clearly when they are no names."""

import inspect

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import from_record
from ggmlops.core.types import TYPES
from ggmlops.interop.records import to_record
from ggmlops.runtime.discovery import open_device
from support import BUILDERS, PAD_CASE, iota, need_device, plausible

ARRAY = np.ones((2, 2))


@pytest.mark.parametrize("type", TYPES)
def test_a_type_in_any_case(type):
    data = bytes(256 // TYPES[type].block * TYPES[type].size)
    for typed in (type.upper(), type.lower()):
        assert gg.new_tensor(typed, [256]).type == gg.tensor_from_bytes(data, typed, [256]).type == type


def test_data_is_converted_to_a_type_in_any_case():
    for type in ("q8_0", "bf16", "i16"):
        assert gg.tensor(np.arange(32), type.upper()).tobytes() == gg.tensor(np.arange(32), type).tobytes()
    with pytest.raises(gg.GraphError, match="i8 cannot hold the value 300"):
        gg.tensor([300], "I8")


def test_builders_take_types_modes_and_ops_in_any_case():
    a, image, positions = iota(4, 4), iota(4, 4, 1, 1), gg.new_tensor("i32", [1])
    for build in (
        lambda case: gg.cast(a, case("f16")),
        lambda case: gg.add_cast(gg.cast(a, "f16"), a, case("f32")),
        lambda case: gg.im2col(iota(2, 2, 1, 1), image, 1, 1, 0, 0, 1, 1, True, case("f16")),
        lambda case: gg.im2col_3d(iota(2, 2, 1, 1), image, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1, case("f16")),
        lambda case: gg.rope(a, positions, 4, case("neox")),
        lambda case: gg.rope_multi(a, iota(4, type="i32"), None, 4, [1, 1, 0, 0], case("imrope")),
        lambda case: gg.pool_2d(a, case("avg"), 2, 2, 2, 2),
        lambda case: gg.upscale(a, 2, case("bilinear")),
        lambda case: gg.argsort(a, case("desc")),
        lambda case: gg.tri(a, case("lower_diag")),
        lambda case: gg.mul_mat(a, a, prec_acc=case("f32"), prec_src=case("f32"), hint=case("hadamard")),
        lambda case: gg.unary(a, case("gelu")),
        lambda case: gg.glu(a, case("swiglu")),
    ):
        upper, lower = build(str.upper), build(str.lower)
        assert (to_record(upper), upper.params) == (to_record(lower), lower.params)


def test_a_case_in_any_case():
    record = PAD_CASE | {"op": "pad", "type": "F32", "src": [PAD_CASE["src"][0] | {"type": "F32"}]}
    assert to_record(from_record(record).node) == PAD_CASE


def test_devices_and_policies_in_any_case():
    need_device("opencl")
    node = gg.pad_circular(iota(3), 1)
    assert open_device("CPU") is open_device("Cpu-Numba:CPU") is open_device("cpu-numba")
    assert open_device("AUTO") is open_device("auto")
    assert gg.supports_op("OpenCL", node) == gg.supports_op("opencl", node)
    with pytest.raises(gg.UnsupportedOpError):
        gg.plan(node, device=["OPENCL", "CPU"], fallback="ERROR")
    assert gg.diff(node, device="CPU", against="Reference").against == "reference"


@pytest.mark.parametrize("ne", ["4x3", "4X3", "4\N{MULTIPLICATION SIGN}3", "4 3", "[4, 3]", "(4,3)"])
def test_the_command_line_takes_sizes_and_names_as_people_type_them(cli, ne):
    plain = cli("supports POOL_1D --type f16 --ne 4,3 --param op=avg --param k0=2 --param s0=2 -d opencl")
    typed = "supports pool_1d --type F16 --param OP=AVG --param K0=2 --param s0=2 -d OpenCL --format TABLE"
    assert plain.status == 0 and cli(typed, "--ne", ne) == plain
    assert cli("supports cpy --type F32 --ne 256x2 --src Q8_0:256X2 --param TYPE=Q8_0 -d CPU").status == 0


def test_no_argument_of_a_builder_lets_numpys_error_out():
    for builder in BUILDERS:
        parameters = inspect.signature(builder).parameters
        arguments = {name: plausible(each) for name, each in parameters.items()}
        for name in parameters:
            with pytest.raises(gg.GraphError):
                builder(**arguments | {name: ARRAY})


@pytest.mark.parametrize(
    "call",
    [
        lambda: gg.tensor([1.0], ARRAY),
        lambda: gg.new_tensor(ARRAY, [1]),
        lambda: gg.tensor_from_bytes(bytes(4), ARRAY, [1]),
        lambda: gg.registry["CPY"](iota(2), type=ARRAY),
        lambda: gg.registry["SQR"](iota(2), in_place=ARRAY),
        *(lambda key=key: gg.plan(iota(2), **{key: ARRAY}) for key in ("fallback", "rewrite", "fuse")),
        *(
            lambda key=key: gg.diff(gg.sqr(iota(2)), device="cpu", **{key: ARRAY})
            for key in ("rewrite", "max_nmse", "seed")
        ),
    ],
)
def test_an_array_is_no_flag_and_no_type(call):
    with pytest.raises(gg.GraphError):
        call()


def test_an_array_is_no_device():
    node = gg.sqr(iota(2))
    for call in (
        lambda: gg.supports_op(ARRAY, node),
        lambda: gg.plan(node, device=ARRAY),
        lambda: gg.diff(node, device=ARRAY),
        lambda: gg.diff(node, device="cpu", against=ARRAY),
    ):
        with pytest.raises(gg.DeviceError, match="unknown device"):
            call()


def test_an_error_gives_the_sources_names_and_shapes():
    weight, x = gg.new_tensor("q8_0", [64, 8], "blk.0.attn_q"), gg.set_name(gg.sqr(iota(32, 2)), "squares")
    with pytest.raises(gg.GraphError) as raised:
        gg.mul_mat(weight, x)
    assert str(raised.value).endswith(
        "(a = <tensor 'blk.0.attn_q' q8_0[64,8]>, b = <SQR 'squares' f32[32,2]>)"
    )


def test_cases_that_cannot_be_built_for_one_cause_share_its_words():
    cases = [
        {"op": "SQR", "type": "f32", "ne": [n], "src": [{"type": "q4_K", "ne": [n]}]} for n in (256, 512)
    ]
    assert [from_record(each).problem for each in cases] == [
        "SQR: a must be of type f32, f16, bf16, got q4_K"
    ] * 2


def test_a_plan_knows_its_nodes_by_name():
    squares, twin = gg.set_name(gg.sqr(iota(3)), "squares"), gg.set_name(gg.neg(iota(3)), "twin")
    plan = gg.plan([squares, twin, gg.set_name(gg.neg(iota(3)), "twin")])
    plan.run()
    assert plan.output("squares").tolist() == [0, 1, 4]
    with pytest.raises(gg.GraphError, match="did you mean 'squares'"):
        plan.output("square")
    with pytest.raises(gg.GraphError, match="2 outputs are named 'twin'"):
        plan.output("twin")
    profile = plan.profile(1)
    assert [launch.nodes for launch in profile.launches] == [("squares",), ("twin",), ("twin",)]
    assert any(line.startswith("SQR") and line.endswith("squares") for line in str(profile).splitlines())
