"""Launches a step's forward pass, and moves its slots on once its tokens are sampled."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch
from tokenloom.parallel.executor import Executor
from tokenloom.runner.cuda_graphs import Graphs, decode_buckets
from tokenloom.runner.logprobs import pack_logprobs
from tokenloom.runner.piecewise import ShortSteps
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation import verifier
from tokenloom.runner.speculation.drafter import Computed, Drafter
from tokenloom.runner.transfer import Download
from tokenloom.scheduler.scheduler import Chunk, StepPlan

_SCORED_AT_ONCE = 128  # prompt positions; the logits of a whole chunk would take gigabytes


class StepShape(NamedTuple):
    """What the data-parallel groups agree on before a step."""

    group_rows: Sequence[int]  # a prompt token, or a request that decodes, is one
    prefills: bool  # in any group
    width: int = 1  # the tokens of a request that decodes; 1 beside prompts


class Forward(NamedTuple):
    """`width` rows for each of the plan's draws."""

    logits: Tensor
    slots: Tensor
    positions: Tensor
    settle: Callable[[Tensor], Tensor]  # takes the rows' tokens; returns them by draw, as `verifier.settle` if drafting
    drafts: Download | None = None  # [draws, width - 1], if asked for
    prompt_scores: Sequence[tuple[Chunk, Download]] = ()


class _DecodeStep(NamedTuple):
    """The launches of one batch size and width, as they are or as replays."""

    propose: Callable[[], None] | None
    compute: Callable[[], Computed]
    settle: Callable[[], Tensor] | None = None  # a replay, which reads its tokens from `Runner._sampled`


