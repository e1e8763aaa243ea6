"""opencl: OpenCL C through pyopencl."""

from ggmlops.gates import KernelBackend
from ggmlops.kernels.tasks import Map

from .supports import table

backend = KernelBackend(
    "opencl",
    table,
    "ggmlops_opencl.device",
    "install ggmlops with its [opencl] extra",
    priority=10,
    fuses=(Map,),
)
supports_op = backend.supports_op
