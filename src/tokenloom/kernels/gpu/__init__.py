"""Triton kernels. Imported only once one is chosen, so the CPU path runs without Triton."""
