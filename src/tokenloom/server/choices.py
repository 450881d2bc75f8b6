"""What OpenAI's Completions and Chat Completions share: a list of choices, usage, and a stream of chunks."""

from typing import Any

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.server.bodies import SamplingBody
from tokenloom.server.encoding import Json, event
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import Deltas, Exchange, ServedModel
from tokenloom.server.limits import check_limit
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request
from tokenloom.text.detokenizer import Delta

_DONE = b"data: [DONE]\n\n"


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(msgspec.Struct):
    name: str | None = None  # the API requires one, which only labels the schema
    schema: Json | None = None
    strict: bool | None = None  # a schema is enforced either way


class ResponseFormat(msgspec.Struct):
    type: str
    json_schema: JsonSchema | None = None


class ChoicesBody(SamplingBody, kw_only=True):
    n: int = 1
    best_of: int | None = None
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    response_format: ResponseFormat = msgspec.field(default_factory=lambda: ResponseFormat("text"))
    echo: bool = False
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    request_id: str | None = None

    def sampling_params(self, **own: Any) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequestError("best_of is not supported: ask for n replies with logprobs.", "best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs cannot be streamed. Leave stream out.", "prompt_logprobs")
        form = self.response_format
        structure = self.structure(form.type, (form.json_schema or JsonSchema()).schema, "response_format")
        shared = {"n": self.n, "structured_outputs": structure, "prompt_logprobs": self.prompt_logprobs}
        return super().sampling_params(**shared | own)


class ChoicesExchange(Exchange):
    def _prepare_choices(self, body: ChoicesBody, request: Request, served: ServedModel, id_prefix: str) -> None:
        served.check_name(body.model)
        check_limit("The length of request_id", len(body.request_id or ""), served.limits.name_length, "request_id")
        self._prepare(body, request, served, id_prefix)
        if body.request_id:
            self.id = id_prefix + body.request_id
        self._n = body.n
        self._options = body.stream_options
        self._return_token_ids = body.return_token_ids or self.tokenizer is None
        self._usage_so_far: Json | None = None

    def updates(self, deltas: Deltas) -> bytes:
        self._count_usage()
        return super().updates(deltas)

    def failure(self, error: ApiError) -> bytes:
        return event(error.openai_body()) + _DONE

    def _count_usage(self) -> None:
        """Once for a write and not for each of its chunks, since it walks all replies."""
        if self._options.continuous_usage_stats:
            self._usage_so_far = self._usage()

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _chunk(self, kind: str, choice: Json, **extra: Any) -> bytes:
        chunk = self._envelope(kind, [choice])
        if self._options.include_usage:
            chunk["usage"] = self._usage_so_far
        return event(chunk | extra if extra else chunk)

    def _last_chunks(self, kind: str) -> bytes:
        usage = event(self._envelope(kind, []) | {"usage": self._usage()}) if self._options.include_usage else b""
        return usage + _DONE

    def _prompt_logprobs(self, first: Reply, count: int) -> msgspec.Raw:
        """The engine scores a prompt once, with the first of its replies."""
        return self._logprob_writer.of_prompt(first.request.prompt_token_ids, first.prompt_logprobs or (), count)

    def _ending(self, reply: Reply, delta: Delta | None = None) -> Json:
        """The fields that close a choice: of the whole reply, or of one delta."""
        source = reply if delta is None else delta
        fields: Json = {"finish_reason": source.finish_reason}
        if source.finish_reason:
            fields["stop_reason"] = reply.stop_reason
            if reply.awaits_tools:
                fields["finish_reason"] = "tool_calls"
        if self._return_token_ids:
            fields["token_ids"] = source.token_ids
        return fields

    def _usage(self) -> Json:
        firsts = self.replies[:: self._n]  # a prompt counts once, however many replies it has
        prompt = sum(len(reply.request.prompt_token_ids) for reply in firsts)
        completion = sum(len(reply.token_ids) for reply in self.replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(reply.num_cached_tokens for reply in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(r.num_reasoning_tokens for r in self.replies)},
        }
