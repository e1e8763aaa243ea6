"""What opencl runs."""

from ggmlops_clc.supports import shared_kernels

kernels = shared_kernels()
kernels.refuse("REPEAT_BACK")  # as in llama.cpp #16734
