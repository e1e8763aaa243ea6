"""The OpenCL C of each kind of task, and the code that fits it to a device."""
