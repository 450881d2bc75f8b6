"""The in-process API."""

import functools
import itertools
import logging
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Self, cast

import msgspec
from tqdm.auto import tqdm

from tokenloom.core.errors import EngineDeadError, InvalidRequestError
from tokenloom.core.lora_request import LoRARequest
from tokenloom.core.options import engine_options
from tokenloom.core.protocol import TokenLogprobs
from tokenloom.core.sampling_params import PoolingParams, SamplingParams
from tokenloom.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    Pooled,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from tokenloom.session.adapters import Adapter
from tokenloom.session.pictures import PicturePrompt, with_pictures
from tokenloom.session.pooling import PoolingTask, Text
from tokenloom.session.reply import Reply
from tokenloom.session.session import Listener, Prompt, Request, Session
from tokenloom.session.training import Training
from tokenloom.session.weight_sources import WeightSource
from tokenloom.text.conversation import Chat
from tokenloom.text.detokenizer import Delta
from tokenloom.text.messages import ChatMessage, ChatTool, convert, read_message, read_tool
from tokenloom.text.template import model_templates
from tokenloom.text.tokenizer import Tokenizer, load_backend

__all__ = ["LLM"]

logger = logging.getLogger(__name__)

PromptInput = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Iterable[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
_LogprobsByReply = dict[Reply, list[dict[int, Logprob]]]

_TRUNCATION = {"truncate_prompt_tokens", "truncation_side"}
_UNSET: dict[str, Any] = {
    "chat_template": None,
    "chat_template_content_format": "auto",
}


class LLM:
    """A model, loaded for generation. Keywords are the engine's flags, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self.session = Session.start(engine_options(model, **settings))  # for Tokenloom's own tools; it may change
        self._finalizer = weakref.finalize(self, self.session.close)
        self._lock = threading.Lock()
        self._training = Training(self.session.engine, self.session.frontend.options, may_wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model's memory and end its processes."""
        self._finalizer()

    def get_tokenizer(self) -> Any:
        """The model's tokeniser, as a transformers object."""
        return self._transformers_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Parameters that spell out the sampling defaults in use."""
        return self.session.default_params()

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix."""
        with self._lock:
            self._training.reset_prefix_cache()
        return True

    def update_weights(self, source: WeightSource, *, partial: bool = False) -> None:
        """Replace the weights by a folder's, or by (name, tensor) pairs under transformers' names.

        Pairs may come over several calls, and nothing is generated until all have. With `partial`, the tensors that
        this call does not bring stay as they are.
        """
        with self._lock:
            self._training.update_weights(source, partial)

    def sleep(self, level: int = 1) -> None:
        """Free the device's memory. Level 1 keeps the weights in host memory; after level 2 they need an update."""
        with self._lock:
            self._training.sleep(level)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Take back the memory of "weights", of "kv_cache", or by default of both."""
        with self._lock:
            self._training.wake_up(tags)

    def is_sleeping(self) -> bool:
        return bool(self._training.asleep)

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequests = None,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, token ids, or a dict with "prompt" or "prompt_token_ids" (and "cache_salt").

        A dict's "multi_modal_data" holds its pictures, and its "mm_processor_kwargs" take the place of the call's.
        Results come in the prompts' order. If any prompt is refused, none runs.
        """
        params = SamplingParams() if sampling_params is None else sampling_params
        read = _read_prompts(prompts, self._processor_kwargs(mm_processor_kwargs))
        return self._run(read, _with_vllm_arguments(params, vllm_arguments), lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or several, given as OpenAI messages. The text keeps any reasoning and calls."""
        is_several = isinstance(messages, Sequence) and bool(messages) and isinstance(messages[0], list | tuple)
        chats = [
            Chat(
                messages=[read_message(message) for message in convert(conversation, list[ChatMessage], "messages")],
                tools=[read_tool(tool) for tool in convert(tools or [], list[ChatTool], "tools")],
                documents=convert(documents or [], list[dict[str, Any]], "documents"),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_kwargs=dict(chat_template_kwargs or {}),
                processor_kwargs=self._processor_kwargs(mm_processor_kwargs),
            )
            for conversation in (messages if is_several else [messages])
        ]
        params = SamplingParams(max_tokens=None) if sampling_params is None else sampling_params
        params = _with_vllm_arguments(params, vllm_arguments)
        return self._run([(chat, "") for chat in chats], params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Each prompt's embedding. Prompts are given as for `generate`."""
        task = self._pooling_task(pooling_params, truncate_prompt_tokens, scores=False)
        listed = _read_prompts(prompts)
        adapters = self._adapters(lora_request, len(listed))
        requests = [
            msgspec.structs.replace(task.embedding_request([cast(Text, prompt)]), cache_salt=salt, adapter=adapter)
            for (prompt, salt), adapter in zip(listed, adapters, strict=True)
        ]
        replies = [reply for [reply] in self._complete(requests, use_tqdm)]
        vectors = task.embeddings(replies).tolist() if replies else []
        return [_pooling_result([reply], EmbeddingOutput(row)) for reply, row in zip(replies, vectors, strict=True)]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How relevant each document is: to the one query, or to the query at its own index."""
        task = self._pooling_task(pooling_params, truncate_prompt_tokens, scores=True)
        sides = {"queries": queries, "documents": documents}
        texts = [convert([side] if isinstance(side, str) else side, list[str], name) for name, side in sides.items()]
        [adapter] = self._adapters([lora_request], 1)
        request = msgspec.structs.replace(task.score_request(*texts), adapter=adapter)
        replies = [reply for [reply] in self._complete([request], use_tqdm)]
        scored = zip(task.replies_of_pairs(replies), task.scores(replies), strict=True)
        return [_pooling_result(own, ScoringOutput(score)) for own, score in scored]

    def _adapters(self, requests: LoRARequests, prompts: int) -> list[Adapter | None]:
        with self._lock:  # loading one is a command, which must not come in the middle of another thread's step
            return self.session.adapters.resolve_each(requests, prompts)

    def _processor_kwargs(self, given: Any) -> dict[str, Any]:
        if given and not self.session.pictures.are_taken:
            message = f"mm_processor_kwargs are not supported: {self.session.engine.info.no_pictures}."
            raise InvalidRequestError(message, "mm_processor_kwargs")
        return convert(given or {}, dict[str, Any], "mm_processor_kwargs")

    def _pooling_task(self, params: PoolingParams | None, truncate: int | None, scores: bool) -> PoolingTask:
        if not isinstance(params := params or PoolingParams(), PoolingParams):
            raise InvalidRequestError("pooling_params must be a PoolingParams.")
        if truncate is not None:
            params = msgspec.structs.replace(params, truncate_prompt_tokens=truncate)
        return PoolingTask(self.session, params, scores)

    @functools.cached_property
    def _transformers_tokenizer(self) -> Any:
        return transformers_tokenizer(self.session.frontend.require_tokenizer())

    def _run(
        self, prompts: list[tuple[Prompt, str]], params: Any, lora_request: LoRARequests, use_tqdm: bool
    ) -> list[RequestOutput]:
        each = list(params) if isinstance(params, Iterable) else [params] * len(prompts)
        if not all(isinstance(own, SamplingParams) for own in each):
            raise InvalidRequestError("sampling_params must be a SamplingParams, or a list with one for each prompt.")
        if len(each) != len(prompts):
            raise InvalidRequestError(f"There are {len(prompts)} prompts, but {len(each)} SamplingParams.")
        logprobs: _LogprobsByReply = defaultdict(list)

        def list_logprobs(reply: Reply, delta: Delta) -> None:
            """Done as the tokens come, this runs while the device is busy with the next step."""
            if delta.logprobs:
                logprobs[reply] += logprob_entries(delta.token_ids, delta.logprobs, self.session.frontend.tokenizer)

        adapters = self._adapters(lora_request, len(prompts))
        groups = self._complete(_requests(prompts, each, adapters), use_tqdm, list_logprobs)
        return [self._result(prompt, replies, logprobs) for (prompt, _), replies in zip(prompts, groups, strict=True)]

    def _complete(
        self, requests: Iterable[Request], use_tqdm: bool, listener: Listener | None = None
    ) -> list[list[Reply]]:
        """Each prompt's replies, once all have ended."""
        if not self._finalizer.alive:
            raise EngineDeadError("This LLM is closed.")
        groups = []
        try:
            for request in requests:
                for replies in self.session.prepare_each(request):
                    groups.append(replies)
        except InvalidRequestError as error:
            error.add_note(f"This is about the prompt at index {len(groups)}.")
            raise

        total = sum(map(len, groups))
        with self._lock, tqdm(total=total, unit="reply", delay=1, disable=None if use_tqdm else True) as bar:

            def on_delta(reply: Reply, delta: Delta) -> None:
                if listener is not None:
                    listener(reply, delta)
                if delta.finish_reason:
                    bar.update()

            self._training.check_serving()
            self.session.run(groups, on_delta)
        return groups

    def _result(self, prompt: Prompt, replies: list[Reply], logprobs: _LogprobsByReply) -> RequestOutput:
        result = request_output(prompt, replies[0], self.session.frontend.tokenizer)
        result.outputs = [self._output(index, reply, logprobs[reply]) for index, reply in enumerate(replies)]
        return result

    def _output(self, index: int, reply: Reply, logprobs: list[dict[int, Logprob]]) -> CompletionOutput:
        if reply.error:
            logger.warning("Reply %s ended early. %s", reply.request.id, reply.error)
        output = CompletionOutput(
            index,
            reply.joined("text"),
            reply.token_ids,
            finish_reason=reply.finish_reason,
            stop_reason=reply.stop_reason,
            error=reply.error,
        )
        if reply.request.logprobs is not None:
            output.logprobs = logprobs
            output.cumulative_logprob = sum(entry.logprob for entry in reply.logprobs)
        return output


def request_output(prompt: Prompt, first: Reply, tokenizer: Tokenizer | None) -> RequestOutput:
    """A prompt's result, still without its replies. The first of them brings what is known of the prompt."""
    given = prompt.prompt if isinstance(prompt, PicturePrompt) else prompt
    result = RequestOutput(
        request_id=first.request.id.partition("/")[0],
        prompt=given if isinstance(given, str) else None,
        prompt_token_ids=list(first.request.prompt_token_ids),
        outputs=[],
        num_cached_tokens=first.num_cached_tokens,
    )
    if first.request.prompt_logprobs is not None and (first.token_ids or first.finish_reason):
        scored = logprob_entries(result.prompt_token_ids[1:], first.prompt_logprobs or [], tokenizer)
        result.prompt_logprobs = [None, *scored]
    return result


def logprob_entries(
    token_ids: Sequence[int], rows: Sequence[TokenLogprobs], tokenizer: Tokenizer | None
) -> list[dict[int, Logprob]]:
    def entry(token_id: int, row: TokenLogprobs) -> dict[int, Logprob]:
        top = zip(row.top_token_ids, row.top_logprobs, itertools.count(1))
        listed = [(token_id, row.logprob, row.rank), *(other for other in top if other[0] != token_id)]
        return {
            id_: Logprob(value, rank, tokenizer.token_text(id_) if tokenizer else None) for id_, value, rank in listed
        }

    return list(map(entry, token_ids, rows))


def transformers_tokenizer(tokenizer: Tokenizer) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder = tokenizer.folder
    if tokenizer.file not in (None, "tokenizer.json"):  # transformers would need code that it does not have
        backend, _ = load_backend(folder, tokenizer.file, tokenizer.config)
        template = model_templates(tokenizer).get("default")
        return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokenizer.named_tokens)
    # The plain class takes tokenizer.json as it stands, as the engine does; a model's own class may alter it.
    loader = PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else AutoTokenizer
    return loader.from_pretrained(folder, trust_remote_code=False)


def _with_vllm_arguments(params: Any, arguments: dict[str, Any]) -> Any:
    """vLLM's further arguments of `generate` and `chat`: truncation works, and the others must be unset."""
    truncation = dict(arguments.pop("tokenization_kwargs", None) or {})
    arguments.pop("priority", None)  # the call returns once all have ended, in whatever order
    unknown = [f"tokenization_kwargs[{name!r}]" for name in truncation.keys() - _TRUNCATION]
    unknown += [name for name, value in arguments.items() if name not in _UNSET or value not in (None, _UNSET[name])]
    if unknown:
        raise InvalidRequestError(f"These arguments are not supported: {', '.join(unknown)}.", unknown[0])

    def truncating(own: Any) -> Any:
        return msgspec.structs.replace(own, **truncation) if isinstance(own, SamplingParams) and truncation else own

    return list(map(truncating, params)) if isinstance(params, Iterable) else truncating(params)


def _requests(
    prompts: list[tuple[Prompt, str]], params: list[SamplingParams], adapters: list[Adapter | None]
) -> Iterator[Request]:
    """Neighbours with the same parameters, salt and adapter form one request, whose grammar and lists are read once."""
    runs = itertools.groupby(range(len(prompts)), key=lambda at: (prompts[at][1], adapters[at], id(params[at])))
    for (salt, adapter, _), run in runs:
        indexes = list(run)
        yield Request([prompts[at][0] for at in indexes], params[indexes[0]], salt, parse=False, adapter=adapter)


def _read_prompts(prompts: Any, processor_kwargs: Any = None) -> list[tuple[Prompt, str]]:
    """One prompt, or several."""
    is_one = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    listed = [prompts] if is_one else list(prompts)
    if listed and not is_one and isinstance(listed[0], Integral):
        listed = [listed]
    return [read_prompt(prompt, processor_kwargs) for prompt in listed]


def _pooling_result(replies: Sequence[Reply], outputs: Pooled) -> PoolingRequestOutput[Pooled]:
    token_ids = [token_id for reply in replies for token_id in reply.request.prompt_token_ids]
    cached = sum(reply.num_cached_tokens for reply in replies)
    return PoolingRequestOutput(replies[-1].request.id.partition("/")[0], outputs, token_ids, cached)


def read_prompt(prompt: Any, processor_kwargs: Any = None) -> tuple[Prompt, str]:
    """The prompt, and its cache salt."""
    salt, media, uuids = "", None, None
    if isinstance(prompt, Mapping):
        salt = convert(prompt.get("cache_salt") or "", str, "cache_salt")
        media, processor_kwargs = prompt.get("multi_modal_data"), prompt.get("mm_processor_kwargs") or processor_kwargs
        for name in ("prompt_embeds", "token_type_ids", "encoder_prompt"):
            if prompt.get(name) is not None:
                raise InvalidRequestError(f"A prompt has {name}, but only text and token ids are supported.", "prompt")
        uuids = prompt.get("multi_modal_uuids")
        if isinstance(prompt.get("prompt_token_ids"), str):
            raise InvalidRequestError('prompt_token_ids is a text. Give it as "prompt".', "prompt")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes):
        raise InvalidRequestError(
            'A prompt is a text, token ids, or a dict with "prompt" or "prompt_token_ids". For messages, use chat().',
            "prompt",
        )
    read = with_pictures(prompt if isinstance(prompt, str) else list(prompt), media, processor_kwargs)
    if isinstance(uuids, Mapping) and any(uuids.values()) and not isinstance(read, PicturePrompt):
        message = "multi_modal_uuids cannot stand for a picture. Send the picture again: its content finds the cache."
        raise InvalidRequestError(message, "multi_modal_uuids")
    return read, salt
