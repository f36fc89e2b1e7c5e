"""The portable ops: which aten op goes where, and the kernels behind those that are ours."""
