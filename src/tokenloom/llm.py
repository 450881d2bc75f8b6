"""The in-process API."""

import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tokenloom.core.admission import admit
from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.options import engine_options
from tokenloom.core.protocol import TokenLogprobs
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.outputs import CompletionOutput, Logprob, RequestOutput
from tokenloom.text.detokenizer import Detokenizer
from tokenloom.text.frontend import Frontend

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, loaded for generation. Keywords are the engine's flags, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._options = engine_options(model, **settings)
        self._frontend = Frontend(self._options)
        from tokenloom.engine.start import start_engine

        self._engine = start_engine(self._options, separate_process=False)
        self._finalizer = weakref.finalize(self, self._engine.close)
        self._numbers = itertools.count()
        self._has_vocabulary = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    def get_tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(self._frontend.require_tokenizer().folder)

    def generate(self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True) -> list[RequestOutput]:
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        encoded = [
            (p, self._frontend.require_tokenizer().encode(p)) if isinstance(p, str) else (None, p["prompt_token_ids"])
            for p in prompts
        ]
        return self._run(encoded, sampling_params or SamplingParams(), use_tqdm)

    def chat(self, messages: Any, sampling_params: Params = None, *, use_tqdm: bool = True) -> list[RequestOutput]:
        chats = [messages] if isinstance(messages[0], Mapping) else messages
        encoded = [(None, self._frontend.encode_chat(chat, add_generation_prompt=True)) for chat in chats]
        return self._run(encoded, sampling_params or SamplingParams(max_tokens=None), use_tqdm)

    def _run(self, prompts: Any, sampling_params: Any, use_tqdm: bool) -> list[RequestOutput]:
        if isinstance(sampling_params, SamplingParams):
            sampling_params = [sampling_params] * len(prompts)
        results, requests, running = [], [], {}
        for (text, ids), params in zip(prompts, sampling_params, strict=True):
            name = str(next(self._numbers))
            admitted = admit(name, ids, params, self._engine.info, constraint=self._frontend.constraint(params))
            result = RequestOutput(name, text, list(admitted[0].prompt_token_ids), [])
            for index, request in enumerate(admitted):
                result.outputs.append(CompletionOutput(index, logprobs=None if params.logprobs is None else []))
                running[request.id] = (result, result.outputs[-1], Detokenizer(self._frontend.tokenizer, params))
            results.append(result)
            requests += admitted
        if not self._has_vocabulary and any(request.constraint for request in requests):
            self._engine.set_vocabulary(self._frontend.vocabulary(self._engine.info))
            self._has_vocabulary = True
        try:
            for request in requests:
                self._engine.submit(request)
            while running:
                for event in self._engine.poll():
                    if event.request_id not in running:
                        continue
                    result, output, detokenizer = running[event.request_id]
                    if event.error:
                        raise InvalidRequestError(event.error)
                    if output.index == 0 and not output.token_ids:
                        result.num_cached_tokens = event.num_cached_tokens
                    if event.prompt_logprobs is not None:
                        result.prompt_logprobs = [
                            None,
                            *map(self._logprobs, result.prompt_token_ids[1:], event.prompt_logprobs),
                        ]
                    delta = detokenizer.feed(event)
                    output.text += delta.text
                    output.token_ids += delta.token_ids
                    if delta.logprobs:
                        output.logprobs += map(self._logprobs, delta.token_ids, delta.logprobs)
                    if delta.finish_reason:
                        output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
                        del running[event.request_id]
                        if not event.finish_reason:
                            self._engine.cancel(event.request_id)
        finally:
            for request_id in running:
                self._engine.cancel(request_id)
        return results

    def _logprobs(self, token_id: int, entry: TokenLogprobs) -> dict[int, Logprob]:
        tokenizer = self._frontend.tokenizer
        top = zip(entry.top_token_ids, entry.top_logprobs, itertools.count(1))
        rows = [(token_id, entry.logprob, entry.rank), *(row for row in top if row[0] != token_id)]
        return {
            id_: Logprob(value, rank, tokenizer.token_text(id_) if tokenizer else None) for id_, value, rank in rows
        }
