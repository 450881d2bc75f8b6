"""What `LLM` returns, shaped as in vLLM."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec


# A batch makes millions. Were the garbage collector to track them, its passes would stall the steps. It is a
# dataclass too, like the other results, for `dataclasses.asdict`.
@dataclass(init=False, repr=False, eq=False, match_args=False)
class Logprob(msgspec.Struct, gc=False):
    """A token's log-probability from the raw logits, before temperature and penalties. The likeliest has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(slots=True)
class CompletionOutput:
    """One of a prompt's `n` replies. A stop token is in `token_ids`, but not in `text`."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    error: str | None = None  # why, if finish_reason is "error"


@dataclass(slots=True)
class RequestOutput:
    """A prompt and its replies. Nothing predicts a prompt's first token, so `prompt_logprobs[0]` is None."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class ScoringOutput:
    score: float


Pooled = TypeVar("Pooled", EmbeddingOutput, ScoringOutput)


@dataclass(slots=True)
class PoolingRequestOutput(Generic[Pooled]):
    """A text's embedding, or a pair's score."""

    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
