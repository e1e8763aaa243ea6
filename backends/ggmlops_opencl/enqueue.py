"""A launch with no event. pyopencl asks for one each time, and launches are what bounds decoding."""

import ctypes
import sys
from typing import Any

import pyopencl as cl

from ggmlops.core.errors import DeviceError

# Elsewhere a library's symbols include those of the loader that it is linked with.
_enqueue = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else cl._cl.__file__).clEnqueueNDRangeKernel


class Launch:
    def __init__(self, queue: Any, kernel: Any, groups: int, items: int) -> None:
        self._pointed_to = queue, kernel
        handles = (ctypes.c_void_p(each.int_ptr) for each in (queue, kernel))
        sizes = (ctypes.byref(ctypes.c_size_t(each)) for each in (groups * items, items))
        self._arguments = *handles, 1, None, *sizes, 0, None, None

    def __call__(self) -> None:
        if status := _enqueue(*self._arguments):
            raise DeviceError(f"opencl: a launch failed with {cl.status_code.to_string(status, 'status %d')}")
