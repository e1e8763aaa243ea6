"""cuda-torch's kernels. `im2col` and `map_tiles` need no driver, and serve the lowerings too."""
