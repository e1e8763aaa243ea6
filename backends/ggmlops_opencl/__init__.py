"""opencl: OpenCL C through pyopencl."""

from ggmlops.codegen.map import Map
from ggmlops.runtime.kernel_table import KernelBackend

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
