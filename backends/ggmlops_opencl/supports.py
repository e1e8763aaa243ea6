"""What opencl refuses, and why. It runs every other valid node."""

from ggmlops.lowering.ssm import SCAN_OPS, wide_state
from ggmlops.runtime.kernel_table import KernelTable
from ggmlops_clc.supports import between_i32_and_float, opencl_c

table = KernelTable(opencl_c)

# As in the pull requests that added the ops, so that a graph falls back here where it did in ggml.
table.refuse("PAD", circular=True, why="llama.cpp #16985: ggml's OpenCL kernel would ignore the flag")
table.refuse("CPY", when=between_i32_and_float, why="llama.cpp #15783 left OpenCL out")
table.refuse("REPEAT_BACK", why="llama.cpp #16734 added it to SYCL, and not to OpenCL")
table.refuse("WIN_PART WIN_UNPART GET_REL_POS", why="llama.cpp #17383 has them for the CPU and CUDA only")

# Limits of our own kernels.
table.refuse(SCAN_OPS, when=wide_state, why="a row of state must fit one work group")
