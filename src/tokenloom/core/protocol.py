"""What a front end and an engine say to each other. Text never crosses: only token ids, and pictures."""

from typing import Literal, Protocol

import msgspec

from tokenloom.core.control import Control
from tokenloom.core.pictures import Picture, PictureInfo

FinishReason = Literal["stop", "length", "error", "abort"]
PooledTokens = Literal["last", "all"]  # whose hidden states count; where all do, the prefix cache cannot serve

NAN_LOGITS = (
    "The model's logits are NaN or infinite, so no token can be chosen. Its weights or its config may be damaged; "
    "in float16, activations may have overflowed, which --dtype bfloat16 avoids."
)
NEEDS_WEIGHTS = "Nothing is served until a whole update has come."


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """How one request's next token is chosen, with every default filled in."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None


class Constraint(msgspec.Struct, frozen=True):
    """An llguidance grammar for the reply. With `after_token_ids`, text is free until one of those ids has come."""

    grammar: str
    after_token_ids: list[int] = []
    prefix_token_ids: list[int] = []  # the start of the constrained text, where the prompt already holds it


class ThinkingBudget(msgspec.Struct, frozen=True, kw_only=True):
    """Once reasoning has had `max_tokens` tokens, the sequence that ends it is forced."""

    max_tokens: int
    start_token_ids: list[int]
    end_token_ids: list[int]
    is_open: bool = False  # the prompt ends inside reasoning


class Vocabulary(msgspec.Struct, frozen=True):
    """What grammars need of the tokeniser."""

    tokenizer_json: str
    eos_token_ids: list[int]


class EngineRequest(msgspec.Struct, frozen=True, kw_only=True):
    """One sequence to generate, already checked by the session."""

    id: str
    prompt_token_ids: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    min_tokens: int = 0
    stop_token_ids: list[int] = []  # the end-of-sequence ids too, unless they are ignored
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str = ""
    adapter: str = ""  # the key of a loaded LoRA adapter, which differs whenever its weights do
    pictures: tuple[Picture, ...] = ()  # in the prompt's order
    pools: PooledTokens | None = None  # with max_tokens 0: its event has its pooled vector
    constraint: Constraint | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] = []  # a word's last token is barred where the reply ends with its others
    thinking_budget: ThinkingBudget | None = None
    resume_points: tuple[int, ...] = ()  # prompt lengths at which a later request is likely to branch off


class TokenLogprobs(msgspec.Struct, array_like=True, gc=False):
    """One position's log-probabilities, as --logprobs-mode says: the token that stands there, then the likeliest."""

    logprob: float
    rank: int
    top_token_ids: tuple[int, ...]  # not lists, which the garbage collector would have to walk
    top_logprobs: tuple[float, ...]


class RequestEvent(msgspec.Struct, array_like=True):
    """New tokens of one request. A stop token is the last of `token_ids`; a cancelled request gets no last event."""

    request_id: str
    token_ids: list[int]
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # in the first event, from the prompt's second token on
    error: str | None = None
    queue_seconds: float | None = None  # in the first event: from its arrival to its first step
    prefill_seconds: float = 0.0  # and from there to this event
    pooled: list[float] | None = None  # not yet normalised


class EngineStats(msgspec.Struct, array_like=True):
    """The queue and the pool now; the other counts since the start."""

    running: int = 0
    waiting: int = 0
    total_pages: int = 0
    used_pages: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_steps: int = 0  # a request's steps that verified drafts
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    host_cached_tokens: int = 0  # those of `cached_tokens` that came back from host memory
    total_host_pages: int = 0
    used_host_pages: int = 0


class PoolingInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What an engine makes of a prompt that it pools."""

    scores: bool  # a relevance logit, rather than an embedding
    size: int
    normalize: bool
    reads: PooledTokens


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a front end must know to check requests."""

    vocab_size: int
    max_model_len: int  # a request of this length always fits the pool
    max_logprobs: int = 20
    eos_token_ids: list[int] = []
    default_sampling: Sampling = Sampling()
    keeps_states: bool = False  # its prefix cache can resume only where it kept a recurrent state
    generates: bool = True
    pooling: PoolingInfo | None = None
    pictures: PictureInfo | None = None
    no_pictures: str = "this model reads only text"  # why `pictures` is None
    start_up: dict[str, float] = {}  # the seconds of each phase of the first rank's build, in order


class EngineClient(Protocol):
    """An engine in this process or in others. For the latter, one thread may poll while another sends."""

    info: EngineInfo
    stats: EngineStats  # as of the last poll

    def submit(self, request: EngineRequest) -> None: ...

    def cancel(self, request_id: str) -> None:
        """End a request and free its pages. An unknown id is ignored; events already under way may still come."""

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Needed once, before the first request with a constraint."""

    def control(self, command: Control) -> None:
        """Returns once every rank has obeyed, or raises why one could not. It needs nobody to poll meanwhile."""

    def poll(self) -> list[RequestEvent]:
        """The next events, perhaps none. Waits a second at most; raises EngineDeadError once a rank died or hung."""

    def close(self) -> None: ...