class ModelRunner:
    def __init__(self, executor: Executor, slots: Slots, drafter: Drafter | None = None) -> None:
        self.slots = slots
        self.buckets = decode_buckets(slots.count)
        self._executor = executor
        self._drafter = drafter
        self._transfers = slots.transfers
        self._groups = executor.plan.layout.data_parallel
        self._replays: dict[tuple[int, int], _DecodeStep] = {}
        self._short_steps: ShortSteps | None = None

        # A decode step's only inputs, and what they hold now. Most steps change neither.
        self._decode_slots = torch.full((slots.count,), slots.null, device=self._transfers.device)
        self._token_mask = torch.ones(self._groups * slots.count, dtype=torch.bool, device=self._transfers.device)
        self._staged: tuple[list[int], Sequence[int]] = ([], ())
        self._sampled = torch.zeros_like(slots.tokens).view(-1)

    def capture_graphs(self, shapes: Iterable[tuple[int, int]], short_sizes: list[int]) -> None:
        """For each batch size and width of a decode step, and each size of a short step with prompts."""
        graphs = Graphs()
        if short_sizes:
            self._short_steps = ShortSteps(self._executor, short_sizes, graphs, self._transfers)
        self._stage([], [0] * self._groups, self.buckets[-1])
        for requests, width in sorted(shapes, key=lambda shape: -shape[0] * shape[1]):
            step = self._decode_step(requests, width, padded=True)
            propose, compute, settle = step.propose and graphs.capture(step.propose), graphs.capture(step.compute), None
            if self._drafter is not None:
                settle = graphs.capture(partial(self._settle, compute(), self._sampled[: requests * width]))
            self._replays[requests, width] = _DecodeStep(propose, compute, settle)

    def forward(self, plan: StepPlan, shape: StepShape, wants_drafts: bool = False) -> Forward:
        self.slots.update_block_tables(plan.page_updates)
        if self._drafter is not None:
            self._drafter.admit(plan.admitted)
        if shape.prefills:
            return self._prefill(plan, shape)
        slots, width = [draw.slot for draw in plan.decodes], shape.width
        padded = bool(self._replays) or self._groups > 1
        requests = self.buckets[bisect_left(self.buckets, max(shape.group_rows))] if padded else len(slots)
        self._stage(slots, shape.group_rows, requests)
        step = self._replays[requests, width] if self._replays else self._decode_step(requests, width, padded)
        if step.propose is not None:
            step.propose()
        drafts = None
        if wants_drafts and width > 1:
            drafts = self._transfers.download(self.slots.tokens[self._decode_slots[: len(slots)], 1:width])
        computed, rows = step.compute(), len(slots) * width

        def settle(token_ids: Tensor) -> Tensor:
            if self._drafter is None:
                return self._settle(computed, token_ids)
            self._sampled[:rows] = token_ids
            outcome = step.settle() if step.settle else self._settle(computed, self._sampled[: requests * width])
            return outcome[: len(slots)].clone()

        return Forward(computed.logits[:rows], computed.slots[:rows], computed.positions[:rows], settle, drafts)

    def _settle(self, computed: Computed, token_ids: Tensor) -> Tensor:
        if self._drafter is not None:
            return verifier.settle(self.slots, self._drafter, computed, token_ids)
        draws = len(token_ids)
        self.slots.advance(computed.slots[:draws], token_ids, computed.positions[:draws] + 1)
        return token_ids[:, None]

    def _stage(self, slots: list[int], group_rows: Sequence[int], requests: int) -> None:
        if (slots, group_rows) != self._staged:
            self._staged = slots, group_rows
            self._decode_slots[:requests] = self._transfers.upload(slots + [self.slots.null] * (requests - len(slots)))
            token_mask = np.arange(requests) < np.array(group_rows)[:, None]
            self._token_mask[: token_mask.size] = self._transfers.upload(token_mask.ravel(), np.bool_)

    def _decode_step(self, requests: int, width: int, padded: bool) -> _DecodeStep:
        slots, token_mask = (
            self._decode_slots[:requests],
            self._token_mask[: self._groups * requests] if padded else None,
        )

        def compute() -> Computed:
            token_ids, rows = self.slots.decode_inputs(slots, width)
            live_rows = (
                token_mask if token_mask is None else token_mask[:, None].expand(-1, width).contiguous().view(-1)
            )
            batch = Batch(token_ids, rows, (), [requests * width] * self._groups, live_rows)
            hidden, aux = self._executor.body(batch)
            return Computed(batch, aux, self._executor.head(hidden, batch), rows[0].slots, rows[0].positions, width)

        if self._drafter is None or not self._drafter.drafts_in_passes or width <= 2:
            return _DecodeStep(None, compute)
        return _DecodeStep(
            partial(self._drafter.propose, slots, width - 1, [requests] * self._groups, token_mask), compute
        )

    def _prefill(self, plan: StepPlan, shape: StepShape) -> Forward:
        """Prompt chunks, behind one token of each request that decodes."""
        upload, decodes = self._transfers.upload, len(plan.decodes)
        slots = upload([draw.slot for draw in plan.draws])
        token_ids, decode = self.slots.decode_inputs(slots[:decodes])
        positions = decode[0].positions
        batch = Batch(token_ids, decode if decodes else (), (), shape.group_rows)
        if plan.chunks:
            prompt_ids, batch.prefill = self.slots.prefill_inputs(plan.chunks)
            batch.token_ids = torch.cat([token_ids, prompt_ids])
            positions = torch.cat([positions, batch.prefill[0].positions])
        short = self._short_steps
        hidden, aux = (short if short and plan.rows <= short.most_tokens else self._executor).body(batch)

        drawn_rows, scores, first = list(range(decodes)), [], decodes
        for chunk in plan.chunks:
            end = first + chunk.end - chunk.start
            drawn_rows += [end - 1] * chunk.samples
            if chunk.sequence.request.prompt_logprobs is not None and not chunk.sequence.generated:
                scores += self._score_prompt(chunk, hidden[first:end], batch)
            first = end
        rows = upload(drawn_rows)
        hidden, positions = hidden.index_select(0, rows), positions.index_select(0, rows)
        logits = self._executor.head(hidden, batch) if drawn_rows else hidden
        following = None if self._drafter is None else upload(_following_tokens(plan), np.int32)
        computed = Computed(batch, aux, logits, slots, positions, 1, rows, following)
        return Forward(logits, slots, positions, partial(self._settle, computed), prompt_scores=scores)

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, batch: Batch) -> list[tuple[Chunk, Download]]:
        request = chunk.sequence.request
        following = request.prompt_token_ids[chunk.start + 1 : chunk.end + 1]
        if not following:
            return []
        targets = self._transfers.upload(following).split(_SCORED_AT_ONCE)
        packed = [
            pack_logprobs(self._executor.head(rows, batch), target, request.prompt_logprobs or 0)
            for rows, target in zip(hidden[: len(following)].split(_SCORED_AT_ONCE), targets, strict=True)
        ]
        return [(chunk, self._transfers.download(torch.cat(packed)))]


def _following_tokens(plan: StepPlan) -> list[int]:
    """The token after each of a step's rows; 0 where that is still to be sampled."""
    following = [0] * len(plan.decodes)
    for sequence, _, start, end, _ in plan.chunks:
        following += sequence.tokens[start + 1 : end + 1] + [0] * (end == len(sequence.tokens))
    return following
