"""The session, which `LLM`, the commands, the benchmarks and the server all generate through."""

import contextlib
import functools
import gc
import itertools
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import msgspec

from tokenloom.core.errors import ContextLengthError, EngineDeadError, InvalidRequestError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import Constraint, EngineClient, RequestEvent, ThinkingBudget
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.media.limits import max_pictures
from tokenloom.media.sources import PictureSources
from tokenloom.session.adapters import Adapter, AdapterRegistry
from tokenloom.session.admission import RequestBuilder, truncated
from tokenloom.session.defaults import NEUTRAL_SAMPLING, RequestDefaults
from tokenloom.session.pictures import PicturePrompt, PromptPictures, pictures_within
from tokenloom.session.reply import Reply
from tokenloom.text.conversation import Chat
from tokenloom.text.detokenizer import Delta, Detokenizer
from tokenloom.text.frontend import Encoded, Frontend

if TYPE_CHECKING:
    from tokenloom.text.constraints import GrammarCompiler

Prompt = str | Sequence[int] | Chat | PicturePrompt
Listener = Callable[[Reply, Delta], None]

_TOKENISED_TO_TRUNCATE = 2**19  # a prompt is tokenised whole before it is cut, which takes time and memory


class Request(msgspec.Struct, frozen=True):
    """A user's request, from any API or command: `params.n` replies to each prompt."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    cache_salt: str = ""
    add_special_tokens: bool = True  # to a plain text; a chat template writes its own
    parse: bool = True  # split a chat's replies into reasoning, text and calls
    stream: bool = False  # its deltas are sent as they come
    pools: bool = False  # for an embedding or a score of each prompt
    adapter: Adapter | None = None


class Session:
    """A model's frontend and its engine client: requests go in, and replies come out.

    `encode` and `prepare` may run in any thread. All other methods must be called from one thread at a time.
    """

    def __init__(self, frontend: Frontend, engine: EngineClient) -> None:
        self.frontend = frontend
        self.engine = engine
        self.pictures = PromptPictures(frontend, engine.info)
        self._defaults = RequestDefaults.of(frontend.options)
        self.adapters = AdapterRegistry(engine, frontend.options)
        self._running: dict[str, tuple[Reply, Listener | None]] = {}
        self._numbers = itertools.count()
        self._has_vocabulary = False

    @classmethod
    def start(cls, options: EngineOptions, separate_process: bool = False) -> Self:
        """Load a model. With one rank, its engine runs in this process unless `separate_process` is set."""
        from tokenloom.workers.start import start_engine

        check_options(options)
        frontend = Frontend(options)
        _ = frontend.tokenizer  # before the weights, so that a fault in it shows at once
        return cls(frontend, start_engine(options, separate_process=separate_process))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.close()
        if self._has_vocabulary:
            self._grammars.close()

    @property
    def num_unfinished(self) -> int:
        """The number of replies that are queued or running."""
        return len(self._running)

    @property
    def unfinished(self) -> list[Reply]:
        return [reply for reply, _ in self._running.values()]

    def default_params(self) -> SamplingParams:
        model = msgspec.structs.asdict(self.engine.info.default_sampling)
        defaults = {name: model[name] for name in NEUTRAL_SAMPLING} | self._defaults.sampling
        return SamplingParams(max_tokens=self._defaults.max_tokens or SamplingParams().max_tokens, **defaults)

    def encode(self, prompt: Prompt, add_special_tokens: bool = True, params: SamplingParams | None = None) -> Encoded:
        """A prompt's token ids, truncated if `params` asks for that."""
        context = self.engine.info.max_model_len
        if params is None or params.truncate_prompt_tokens is None:
            return self._tokenise(prompt, add_special_tokens, context)
        try:
            whole = self._tokenise(prompt, add_special_tokens, max(context, _TOKENISED_TO_TRUNCATE))
        except ContextLengthError as error:
            message = f"The prompt has about {error.prompt_tokens} tokens, and at most {error.limit} can be truncated."
            raise InvalidRequestError(message, "truncate_prompt_tokens") from None
        kept = truncated(whole.token_ids, params, context)
        if len(kept) == len(whole.token_ids):
            return whole
        start = 0 if params.truncation_side == "right" else len(whole.token_ids) - len(kept)
        return Encoded(kept, whole.syntax, pictures=pictures_within(whole.pictures, start, start + len(kept)))

    def _tokenise(self, prompt: Prompt, add_special_tokens: bool, max_tokens: int) -> Encoded:
        if isinstance(prompt, Chat):
            return self.pictures.encode_chat(self._defaults.fill_chat(prompt), max_tokens)
        if isinstance(prompt, PicturePrompt):
            encoded = self._tokenise(prompt.prompt, add_special_tokens, max_tokens)
            return self.pictures.expand(encoded, prompt.sources, prompt.processor_kwargs)
        if isinstance(prompt, str):
            return Encoded(self.frontend.encode(prompt, max_tokens, add_special_tokens))
        return Encoded(prompt)

    def prepare(self, request: Request) -> list[Reply]:
        """Check and tokenise. Whatever is wrong with a request is raised here, before the engine sees any of it."""
        return [reply for replies in self.prepare_each(request) for reply in replies]

    def prepare_each(self, request: Request) -> Iterator[list[Reply]]:
        """`prepare`, a prompt at a time."""
        request.params.validate()
        if not request.pools and not self.engine.info.generates:
            raise InvalidRequestError("This model runs for embeddings or scores, and generates no text.")
        params, indexes = self._defaults.fill_params(request.params), itertools.count()
        bad_words = self.frontend.bad_word_ids(params.bad_words) if params.bad_words else []
        adapter_key = request.adapter.key if request.adapter else ""
        builder = RequestBuilder(params, self.engine.info, request.cache_salt, bad_words, request.pools, adapter_key)
        tokenizer = self.frontend.require_tokenizer() if params.stop else self.frontend.tokenizer
        constraint, has_plain_constraint = None, False
        for prompt in request.prompts:
            # An empty text gets no BOS, so that it is refused whatever the tokeniser.
            encoded = self.encode(prompt, request.add_special_tokens and prompt != "", params)
            is_chat = isinstance(prompt, Chat)
            if is_chat or not has_plain_constraint:  # plain prompts share theirs
                constraint, has_plain_constraint = self._constraint(params, prompt, encoded), not is_chat
            engine_requests = builder.build(
                str(next(self._numbers)),
                encoded.token_ids,
                eos_token_ids=self._end_ids if is_chat or constraint else None,
                constraint=constraint,
                thinking_budget=self._thinking_budget(params, encoded),
                resume_points=encoded.resume_points,
                pictures=encoded.pictures,
            )
            detokenizer = functools.partial(
                Detokenizer, tokenizer, params, syntax=encoded.syntax, parse=request.parse, stream=request.stream
            )
            yield [Reply(next(indexes), own, detokenizer(), request.adapter) for own in engine_requests]

    def _constraint(self, params: SamplingParams, prompt: Prompt, encoded: Encoded) -> Constraint | None:
        if not (params.structured_outputs or (isinstance(prompt, Chat) and prompt.constrains_calls)):
            return None
        if params.min_tokens:
            raise InvalidRequestError("min_tokens cannot be combined with a schema or grammar.", "min_tokens")
        require_call = isinstance(prompt, Chat) and prompt.tool_choice == "required"
        return self._grammars.compile(params.structured_outputs, encoded.syntax, require_call)

    def _thinking_budget(self, params: SamplingParams, encoded: Encoded) -> ThinkingBudget | None:
        budget = params.thinking_token_budget
        if budget is None or not 0 <= budget < self.engine.info.max_model_len:
            return None
        if (markers := self.frontend.reasoning_markers(encoded.syntax, encoded.token_ids)) is None:
            return None  # the reply can hold no reasoning
        return ThinkingBudget(
            max_tokens=int(budget),
            start_token_ids=markers.open_ids,
            end_token_ids=markers.close_ids,
            is_open=markers.is_open,
        )

    @functools.cached_property
    def _grammars(self) -> "GrammarCompiler":
        from tokenloom.text.constraints import GrammarCompiler

        tokenizer = self.frontend.require_tokenizer()
        if not self._end_ids:
            raise InvalidRequestError("Structured output needs an end-of-sequence token, and this model names none.")
        return GrammarCompiler(tokenizer, self._end_ids, self.engine.info.vocab_size)

    @functools.cached_property
    def _end_ids(self) -> list[int]:
        """The ids that end a chat's turn or a grammar: the config's, and the tokeniser's own."""
        info = self.engine.info
        ends = dict.fromkeys([*info.eos_token_ids, *self.frontend.end_of_turn_ids])
        return [token_id for token_id in ends if token_id < info.vocab_size]

    def load_grammars(self) -> None:
        """Have the engine and the sandbox index the vocabulary. That takes a second, so a server asks early."""
        if not self._has_vocabulary:
            self.engine.set_vocabulary(self._grammars.vocabulary)
            self._has_vocabulary = True
            self._grammars.load()

    def submit(self, replies: Iterable[Reply], listener: Listener | None = None) -> None:
        """Hand prepared replies to the engine. `deliver` then calls the listener with each delta."""
        for reply in replies:
            if reply.request.constraint is not None:
                self.load_grammars()
            self._running[reply.request.id] = reply, listener
            self.engine.submit(reply.request)

    def cancel(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            if self._running.pop(reply.request.id, None):
                self.engine.cancel(reply.request.id)

    def deliver(self, events: Iterable[RequestEvent]) -> None:
        """Feed the engine's events to their replies."""
        running = self._running
        for event in events:
            if (entry := running.get(event.request_id)) is None:
                continue  # it was cancelled while this event was under way
            reply, listener = entry
            delta = reply.feed(event)
            if delta.finish_reason:
                del running[event.request_id]
                if not event.finish_reason:
                    self.engine.cancel(event.request_id)
            if listener is not None:
                listener(reply, delta)

    def run(
        self, groups: Iterable[Sequence[Reply]], listener: Listener | None = None, window: int | None = None
    ) -> None:
        """Generate in this thread until all is done, taking the next group while under `window` replies run.

        On any exception, Ctrl-C included, the rest is cancelled and the engine stays usable.
        """
        waiting = iter(groups)
        with _deferred_interrupt() as interrupts:
            try:
                while not interrupts:
                    while (window is None or self.num_unfinished < window) and (
                        group := next(waiting, None)
                    ) is not None:
                        self.submit(group, listener)
                    if not self._running:
                        return
                    self.deliver(self.engine.poll())
            finally:
                with contextlib.suppress(EngineDeadError):
                    self.cancel(self.unfinished)


def check_options(options: EngineOptions) -> None:
    """Reads the options that a session will, so that a fault in them shows before the weights load."""
    RequestDefaults.of(options)
    max_pictures(options)
    PictureSources(options)


@contextlib.contextmanager
def command_session(options: EngineOptions) -> Iterator[Session]:
    """A session for a command or benchmark, which owns its process and so may tune the garbage collector."""
    with Session.start(options) as session:
        gc.freeze()  # a full collection walks all of torch, and would stall dozens of steps
        try:
            yield session
        finally:
            gc.unfreeze()  # or closing could not free the model


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """Holds a first Ctrl-C until the block ends, since one inside a step would leave the engine half updated."""
    interrupts: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupts
        return

    def note(number: int, frame: object) -> None:
        if interrupts:
            raise KeyboardInterrupt
        interrupts.append(number)

    signal.signal(signal.SIGINT, note)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt
