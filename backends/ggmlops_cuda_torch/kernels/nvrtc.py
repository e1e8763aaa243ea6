"""Kernels in CUDA C. NVRTC comes with torch, so they need no toolkit and no host compiler."""

import ctypes
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import torch

from ggmlops.core.host import usable_cores
from ggmlops.runtime.backend import Call
from ggmlops.runtime.cache import cached, fingerprint
from ggmlops.runtime.task import Operand

from ..hardware import Gpu, gpu_of

# Formulas say `fma` and `quotient`. NVRTC 13.0 takes a generic lambda for the host's, unless it is told.
_OPTIONS = (b"--std=c++17", b"--fmad=false", b"--prec-div=false", b"-default-device")
_TYPES = """using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
"""
_compilers = ThreadPoolExecutor(usable_cores(), "nvrtc")  # a plan's kernels compile side by side


class Program(NamedTuple):
    """A source whose entry is `kernel`, which calls `wait_for_turn`; and the shape of its launch."""

    source: str
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


@cache
def text_of(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def source_of(constants: Mapping[str, int], *parts: str) -> str:
    defined = [f"#define {name} {int(value)}" for name, value in constants.items()]
    return "\n".join([_TYPES, *defined, *parts])


def address(operand: Operand, call: Call) -> int:
    buffer, offset = operand.region(call)
    return int(buffer.data_ptr() + offset)


def ok(returned: Sequence[Any]) -> Any:
    status, *values = returned
    if status:
        raise RuntimeError(status.name)
    return values[0] if values else None


def machine_code(source: str, gpu: Gpu) -> bytes:
    """Needs no GPU."""
    from cuda.bindings import nvrtc

    target = f"--gpu-architecture=sm_{gpu.architecture}{'a' * gpu.has_wgmma}".encode()

    def build() -> bytes:
        program = ok(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
        try:
            if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS) + 1, [*_OPTIONS, target])[0]:
                log = bytearray(ok(nvrtc.nvrtcGetProgramLogSize(program)))
                ok(nvrtc.nvrtcGetProgramLog(program, log))
                raise RuntimeError(f"NVRTC failed: {log[:-1].decode()}")
            code = bytearray(ok(nvrtc.nvrtcGetCUBINSize(program)))
            ok(nvrtc.nvrtcGetCUBIN(program, code))
            return bytes(code)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached("cuda-torch", fingerprint(source, _OPTIONS, target, nvrtc.nvrtcVersion()), build)


@cache
def _compiling(source: str, gpu: Gpu) -> Future[bytes]:
    return _compilers.submit(machine_code, source, gpu)


@cache
def _function(code: Future[bytes], shared_bytes: int, device: torch.device) -> Any:
    """Each device has a context of its own to load it into."""
    from cuda.bindings import driver

    function = ok(driver.cuModuleGetFunction(ok(driver.cuModuleLoadData(code.result())), b"kernel"))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    ok(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


class Launch:
    """On torch's current stream. `memory` is what the arguments point to, which must outlive the launch."""

    def __init__(self, program: Program, arguments: Sequence[Any], memory: Sequence[torch.Tensor]) -> None:
        gpu = gpu_of(memory[0].device)
        assert gpu
        self._program = program
        self._arguments = arguments
        self._memory = memory
        self._gpu = gpu
        self._code = _compiling(program.source, gpu)

    def __call__(self) -> None:
        from cuda.bindings import driver

        program = self._program
        kinds = driver.CUlaunchAttributeID
        overlap, cluster = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
        overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        cluster.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = program.cluster
        cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
        attributes = [overlap] * self._gpu.can_overlap + [cluster] * (program.cluster > 1)

        config = driver.CUlaunchConfig()
        config.gridDimX = program.blocks
        config.blockDimX = program.threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = program.shared_bytes
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        config.attrs = attributes
        config.numAttrs = len(attributes)
        function = _function(self._code, program.shared_bytes, self._memory[0].device)
        pointers = (ctypes.c_void_p * len(self._arguments))(*map(ctypes.addressof, self._arguments))
        ok(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))
