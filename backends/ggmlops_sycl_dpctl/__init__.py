"""sycl-dpctl: SYCL queues and USM through dpctl."""

from ggmlops.gates import KernelBackend

from .gate import kernels

backend = KernelBackend(
    "sycl-dpctl",
    kernels,
    "ggmlops_sycl_dpctl.device",
    "install ggmlops with its [sycl] extra",
    aliases=("sycl",),
    priority=20,
)
supports_op = backend.supports_op
