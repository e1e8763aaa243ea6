"""Compiles cuda-torch's kernels for a GPU that is not here, and holds each to that GPU's shared memory."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

import ggmlops as gg
from ggmlops.runtime.backend import Capabilities
from ggmlops.runtime.discovery import open_device
from ggmlops_cuda_torch import backend, device, hardware
from ggmlops_cuda_torch.kernels import nvrtc
from support import INTERPRETER

# The KiB that a block may have, from the table of compute capabilities in NVIDIA's programming guide.
SHARED = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def gpu(architecture):
    return hardware.Gpu(architecture, 100, 1024 * SHARED[architecture])


def limits(architecture):
    target = gpu(architecture)
    return Capabilities(2**36, 2**36, target.shared_bytes, target.has_tensor_cores)


def accepts(architecture, node):
    return backend.within(limits(architecture)).supports_op(node)


def shared_bytes(architecture, *nodes):
    """Of each kernel that the nodes launch. One that does not compile or fit raises a DeviceError."""
    info = replace(open_device(INTERPRETER).info, capabilities=limits(architecture))
    with (
        _pretending(gpu(architecture)) as used,
        patch.dict(backend._devices, interpreter=backend.connect(info)),
    ):
        plan = gg.plan(nodes, INTERPRETER, fallback="error")
        plan._executable.launch()  # with no inputs, since nothing runs
    return used


@contextmanager
def _pretending(target):
    used = []
    run = triton.JITFunction.run

    def compile_triton(self, *args, **options):
        needed = run(self, *args, **{**options, "warmup": True}).metadata.shared
        if needed > target.shared_bytes:
            raise triton.OutOfResources(needed, target.shared_bytes, "shared memory")
        used.append(needed)

    def compile_cuda_c(self):
        assert (
            self._code.result().startswith(b"\x7fELF") and self._program.shared_bytes <= target.shared_bytes
        )
        used.append(self._program.shared_bytes)

    driver = SimpleNamespace(
        get_current_device=lambda: target.architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", target.architecture, 32),
    )
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith(device.__package__) and hasattr(module, "gpu_of"):
                patches.enter_context(patch.object(module, "gpu_of", lambda _: target))
        patches.enter_context(patch.object(triton.runtime.driver, "_active", driver))
        patches.enter_context(patch.object(triton.JITFunction, "run", compile_triton))
        patches.enter_context(patch.object(nvrtc.Launch, "__call__", compile_cuda_c))
        yield used
