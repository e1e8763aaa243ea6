"""Small inputs with written-out answers, the same on every backend."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

import ggmlops as gg
from ggmlops.runtime.backend import Call, Region
from ggmlops.runtime.discovery import open_device
from support import INTERPRETER, iota, need_device, need_module, run_on


def f32(values):
    return gg.tensor(values, "f32")


ANSWERS = {
    "source is a view": (gg.pad(gg.view_2d(iota(4, 4), 2, 2, 16), 1), [[0, 1, 0], [4, 5, 0]]),
    "source is transposed": (gg.repeat_back(gg.transpose(iota(2, 4)), [2, 1]), [[10, 18]]),
    "circular pad": (gg.pad_ext_circular(f32([1, 2, 3]), 1, 1), [3, 1, 2, 3, 1]),
    "pad wider than the source": (gg.pad_ext_circular(f32([1, 2]), 3), [2, 1, 2, 1, 2]),
    "negative pad crops": (gg.pad_ext(f32([1, 2, 3]), -1, 2), [2, 3, 0, 0]),
    "reflection": (gg.pad_reflect_1d(f32([1, 2, 3]), 2, 1), [3, 2, 1, 2, 3, 2]),
    "clamp keeps NaN": (gg.clamp(f32([nan, -inf, inf, 0.5]), -1, 1), [nan, -1, 1, 0.5]),
    "clamp asks min first": (gg.clamp(f32([-2, 0, 2]), 1, -1), [1, 1, -1]),
    "f32 to i32": (
        gg.cast(f32([-1.5, -0.5, 0.5, 1.5, nan, 3e9, -inf]), "i32"),
        [-1, 0, 0, 1, 0, 2147483647, -2147483648],
    ),
    "i32 to f32": (gg.cast(gg.tensor([16777217]), "f32"), [16777216]),
    "f32 to f16": (gg.cast(f32([2049, 2051, 65520]), "f16"), [2048, 2052, inf]),
    "f32 to bf16": (gg.cast(f32([257, 259]), "bf16"), [256, 260]),
    "repeat of bf16": (gg.repeat(gg.tensor([1, 2], "bf16"), [4]), [1, 2, 1, 2]),
    "repeat_back sums": (gg.repeat_back(f32([1, 2, 3, 10, 20, 30]), [3]), [11, 22, 33]),
    "broadcasting tiles": (f32([1, 2, 3, 4]) * f32([10, 100]), [10, 200, 30, 400]),
    "scale and bias": (gg.scale_bias(f32([1, 2]), 3, 0.5), [3.5, 6.5]),
    "division by zero": (f32([1, -1, 0]) / f32([0]), [inf, -inf, nan]),
    "kernel is not flipped": (
        gg.conv_2d_dw_direct(f32([[1, 10]]), f32([[1, 2, 3]]), pad0=1),
        [[10, 21, 32, 3]],
    ),
    "win_part of a permuted view": (
        gg.win_part(gg.permute(iota(1, 2, 3), 0, 2, 1, 3), 2),
        [[[[0], [2]], [[1], [3]]], [[[4], [0]], [[5], [0]]]],
    ),
    "win_unpart crops": (gg.win_unpart(iota(1, 2, 2, 2), 3, 2, 2), [[[0], [1], [4]], [[2], [3], [6]]]),
    "get_rel_pos": (gg.get_rel_pos(iota(1, 3), 2, 2), [[[1], [0]], [[2], [1]]]),
    "add_rel_pos": (gg.add_rel_pos(iota(4), f32([10, 20]), f32([100, 200])), [110, 121, 212, 223]),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_answer(device, name):
    node, answer = ANSWERS[name]
    assert_array_equal(run_on(device, node).astype(float), np.array(answer, float), strict=True)


def test_destination_is_a_view(device):
    zeros = gg.tensor(np.zeros((4, 8)))
    run_on(device, gg.cpy(f32([1, 2, 3, 4]), gg.view_2d(zeros, 1, 4, 32)))
    assert zeros.numpy().tolist() == [[first] + [0] * 7 for first in (1, 2, 3, 4)]


def test_clamp_leaves_its_source_alone(device):
    x = f32([-2, 0, 2])
    assert run_on(device, x + gg.clamp(x, -1, 1)).tolist() == [-3, 0, 3]
    assert run_on(device, x + gg.clamp_inplace(x, -1, 1)).tolist() == [-2, 0, 2]
    assert x.numpy().tolist() == [-1, 0, 1]


@pytest.mark.parametrize("axis", range(4))
def test_circular_pad_wraps_as_often_as_needed(device, axis):
    pads = {f"lp{axis}": 5, f"rp{axis}": 3}
    a = gg.reshape(f32([1, 2]), [1] * axis + [2])
    assert run_on(device, gg.pad_ext_circular(a, **pads)).ravel().tolist() == [2, 1] * 5


@pytest.mark.parametrize("axis", range(4))
def test_more_than_65535_rows(device, axis):
    ne, summed = [1, 1, 1, 1], int(axis == 0)
    ne[axis] = 65536
    doubled = [2 if each == summed else n for each, n in enumerate(ne)]
    result = run_on(device, gg.repeat_back(f32(np.ones(doubled[::-1])), ne))
    assert_array_equal(result, np.full(ne[::-1], 2, np.float32), strict=True)


def test_index_arithmetic_is_not_done_in_floats(device):
    assert run_on(device, gg.repeat_back(iota(82, 2), [41, 2])).flat[41] == 205


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_beyond_32_bits(device, transposed):
    """A row of a view lies past 2**32 bytes."""
    opened, far = open_device(device), 2**30 + 64
    if opened.info.capabilities.largest_buffer < 5 * 2**30:
        pytest.skip("needs a buffer of more than 4 GiB")
    rows = gg.view_2d(gg.new_tensor("f32", [far + 3]), 3, 2, 4 * far)
    node = gg.cont(gg.transpose(rows) if transposed else rows)
    source, result = opened.allocate(4 * (far + 3)), opened.allocate(24)
    for offset, row in ((0, [1, 2, 3]), (4 * far, [4, 5, 6])):
        opened.write(source, offset, np.array(row, np.float32).view(np.uint8))
    replay = opened.bind([Call(node, Region(result), [Region(source)])])
    replay()
    assert opened.read(result, 0, 24).view(np.float32).tolist() == (
        [1, 4, 2, 5, 3, 6] if transposed else [1, 2, 3, 4, 5, 6]
    )
    opened.wait()


def need_room(device):
    if device == INTERPRETER or open_device(device).info.capabilities.memory < 12 * 2**30:
        pytest.skip("needs a compiled device with 12 GiB")


@pytest.mark.large
@pytest.mark.parametrize("transposed", [False, True])
def test_a_copy_of_more_than_2_gib(device, transposed):
    need_room(device)
    width, height = 32768, 16385
    source = gg.add_inplace(gg.repeat(iota(width), [width, height]), iota(1, height) * 0.25)
    copied = gg.cont(gg.transpose(source) if transposed else source)
    ends = [gg.view_1d(copied, 2, offset) for offset in (0, 4 * (width * height - 2))]
    assert [each.tolist() for each in gg.compute(ends, device=device, fallback="error")] == (
        [[0, 0.25], [36862.75, 36863]] if transposed else [[0, 1], [36862, 36863]]
    )


@pytest.mark.large
def test_more_than_2_to_the_31_elements(device):
    need_room(device)
    rows = gg.repeat(gg.tensor([[1], [2], [3]], "i8"), [65536, 32769])
    ends = [gg.view_1d(rows, 2, offset) for offset in (2**31 - 1, 65536 * 32769 - 2)]
    assert [each.tolist() for each in gg.compute(ends, device=device, fallback="error")] == [[2, 3], [3, 3]]


def test_an_outputs_memory_is_not_reused(device):
    x = gg.new_tensor("f32", [4], "x")
    a = 2 * x
    first, second = gg.compute([gg.reshape(a, [2, 2]), 3 * x + a], {x: [1, 2, 3, 4]}, device=device)
    assert (first.tolist(), second.tolist()) == ([[2, 4], [6, 8]], [5, 10, 15, 20])


def test_an_empty_tensor_launches_nothing(device, monkeypatch):
    for name in (device, "cpu"):
        monkeypatch.setattr(open_device(name), "bind", lambda steps: pytest.fail("bound a launch"))
    x = gg.new_tensor("f32", [3, 0])
    node = gg.cast(gg.clamp_inplace(gg.pad(gg.transpose(x + x), 0, 1), 0, 1), "i32")
    result = gg.compute(node, device=device, fallback="allow")
    assert (result.shape, result.dtype) == ((4, 0), np.int32)


def test_windows_equal_the_way_round_them(device):
    image = iota(3, 5, 4)
    padded = gg.reshape_4d(gg.pad(image, 0, 1), 3 * 2, 3, 2, 2)
    by_hand = gg.reshape_4d(gg.cont(gg.permute(padded, 0, 2, 1, 3)), 3, 2, 2, 6)
    assert_array_equal(run_on(device, gg.win_part(image, 2)), gg.compute(by_hand, device=device), strict=True)


def test_windows_of_a_batch_join_again(device):
    images = iota(3, 5, 4, 2, type="f16")
    joined = gg.win_unpart_ext(gg.win_part(images, 3), 5, 4, 2, 3)
    assert_array_equal(run_on(device, joined), images.numpy(), strict=True)


@pytest.mark.parametrize("backend", ["cpu-numba", "cuda-torch"])
@pytest.mark.slow
def test_get_rel_pos_picks_segment_anythings_rows(backend):
    torch, device = need_module("torch"), need_device(backend)
    sizes = [(qh, kh) for qh in range(1, 65) for kh in range(1, 65)]
    for qh, kh in [(8, 6), *sizes[::97]] if device == INTERPRETER else sizes:
        rows = gg.compute(
            gg.get_rel_pos(iota(1, 2 * max(qh, kh) - 1), qh, kh), device=device, fallback="error"
        )
        sq, sk = max(kh / qh, 1.0), max(qh / kh, 1.0)
        wanted = ((torch.arange(qh)[:, None] * sq - torch.arange(kh) * sk) + (kh - 1) * sk).long()
        assert rows[..., 0].tolist() == wanted.tolist(), (qh, kh)
