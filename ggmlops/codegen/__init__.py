"""The formula language, the kinds of task, fusion and the printer. Nothing here knows an op.

Most tasks are a `Map`: a formula for each element, written once in the small language of `expr`, which each
backend prints into its own template. Sizes and strides are arguments of the kernel, so only types and
layouts cause a compile.
"""
