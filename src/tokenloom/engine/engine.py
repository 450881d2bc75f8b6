"""One rank's step loop: plan, forward, sample, commit."""

import logging
import random
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from tokenloom.core.control import Control
from tokenloom.core.protocol import NAN_LOGITS, EngineInfo, EngineRequest, EngineStats, FinishReason, RequestEvent
from tokenloom.engine.commands import Commands
from tokenloom.engine.constraints import Constraints
from tokenloom.engine.request_clock import RequestClock
from tokenloom.parallel.world import World
from tokenloom.runner.model_runner import ModelRunner
from tokenloom.runner.pending_step import PendingStep
from tokenloom.runner.picture_queue import PictureQueue
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.scheduler.step_plan import PlanSize, StepPlan, StepShape

logger = logging.getLogger(__name__)


class Engine:
    """Joins a scheduler to a model runner. Each step is launched before the results of the one before are read.

    The ranks of a tensor-parallel group each have an engine. They get the same requests and draw the same tokens, so
    they make the same plans.
    """

    def __init__(
        self, info: EngineInfo, scheduler: Scheduler, runner: ModelRunner, commands: Commands, world: World, seed: int
    ) -> None:
        self.info = info
        self.scheduler = scheduler
        self.runner = runner
        self.world = world
        self._commands = commands
        layout = runner.executor.plan.layout
        same_requests = world.groups(layout.partition(layout.tensor_parallel), "gloo")
        self.constraints = Constraints(info.vocab_size, same_requests)
        self.pictures = PictureQueue(runner.pictures, same_requests)
        self._seeds = random.Random(seed + world.rank_info.rank // layout.tensor_parallel)
        self._logs_errors = world.rank_info.rank % layout.tensor_parallel == 0
        self._others_decode = False  # as of the last step
        self._clock = RequestClock()
        self._pending: PendingStep | None = None
        self._parked: dict[str, EngineRequest] = {}  # they came during a pause
        self._unsent: list[RequestEvent] = []  # they arose between two steps

    @property
    def is_busy(self) -> bool:
        has_requests = self.scheduler.sequences or self.constraints.compiling or self.pictures.held
        return bool(self._unsent or self._pending or (has_requests and not self._commands.holds_steps))

    def stats(self) -> EngineStats:
        stats = self.scheduler.stats()
        stats.waiting += len(self.constraints.compiling) + len(self.pictures.held) + len(self._parked)
        return stats

    def add(self, request: EngineRequest) -> None:
        if request.sampling.seed is None:  # it gets one now, so that it draws the same tokens after preemption
            request = replace(request, sampling=replace(request.sampling, seed=self._seeds.getrandbits(63)))
        self._clock.note_arrival(request.id)
        if self._commands.pause is None:
            self._queue(request)
        else:
            self._parked[request.id] = request

    def _queue(self, request: EngineRequest) -> None:
        if self.constraints.add(request) and self.pictures.add(request):
            self.scheduler.add(request)

    def cancel(self, request_id: str) -> None:
        self.scheduler.cancel(request_id)
        self._parked.pop(request_id, None)
        self._clock.forget(request_id)
        self.pictures.remove(request_id)
        self.constraints.remove(request_id)

    def control(self, command: Control) -> None:
        """All ranks call it between the same two steps."""
        with torch.inference_mode():
            self._unsent += self._commit()
        self._commands.obey(command, self)
        while self._parked and self._commands.pause is None:
            self._queue(self._parked.pop(next(iter(self._parked))))

    def end_requests(self, reason: FinishReason, error: str | None = None) -> None:
        for request_id in self._request_ids():
            self.cancel(request_id)
            self._unsent.append(RequestEvent(request_id, [], finish_reason=reason, error=error))

    def _request_ids(self) -> list[str]:
        return [*self.scheduler.sequences, *self.constraints.compiling, *self.pictures.held, *self._parked]

    def reset(self) -> None:
        """Forget every request and every cached prefix."""
        for request_id in self._request_ids():
            self.constraints.remove(request_id)
            self.pictures.remove(request_id)
        self._parked, self._unsent = {}, []
        self.scheduler = Scheduler(self.scheduler.config, self.scheduler.pacer)
        self._clock = RequestClock()
        self._pending = None

    def step(self) -> list[RequestEvent]:
        """For a rank alone. Several ranks compare their plans between the two halves."""
        plan = self.plan()
        return self.run(plan, [plan.size])

    def plan(self) -> StepPlan:
        if self._commands.holds_steps:
            return StepPlan()
        if (refusal := self._commands.refusal) is not None:
            self.end_requests("error", refusal)
        self._release_held_requests()
        plan = self.scheduler.plan_step(self._others_decode)
        self._clock.note_admissions(plan.admitted)
        plan.has_pictures = any(self.scheduler.sequences[chunk.request_id].request.pictures for chunk in plan.chunks)
        return plan

    @torch.inference_mode()
    def run(self, plan: StepPlan, sizes: Sequence[PlanSize]) -> list[RequestEvent]:
        """Launch one step, and return the events of the step before it. `sizes` has each data-parallel group's."""
        shape, unsent, self._unsent = self._agree(sizes), self._unsent, []
        if not any(shape.group_tokens):
            self.runner.run_without_tokens(plan)
            return unsent + self._commit()

        is_constrained = self.constraints.apply_to(plan.sample_rows)
        step = self.runner.forward(plan, shape, fetch_drafts=is_constrained)
        events, masks = [], None
        if is_constrained:  # a mask needs the last token; the forward pass runs meanwhile
            events = self._commit()
            masks = self.constraints.masks(plan.sample_rows, step.draft_token_ids())
        self.runner.sample(step, masks)
        events += self._commit()
        self._pending = step
        return unsent + events

    def _release_held_requests(self) -> None:
        """A request waits for its grammar, then for its pictures. One whose picture cannot be read ends here."""
        is_idle = not self.scheduler.sequences
        compiled = [request for request in self.constraints.take_compiled(is_idle) if self.pictures.add(request)]
        ready, unreadable = self.pictures.take_ready(is_idle and not compiled and self._pending is None)
        for request in (*compiled, *ready):
            self.scheduler.add(request)
        for event in unreadable:
            self.cancel(event.request_id)
        self._unsent += unreadable

    def _agree(self, sizes: Sequence[PlanSize]) -> StepShape:
        """Drafts are verified only in steps without prompts, and only as many as every group has room for."""
        query_lens = [size.max_query_len for size in sizes if size.decodes]
        has_prefill = any(size.chunks for size in sizes)
        self._others_decode = len(sizes) > 1 and bool(query_lens)
        query_len = 1 if has_prefill else min(query_lens, default=1)
        is_eager = len(sizes) > 1 and any(size.has_pictures for size in sizes)
        return StepShape([size.tokens for size in sizes], has_prefill, query_len, is_eager)

    def _commit(self) -> list[RequestEvent]:
        """Waits for the pending step, if there is one, and hands its results to the scheduler."""
        step, self._pending = self._pending, None
        if step is None:
            return []
        events = self.scheduler.commit(step.plan, step.output())
        self.constraints.observe(events)
        if self.pictures.observe(events):
            self.scheduler.reset_prefix_cache()
        self._clock.stamp(events)
        if (failed := sum(event.error == NAN_LOGITS for event in events)) and self._logs_errors:
            logger.error("%d of a step's requests failed. %s", failed, NAN_LOGITS)
        return events
