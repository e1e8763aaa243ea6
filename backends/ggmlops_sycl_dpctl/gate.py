"""What sycl-dpctl runs."""

from ggmlops_clc.gate import shared_kernels

kernels = shared_kernels()
kernels.add("REPEAT_BACK", ["f32"])  # as in llama.cpp #16734
