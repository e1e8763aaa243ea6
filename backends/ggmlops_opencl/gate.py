"""What opencl runs."""

from ggmlops_clc.gate import shared_kernels

kernels = shared_kernels()  # and no REPEAT_BACK, as in llama.cpp #16734
