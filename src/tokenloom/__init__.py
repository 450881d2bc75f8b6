"""An inference engine for open language models."""

from importlib import import_module
from typing import Any

from tokenloom.core.errors import TokenloomError
from tokenloom.core.sampling_params import SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = ["LLM", "SamplingParams", "StructuredOutputsParams", "TokenloomError"]


def __getattr__(name: str) -> Any:
    # On first use, so that `tokenloom --help` does not wait for torch.
    if name == "LLM":
        return import_module("tokenloom.llm").LLM
    raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")
