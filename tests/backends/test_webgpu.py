"""What is particular to WGSL and to WebGPU's limits."""

import gc
import sys
from dataclasses import replace

import numpy as np
import pytest

import ggmlops as gg
import ggmlops_webgpu
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.codegen.elementwise import elementwise
from ggmlops.codegen.expr import quotient
from ggmlops.codegen.strided import views
from ggmlops.core.types import dtype_of
from ggmlops.runtime.backend import Copy, Region
from ggmlops_webgpu.kernels import printer
from quant_data import assert_same_floats
from support import iota, python


@pytest.mark.usefixtures("either_features")
def test_with_the_adapters_features_and_without(webgpu):
    for width in (100, 1024):
        node = gg.rms_norm(gg.new_tensor("f32", [width, 1]), 1e-6)
        assert check_case(Case.of(node), webgpu).status == "passed"
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_same_floats(gg.compute(gg.cast(gg.tensor(halves), "f32"), device=webgpu.name), np.float32(halves))


@pytest.mark.usefixtures("either_features")
@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_narrow_floats_round_to_even_at_every_border(webgpu, type):
    infinity = np.array(np.inf, dtype_of(type))
    exact = np.float64(np.arange(infinity.view(np.uint16), dtype=np.uint16).view(infinity.dtype))
    borders = np.float32(exact + np.diff(exact, append=2 * exact[-1] - exact[-2]) / 2).view(np.int32)
    sizes = np.float32(
        [*np.add.outer(borders, np.int32([-1, 0, 1])).view(np.float32).flat, 3e38, np.inf, np.nan]
    )
    values = np.concatenate([sizes, -sizes])
    with np.errstate(over="ignore"):
        expected = np.float32(values.astype(dtype_of(type)))
    assert_same_floats(np.float32(gg.compute(gg.cast(gg.tensor(values), type), device=webgpu.name)), expected)


@pytest.mark.parametrize(
    ("given", "is_right"),
    [
        ("x", True),
        ("float_of(bits_of(x) & -0x2000)", False),  # toward zero
        ("float_of(bits_of(x) | 1)", False),  # ties away from zero
        ("select(x, 0.0, size_of(x) < 0x38800000)", False),  # no subnormals
        ("select(x, clamp(x, -65504.0, 65504.0), size_of(x) < 0x7F800000)", False),
    ],
)
def test_only_a_device_that_rounds_rightly_is_left_to_make_f16(webgpu, monkeypatch, given, is_right):
    text_of = printer.text_of
    standing_in = text_of("to_f16.wgsl").replace("fn to_f16", "fn rightly")
    standing_in += f"fn to_f16(x: f32) -> i32 {{ return rightly({given}); }}"
    monkeypatch.setattr(
        printer, "text_of", lambda file: standing_in if file == "native_to_f16.wgsl" else text_of(file)
    )
    assert type(webgpu)(webgpu.backend, webgpu.info).features.rounds_to_f16 == is_right


def test_a_quotient_is_correctly_rounded(webgpu, monkeypatch):
    random = np.random.default_rng(0)
    b = np.float32(random.normal(size=2**16) * 10 ** random.uniform(-15, 15, 2**16))
    results = np.float32([*random.normal(size=2**15), *2.0 ** random.integers(-9, 9, 2**15)])
    a = np.float32(b * (results + np.float64(np.spacing(results)) * random.integers(-3, 4, 2**16) / 2))
    node = gg.tensor(a) / gg.tensor(b)
    dst, *sources = views(node)
    monkeypatch.setattr(webgpu, "_tasks", lambda *_: [elementwise(dst, sources, quotient)])
    assert_same_floats(gg.compute(node, device=webgpu.name), a / b)


@pytest.mark.parametrize("type", ["i8", "i16", "f16"])
def test_a_small_type_leaves_the_rest_of_its_word(webgpu, type):
    whole = iota(9, type=type)
    size = whole.nb[0]
    every_other = gg.view_2d(whole, 1, 4, 2 * size, size)
    gg.compute(gg.cpy(gg.tensor(np.full((4, 1), 50), type), every_other), device=webgpu.name)
    assert whole.numpy().tolist() == [0, 50, 2, 50, 4, 50, 6, 50, 8]


def test_sines_far_from_zero_and_values_that_are_not_finite(webgpu):
    values = np.float32([1e3, -12345.678, 1e6, np.inf, np.nan])
    x = gg.tensor(values)
    sines, clamped = gg.compute([gg.sin(x), gg.clamp(x, 0, 1)], device=webgpu.name)
    np.testing.assert_allclose(sines, [*np.sin(np.float64(values[:3])), np.nan, np.nan], atol=1e-6)
    np.testing.assert_array_equal(clamped, [1, 0, 1, 1, np.nan])


