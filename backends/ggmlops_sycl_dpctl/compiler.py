"""From OpenCL C to SYCL kernels, through device binaries that are cached on disk.

dpctl takes only source text and SPIR-V, and Intel's CPU runtime caches neither. So OpenCL builds or loads the
program, and SYCL's `make_kernel_bundle` wraps it. That is dpctl's own route, through the same symbols.
Level Zero gets SPIR-V, and its driver keeps the binaries.
"""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_void_p, py_object
from pathlib import Path
from typing import Any

import dpctl
from dpctl.program import SyclProgramCompilationError, _program, create_program_from_spirv
from llvmlite.binding import get_host_cpu_features
from numba.extending import get_cython_function_address

from ggmlops.runtime.cache import cached, fingerprint
from ggmlops_clc.kernels.program import ENTRY

from .spirv import TARGET, front_end
from .worker import Worker

_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183  # OpenCL's CL_PROGRAM_*
_EXECUTABLE, _OPENCL = 2, 1  # sycl::bundle_state and sycl::backend

_opencl = ctypes.CDLL("libOpenCL.so.1")  # the loader that SYCL has opened
_sycl = ctypes.CDLL(str(Path(dpctl.__file__).with_name("libDPCTLSyclInterface.so")))


def _function(library: Any, name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


_P = c_void_p
_STATUS = POINTER(c_int32)
_from_source = _function(_opencl, "clCreateProgramWithSource", _P, _P, c_int32, _P, _P, _STATUS)
_from_binary = _function(_opencl, "clCreateProgramWithBinary", _P, _P, c_int32, _P, _P, _P, _P, _STATUS)
_build = _function(_opencl, "clBuildProgram", c_int32, _P, c_int32, _P, _P, _P, _P)
_build_info = _function(_opencl, "clGetProgramBuildInfo", c_int32, _P, _P, c_int32, c_size_t, _P, _P)
_info = _function(_opencl, "clGetProgramInfo", c_int32, _P, c_int32, c_size_t, _P, _P)
_release = _function(_opencl, "clReleaseProgram", c_int32, _P)
_native_context = _function(_sycl, "_ZNK4sycl3_V17context9getNativeEv", _P, _P)
_native_device = _function(_sycl, "_ZNK4sycl3_V16device9getNativeEv", _P, _P)
_make_bundle = _function(
    _sycl,
    "_ZN4sycl3_V16detail18make_kernel_bundleEmRKNS0_7contextEbNS0_12bundle_stateENS0_7backendE",
    None,
    *(_P, _P, _P, ctypes.c_bool, ctypes.c_int8, ctypes.c_int8),  # the first receives the result
)
_make_program = ctypes.PYFUNCTYPE(py_object, _P)(
    get_cython_function_address(_program.__name__, "SyclProgram_Make")
)


class SpirvCompiler:
    def __init__(self, queue: Any) -> None:
        self._worker = Worker(None)
        self._queue = queue
        self._kernels: dict[str, Any] = {}

    def kernel(self, source: str) -> Any:
        if source not in self._kernels:
            key = fingerprint(Path(front_end()).stat().st_size, TARGET, source)
            code = cached("sycl-dpctl", key, lambda: _compiled(self._worker, source))
            self._kernels[source] = create_program_from_spirv(self._queue, code).get_sycl_kernel(ENTRY)
        return self._kernels[source]


def _compiled(worker: Worker, source: str) -> bytes:
    if isinstance(answer := worker.binary(source), str):
        raise SyclProgramCompilationError(answer)
    return answer


class Compiler:
    """Kernels for one device, in a context that holds it alone. They last as long as the process."""

    def __init__(self, context: Any, device_index: int) -> None:
        self._worker = Worker(device_index)
        (device,) = context.get_devices()
        self._sycl_context = context
        self._context = _native_context(context.addressof_ref())
        self._device = c_void_p(_native_device(device.addressof_ref()))
        # Virtual CPUs of one name can differ in their instructions.
        self._target = device.name, device.driver_version, get_host_cpu_features().flatten()
        self._kernels: dict[str, Any] = {}

    def kernel(self, source: str) -> Any:
        if source not in self._kernels:
            binary = cached(
                "sycl-dpctl", fingerprint(self._target, source), lambda: _compiled(self._worker, source)
            )
            data, size = byref(c_char_p(binary)), byref(c_size_t(len(binary)))
            program = self._built(_from_binary, byref(self._device), size, data, None)
            bundle = (c_void_p * 2)()  # a std::shared_ptr
            _make_bundle(bundle, program, self._sycl_context.addressof_ref(), False, _EXECUTABLE, _OPENCL)
            self._kernels[source] = _make_program(bundle).get_sycl_kernel(ENTRY)
        return self._kernels[source]

    def compile_here(self, source: str, options: str) -> bytes:
        """Only the worker calls this."""
        program = self._built(_from_source, byref(c_char_p(source.encode())), None, options=options)
        size = c_size_t()
        _check(_info(program, _BINARY_SIZES, ctypes.sizeof(size), byref(size), None))
        binary = ctypes.create_string_buffer(size.value)
        _check(_info(program, _BINARIES, ctypes.sizeof(_P), byref(ctypes.cast(binary, _P)), None))
        _release(program)
        return binary.raw

    def _built(self, create: Any, *arguments: Any, options: str = "") -> int:
        status = c_int32()
        program: int = create(self._context, 1, *arguments, status)
        _check(status.value)
        if failure := _build(program, 1, byref(self._device), options.encode() or None, None, None):
            size = c_size_t()
            _build_info(program, self._device, _BUILD_LOG, 0, None, byref(size))
            log = ctypes.create_string_buffer(size.value)
            _build_info(program, self._device, _BUILD_LOG, size, log, None)
            _release(program)
            _check(failure, log.value.decode(errors="replace"))
        return program


def _check(status: int, log: str = "") -> None:
    if status:
        raise SyclProgramCompilationError(f"OpenCL error {status} while building a kernel. {log}".strip())
