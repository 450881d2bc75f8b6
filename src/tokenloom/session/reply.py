"""One reply, built up from the engine's events."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom.core.protocol import EngineRequest, FinishReason, RequestEvent, TokenLogprobs
from tokenloom.session.adapters import Adapter
from tokenloom.text.detokenizer import Delta, Detokenizer
from tokenloom.text.parser import Kind


class Part(msgspec.Struct):
    """A run of reasoning or text, or one call with its arguments."""

    kind: Kind
    name: str = ""
    chunks: list[str] = []
    token_ids: list[int] = []  # of a text whose reply has logprobs: the tokens that spell it
    logprobs: list[TokenLogprobs] = []

    @property
    def text(self) -> str:
        return "".join(self.chunks)


class Reply:
    """One generated sequence: its engine request, and the tokens, text and calls that have come so far."""

    def __init__(
        self, index: int, request: EngineRequest, detokenizer: Detokenizer, adapter: Adapter | None = None
    ) -> None:
        self.index = index  # among the replies to one request: prompt by prompt, `n` each
        self.request = request
        self.adapter = adapter  # held, so that it stays loaded
        self.parts: list[Part] = []
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.pooled: NDArray[np.float32] | None = None
        self.num_cached_tokens = 0
        self.num_reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.error: str | None = None
        self._detokenizer = detokenizer

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    @property
    def calls(self) -> Sequence[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def awaits_tools(self) -> bool:
        """Whether the model itself ended its turn, with calls to be answered."""
        return self.finish_reason == "stop" and not isinstance(self.stop_reason, str) and bool(self.calls)

    def feed(self, event: RequestEvent) -> Delta:
        if not self.token_ids:
            self.num_cached_tokens = event.num_cached_tokens
            if event.pooled is not None:
                self.pooled = np.array(event.pooled, np.float32)
            if event.prompt_logprobs is not None:
                self.prompt_logprobs = event.prompt_logprobs
        delta = self._detokenizer.feed(event)
        self.token_ids += delta.token_ids
        if delta.logprobs:
            self.logprobs += delta.logprobs
        first_text: Part | None = None
        for kind, text in delta.pieces:
            if kind == "call":
                self.parts.append(Part(kind, text))
            elif kind == "arguments" or (self.parts and self.parts[-1].kind == kind):
                self.parts[-1].chunks.append(text)
            else:
                self.parts.append(Part(kind, chunks=[text]))
            if kind == "reasoning":
                self.num_reasoning_tokens = len(self.token_ids)
            elif kind == "text" and first_text is None:
                first_text = self.parts[-1]
                first_text.token_ids += delta.text_token_ids
                first_text.logprobs += delta.text_logprobs
        if delta.finish_reason:
            self.finish_reason, self.stop_reason, self.error = delta.finish_reason, delta.stop_reason, delta.error
        return delta
