"""The graph: scalar operations for one row of a batch, from which the compiled kernels are emitted."""
