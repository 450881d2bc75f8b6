"""What the API dialects share. Each translates a body to a `Request`, and that request's replies to its own form."""

import abc
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import TokenLogprobs
from tokenloom.core.sampling_params import SamplingParams, StructuredOutputsParams
from tokenloom.server.errors import ApiError
from tokenloom.server.limits import ServerLimits
from tokenloom.server.store import ResponseStore
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request, Session
from tokenloom.text.conversation import Chat
from tokenloom.text.detokenizer import Delta
from tokenloom.text.messages import convert
from tokenloom.text.tokenizer import Tokenizer

T = TypeVar("T")
Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class ServedModel:
    """A session with what the APIs add to it: the model's names, the limits and the stored responses."""

    def __init__(self, session: Session, names: Sequence[str], limits: ServerLimits) -> None:
        self.session = session
        self.names = names
        self.limits = limits
        self.store = ResponseStore(limits.stored_responses, limits.stored_bytes)

    def check_name(self, name: str | None) -> str:
        if name and name not in self.names:
            message = f"The model {name} does not exist here. This server has {', '.join(self.names)}."
            raise ApiError(404, message, "model_not_found", "model")
        return name or self.names[0]


class SamplingBody(msgspec.Struct, kw_only=True):
    """Fields that every dialect takes, with the meaning that `SamplingParams` gives them."""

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
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    min_tokens: int = 0

    def sampling_params(self, **own: Any) -> SamplingParams:
        shared = set(SamplingBody.__struct_fields__) & set(SamplingParams.__struct_fields__)
        return SamplingParams(**{name: getattr(self, name) for name in shared}, **own)


class Exchange(abc.ABC):
    """One request and its answer. Making one checks and tokenises the request, which may take a while."""

    body_type: ClassVar[type[SamplingBody]]

    @abc.abstractmethod
    def __init__(self, data: Any, served: ServedModel) -> None: ...

    def _prepare(self, body: SamplingBody, request: Request, served: ServedModel, id_prefix: str) -> None:
        _check_limits(request, served.limits)
        self.id = new_id(id_prefix)
        self.created = int(time.time())
        self.model = body.model or served.names[0]
        self.stream = body.stream
        self.tokenizer = served.session.frontend.tokenizer
        self.replies = served.session.prepare(msgspec.structs.replace(request, cache_salt=body.cache_salt))

    @abc.abstractmethod
    def whole(self) -> Json:
        """The answer, once every reply has ended."""

    def opening(self) -> bytes:
        return b""

    @abc.abstractmethod
    def update(self, reply: Reply, delta: Delta) -> bytes:
        """The stream's events for a delta. The reply itself may be further on already."""

    @abc.abstractmethod
    def closing(self) -> bytes: ...

    @abc.abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """How a stream that has begun ends with an error."""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"


def read_body(data: Any, shape: type[T], unsupported: Mapping[str, str] | None = None) -> T:
    """A null counts as left out, and unknown fields are ignored. `unsupported` fields are refused, with a reason."""
    if not isinstance(data, dict):
        raise InvalidRequestError("The request's body must be a JSON object.")
    for name, reason in (unsupported or {}).items():
        if data.get(name):
            raise InvalidRequestError(f"{name} is not supported: {reason}.", name)
    return convert({name: value for name, value in data.items() if value is not None}, shape)


def structured_format(kind: str, schema: Json | None, param: str) -> StructuredOutputsParams | None:
    if kind == "text":
        return None
    if kind == "json_object":
        return StructuredOutputsParams(json_object=True)
    if kind != "json_schema":
        raise InvalidRequestError(f"{param} of type {kind} is not supported: use json_schema or json_object.", param)
    if schema is None:
        raise InvalidRequestError(f"{param} of type json_schema needs a schema.", param)
    return StructuredOutputsParams(json=schema)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def named_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def logprob_entries(tokenizer: Tokenizer | None, token_ids: list[int], logprobs: list[TokenLogprobs]) -> list[Json]:
    """Logprobs as Chat Completions and Responses list them."""

    def entry(token_id: int, logprob: float) -> Json:
        piece = tokenizer.token_bytes(token_id) if tokenizer else b""
        return {"token": piece.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(piece)}

    return [
        entry(token_id, row.logprob) | {"top_logprobs": list(map(entry, row.top_token_ids, row.top_logprobs))}
        for token_id, row in zip(token_ids, logprobs, strict=False)
    ]


def _check_limits(request: Request, limits: ServerLimits) -> None:
    params, stops = request.params, request.params.stop_strings
    tools = max((len(prompt.all_tools) for prompt in request.prompts if isinstance(prompt, Chat)), default=0)
    for param, what, value, limit in [
        ("n", "n", params.n, limits.n),
        ("prompt", "The number of prompts times n", len(request.prompts) * params.n, limits.replies),
        ("stop", "The number of stop strings", len(stops), limits.stop_strings),
        ("stop", "The length of a stop string", max(map(len, stops), default=0), limits.stop_string_length),
        ("tools", "The number of tools", tools, limits.tools),
    ]:
        if value > limit:
            raise InvalidRequestError(f"{what} is {value}, and the limit is {limit}.", param)
