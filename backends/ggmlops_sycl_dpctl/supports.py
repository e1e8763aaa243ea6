"""What sycl-dpctl runs."""

from ggmlops_clc.supports import shared_kernels

kernels = shared_kernels()
kernels.add("REPEAT_BACK", ["f32"])  # as in llama.cpp #16734
