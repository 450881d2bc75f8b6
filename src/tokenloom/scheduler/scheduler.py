"""Decides what each step computes. A pure state machine: no tensors, clocks or I/O.

Step N+1 is planned before step N is committed, so a plan never depends on the tokens that are still on their way.
Pages and slots can be handed on at once all the same, because the device runs the steps in order.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import msgspec

from tokenloom.core.protocol import EngineRequest, EngineStats, FinishReason
from tokenloom.scheduler.paging import PageUpdate, Paging
from tokenloom.scheduler.pool import PagePool
from tokenloom.scheduler.sequence import Hit, SequenceState

_BUDGET_BESIDE_STREAMS = 4096  # every running stream waits for the step's prompt tokens
_OVERTAKERS = 256  # how far into the queue to look for short prompts
_LOOKED_UP = 65536  # and, roughly, for how many of their tokens a step searches the prefix cache


@dataclass(frozen=True)
class Limits:
    pages: int
    max_num_seqs: int
    max_step_tokens: int
    paging: Paging
    states: int = 0  # recurrent ones; at least two for each request that may run
    prefix_caching: bool = True
    costly_context: float = math.inf  # the context at which attention doubles what a prompt token costs


class Chunk(NamedTuple):
    sequence: SequenceState
    slot: int
    start: int
    end: int
    samples: bool


class Draw(NamedTuple):
    """A request that samples in this step."""

    sequence: SequenceState
    slot: int
    most: int = 1  # the tokens that it has room for


@dataclass
class StepPlan:
    admitted: list[SequenceState] = field(default_factory=list)
    page_updates: list[PageUpdate] = field(default_factory=list)
    decodes: list[Draw] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)  # the decodes, then the chunks that sample

    @property
    def rows(self) -> int:
        return len(self.decodes) + sum(chunk.end - chunk.start for chunk in self.chunks)


class Progress(NamedTuple):
    sequence: SequenceState
    draw: int | None  # its index in the plan's draws
    token_ids: list[int]
    finish_reason: FinishReason | None


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.state_pool = PagePool(limits.states)
        self.sequences: dict[str, SequenceState] = {}
        self._waiting: deque[SequenceState] = deque()
        self._running: list[SequenceState] = []  # the oldest first
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._counts = EngineStats(total_pages=limits.pages)
        self._short_of_pages = False  # in the step being planned
        self._refused: tuple[SequenceState, int] | None = None  # who last found too few pages, and how many there were

    def stats(self) -> EngineStats:
        used = self.pool.total - self.pool.available
        return msgspec.structs.replace(
            self._counts, running=len(self._running), waiting=len(self._waiting), used_pages=used
        )

    def add(self, request: EngineRequest) -> None:
        assert request.id not in self.sequences
        self.sequences[request.id] = SequenceState(request, self.pool, self.state_pool, self.limits.paging)
        self._waiting.append(self.sequences[request.id])

    def cancel(self, request_id: str) -> None:
        if request_id in self.sequences:
            self._end(self.sequences[request_id])

    def decoding_slots(self) -> list[int]:
        return [sequence.slot for sequence in self._running if sequence.decoding and sequence.slot is not None]

    def plan_step(self, width: int = 1, others_decode: bool = False) -> StepPlan:
        """A request that decodes gets room for `width` tokens. Other data-parallel groups wait for this step too."""
        plan = StepPlan()
        self._short_of_pages = False
        self._plan_decodes(plan, width)
        budget = float(self.limits.max_step_tokens - len(plan.decodes))
        if plan.decodes or others_decode:
            budget = min(budget, _BUDGET_BESIDE_STREAMS)
        prefilling = [s for s in self._running if not s.decoding and s.scheduled < len(s.tokens)]
        if prefilling:
            prefilling.sort(key=lambda s: len(s.tokens) - s.scheduled > budget / 2)  # what is nearly done goes first
            budget -= self._admit_short_prompts(plan, budget / 2)
        for sequence in prefilling:
            if sequence.slot is not None and budget >= 1:
                budget -= self._plan_chunk(plan, sequence, budget)
        while self._waiting and budget >= 1 and (spent := self._admit_first(plan, budget)):
            budget -= spent
        return plan

    def commit(self, plan: StepPlan, token_ids: Sequence[list[int]], width: int = 1) -> list[Progress]:
        """Take in a step's results: for each draw, from one to `width` tokens."""
        progress = []
        for index, (draw, tokens) in enumerate(zip(plan.draws, token_ids, strict=True)):
            sequence = draw.sequence
            if sequence.ended:
                continue
            sequence.unconfirmed -= draw.most
            tokens, reason = sequence.extend(tokens)
            if sequence.slot is not None and self.limits.prefix_caching:
                sequence.publish(len(sequence.tokens) - 1)
            progress.append(Progress(sequence, index, tokens, reason))
        generated = sum(len(item.token_ids) for item in progress)
        self._counts.generated_tokens += generated
        if width > 1:
            self._counts.draft_steps += len(progress)
            self._counts.drafted_tokens += len(progress) * (width - 1)
            self._counts.accepted_tokens += generated - len(progress)
        for chunk in plan.chunks:
            if chunk.end == chunk.sequence.max_length and not chunk.sequence.ended:  # max_tokens is 0
                progress.append(Progress(chunk.sequence, None, [], "length"))
        for item in progress:
            if item.finish_reason:
                self._end(item.sequence)
        return progress

    def _plan_decodes(self, plan: StepPlan, width: int) -> None:
        for sequence in self._running:  # preemption only shortens the list behind this one
            if not sequence.decoding or len(sequence.tokens) + sequence.unconfirmed >= sequence.max_length:
                continue
            if len(plan.decodes) == self.limits.max_step_tokens:
                return
            end = len(sequence.tokens) - 1 + sequence.unconfirmed + width
            if sequence.has_room(end) or self._reserve(plan, sequence, end):
                sequence.scheduled = end
                plan.decodes.append(self._draw(plan, sequence, width))

    def _plan_chunk(self, plan: StepPlan, sequence: SequenceState, budget: float) -> float:
        """Returns the budget that it spent."""
        start = sequence.scheduled
        end = self._chunk_end(sequence, start, budget)
        end = sequence.states.chunk_end(start, end) if sequence.states else end
        if not self._reserve(plan, sequence, end):
            return 0.0
        sequence.scheduled = end
        if self.limits.prefix_caching:
            sequence.publish(end)  # already now: a step writes all its keys before it reads any
        sequence.decoding = end == len(sequence.tokens) < sequence.max_length
        assert sequence.slot is not None
        plan.chunks.append(Chunk(sequence, sequence.slot, start, end, sequence.decoding))
        if sequence.decoding:
            self._draw(plan, sequence)
        return (end - start) * self._token_cost(start)

    def _draw(self, plan: StepPlan, sequence: SequenceState, most: int = 1) -> Draw:
        assert sequence.slot is not None
        plan.draws.append(Draw(sequence, sequence.slot, most))
        sequence.unconfirmed += most
        return plan.draws[-1]

    def _token_cost(self, position: int) -> float:
        return 1 + position / self.limits.costly_context

    def _chunk_end(self, sequence: SequenceState, start: int, budget: float) -> int:
        affordable = budget / self._token_cost(start)
        # A chunk is a little shorter than the budget allows rather than ragged: kernels work in tiles.
        length = int(affordable) // 128 * 128 if affordable >= 512 else max(1, int(affordable))
        return len(sequence.tokens) if len(sequence.tokens) - start <= affordable else start + length

    def _admit_short_prompts(self, plan: StepPlan, budget: float) -> float:
        """While a long prompt prefills, those that this step can finish go ahead of it."""
        spent, looked_up = 0.0, 0
        for sequence in list(islice(self._waiting, _OVERTAKERS)):
            if sequence.least_cost > budget - spent or not self._may_admit(sequence):
                continue
            if looked_up > _LOOKED_UP:
                break
            looked_up += len(sequence.tokens)
            hit = self._find_hit(sequence)
            sequence.least_cost = (len(sequence.tokens) - hit.tokens) * self._token_cost(hit.tokens)
            if sequence.least_cost <= budget - spent:
                if not (cost := self._admit(plan, sequence, hit, budget - spent)):
                    sequence.least_cost = math.inf  # too few pages: it waits for its turn
                spent += cost
        return spent

    def _admit_first(self, plan: StepPlan, budget: float) -> float:
        sequence = self._waiting[0]
        if not self._may_admit(sequence):
            return 0.0
        # Looking up a long prefix in every step would make steps slow, so wait for something to change.
        if self._refused and self._refused[0] is sequence and self.pool.available <= self._refused[1] and self._running:
            return 0.0
        spent = self._admit(plan, sequence, self._find_hit(sequence), budget)
        self._refused = None if spent else (sequence, self.pool.available)
        return spent

    def _may_admit(self, sequence: SequenceState) -> bool:
        return bool(self._free_slots) and not self._short_of_pages and not sequence.unconfirmed

    def _find_hit(self, sequence: SequenceState) -> Hit:
        owes_prompt_logprobs = sequence.request.prompt_logprobs is not None and not sequence.generated
        usable = self.limits.prefix_caching and not owes_prompt_logprobs
        return sequence.find_hit(len(sequence.tokens) - 1 if usable else 0)  # the last token must give logits

    def _admit(self, plan: StepPlan, sequence: SequenceState, hit: Hit, budget: float) -> float:
        headroom = len(self._running) * len(self.limits.paging.windows)  # or the newcomer is preempted at once
        needed = sequence.pages_to_start(hit, self._chunk_end(sequence, hit.tokens, budget))
        if needed + headroom > self.pool.available:
            return 0.0
        self._waiting.remove(sequence)
        self._running.append(sequence)
        sequence.start(self._free_slots.pop(), hit, keeps_snapshots=self.limits.prefix_caching)
        plan.admitted.append(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit.tokens
            self._counts.prompt_tokens += sequence.prompt_length
            self._counts.cached_tokens += hit.tokens
        return self._plan_chunk(plan, sequence, budget)

    def _reserve(self, plan: StepPlan, sequence: SequenceState, end: int) -> bool:
        """Newer requests give way to older ones. One that finds none newer sits this step out."""
        while not sequence.reserve(end):
            self._short_of_pages = True
            planned = {draw.sequence for draw in plan.draws} | {chunk.sequence for chunk in plan.chunks}
            newer = [s for s in self._running[self._running.index(sequence) + 1 :] if s not in planned]
            if not newer:
                return False
            self._stop_running(newer[-1])
            self._waiting.appendleft(newer[-1])
            self._counts.preemptions += 1
        plan.page_updates += sequence.take_page_updates()
        return True

    def _stop_running(self, sequence: SequenceState) -> None:
        self._running.remove(sequence)
        self._free_slots.append(sequence.release())
        self._refused = None

    def _end(self, sequence: SequenceState) -> None:
        if sequence.slot is None:
            self._waiting.remove(sequence)
        else:
            self._stop_running(sequence)
        sequence.ended = True
        del self.sequences[sequence.request.id]
