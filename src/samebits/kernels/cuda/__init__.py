"""The Triton kernels. Each has the name and the arguments of one in `cpu`, where its order of operations is described.

None has an atomic or an autotuner. Nothing here runs before `selfcheck` has compared it with the CPU's.
"""
