"""ggmlops as a device of a real ggml program.

`plugin.c` is preloaded into the program, and hands each of ggml's calls to a `Session` in our process.
"""
