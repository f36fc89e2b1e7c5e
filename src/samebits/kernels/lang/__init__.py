"""A small language for kernels. Running a Python function on `Value`s writes its LLVM IR.

Every arithmetic operation is one IEEE 754 operation, rounded to nearest. None carries a fast-math flag, so LLVM
neither fuses nor reorders them, and the result is the same on every target.
"""
