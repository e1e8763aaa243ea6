"""Finding SYCL devices, with Intel's CPU runtime from PyPI among them."""

import os
from functools import cache
from importlib import metadata
from typing import Any

_ICD_LIST = "OCL_ICD_FILENAMES"


def _intel_cpu_runtime() -> list[str]:
    try:
        installed = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return []
    return [os.path.realpath(file.locate()) for file in installed if file.name == "libintelocl.so"]


@cache
def sycl_devices() -> list[Any]:
    """Those that take OpenCL C and have device USM, GPUs first. Level Zero would need SPIR-V."""
    # The wheel's own .icd file names a path on its builder's machine, so the loader must be told. It reads
    # the variable once; leaving it set would change what other OpenCL programs see.
    before = os.environ.get(_ICD_LIST)
    os.environ[_ICD_LIST] = os.pathsep.join(filter(None, [before, *_intel_cpu_runtime()]))
    try:
        import dpctl

        found = dpctl.get_devices(backend="opencl")
    finally:
        if before is None:
            del os.environ[_ICD_LIST]
        else:
            os.environ[_ICD_LIST] = before
    usable = [device for device in found if device.has_aspect_usm_device_allocations]
    return sorted(usable, key=lambda device: not device.is_gpu)


sycl_devices()  # before anything else can import dpctl
