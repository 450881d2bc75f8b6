"""What scripts for vLLM call between two models."""

import gc

__all__ = ["cleanup_dist_env_and_memory"]


def cleanup_dist_env_and_memory() -> None:
    """Close every `LLM` that nothing refers to any more, which frees its memory and ends its ranks."""
    gc.collect()
