"""GPUs that are not here: NVIDIA's other generations, small OpenCL ones, and Level Zero."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.runtime.discovery import open_device
from support import iota, need_device, need_module


def attention(type, width):
    keys = gg.new_tensor(type, [width, 256, 2])
    queries, mask = gg.new_tensor("f32", [width, 2048, 8]), gg.new_tensor("f16", [256, 2048])
    return gg.flash_attn_ext(queries, keys, keys, mask, 0.1)


# The widest heads that each takes, of 16 bits and of f32.
WIDEST = {75: (256, 256), 80: (576, 576), 86: (576, 512), 89: (576, 512), 100: (576, 576), 120: (576, 512)}


@pytest.mark.parametrize("architecture", WIDEST)
def test_the_gate_refuses_heads_that_would_not_fit(architecture):
    other_gpus = need_module("other_gpus")
    for type, widest in zip(("f16", "f32"), WIDEST[architecture], strict=True):
        for width in (128, 256, 512, 576):
            verdict = other_gpus.accepts(architecture, attention(type, width))
            assert bool(verdict) == (width <= widest)
            assert verdict or "shared memory" in verdict.reason


@pytest.mark.slow
@pytest.mark.parametrize("architecture", WIDEST)
def test_the_largest_kernels_compile_and_fit(architecture):
    other_gpus = need_module("other_gpus")
    product = gg.mul_mat(gg.new_tensor("bf16", [4096, 4096]), gg.new_tensor("f32", [4096, 4096]))
    used = other_gpus.shared_bytes(
        architecture, product, *map(attention, ("f16", "f32"), WIDEST[architecture])
    )
    assert 2**14 < max(used) <= other_gpus.gpu(architecture).shared_bytes


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 90])
def test_sorts_and_scans_in_cuda_c_compile_and_fit(architecture):
    other_gpus = need_module("other_gpus")
    row = gg.new_tensor("f32", [32768])
    scans = [gg.registry[op].benchmarks() for op in ("SSM_SCAN", "RWKV_WKV7", "GATED_DELTA_NET")]
    nodes = [gg.top_k(row, 2048), gg.argsort(row), *(next(iter(each)) for each in scans)]
    assert len(other_gpus.shared_bytes(architecture, *nodes)) > len(nodes)


@pytest.fixture
def torch_with_a_gpu(monkeypatch):
    torch = need_module("torch")
    from ggmlops_cuda_torch import device, hardware

    card = SimpleNamespace(name="Card", total_memory=2**33)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(device, "gpu_of", lambda _: hardware.Gpu(61, 20, 2**15))
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr(hardware.Path, "is_file", lambda _: True)
    return device


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda patch: None, "Card is sm_61, and sm_75 is needed; use the opencl or the webgpu"),
        (lambda patch: patch.setattr("torch.version.hip", "7.0"), "built for ROCm.*webgpu"),
        (lambda patch: patch.setenv("CC", "no-such-cc"), "needs a C compiler.*no-such-cc; install"),
        (lambda patch: patch.setattr("pathlib.Path.is_file", lambda _: False), "Python.h.*python3-dev"),
    ],
    ids=["old", "rocm", "compiler", "headers"],
)
def test_a_gpu_that_cannot_be_used_is_explained(torch_with_a_gpu, monkeypatch, spoil, words):
    spoil(monkeypatch)
    found = torch_with_a_gpu.discover()
    assert next(found).kind == "emulated"
    with pytest.raises(gg.DeviceError, match=words):
        next(found)


def test_an_arena_larger_than_any_buffer(accelerator, monkeypatch):
    opened = open_device(accelerator)
    limits = replace(opened.info.capabilities, largest_buffer=2**13)
    monkeypatch.setattr(opened, "target", replace(opened.target, capabilities=limits))
    sizes, allocate = [], opened.allocate
    monkeypatch.setattr(opened, "allocate", lambda nbytes: (sizes.append(nbytes), allocate(nbytes))[1])
    x = gg.new_tensor("f32", [1024])
    terms = [x * k for k in range(1, 7)]
    results = gg.compute([*terms, terms[0] + terms[5]], {x: np.arange(1024)}, device=accelerator)
    np.testing.assert_array_equal(results, np.outer(range(1, 8), range(1024)))
    assert max(sizes) <= 2**13 < sum(sizes) / 3


@pytest.mark.slow
def test_the_kernels_as_spirv_for_level_zero(monkeypatch):
    info = open_device(need_device("sycl-dpctl")).info
    from ggmlops_sycl_dpctl import backend, device

    monkeypatch.setattr(device, "takes_spirv", lambda _: True)
    opened = backend.connect(info)
    assert isinstance(opened._compiler, device.SpirvCompiler)
    x, keys = gg.new_tensor("f32", [256, 9]), gg.new_tensor("f16", [256, 40])
    for node in (
        gg.repeat_back(iota(4, 2), [2]),
        gg.soft_max(x),
        gg.argsort(x),
        gg.cumsum(x),
        gg.mul_mat(gg.new_tensor("q4_K", [256, 20]), x),
        gg.flash_attn_ext(x, keys, keys, None, 0.1),
    ):
        outcome = check_case(Case.of(node), opened)
        assert outcome.status == "passed", outcome.detail
