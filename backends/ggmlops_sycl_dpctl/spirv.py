"""From OpenCL C to SPIR-V, which is all that Level Zero takes. Intel's CPU runtime ships the front end."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from dpctl.program import SyclProgramCompilationError

from ggmlops.core.errors import DeviceError

from .runtime import intel_libraries

_SIZE, _CODE, _LOG, _RELEASE = 0, 1, 4, 5  # among the virtual functions of its IOCLFEBinaryResult
# Optimising is left to the device's compiler. The format has no form for all that LLVM would make.
# The front end would use extensions that even its own runtime lacks.
TARGET = b"-emit-spirv -triple spir64-unknown-unknown -disable-llvm-passes -spirv-ext=-all"


def front_end() -> str:
    if not (found := intel_libraries("libcommon_clang.so")):
        raise DeviceError("sycl-dpctl compiles for Level Zero with intel-opencl-rt; install it")
    return found[0]


@cache
def _compile() -> Any:
    unused = c_void_p, c_uint, c_void_p, c_void_p, c_size_t  # headers, plain and precompiled
    kind = ctypes.CFUNCTYPE(c_int, c_char_p, *unused, c_char_p, c_char_p, c_char_p, POINTER(c_void_p))
    return kind(("Compile", ctypes.CDLL(front_end())))


def to_spirv(source: str, options: str) -> bytes:
    result = c_void_p()
    chosen = f"-cl-std=CL1.2 -w {options}".encode()
    status = _compile()(source.encode(), None, 0, None, None, 0, chosen, TARGET, b"120", result)
    if not result:
        raise SyclProgramCompilationError(f"Intel's front end failed with status {status}")
    functions = ctypes.cast(result, POINTER(POINTER(c_void_p)))[0]

    def ask(slot: int, type: Any) -> Any:
        return ctypes.CFUNCTYPE(type, c_void_p)(functions[slot])(result)

    try:
        if status:
            raise SyclProgramCompilationError(ask(_LOG, c_char_p).decode(errors="replace"))
        return ctypes.string_at(ask(_CODE, c_void_p), ask(_SIZE, c_size_t))
    finally:
        ask(_RELEASE, None)
