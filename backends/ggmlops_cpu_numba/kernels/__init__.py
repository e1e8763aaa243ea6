"""cpu-numba's kernels, and the vectors and pointers that they are written with."""