def test_more_groups_than_an_axis_has(webgpu):
    values = np.arange(2**24 + 999, dtype=np.int32)
    np.testing.assert_array_equal(
        gg.compute(gg.roll(gg.tensor(values), 1), device=webgpu.name), np.roll(values, 1)
    )


def test_with_no_device_the_gate_assumes_the_minimums():
    assert ggmlops_webgpu.supports_op(gg.sqr(gg.new_tensor("f32", [2**25])))
    assert (
        "binds up to 128.0 MiB"
        in ggmlops_webgpu.supports_op(gg.sqr(gg.new_tensor("f32", [2**25 + 1]))).reason
    )


def test_positions_beyond_32_bits_are_refused():
    row = gg.new_tensor("f32", [65537, 2])
    assert ggmlops_webgpu.supports_op(gg.interpolate(row, 2 * 65537, 2, 1, 1, "bilinear"))
    assert "32 bits" in ggmlops_webgpu.supports_op(gg.interpolate(row, 65539, 2, 1, 1, "bilinear")).reason


@pytest.mark.slow
def test_triton_still_loads_after_the_drivers(webgpu):
    done = python(
        "-c", "import ggmlops as gg; gg.compute(gg.tensor(1.0) * 2, device='webgpu'); import triton"
    )
    assert done.returncode == 0, done.stderr


def test_a_failed_allocation_is_a_device_error(webgpu, monkeypatch):
    limits = replace(webgpu.info.capabilities, largest_buffer=2**50)
    monkeypatch.setattr(webgpu, "info", replace(webgpu.info, capabilities=limits))
    with pytest.raises(gg.DeviceError, match="webgpu"):
        webgpu.allocate(2**45)


def test_a_lost_device_is_a_device_error(webgpu):
    lost = webgpu.backend.connect(webgpu.info)
    buffer = lost.allocate(16)
    lost._device.destroy()
    buffer.destroy()
    with pytest.raises(gg.DeviceError, match="webgpu"):
        lost.write(buffer, 0, np.zeros(16, np.uint8))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_dropped_first", [False, True])
def test_commands_that_were_recorded_ahead_meet_a_lost_device(webgpu, is_dropped_first):
    """wgpu ends the process if it is a submission that finds the loss."""
    lost = webgpu.backend.connect(webgpu.info)
    buffer = lost.allocate(32)
    replay = lost.bind([Copy(Region(buffer), Region(buffer, 16), 16)])
    for _ in range(2):
        replay()
        lost.wait()
    lost._device.destroy()
    if not is_dropped_first:
        with pytest.raises(gg.DeviceError, match="webgpu"):
            replay()
    del replay  # which must not submit them either
    with pytest.raises(gg.DeviceError, match="webgpu"):
        lost.write(buffer, 0, np.zeros(16, np.uint8))


@pytest.mark.parametrize("is_busy", [False, True])
def test_commands_that_were_recorded_ahead_go_without_effect(webgpu, is_busy):
    from wgpu.backends.wgpu_native._helpers import generate_report

    def kept():
        return generate_report()["hub"]["commandBuffers"]["kept"]

    gc.collect()
    total, ones = gg.tensor(np.zeros(128)), gg.tensor(np.ones((128, 32)), "q8_0")
    sums = gg.mul_mat(ones, gg.tensor(np.ones(32))) + total
    plan = gg.plan([], webgpu.name, effects=gg.cpy(sums, total))
    for _ in range(3):
        plan.run()
    other = gg.plan(gg.tensor([1.0]) * 2, webgpu.name)
    webgpu.wait()
    if is_busy:
        other.launch()
    before = kept()
    del plan
    assert kept() == before - (not is_busy)  # or dropping it would wait for the other's work
    webgpu.wait()
    assert kept() < before
    np.testing.assert_allclose(total.numpy(), 3 * 32, rtol=1e-3)


def test_an_interrupt_within_the_callback_of_a_wait_is_raised(webgpu):
    def interrupt(frame, event, _):
        if frame.f_code.co_name == "_note":
            raise KeyboardInterrupt

    plan = gg.plan(gg.tensor([1.0, 2.0]) * 2, webgpu.name)
    plan.run()
    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            plan.run()
    finally:
        sys.settrace(None)
    assert plan.run().tolist() == [2, 4]
