"""The asynchronous, streaming API."""

import asyncio
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

from tokenloom.core.control import PauseMode
from tokenloom.core.errors import EngineDeadError, InvalidRequestError
from tokenloom.core.lora_request import LoRARequest
from tokenloom.core.options import engine_options
from tokenloom.core.sampling_params import RequestOutputKind, SamplingParams
from tokenloom.engine_args import EngineArgs
from tokenloom.llm import PromptInput, logprob_entries, read_prompt, request_output, transformers_tokenizer
from tokenloom.outputs import CompletionOutput, RequestOutput
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request, Session
from tokenloom.session.training import Training
from tokenloom.session.weight_sources import WeightSource
from tokenloom.text.detokenizer import Delta

__all__ = ["AsyncLLM"]

# What a running request is told: a delta, why it fails, or None once it is aborted.
_News = tuple[Reply, Delta] | Exception | None


class AsyncLLM:
    """A model in processes of its own, which serves any number of coroutines at once. Keywords are those of `LLM`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._session = Session.start(engine_options(model, **settings), separate_process=True)
        self._training = Training(self._session.engine, self._session.frontend.options, may_wait=True)
        self._poller = _Poller(self._session)
        self._finalizer = weakref.finalize(self, self._poller.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args.model, **engine_args.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """End the model's processes. Requests that still run fail."""
        self._finalizer()

    def get_tokenizer(self) -> Any:
        """The model's tokeniser, as a transformers object."""
        return self._transformers_tokenizer

    async def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """One prompt's results as they grow, up to one that is `finished`. Leaving the loop cancels the request."""
        params = SamplingParams() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError("sampling_params must be a SamplingParams.")
        text, salt = read_prompt(prompt)
        loop, news = asyncio.get_running_loop(), asyncio.Queue[_News]()

        def tell(item: _News) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(news.put_nowait, item)

        with self._poller.registered(request_id, tell) as submit:
            adapter = (
                None if lora_request is None else await asyncio.to_thread(self._session.adapters.resolve, lora_request)
            )
            request = Request([text], params, salt, parse=False, adapter=adapter)
            replies = await asyncio.to_thread(self._session.prepare, request)
            self._training.check_serving()
            submit(replies)
            outputs = [CompletionOutput(reply.index) for reply in replies]
            head = None
            while not all(output.finish_reason for output in outputs):
                changed = self._apply([await news.get(), *(news.get_nowait() for _ in range(news.qsize()))], outputs)
                is_finished = all(output.finish_reason for output in outputs)
                if params.output_kind is RequestOutputKind.FINAL_ONLY and not is_finished:
                    continue
                if head is None or (head.prompt_logprobs is None and params.prompt_logprobs is not None):
                    head = request_output(text, replies[0], self._session.frontend.tokenizer)
                shown = changed if params.output_kind is RequestOutputKind.DELTA else outputs
                name = head.request_id if request_id is None else request_id
                yield replace(head, request_id=name, outputs=list(map(_copied, shown)), finished=is_finished)
                if params.output_kind is RequestOutputKind.DELTA:
                    for output in changed:
                        output.text, output.token_ids, output.logprobs = "", [], None

    async def abort(self, request_id: str) -> None:
        """End a request. Its unfinished replies get the finish reason "abort". An unknown id is ignored."""
        self._poller.abort(request_id)

    async def pause_generation(
        self, *, mode: PauseMode = "abort", wait_for_inflight_requests: bool = False, clear_cache: bool = True
    ) -> None:
        """New requests wait until `resume_generation`. Running ones are aborted, waited for or kept."""
        await asyncio.to_thread(self._training.pause, "wait" if wait_for_inflight_requests else mode, clear_cache)

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._training.resume)

    async def is_paused(self) -> bool:
        return self._training.is_paused

    async def reset_prefix_cache(self) -> bool:
        await asyncio.to_thread(self._training.reset_prefix_cache)
        return True

    async def update_weights(self, source: WeightSource, *, partial: bool = False) -> None:
        """As `LLM.update_weights`. Running requests wait, and go on under the new weights."""
        await asyncio.to_thread(self._training.update_weights, source, partial)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await asyncio.to_thread(self._training.sleep, level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        await asyncio.to_thread(self._training.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return bool(self._training.asleep)

    @functools.cached_property
    def _transformers_tokenizer(self) -> Any:
        return transformers_tokenizer(self._session.frontend.require_tokenizer())

    def _apply(self, items: list[_News], outputs: list[CompletionOutput]) -> list[CompletionOutput]:
        """Adds the news to the outputs, and returns those that it changed."""
        changed: dict[int, CompletionOutput] = {}
        for item in items:
            if isinstance(item, Exception):
                raise item
            if item is None:
                for output in (output for output in outputs if not output.finish_reason):
                    output.finish_reason, changed[output.index] = "abort", output
                break
            reply, delta = item
            output = changed[reply.index] = outputs[reply.index]
            output.text += delta.text
            output.token_ids += delta.token_ids
            output.finish_reason, output.stop_reason, output.error = delta.finish_reason, delta.stop_reason, delta.error
            if delta.logprobs:
                entries = logprob_entries(delta.token_ids, delta.logprobs, self._session.frontend.tokenizer)
                output.logprobs = (output.logprobs or []) + entries
                output.cumulative_logprob = sum(
                    (row.logprob for row in delta.logprobs), output.cumulative_logprob or 0.0
                )
        return [changed[index] for index in sorted(changed)]


def _copied(output: CompletionOutput) -> CompletionOutput:
    return replace(output, token_ids=list(output.token_ids))


class _Poller:
    """The thread that polls the engine, and the lock that lets callers on any event loop share the session with it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.RLock()  # the collector may finalise a generator, and so cancel, in any thread
        self._requests: dict[object, Callable[[_News], None]] = {}
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._poll, name="poll", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def registered(
        self, request_id: str | None, tell: Callable[[_News], None]
    ) -> Iterator[Callable[[list[Reply]], None]]:
        """Gives the function that submits the request's replies, which are cancelled when the block ends."""
        key = object() if request_id is None else request_id
        submitted: list[Reply] = []

        def submit(replies: list[Reply]) -> None:
            with self._lock:
                if self._error is None:
                    submitted.extend(replies)
                    self._session.submit(replies, lambda reply, delta: tell((reply, delta)))

        with self._lock:
            if self._error is not None:
                raise self._error
            if key in self._requests:
                raise InvalidRequestError(f"The request id {request_id} is already in use.", "request_id")
            self._requests[key] = tell
        try:
            yield submit
        finally:
            with self._lock, contextlib.suppress(EngineDeadError):
                del self._requests[key]
                self._session.cancel(submitted)

    def abort(self, request_id: str) -> None:
        with self._lock:
            if tell := self._requests.get(request_id):
                tell(None)

    def close(self) -> None:
        self._fail(EngineDeadError("This AsyncLLM is shut down."))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _poll(self) -> None:
        with self._session:
            try:
                while self._error is None:
                    events = self._session.engine.poll()
                    with self._lock:
                        self._session.deliver(events)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        with self._lock:
            self._error = self._error or error
            for tell in list(self._requests.values()):
                tell(self._error)
