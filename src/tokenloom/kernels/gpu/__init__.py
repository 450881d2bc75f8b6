"""Triton kernels. Imported only once one is chosen, so the CPU path runs without Triton."""

import os

# The kernels count on fused multiply-adds. Triton 3.9 warns unless this is set, and later versions turn them off.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
