"""vLLM's import path for `LoRARequest`."""

from tokenloom.core.lora_request import LoRARequest

__all__ = ["LoRARequest"]
