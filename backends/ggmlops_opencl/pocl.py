"""A workaround for the PoCL that PyPI offers, on CPUs newer than its compiler."""

import ctypes
from contextlib import suppress
from typing import Any

import llvmlite.binding as llvm

_UNKNOWN = b"generic\0"
_DEVICE_WORDS = 256  # the field lies within this much of the start of PoCL's device record


def name_unknown_cpu(device: Any) -> None:
    """Give PoCL 3.0 a target that it can build for.

    Its LLVM 14 calls a CPU that it does not know, such as Zen 5, "generic", and then rejects that name in
    every build (pocl/pocl#1049). That release has no setting for the name, so it is replaced in memory.
    """
    if "PoCL 3.0" not in device.platform.version or not device.version.endswith(
        "x86_64-unknown-linux-gnu-generic"
    ):
        return
    features = llvm.get_host_cpu_features()
    name = (
        b"haswell\0" if all(features.get(each) for each in ("avx2", "fma", "f16c", "bmi2")) else b"x86-64\0"
    )
    # Through this file a word that is no pointer gives an error, not a crash.
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        memory.seek(device.int_ptr)
        for word in memoryview(memory.read(8 * _DEVICE_WORDS)).cast("q"):
            with suppress(OSError):
                memory.seek(word)
                if memory.read(len(_UNKNOWN)) == _UNKNOWN:
                    ctypes.memmove(word, name, len(name))
                    return
