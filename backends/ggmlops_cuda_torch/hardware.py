"""What a GPU has, and whether this machine can compile for it."""

import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

OLDEST_ARCHITECTURE = 75
OTHERS = "use the opencl or the webgpu backend"


class Gpu(NamedTuple):
    architecture: int  # 90 is sm_90
    multiprocessors: int
    shared_bytes: int  # that one block may have

    @property
    def has_tensor_cores(self) -> bool:
        """For Triton, which leaves Turing's unused. mmvq and mmq use those too."""
        return self.architecture >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.architecture == 90

    @property
    def has_clusters(self) -> bool:
        return self.architecture >= 90

    @property
    def can_overlap(self) -> bool:
        """Programmatic dependent launch, which hides most of the gap between small kernels."""
        return self.architecture >= 90


@cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None for the interpreter."""
    if device.type != "cuda":
        return None
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(
        10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )


def obstacle() -> str | None:
    """Why no GPU can be used, with the cure."""
    if torch.version.hip:
        return f"torch {torch.__version__} is built for ROCm, and these kernels are for NVIDIA's; {OTHERS}"
    if not torch.cuda.is_available():
        cure = "check the GPU and its driver" if torch.version.cuda else "install a CUDA build of torch"
        return f"torch {torch.__version__} finds no CUDA GPU; {cure}, or test on cuda-torch:interpreter"
    # Triton builds the Python module that launches its kernels.
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and there is no {' or '.join(compilers)}; install one, or set CC"
    if not Path(headers := sysconfig.get_path("include"), "Python.h").is_file():
        return (
            f"Triton needs Python.h, which is not in {headers}; install Python's headers, as in python3-dev"
        )
    return None
