"""The kernels of the batch-invariant mode: a token's result has the same bits whatever else a call holds."""
