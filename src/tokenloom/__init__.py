"""An inference engine for open language models."""

from importlib import import_module
from typing import Any

from tokenloom.core.errors import TokenloomError
from tokenloom.core.lora_request import LoRARequest
from tokenloom.core.sampling_params import PoolingParams, SamplingParams, StructuredOutputsParams
from tokenloom.inputs import TextPrompt, TokensPrompt
from tokenloom.outputs import CompletionOutput, RequestOutput

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "LoRARequest",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokenloomError",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `tokenloom --help` does not wait for the tokeniser's libraries.
    if name == "LLM":
        return import_module("tokenloom.llm").LLM
    if name in ("AsyncLLM", "AsyncLLMEngine"):
        return import_module("tokenloom.async_llm").AsyncLLM
    if name in ("AsyncEngineArgs", "EngineArgs"):
        return import_module("tokenloom.engine_args").EngineArgs
    raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")
