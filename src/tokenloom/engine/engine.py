"""One rank's step loop. Each step is launched before the results of the one before are read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tokenloom.core.protocol import EngineInfo, EngineRequest, RequestEvent, TokenLogprobs
from tokenloom.engine.constraints import Constraints
from tokenloom.parallel.collectives import Communicator
from tokenloom.runner.logprobs import pack_logprobs, unpack_logprobs
from tokenloom.runner.model_runner import Forward, ModelRunner, StepShape
from tokenloom.runner.sampler import Sampler
from tokenloom.runner.speculation.verifier import DROPPED
from tokenloom.runner.transfer import Download
from tokenloom.scheduler.pacer import Pacer
from tokenloom.scheduler.scheduler import Chunk, Limits, Scheduler, StepPlan


@dataclass
class _Launched:
    plan: StepPlan
    width: int
    prompt_scores: Sequence[tuple[Chunk, Download]]
    outcome: Download | None = None
    logprobs: Download | None = None


class Engine:
    """The ranks of an attention group get the same requests and draw the same tokens, so they make the same plans."""

    def __init__(
        self,
        info: EngineInfo,
        limits: Limits,
        runner: ModelRunner,
        sampler: Sampler,
        pacer: Pacer | None,
        peers: Communicator,
    ) -> None:
        """`peers` holds one rank of each data-parallel group, on the CPU."""
        self.info = info
        self.scheduler = Scheduler(limits)
        self.constraints = Constraints(info.vocab_size)
        self.runner = runner
        self._transfers = runner.slots.transfers
        self.device = self._transfers.device
        self._sampler = sampler
        self._pacer = pacer
        self._peers = peers
        self._others_decode = False  # as of the last step
        self._launched: _Launched | None = None
        self._prompt_logprobs: dict[str, list[TokenLogprobs]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.sequences) or self._launched is not None

    def add(self, request: EngineRequest) -> None:
        self.scheduler.add(self._sampler.seeded(request))
        self.constraints.add(request)
        if request.prompt_logprobs is not None:
            self._prompt_logprobs[request.id] = []

    def cancel(self, request_id: str) -> None:
        self.scheduler.cancel(request_id)
        self.constraints.remove(request_id)
        self._prompt_logprobs.pop(request_id, None)

    def reset(self) -> None:
        """Forget every request and every cached prefix."""
        abandoned = list(self.scheduler.sequences)
        self.scheduler = Scheduler(self.scheduler.limits)
        self._launched = None
        for request_id in abandoned:
            self.cancel(request_id)

    @torch.inference_mode()
    def step(self) -> list[RequestEvent]:
        """Launch one step, and return the events of the step before it."""
        events = self._end_failed_grammars()
        width = self._pacer.width(self.scheduler.decoding_slots()) if self._pacer else 1
        plan = self.scheduler.plan_step(width, self._others_decode)
        shape = self._agree(plan, width)
        launched = None
        if any(shape.group_rows):
            self._sampler.admit(plan.admitted)
            if self._pacer:
                self._pacer.admit(plan.admitted)
            constrained = self.constraints.apply_to(plan.draws)
            forward = self.runner.forward(plan, shape, wants_drafts=constrained)
            masks = None
            if constrained:  # a mask needs the last token; the forward pass runs meanwhile
                events += self._collect()
                drafts = forward.drafts.tolist() if forward.drafts else [[]] * len(plan.draws)
                masks = self.constraints.masks(plan.draws, drafts)
            launched = self._sample(plan, shape.width, forward, masks)
        events += self._collect()
        self._launched = launched
        return events

    def _agree(self, plan: StepPlan, width: int) -> StepShape:
        """Drafts are verified only in steps without prompts, and only as many as every group has room for."""
        wishes = [[plan.rows, len(plan.chunks), width * bool(plan.decodes)]]
        if self._peers.size > 1:
            wishes = self._peers.all_gather(torch.tensor(wishes)).tolist()
            self._others_decode = any(width for _, _, width in wishes)
        prefills = any(chunks for _, chunks, _ in wishes)
        width = 1 if prefills else min((width for _, _, width in wishes if width), default=1)
        return StepShape([rows for rows, _, _ in wishes], prefills, width)

    def _sample(self, plan: StepPlan, width: int, forward: Forward, masks: np.ndarray | None) -> _Launched:
        launched = _Launched(plan, width, forward.prompt_scores)
        if not plan.draws:
            forward.settle(forward.positions)  # no tokens, but a drafter must see the prompts and join the collectives
            return launched
        allowed = None if masks is None else self._transfers.upload(masks, np.int32)
        token_ids = self._sampler.sample(plan.draws, forward.logits, forward.slots, forward.positions, allowed)
        outcome = forward.settle(token_ids)
        launched.outcome = self._transfers.download(outcome)
        if width > 1:
            self._sampler.forget(plan.draws, forward.slots, token_ids, outcome[:, :width])
        wanted = [top for draw in plan.draws if (top := draw.sequence.request.logprobs) is not None]
        if wanted:
            launched.logprobs = self._transfers.download(pack_logprobs(forward.logits, token_ids, max(wanted)))
        return launched

    def _collect(self) -> list[RequestEvent]:
        launched, self._launched = self._launched, None
        if launched is None:
            return []
        for chunk, scores in launched.prompt_scores:
            request = chunk.sequence.request
            if request.id in self._prompt_logprobs:  # by position, since preemption repeats chunks
                entries = [unpack_logprobs(row, request.prompt_logprobs or 0) for row in scores.tolist()]
                self._prompt_logprobs[request.id][chunk.start :] = entries
        token_ids, width = self._read_outcome(launched), launched.width
        logprobs = launched.logprobs.tolist() if launched.logprobs else []
        events = []
        for sequence, draw, new_ids, finish_reason in self.scheduler.commit(launched.plan, token_ids, width):
            request = sequence.request
            event = RequestEvent(request.id, new_ids, sequence.cached_tokens or 0, finish_reason)
            if request.logprobs is not None:
                rows = [] if draw is None else logprobs[draw * width : draw * width + len(new_ids)]
                event.logprobs = [unpack_logprobs(row, request.logprobs) for row in rows]
            if request.prompt_logprobs is not None:
                event.prompt_logprobs = self._prompt_logprobs.pop(request.id, None)
            if finish_reason:
                self.constraints.remove(request.id)
            elif request.constraint is not None:
                self.constraints.accept(request.id, new_ids)
            events.append(event)
        return events

    def _read_outcome(self, launched: _Launched) -> list[list[int]]:
        """Each draw's tokens."""
        rows = launched.outcome.tolist() if launched.outcome else []
        if self._pacer is None:
            return rows
        for draw, row in zip(launched.plan.decodes, rows, strict=False):
            if draw.sequence.slot is not None:
                self._pacer.record(draw.slot, launched.width, row[-1])
        return [[token for token in row[:-1] if token != DROPPED] for row in rows]

    def _end_failed_grammars(self) -> list[RequestEvent]:
        failures = list(self.constraints.failures.items())
        for request_id, _ in failures:
            self.cancel(request_id)
        return [RequestEvent(request_id, [], finish_reason="error", error=error) for request_id, error in failures]
