"""What the scheduler and the runner say to each other. It is plain data: it can be logged, hashed, sent or made up."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.core.protocol import EngineRequest, TokenLogprobs


class Admission(NamedTuple):
    """A request that takes a slot in this step: a new one, or one that resumes after preemption."""

    slot: int
    request: EngineRequest
    output_token_ids: Sequence[int] = ()  # what it generated before it was preempted
    adapter_slot: int = 0  # where the device keeps `request.adapter`, from 1 to --max-loras; 0 is the base model

    @property
    def token_ids(self) -> list[int]:
        return [*self.request.prompt_token_ids, *self.output_token_ids]


class BlockTableUpdate(NamedTuple):
    """New entries for one slot's row of a cache group's block table, from column `first` on."""

    group: int
    slot: int
    first: int
    pages: list[int]


class PrefillChunk(NamedTuple):
    """Consecutive known tokens of one request, from position `start` on."""

    request_id: str
    slot: int
    start: int
    token_ids: list[int]
    next_token_id: int | None = None  # None at the end of the known tokens
    samples: bool = False  # its last token's logits are sampled
    prompt_logprobs: int | None = None  # how many of the likeliest tokens to list at each position, if it is scored
    pools: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def is_last(self) -> bool:
        return self.next_token_id is None

    @property
    def next_token_ids(self) -> list[int]:
        """The token after each of the chunk's, as far as it is known."""
        return self.token_ids[1:] if self.next_token_id is None else [*self.token_ids[1:], self.next_token_id]


class SampleRow(NamedTuple):
    """A request that samples in this step."""

    request_id: str
    slot: int
    max_new_tokens: int = 1  # its pages have room for this many
    logprobs: int | None = None


@dataclass
class Copies:
    """One pool's copies to and from host memory, made in this order. Each maps a host's page to the device's."""

    urgent_stores: dict[int, int] = field(default_factory=dict)  # the step may overwrite these, so it waits for them
    loads: dict[int, int] = field(default_factory=dict)
    stores: dict[int, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.urgent_stores or self.loads or self.stores)


class PlanSize(NamedTuple):
    """What data-parallel groups that share collectives must know of each other's plans."""

    tokens: int
    chunks: int
    decodes: int
    max_query_len: int
    has_pictures: bool


@dataclass
class StepPlan:
    """One step's work. The batch holds the decodes first, then the chunks."""

    number: int = 0
    admitted: list[Admission] = field(default_factory=list)
    block_table_updates: list[BlockTableUpdate] = field(default_factory=list)
    decodes: list[SampleRow] = field(default_factory=list)
    chunks: list[PrefillChunk] = field(default_factory=list)
    sample_rows: list[SampleRow] = field(default_factory=list)  # the decodes, then the chunks that sample
    max_query_len: int = 1  # of each decode: its last token, and the drafts that it has room for
    page_copies: Copies | None = None
    state_copies: Copies | None = None
    has_pictures: bool = False  # in the prompt of any of its chunks

    @property
    def num_tokens(self) -> int:
        """Without drafts."""
        return len(self.decodes) + sum(len(chunk.token_ids) for chunk in self.chunks)

    @property
    def size(self) -> PlanSize:
        return PlanSize(self.num_tokens, len(self.chunks), len(self.decodes), self.max_query_len, self.has_pictures)


class StepShape(NamedTuple):
    """What the data-parallel groups agree on before a step."""

    group_tokens: Sequence[int]  # each group's `StepPlan.num_tokens`
    has_prefill: bool  # in any group
    query_len: int = 1  # of each decode; 1 beside prompts
    is_eager: bool = False  # some group may have to run outside graphs, so all must


class StepOutput(NamedTuple):
    """One step's results, on the host."""

    token_ids: Sequence[list[int]]  # for each sample row, up to `query_len`; none only where it failed
    query_len: int = 1
    draft_matches: Sequence[int] = ()  # for each sample row, if there is a drafter: its leading drafts that were right
    logprobs: Mapping[str, list[TokenLogprobs]] = {}  # by request, for those that asked
    prompt_logprobs: Mapping[str, list[TokenLogprobs]] = {}  # by request, of its chunk's `next_token_ids`
    pooled: Mapping[str, list[float]] = {}  # by request, for chunks that pool and end their prompts
    failed: Collection[str] = ()  # the requests whose logits, after these tokens, were NaN or allowed no token
