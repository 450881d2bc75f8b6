"""The request fields that the dialects share, and how a body is read."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.sampling_params import SamplingParams, StructuredOutputsParams
from tokenloom.server.encoding import Json
from tokenloom.server.refusals import Refusals, check_refusals
from tokenloom.text.conversation import Message
from tokenloom.text.messages import convert

Verbosity = Literal["low", "medium", "high"]

_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class Body(msgspec.Struct, kw_only=True):
    refusals: ClassVar[Refusals] = {}


class SamplingBody(Body, kw_only=True):
    """Fields that every dialect takes. Those that `SamplingParams` has too mean the same here."""

    model: str | None = None
    stream: bool = False
    cache_salt: str = ""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] = {}
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    return_tokens_as_token_ids: bool = False

    def sampling_params(self, **own: Any) -> SamplingParams:
        """`own` are the parameters that a dialect spells in its own way."""
        try:
            bias = {int(token_id): value for token_id, value in self.logit_bias.items()}
        except ValueError:
            raise InvalidRequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
        fields = {name: getattr(self, name) for name in _SHARED_WITH_PARAMS}
        fields.update({"logit_bias": bias, "stop": self.stop or None}, **own)
        return SamplingParams(**fields)

    def structure(self, kind: str, schema: Json | None, param: str) -> StructuredOutputsParams | None:
        """The reply's form: as the dialect's own field `param` gives it, or else `structured_outputs`."""
        if kind == "text":
            return self.structured_outputs
        if self.structured_outputs:
            raise InvalidRequestError(f"Give {param} or structured_outputs, not both.", param)
        if kind == "json_object":
            if schema:
                raise InvalidRequestError(f"{param} must be of type json_schema to enforce its schema.", param)
            return StructuredOutputsParams(json_object=True)
        if kind != "json_schema":
            message = f"{param} of type {kind} is not supported: use json_schema or json_object."
            raise InvalidRequestError(message, param)
        if schema is None:
            raise InvalidRequestError(f"{param} of type json_schema needs a schema.", param)
        return StructuredOutputsParams(json=schema)


_SHARED_WITH_PARAMS = set(SamplingBody.__struct_fields__) & set(SamplingParams.__struct_fields__)

B = TypeVar("B", bound=Body)


def read_body(data: Any, shape: type[B]) -> B:
    """A null counts as left out, a field that we know and lack is refused, and an unknown one is ignored."""
    if not isinstance(data, dict):
        raise InvalidRequestError("The request's body must be a JSON object.")
    check_refusals(data, shape.refusals)
    return convert_body(data, shape)


def convert_body(data: Json, shape: type[B]) -> B:
    return convert({name: value for name, value in data.items() if value is not None}, shape)


def unread_fields(data: Any, read: Any, path: str = "") -> Iterator[str]:
    """The paths in `data` that did not go into `read`, the body that was made of it."""
    if isinstance(read, msgspec.Struct) and isinstance(data, dict):
        for name, value in data.items():
            if name in read.__struct_fields__:
                yield from unread_fields(value, getattr(read, name), f"{path}{name}.")
            elif value is not None:
                yield path + name
    elif isinstance(read, list) and isinstance(data, list) and read and isinstance(read[0], msgspec.Struct):
        for item, read_item in zip(data, read, strict=True):
            yield from unread_fields(item, read_item, f"{path.removesuffix('.')}[].")


def with_verbosity(messages: list[Message], verbosity: Verbosity | None) -> list[Message]:
    """Open models have no setting for OpenAI's `verbosity`, so it becomes the last sentence of the system prompt."""
    if verbosity not in _VERBOSITY or not messages:
        return messages
    first, sentence = messages[0], _VERBOSITY[verbosity]
    if first.role != "system":
        return [Message("system", sentence), *messages]
    return [msgspec.structs.replace(first, content=f"{first.content}\n\n{sentence}"), *messages[1:]]


def thinks_at(effort: str | None) -> bool | None:
    """OpenAI's APIs have no switch for reasoning but the effort, and many templates have nothing but a switch."""
    return effort != "none" if effort else None


def check_direct_caller(tool_name: str, allowed_callers: list[str] | None) -> None:
    if allowed_callers and "direct" not in allowed_callers:
        message = f'allowed_callers of the tool {tool_name} must include "direct": this server runs no code.'
        raise InvalidRequestError(message, "tools")


def forget_reasoning(messages: list[Message], kept_turns: int) -> None:
    """Drop the reasoning of all but the last turns that have some. A turn runs from one user message to the next."""
    turns, is_counted = 0, False
    for message in reversed(messages):
        if message.role == "user":
            is_counted = False
        elif message.reasoning:
            if not is_counted:
                turns, is_counted = turns + 1, True
            if turns > kept_turns:
                message.reasoning = ""
