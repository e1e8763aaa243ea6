"""opencl: OpenCL C through pyopencl."""

from ggmlops.codegen.map import Map
from ggmlops.runtime.kernel_table import Fusion, KernelBackend

from .supports import table

backend = KernelBackend(
    "opencl",
    table,
    "ggmlops_opencl.device",
    "install ggmlops with its [opencl] extra",
    priority=10,
    fusion=Fusion((Map,)),
)
supports_op = backend.supports_op
