"""The process that ggml runs in, since ggml aborts on a failed assert.

It starts again after every abort, so it is imported by itself, without ggmlops, and uses little of the
standard library. It knows ggml's tensors, buffers and graphs, and no op.
"""
