"""One file an op: its reference, inputs, cost and the kernels that offer to run it."""
