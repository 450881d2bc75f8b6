"""Ops, each with a reference, inputs, a cost and fast kernels."""

from tokenloom.kernels.op import Kernel
from tokenloom.kernels.public import silu_and_mul, swiglu

__all__ = ["Kernel", "silu_and_mul", "swiglu"]
