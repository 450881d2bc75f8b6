"""The device: slots, the KV cache, CUDA graphs, sampling and drafts."""
