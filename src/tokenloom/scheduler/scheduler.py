"""The scheduler. A pure state machine: no tensors, clocks or I/O.

Step N+1 is planned before step N is committed, so a plan never depends on the tokens that are still on their way.
Pages and slots can be handed on at once all the same, because the device runs the steps in order.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import islice

import msgspec

from tokenloom.core.protocol import NAN_LOGITS, EngineRequest, EngineStats, FinishReason, RequestEvent
from tokenloom.scheduler.adapter_slots import AdapterSlots
from tokenloom.scheduler.chunking import PrefillBudget
from tokenloom.scheduler.host_tier import HostTier, HostTierConfig
from tokenloom.scheduler.pacer import Pacer
from tokenloom.scheduler.page_pool import PagePool
from tokenloom.scheduler.paging import Paging
from tokenloom.scheduler.sequence import PrefixHit, SequenceState
from tokenloom.scheduler.step_plan import Admission, PrefillChunk, SampleRow, StepOutput, StepPlan

_QUEUE_SEARCH = 256  # how far into the queue to look for short prompts, or for adapters that may run
_MOST_TOKENS_LOOKED_UP = 65536  # and, roughly, for how many of their tokens a step searches the prefix cache


@dataclass(frozen=True)
class SchedulerConfig:
    num_pages: int
    max_num_seqs: int
    max_num_batched_tokens: int
    paging: Paging
    num_states: int = 0  # recurrent ones; at least two for each request that may run
    prefix_caching: bool = True
    costly_context: float = math.inf  # the context at which attention doubles what a prompt token costs
    max_adapters: int = 1
    host_tier: HostTierConfig | None = None
    prefilled_after_picture: int = 0  # so many tokens behind a picture run as chunks, even those of the reply


class Scheduler:
    """Continuous batching: picks the requests and the prefill chunks of each step, and preempts when pages run out."""

    def __init__(self, config: SchedulerConfig, pacer: Pacer | None = None) -> None:
        self.config = config
        self.pacer = pacer
        tier = config.host_tier
        self.host_tier = None if tier is None else HostTier(tier, config.num_pages, config.num_states)
        self.pool = self.host_tier.pool if self.host_tier else PagePool(config.num_pages)
        self.state_pool = self.host_tier.state_pool if self.host_tier else PagePool(config.num_states)
        self.sequences: dict[str, SequenceState] = {}
        self._waiting: deque[SequenceState] = deque()
        self._running: list[SequenceState] = []  # the oldest first
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._adapters = AdapterSlots(config.max_adapters)
        self._counts = EngineStats(total_pages=config.num_pages)
        self._next_step = 0
        self._short_of_pages = False  # in the step being planned
        self._refused: tuple[SequenceState, int] | None = None  # who last found too few pages, and how many there were

    def stats(self) -> EngineStats:
        stats = msgspec.structs.replace(self._counts, running=len(self._running), waiting=len(self._waiting))
        stats.used_pages = self.pool.total - self.pool.available
        if self.host_tier is not None:
            host = self.host_tier.pool.host
            stats.total_host_pages, stats.used_host_pages = host.total, host.num_cached
        return stats

    def add(self, request: EngineRequest) -> None:
        assert request.id not in self.sequences
        sequence = SequenceState(request, self._next_step, self.pool, self.state_pool, self.config.paging)
        self.sequences[request.id] = sequence
        self._waiting.append(sequence)

    def cancel(self, request_id: str) -> None:
        if request_id in self.sequences:
            self._finish(self.sequences[request_id])

    def reset_prefix_cache(self) -> None:
        """Forgets every page. Running requests go back to the queue, and compute theirs again."""
        for sequence in reversed(self._running.copy()):
            self._stop_running(sequence)
            self._waiting.appendleft(sequence)
        self._refused = None
        self.pool.uncache_all()
        self.state_pool.uncache_all()

    def plan_step(self, others_decode: bool = False) -> StepPlan:
        """Every request that decodes, then prefill chunks up to the token budget.

        `others_decode` says that streams of other data-parallel groups wait for this step too.
        """
        plan = StepPlan(self._next_step, max_query_len=self._query_len())
        self._next_step += 1
        self._short_of_pages = False
        if self.host_tier is not None and self.host_tier.end_loads():
            self._refused = None  # it may have waited for these pages
        self._plan_decodes(plan)
        if self._waiting or len(plan.decodes) < len(self._running):  # most steps only decode
            self._plan_prefills(plan, others_decode)
        if self.host_tier is not None:
            self.host_tier.plan_copies(plan)
        return plan

    def commit(self, plan: StepPlan, output: StepOutput) -> list[RequestEvent]:
        """Take in a step's results. Those of requests that have ended meanwhile are dropped."""
        ended_in_prompt = self._commit_chunks(plan, output)
        events = []
        for index, (row, token_ids) in enumerate(zip(plan.sample_rows, output.token_ids, strict=True)):
            if (sequence := self._find(row.request_id, plan)) is None:
                continue
            if self.pacer and sequence.slot is not None and index < len(plan.decodes):
                self.pacer.record(row.slot, output.query_len, output.draft_matches[index])
            sequence.num_pending_tokens -= row.max_new_tokens
            token_ids, finish_reason = sequence.extend(token_ids)
            if sequence.slot is not None and self.config.prefix_caching:
                sequence.cache_pages(len(sequence.token_ids) - 1)
            if finish_reason is None and row.request_id in output.failed:
                finish_reason = "error"
            events.append(_event(sequence, token_ids, finish_reason, output))
        self._count_tokens(events, output.query_len)
        events += ended_in_prompt
        for event in events:
            if event.finish_reason:
                self._finish(self.sequences[event.request_id])
        return events

    def _find(self, request_id: str, plan: StepPlan) -> SequenceState | None:
        sequence = self.sequences.get(request_id)
        return sequence if sequence is not None and sequence.first_step <= plan.number else None

    def _commit_chunks(self, plan: StepPlan, output: StepOutput) -> list[RequestEvent]:
        """Keeps the chunks' logprobs, and ends the requests that will not sample: they failed, or max_tokens is 0."""
        events = []
        for chunk in plan.chunks:
            if (sequence := self._find(chunk.request_id, plan)) is None:
                continue
            if sequence.prompt_logprobs is not None:  # by position, since preemption repeats chunks
                sequence.prompt_logprobs[chunk.start :] = output.prompt_logprobs.get(chunk.request_id, [])
            if chunk.request_id in output.failed and not chunk.samples:
                events.append(_event(sequence, [], "error", output))
            elif chunk.end == sequence.max_length:
                events.append(_event(sequence, [], "length", output))
        return events

    def _count_tokens(self, events: list[RequestEvent], query_len: int) -> None:
        generated = sum(len(event.token_ids) for event in events)
        self._counts.generated_tokens += generated
        if query_len > 1:
            self._counts.draft_steps += len(events)
            self._counts.drafted_tokens += len(events) * (query_len - 1)
            self._counts.accepted_tokens += sum(len(event.token_ids[1:]) for event in events)

    def _query_len(self) -> int:
        if self.pacer is None:
            return 1
        return self.pacer.query_len([s.slot for s in self._running if s.is_decoding and s.slot is not None])

    def _plan_decodes(self, plan: StepPlan) -> None:
        for sequence in self._running:  # preemption only shortens the list behind this one
            length = len(sequence.token_ids) + sequence.num_pending_tokens
            if not sequence.is_decoding or length >= sequence.max_length:
                continue
            if len(plan.decodes) == self.config.max_num_batched_tokens:
                return
            end = length - 1 + plan.max_query_len
            if end <= sequence.num_reserved_tokens or self._reserve(plan, sequence, end):
                sequence.num_computed_tokens = end
                plan.decodes.append(self._plan_sample(plan, sequence, plan.max_query_len))

    def _plan_prefills(self, plan: StepPlan, others_decode: bool) -> None:
        tokens, decodes = self.config.max_num_batched_tokens, len(plan.decodes)
        budget = PrefillBudget(tokens, decodes, decodes > 0 or others_decode, self.config.costly_context)
        prefilling = [s for s in self._running if not s.is_decoding and s.num_computed_tokens < len(s.token_ids)]
        if prefilling:  # what is nearly done goes first
            prefilling.sort(key=lambda s: len(s.token_ids) - s.num_computed_tokens > budget.left / 2)
            self._admit_short_prompts(plan, budget)
        for sequence in prefilling:
            if sequence.slot is not None and budget.left >= 1:
                self._plan_chunk(plan, sequence, budget)
        while budget.left >= 1 and self._admit_first(plan, budget):
            pass

    def _plan_chunk(self, plan: StepPlan, sequence: SequenceState, budget: PrefillBudget) -> None:
        """Chunked prefill: the next piece of a prompt."""
        start, known = sequence.num_computed_tokens, sequence.token_ids
        is_loading = self.host_tier is not None and self.host_tier.is_loading(sequence)
        end = start if is_loading else budget.chunk_end(sequence, start)
        if not self._reserve(plan, sequence, end) or end == start:
            return
        budget.spend(sequence, start, end)
        sequence.num_computed_tokens = end
        if self.config.prefix_caching:
            sequence.cache_pages(end)  # already now: a step writes all its keys before it reads any
        samples, pictures = end == len(known) < sequence.max_length, sequence.request.pictures
        is_near_picture = bool(pictures) and end < pictures[-1].end + self.config.prefilled_after_picture
        sequence.is_decoding = samples and not is_near_picture
        assert sequence.slot is not None
        chunk = PrefillChunk(
            sequence.request.id,
            sequence.slot,
            start,
            known[start:end],
            next_token_id=known[end] if end < len(known) else None,
            samples=samples,
            prompt_logprobs=None if sequence.prompt_logprobs is None else sequence.request.prompt_logprobs,
            pools=sequence.request.pools is not None,
        )
        plan.chunks.append(chunk)
        if chunk.samples:
            self._plan_sample(plan, sequence, 1)

    def _plan_sample(self, plan: StepPlan, sequence: SequenceState, max_new_tokens: int) -> SampleRow:
        assert sequence.slot is not None
        row = SampleRow(sequence.request.id, sequence.slot, max_new_tokens, sequence.request.logprobs)
        plan.sample_rows.append(row)
        sequence.num_pending_tokens += max_new_tokens
        return row

    def _admit_short_prompts(self, plan: StepPlan, budget: PrefillBudget) -> None:
        """While a long prompt prefills, those that half of this step can finish go ahead of it."""
        kept, looked_up = budget.left / 2, 0
        for sequence in list(islice(self._waiting, _QUEUE_SEARCH)):
            if sequence.prefill_cost > budget.left - kept or not self._may_admit(sequence):
                continue
            if looked_up > _MOST_TOKENS_LOOKED_UP:
                break
            looked_up += len(sequence.token_ids)
            hit = self._find_prefix(sequence, budget)
            sequence.prefill_cost = (len(sequence.token_ids) - hit.num_tokens) * budget.charge(hit.num_tokens)
            if sequence.prefill_cost <= budget.left - kept and not self._admit(plan, sequence, hit, budget):
                sequence.prefill_cost = math.inf  # it waits for its turn

    def _admit_first(self, plan: StepPlan, budget: PrefillBudget) -> bool:
        queue = islice(self._waiting, _QUEUE_SEARCH if self._free_slots else 0)
        sequence = next((s for s in queue if self._adapters.may_run(s.request.adapter, self._next_step)), None)
        if sequence is None or not self._may_admit(sequence):
            return False
        # Looking up a long prefix in every step would make steps slow, so wait for something to change.
        if self._refused and self._refused[0] is sequence and self.pool.available <= self._refused[1] and self._running:
            return False
        is_admitted = self._admit(plan, sequence, self._find_prefix(sequence, budget), budget)
        self._refused = None if is_admitted else (sequence, self.pool.available)
        return is_admitted

    def _may_admit(self, sequence: SequenceState) -> bool:
        has_room = bool(self._free_slots) and not self._short_of_pages and not sequence.num_pending_tokens
        return has_room and self._adapters.may_run(sequence.request.adapter, self._next_step)

    def _find_prefix(self, sequence: SequenceState, budget: PrefillBudget) -> PrefixHit:
        """The last token is always computed, for its logits; and all of a prompt whose every position is read."""
        usable = self.config.prefix_caching and sequence.prompt_logprobs is None and sequence.request.pools != "all"
        limit = len(sequence.token_ids) - 1 if usable else 0
        hit = sequence.find_prefix(limit)
        if self.host_tier is None:
            return hit
        longer = sequence.find_prefix(limit, on_host_too=True)
        gained = longer.num_tokens - hit.num_tokens
        if self.host_tier.load_time(longer) >= gained * budget.token_cost(hit.num_tokens + gained // 2):
            return hit  # computing is faster
        return longer._replace(num_host_tokens=gained)

    def _admit(self, plan: StepPlan, sequence: SequenceState, hit: PrefixHit, budget: PrefillBudget) -> bool:
        host_tier = self.host_tier if hit.num_host_tokens else None
        headroom = len(self._running) * len(self.config.paging.windows)  # or the newcomer is preempted at once
        needed = sequence.pages_to_start(hit, budget.chunk_end(sequence, hit.num_tokens))
        if needed + headroom > self.pool.available or (host_tier is not None and host_tier.is_on_its_way(hit)):
            return False
        self._waiting.remove(sequence)
        self._running.append(sequence)
        slot, request = self._free_slots.pop(), sequence.request
        if host_tier is None:
            sequence.start(slot, hit, takes_snapshots=self.config.prefix_caching)
        else:
            host_tier.start(sequence, slot, hit)
        adapter_slot = self._adapters.take(request.adapter)
        plan.admitted.append(Admission(slot, request, sequence.token_ids[sequence.prompt_length :], adapter_slot))
        if self.pacer:
            self.pacer.admit(slot)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = hit.num_tokens
            self._counts.prompt_tokens += sequence.prompt_length
            self._counts.cached_tokens += hit.num_tokens
            self._counts.host_cached_tokens += hit.num_host_tokens
        self._plan_chunk(plan, sequence, budget)
        return True

    def _reserve(self, plan: StepPlan, sequence: SequenceState, end: int) -> bool:
        """Pages up to `end`, for which newer requests are preempted. One that finds none newer sits this step out."""
        while not sequence.reserve(end):
            self._short_of_pages = True
            planned = {row.slot for row in plan.decodes} | {chunk.slot for chunk in plan.chunks}
            newer = [s for s in self._running[self._running.index(sequence) + 1 :] if s.slot not in planned]
            if not newer:
                return False
            self._preempt(newer[-1])
        plan.block_table_updates += sequence.take_block_table_updates()
        return True

    def _preempt(self, sequence: SequenceState) -> None:
        """Preemption by recomputation: it gives up its pages, and resumes from what the prefix cache still has."""
        self._stop_running(sequence)
        self._waiting.appendleft(sequence)
        self._counts.preemptions += 1

    def _stop_running(self, sequence: SequenceState) -> None:
        self._running.remove(sequence)
        self._adapters.release(sequence.request.adapter)
        if self.host_tier is not None:
            self.host_tier.drop_loads(sequence)
        self._free_slots.append(sequence.release())
        self._refused = None

    def _finish(self, sequence: SequenceState) -> None:
        if sequence.slot is None:
            self._waiting.remove(sequence)
        else:
            self._stop_running(sequence)
        del self.sequences[sequence.request.id]


def _event(
    sequence: SequenceState, token_ids: list[int], finish_reason: FinishReason | None, output: StepOutput
) -> RequestEvent:
    request = sequence.request
    event = RequestEvent(request.id, token_ids, sequence.num_cached_tokens or 0, finish_reason)
    if request.logprobs is not None:
        event.logprobs = output.logprobs.get(request.id, [])[: len(token_ids)]
    event.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
    if request.pools is not None:
        event.pooled = output.pooled.get(request.id)
    if finish_reason == "error":
        event.error = NAN_LOGITS
    return event
