"""What OpenAI's Completions and Chat Completions share: a list of choices, usage, and a stream of chunks."""

from typing import Any

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.sampling_params import SamplingParams, StructuredOutputsParams
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import Exchange, Json, SamplingBody, ServedModel, event, structured_format
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request
from tokenloom.text.detokenizer import Delta

_DONE = b"data: [DONE]\n\n"
_RENAMED = "use structured_outputs"
UNSUPPORTED = dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], _RENAMED) | {
    "use_beam_search": "this server only samples"
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    type: str
    json_schema: JsonSchema | None = None


class ChoicesBody(SamplingBody, kw_only=True):
    n: int = 1
    stop: str | list[str] | None = None
    logit_bias: dict[str, float] = {}
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputsParams | None = None
    echo: bool = False
    return_token_ids: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def sampling_params(self, **own: Any) -> SamplingParams:
        try:
            bias = {int(token_id): value for token_id, value in self.logit_bias.items()}
        except ValueError:
            raise InvalidRequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
        form = self.response_format
        structure = form and structured_format(form.type, (form.json_schema or JsonSchema()).schema, "response_format")
        if structure and self.structured_outputs:
            raise InvalidRequestError("Give response_format or structured_outputs, not both.", "response_format")
        return super().sampling_params(
            n=self.n,
            stop=self.stop or None,
            logit_bias=bias,
            structured_outputs=structure or self.structured_outputs,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            **own,
        )


class ChoicesExchange(Exchange):
    def _prepare_choices(self, body: ChoicesBody, request: Request, served: ServedModel, id_prefix: str) -> None:
        served.check_name(body.model)
        self._prepare(body, request, served, id_prefix)
        self._n = body.n
        self._options = body.stream_options
        self._return_token_ids = body.return_token_ids or self.tokenizer is None

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _chunk(self, kind: str, choice: Json, **extra: Any) -> bytes:
        chunk = self._envelope(kind, [choice])
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return event(chunk | extra if extra else chunk)

    def _last_chunks(self, kind: str) -> bytes:
        usage = event(self._envelope(kind, []) | {"usage": self._usage()}) if self._options.include_usage else b""
        return usage + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.openai_body()) + _DONE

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
