"""Finding SYCL devices, with Intel's CPU runtime from PyPI among them."""

import os
from functools import cache
from importlib import metadata
from typing import Any

_ICD_LIST = "OCL_ICD_FILENAMES"


def intel_libraries(name: str) -> list[str]:
    try:
        installed = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return []
    return [os.path.realpath(file.locate()) for file in installed if file.name == name]


@cache
def sycl_devices() -> list[Any]:
    """Those with device USM, GPUs first. One that has both drivers comes first as Level Zero's."""
    # The wheel's own .icd file names a path on its builder's machine, so the loader must be told. It reads
    # the variable once; leaving it set would change what other OpenCL programs see.
    before = os.environ.get(_ICD_LIST)
    os.environ[_ICD_LIST] = os.pathsep.join(filter(None, [before, *intel_libraries("libintelocl.so")]))
    try:
        import dpctl

        found = [device for name in ("level_zero", "opencl") for device in dpctl.get_devices(backend=name)]
    finally:
        if before is None:
            del os.environ[_ICD_LIST]
        else:
            os.environ[_ICD_LIST] = before
    usable = [device for device in found if device.has_aspect_usm_device_allocations]
    return sorted(usable, key=lambda device: not device.is_gpu)


def takes_spirv(device: Any) -> bool:
    return bool(device.backend.name == "level_zero")


sycl_devices()  # before anything else can import dpctl
