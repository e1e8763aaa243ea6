"""Convolutions and resizing against torch, which shares nothing with the references."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.reference import nmse
from ggmlops.interop.records import build, to_record
from ggmlops.runtime.discovery import backends
from support import need_module, run_on


def noise(*shape):
    """Sixteenths, which f16 holds exactly."""
    return np.random.default_rng(shape).integers(-16, 17, shape).astype(np.float32) / 16


def by_torch(name, *arrays, **options):
    torch = need_module("torch")
    return getattr(torch.nn.functional, name)(*map(torch.from_numpy, arrays), **options).numpy()


IMAGES, SIGNALS = (2, 4, 9, 11), (2, 4, 23)
STEPS, STEPS_IN_TORCH = (2, 1, 1, 2, 1, 2), {"stride": (1, 2), "padding": (2, 1), "dilation": (2, 1)}
CONVOLUTIONS = [
    ("conv_2d_direct", (5, 4, 2, 3), IMAGES, STEPS, "conv2d", STEPS_IN_TORCH),
    ("conv_2d", (5, 4, 2, 3), IMAGES, STEPS, "conv2d", STEPS_IN_TORCH),
    ("conv_2d", (5, 4, 2, 3), IMAGES[1:], (), "conv2d", {}),
    ("conv_2d_sk_p0", (5, 4, 2, 3), IMAGES, (), "conv2d", {"stride": (2, 3)}),
    ("conv_2d_s1_ph", (5, 4, 3, 5), IMAGES, (), "conv2d", {"padding": "same"}),
    ("conv_2d_dw", (4, 1, 2, 3), IMAGES, STEPS, "conv2d", {"groups": 4, **STEPS_IN_TORCH}),
    ("conv_transpose_2d_p0", (4, 5, 2, 3), IMAGES, (2,), "conv_transpose2d", {"stride": 2}),
    ("conv_1d", (5, 4, 3), SIGNALS, (2, 1, 3), "conv1d", {"stride": 2, "padding": 1, "dilation": 3}),
    ("conv_1d_ph", (5, 4, 3), SIGNALS[1:], (), "conv1d", {"padding": 1}),
    ("conv_1d_dw", (4, 1, 3), SIGNALS, (2,), "conv1d", {"groups": 4, "stride": 2}),
    ("conv_1d_dw_ph", (4, 1, 5), SIGNALS[1:], (), "conv1d", {"groups": 4, "padding": 2}),
]


@pytest.mark.parametrize(("builder", "kernel", "image", "steps", "peer", "options"), CONVOLUTIONS)
def test_convolutions_equal_torch(builder, kernel, image, steps, peer, options):
    a, b = noise(*kernel), noise(*image)
    got = gg.compute(getattr(gg, builder)(gg.tensor(a), gg.tensor(b), *steps))
    np.testing.assert_array_equal(got, by_torch(peer, b, a, **options), strict=True)


@pytest.mark.parametrize("size", [(20, 31), (4, 3)])
@pytest.mark.parametrize(
    ("mode", "flags"),
    [
        ("nearest", {}),
        *((mode, {"align_corners": flag}) for mode in ("bilinear", "bicubic") for flag in (False, True)),
        ("bilinear", {"antialias": True}),
    ],
)
def test_resizing_equals_torch(size, mode, flags):
    x = noise(*IMAGES)
    got = gg.compute(gg.interpolate(gg.tensor(x), *size[::-1], 4, 2, mode, **flags))
    assert nmse(got, by_torch("interpolate", x, size=size, mode=mode, **flags)) < 1e-10


def test_nearest_positions_are_exact(device):
    node = gg.interpolate(gg.tensor(np.arange(14.0)), 46, 1, 1, 1)
    assert run_on(device, node).ravel().tolist() == [i * 14 // 46 for i in range(46)]


def test_the_mode_and_the_flags_share_a_word():
    a = gg.new_tensor("f32", [4, 4])
    assert gg.interpolate(a, 8, 8, 1, 1, "bicubic", align_corners=True).op_params[:2] == (258, 0)
    assert gg.interpolate(a, 2, 2, 1, 1, "bilinear", antialias=True).op_params[:2] == (513, 0)
    with pytest.raises(gg.GraphError, match=r"op_params\[0\] = 1025 has no meaning"):
        build(to_record(gg.upscale(a, 2)) | {"op_params": [1025]})


def test_patches_take_bounded_scratch():
    node = gg.conv_2d_direct(gg.new_tensor("f32", [3, 3, 128, 8]), gg.new_tensor("f32", [1024, 1024, 128]))
    assert backends()["cpu-numba"].scratch_bytes(node) <= 64 * 2**20


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a, b: gg.conv_2d_direct(b, a), "the kernel spans 8 on axis 0"),
        (lambda a, b: gg.conv_2d(a, gg.new_tensor("f32", [8, 8, 5])), "the same channels"),
        (lambda a, b: gg.conv_2d_s1_ph(np.ones(3), b), "a must be a Tensor"),
        (lambda a, b: gg.conv_transpose_2d_p0(a, b, 2), r"must have ne \[KW,KH,OC,2\]"),
        (lambda a, b: gg.im2col(a, b, 1, 0, 0, 0, 1, 1, True, "f16"), "s1 and d1 must be at least 1"),
        (lambda a, b: gg.im2col(a, b, 1, 1, 0, 0, 1, 1, True, "i32"), "dst_type must be"),
        (lambda a, b: gg.interpolate(b, 4, 4, 1, 1, "bicubic", antialias=True), "antialias needs bilinear"),
        (lambda a, b: gg.interpolate(gg.new_tensor("f32", [0, 2]), 4, 4, 1, 1), "cannot fill"),
        (lambda a, b: gg.upscale(b, 1.5), "scale_factor must be an integer"),
    ],
)
def test_bad_nodes_name_the_cause(make, message):
    with pytest.raises(gg.GraphError, match=message):
        make(gg.new_tensor("f32", [3, 3, 2, 4]), gg.new_tensor("f32", [8, 8, 2]))
