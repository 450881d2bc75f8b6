"""Ops, each with a reference, inputs, a cost and fast kernels."""
