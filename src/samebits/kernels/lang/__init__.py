"""A small language for kernels. Running a Python function on `Value`s writes its LLVM IR.

A formula of single elements can be written as Triton source too; see `cuda/writer.py`.

Every arithmetic operation is one IEEE 754 operation, rounded to nearest. None carries a fast-math flag, so LLVM
neither fuses nor reorders them, and the result is the same on every target.
"""
