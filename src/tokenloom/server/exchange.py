"""What the API dialects share. Each translates a body to a `Request`, and that request's replies to its own form."""

import abc
import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from tokenloom.core.sampling_params import SamplingParams
from tokenloom.server.bodies import Body, SamplingBody
from tokenloom.server.encoding import Json
from tokenloom.server.errors import ApiError
from tokenloom.server.limits import ServerLimits, check_limit
from tokenloom.server.logprobs import LogprobWriter
from tokenloom.server.store import ResponseStore
from tokenloom.session.adapters import Adapter
from tokenloom.session.reply import Reply
from tokenloom.session.session import Prompt, Request, Session
from tokenloom.text.conversation import Chat
from tokenloom.text.detokenizer import Delta

Deltas = Sequence[tuple[Reply, Delta]]


class ServedModel:
    """A session with what the APIs add to it: the model's names, the limits and the stored responses."""

    def __init__(
        self, session: Session, names: Sequence[str], limits: ServerLimits, updates_adapters: bool = False
    ) -> None:
        self.session = session
        self.names = names
        self.limits = limits
        self.updates_adapters = updates_adapters  # whether clients may load and unload them
        self.store = ResponseStore(limits.stored_responses, limits.stored_bytes)

    @property
    def listed_names(self) -> list[str]:
        """The model's names, then its adapters'."""
        return [*self.names, *self.session.adapters.names]

    def check_name(self, name: str | None) -> str:
        if name and name not in self.names and self.session.adapters.get(name) is None:
            raise self._not_found(name)
        return name or self.names[0]

    def adapter_of(self, name: str | None) -> Adapter | None:
        """With adapters every dialect checks the name, or a misspelt one would get the base model unnoticed."""
        adapters = self.session.adapters
        if not adapters.is_enabled or not name or name in self.names:
            return None
        if (adapter := adapters.get(name)) is None:
            raise self._not_found(name)
        return adapter

    def lineage(self, name: str) -> Json:
        """vLLM's fields that say where a listed model comes from."""
        if (adapter := self.session.adapters.get(name)) is None:
            return {"root": self.session.frontend.options.model, "parent": None}
        return {"root": adapter.request.path, "parent": adapter.request.base_model_name or self.names[0]}

    def _not_found(self, name: str) -> ApiError:
        message = f"The model {name:.200} does not exist here. This server has {', '.join(self.listed_names):.2000}."
        return ApiError(404, message, "model_not_found", "model")

    def encode(
        self, prompt: Prompt, params: SamplingParams | None = None, add_special_tokens: bool = True
    ) -> list[int]:
        """The ids that the model would get for a prompt."""
        self._check_chat(prompt)
        return list(self.session.encode(prompt, add_special_tokens, params).token_ids)

    def prepare(self, request: Request) -> list[Reply]:
        """`Session.prepare` within the limits. Each reply's request travels whole, so most count once a reply."""
        limits, params = self.limits, request.params
        num_replies = len(request.prompts) * params.n
        check_limit("n", params.n, limits.n, "n")
        check_limit("The number of prompts times n", num_replies, limits.replies, "prompt")
        check_limit("The length of cache_salt", len(request.cache_salt), limits.name_length, "cache_salt")
        for param, noun, texts, count, length in [
            ("stop", "stop string", params.stop_strings, limits.stop_strings, limits.stop_string_length),
            ("bad_words", "word in bad_words", params.bad_words or (), limits.bad_words, limits.bad_word_length),
        ]:
            check_limit(f"The number of entries in {param}", len(texts), count, param)
            check_limit(f"The length of a {noun}", max(map(len, texts), default=0), length, param)
        for prompt in request.prompts:
            self._check_chat(prompt)
        listed = {
            name: len(getattr(params, name) or ()) for name in ("stop_token_ids", "logit_bias", "allowed_token_ids")
        }
        self._check_listed_ids(listed, num_replies)

        replies: list[Reply] = []
        prompt_tokens = 0
        for group in self.session.prepare_each(request):
            if not replies:
                self._check_listed_ids(listed | {"bad_words": sum(map(len, group[0].request.bad_words))}, num_replies)
            replies += group
            prompt_tokens += len(group[0].request.prompt_token_ids) * params.n
            check_limit("The number of prompt tokens times n", prompt_tokens, limits.prompt_tokens, "prompt")
            if (likeliest := group[0].request.prompt_logprobs) is not None:  # where -1 has become a count
                what = "The number of logprobs for the prompts (tokens times n, times one more than the likeliest)"
                values = prompt_tokens * (likeliest + 1)
                check_limit(what, values, limits.prompt_logprobs, "prompt_logprobs")
        return replies

    def _check_chat(self, prompt: Prompt) -> None:
        if isinstance(prompt, Chat):
            check_limit("The number of messages", len(prompt.messages), self.limits.messages, "messages")
            check_limit("The number of tools", len(prompt.all_tools), self.limits.tools, "tools")

    def _check_listed_ids(self, counts: dict[str, int], num_replies: int) -> None:
        what = f"The number of ids in {' and '.join(name for name in counts if counts[name])}, times the replies,"
        longest = max(counts, key=counts.__getitem__)
        check_limit(what, sum(counts.values()) * num_replies, self.limits.listed_token_ids, longest)


class Exchange(abc.ABC):
    """One request and its answer. Making one checks and tokenises the request, which may take a while.

    Its methods may run in any thread, one at a time.
    """

    body_type: ClassVar[type[Body]]

    @abc.abstractmethod
    def __init__(self, data: Any, served: ServedModel) -> None: ...

    def _prepare(self, body: SamplingBody, request: Request, served: ServedModel, id_prefix: str) -> None:
        self._accept(
            body.model, body.cache_salt, msgspec.structs.replace(request, stream=body.stream), served, id_prefix
        )
        self._logprob_writer = LogprobWriter(self.tokenizer, body.return_tokens_as_token_ids)

    def _accept(self, model: str | None, salt: str, request: Request, served: ServedModel, id_prefix: str) -> None:
        check_limit("The length of model", len(model or ""), served.limits.name_length, "model")
        self.id = new_id(id_prefix)
        self.created = int(time.time())
        self.model = model or served.names[0]
        self.stream = request.stream
        self.tokenizer = served.session.frontend.tokenizer
        self.replies = served.prepare(
            msgspec.structs.replace(request, cache_salt=salt, adapter=served.adapter_of(model))
        )

    @property
    def scores_prompt(self) -> bool:
        return self.replies[0].request.prompt_logprobs is not None

    @abc.abstractmethod
    def whole(self) -> Json:
        """The answer, once every reply has ended."""

    def opening(self) -> bytes:
        return b""

    def updates(self, deltas: Deltas) -> bytes:
        """The stream's events for some deltas. Their replies may be further on already."""
        return b"".join([self._update(reply, delta) for reply, delta in deltas])

    def _update(self, reply: Reply, delta: Delta) -> bytes:
        """This and the next two are for the dialects that stream."""
        raise NotImplementedError

    def closing(self) -> bytes:
        raise NotImplementedError

    def failure(self, error: ApiError) -> bytes:
        """How a stream that has begun ends with an error."""
        raise NotImplementedError

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
