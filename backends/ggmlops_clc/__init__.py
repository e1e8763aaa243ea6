"""The OpenCL C kernels that opencl and sycl-dpctl share. Nothing here needs a driver."""
