"""A small language for kernels. Running a Python function on `Value`s gives a typed, hashable `Graph`.

`to_llvm` renders any graph for the CPU, and `to_triton` renders a formula of single elements for a GPU.

Every arithmetic operation is one IEEE 754 operation, rounded to nearest. Neither renderer lets its compiler fuse or
reorder them, so the result is the same on every target.
"""
