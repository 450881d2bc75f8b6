"""Embeddings and relevance scores: the prompts that they need, and what their replies come to."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InvalidRequestError, ModelError
from tokenloom.core.protocol import PoolingInfo
from tokenloom.core.sampling_params import PoolingParams, SamplingParams
from tokenloom.session.pictures import PicturePrompt
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request, Session

Text = str | Sequence[int] | PicturePrompt


class PoolingTask:
    """Embeds texts, or scores pairs of them. A model that embeds scores a pair by the cosine of its two embeddings."""

    def __init__(self, session: Session, params: PoolingParams, scores: bool) -> None:
        info = session.engine.info.pooling
        if info is None:
            raise InvalidRequestError("This model generates text. For embeddings or scores, use --runner pooling.")
        if info.scores and not scores:
            raise InvalidRequestError("This model is a reranker: it gives scores, and no embeddings.")
        for name, lowest, highest in (("dimensions", 1, info.size), ("truncate_prompt_tokens", -1, 2**31)):
            value = getattr(params, name)
            if value is not None and (type(value) is not int or value == 0 or not lowest <= value <= highest):
                limit = f"from 1 to {highest}" if lowest > 0 else "above 0, or -1 for the context"
                raise InvalidRequestError(f"{name} must be a whole number {limit}, not {value!r}.", name)
        self._session, self._params = session, params
        self._info: PoolingInfo = info
        self._pairs: list[tuple[int, int]] = []

    def embedding_request(self, texts: Sequence[Text], add_special_tokens: bool = True) -> Request:
        # An empty text gets no special tokens, so that it is refused whatever the tokeniser.
        prompts = [self._prompt(text, add_special_tokens and text != "") for text in texts]
        return Request(prompts, SamplingParams(max_tokens=0, detokenize=False), pools=True)

    def score_request(self, queries: Sequence[str], documents: Sequence[str]) -> Request:
        """One query is paired with every document; several, each with the document at its index."""
        if not queries or not documents or len(queries) not in (1, len(documents)):
            counts = f"{len(queries)} and {len(documents)}"
            raise InvalidRequestError(f"Scoring takes one query or one for each document, and got {counts}.")
        self._pairs = [(min(at, len(queries) - 1), len(queries) + at) for at in range(len(documents))]
        texts = [*queries, *documents]
        if not self._info.scores:
            return self.embedding_request(texts)
        rendered = [
            self._session.frontend.render_pair(texts[query], texts[document]) for query, document in self._pairs
        ]
        return self.embedding_request([text for text, _ in rendered], add_special_tokens=not rendered[0][1])

    def embeddings(self, replies: Sequence[Reply]) -> NDArray[np.float32]:
        vectors = _pooled(replies)[:, : self._params.dimensions]
        normalize = self._info.normalize if self._params.use_activation is None else self._params.use_activation
        return _normalized(vectors) if normalize else vectors

    def scores(self, replies: Sequence[Reply]) -> list[float]:
        if self._info.scores:
            logits = _pooled(replies)[:, 0].astype(np.float64)
            return (logits if self._params.use_activation is False else np.exp(-np.logaddexp(0, -logits))).tolist()
        vectors = _normalized(self.embeddings(replies))
        return [float(vectors[query] @ vectors[document]) for query, document in self._pairs]

    def replies_of_pairs(self, replies: Sequence[Reply]) -> list[list[Reply]]:
        return [[reply] for reply in replies] if self._info.scores else [[replies[at] for at in p] for p in self._pairs]

    def _prompt(self, text: Text, add_special_tokens: bool) -> Text:
        if not isinstance(text, PicturePrompt):
            return self._token_ids(text, add_special_tokens)
        if self._params.truncate_prompt_tokens is not None:
            raise InvalidRequestError("A prompt with pictures is not truncated for pooling.", "truncate_prompt_tokens")
        return text

    def _token_ids(self, text: str | Sequence[int], add_special_tokens: bool) -> Sequence[int]:
        """Truncation keeps the tokens that the tokeniser adds around a text: many models pool at its end token."""
        kept, session = self._params.truncate_prompt_tokens, self._session
        if kept is None:
            return session.encode(text, add_special_tokens).token_ids
        kept = session.engine.info.max_model_len if kept == -1 else kept
        token_ids = list(
            session.encode(text, add_special_tokens, SamplingParams(truncate_prompt_tokens=2**31)).token_ids
        )
        if len(token_ids) <= kept:
            return token_ids
        before, after = (0, 0)
        if add_special_tokens and isinstance(text, str):
            before, after = session.frontend.require_tokenizer().count_added_around()
        if self._params.truncation_side == "left":
            before = min(before, kept - 1)
            return token_ids[:before] + token_ids[before - kept :]
        after = min(after, kept)
        return token_ids[: kept - after] + token_ids[len(token_ids) - after :]


def _pooled(replies: Sequence[Reply]) -> NDArray[np.float32]:
    for reply in replies:
        if reply.error is not None:
            raise ModelError(reply.error)
    return np.array([reply.pooled for reply in replies], np.float32)


def _normalized(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
