"""The model runner: turns a `StepPlan` into launches on the device."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from tokenloom.kernels.batch import Batch
from tokenloom.parallel.executor import Executor
from tokenloom.runner.adapters import Adapters
from tokenloom.runner.cuda_graphs import GraphCapture
from tokenloom.runner.decode_steps import DecodeSteps
from tokenloom.runner.forward_output import ForwardOutput
from tokenloom.runner.host_cache import HostCache
from tokenloom.runner.kv_store import KVStore
from tokenloom.runner.logprobs import pack_logprobs
from tokenloom.runner.pending_step import PendingStep
from tokenloom.runner.pictures import PictureSteps
from tokenloom.runner.piecewise_steps import PiecewiseSteps
from tokenloom.runner.pooler import Pooler
from tokenloom.runner.sampler import Sampler
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.drafter import Drafter
from tokenloom.runner.speculation.verifier import Verifier
from tokenloom.scheduler.step_plan import PrefillChunk, StepPlan, StepShape

_SCORED_AT_ONCE = 128  # prompt positions; the logits of a whole chunk would take gigabytes


class ModelRunner:
    """One rank's model on its device. A step is `forward`, then `sample`; neither waits for the device."""

    def __init__(
        self,
        executor: Executor,
        kv_store: KVStore,
        slots: Slots,
        sampler: Sampler,
        drafter: Drafter | None,
        pooler: Pooler | None,
        adapters: Adapters,
    ) -> None:
        self.executor = executor
        self.kv_store = kv_store
        self.slots = slots
        self.sampler = sampler
        self.drafter = drafter
        self.pooler = pooler
        self.adapters = adapters
        self.host_cache: HostCache | None = None
        self.pictures: PictureSteps | None = None
        self.device = slots.transfers.device
        self._verifier = None if drafter is None else Verifier(slots, kv_store, drafter)
        self.decode_steps = DecodeSteps(executor, slots, self._verifier, adapters)
        self._piecewise_steps: PiecewiseSteps | None = None
        self._transfers = slots.transfers

    @property
    def model(self) -> nn.Module:
        return self.executor.model

    @torch.inference_mode()
    def capture_graphs(
        self, graphs: GraphCapture, decode_shapes: Iterable[tuple[int, int]], piecewise_sizes: list[int]
    ) -> None:
        """For each batch size and query length of a decode step, and each token count of a short step with prompts."""
        if piecewise_sizes:
            self._piecewise_steps = PiecewiseSteps(self.executor, piecewise_sizes, graphs, self.device)
        self.decode_steps.capture(graphs, decode_shapes)

    def drop_graphs(self) -> None:
        self.decode_steps = DecodeSteps(self.executor, self.slots, self._verifier, self.adapters)
        self._piecewise_steps = None

    def run_without_tokens(self, plan: StepPlan) -> None:
        self._prepare(plan)
        self._copy_beside(plan)

    def _copy_beside(self, plan: StepPlan) -> None:
        if self.host_cache is not None:
            self.host_cache.copy_beside(plan)

    def _prepare(self, plan: StepPlan) -> None:
        """The part of a plan that needs no forward pass."""
        if self.host_cache is not None:
            self.host_cache.begin_step(plan)
        self.sampler.admit(plan.admitted)
        self.adapters.admit(plan.admitted)
        self.slots.block_tables.update(plan.block_table_updates)
        if self.pictures is not None:
            self.pictures.admit(plan.admitted)
        if self.drafter is not None:
            self.drafter.admit(plan.admitted)

    def forward(self, plan: StepPlan, shape: StepShape, fetch_drafts: bool = False) -> PendingStep:
        """Launches the model, up to the logits. `fetch_drafts` sends the drafts to the host, for the masks."""
        self._prepare(plan)
        step = PendingStep(plan, shape)
        if shape.has_prefill:
            self._forward_with_prompts(step)
        else:
            self.decode_steps.prepare([row.slot for row in plan.decodes], shape)
            if fetch_drafts and shape.query_len > 1:
                step.drafts = self._transfers.download(self.decode_steps.drafts(len(plan.decodes), shape.query_len))
            step.forward = self.decode_steps.forward()
        self._copy_beside(plan)
        return step

    def sample(self, step: PendingStep, masks: np.ndarray | None = None) -> None:
        """Launches sampling, moves the slots on, and starts the results' copy to the host.

        `masks` has a row for each row of logits, with a bit for each token that is allowed.
        """
        forward, rows = step.forward, step.plan.sample_rows
        assert forward is not None
        step.forward = None  # or its activations would stay through the next step
        count = len(rows) * forward.query_len
        logits, slots, positions = forward.logits[:count], forward.slots[:count], forward.positions[:count]
        if not rows:  # a drafter must see the prompts all the same, and join the collectives
            self._advance(step, forward, positions.new_empty(0))
            return
        allowed = None if masks is None else self._transfers.upload(masks, np.int32)
        sampled, drawn_from = self.sampler.sample(rows, logits, slots, positions, allowed)
        token_ids = sampled.clamp(min=0)  # a request without a token runs one more step before it is ended
        verdicts = self._advance(step, forward, token_ids)
        step.token_ids = self._transfers.download(sampled.view(len(rows), -1))
        if verdicts is not None:
            step.verdicts = self._transfers.download(verdicts)
            if forward.query_len > 1:
                self.sampler.uncount_rejected(rows, slots, token_ids, verdicts[0])
        if wanted := [row.logprobs for row in rows if row.logprobs is not None]:
            logprobs = self.sampler.logprobs(drawn_from, token_ids, max(wanted))
            step.logprobs = self._transfers.download(pack_logprobs(logprobs))

    def _advance(self, step: PendingStep, forward: ForwardOutput, token_ids: Tensor) -> Tensor | None:
        """Makes the tokens their slots' next inputs. With a drafter, it returns the verifier's verdicts."""
        if self._verifier is None:
            count = len(token_ids)
            self.slots.advance(forward.slots[:count], token_ids, forward.positions[:count] + 1)
            return None
        if step.shape.has_prefill:
            return self._verifier.verify(forward, token_ids)
        return self.decode_steps.verify(token_ids)

    def _forward_with_prompts(self, step: PendingStep) -> None:
        """Prefill chunks, behind one token of each request that decodes."""
        plan, upload, decodes = step.plan, self._transfers.upload, len(step.plan.decodes)
        slots = upload([row.slot for row in plan.sample_rows])
        token_ids, decode = self.slots.decode_inputs(slots[:decodes])
        positions = decode[0].positions
        batch = Batch(token_ids, decode if decodes else (), (), step.shape.group_tokens)
        if plan.chunks:
            batch.prefill = self.slots.block_tables.prefill_metadata(plan.chunks)
            prompt_ids = upload(np.concatenate([chunk.token_ids for chunk in plan.chunks]), np.int32)
            batch.token_ids = torch.cat([token_ids, prompt_ids])
            positions = torch.cat([positions, batch.prefill[0].positions])
        indices = upload(_sampled_tokens(plan))
        if self._needs_only_sampled_rows(step):
            hidden, aux = self._hidden_of_sampled_rows(plan, batch, indices)
        else:
            hidden, aux = self._hidden_of_all_rows(step.shape, batch)
            self._score_and_pool(step, hidden, batch)
            hidden = hidden.index_select(0, indices)
        with self.adapters.applied_to_rows(slots):
            logits = self.executor.head(hidden, batch) if plan.sample_rows else hidden
        positions = positions.index_select(0, indices)
        next_token_ids = None if self.drafter is None else upload(_next_token_ids(plan), np.int32)
        step.forward = ForwardOutput(batch, aux, logits, slots, positions, 1, indices, next_token_ids)

    def _needs_only_sampled_rows(self, step: PendingStep) -> bool:
        is_in_graphs = self._piecewise_steps is not None and self._piecewise_steps.takes(step.shape)
        reads_all = any(chunk.pools or chunk.prompt_logprobs is not None for chunk in step.plan.chunks)
        return self.executor.defers_last_block and not (is_in_graphs or reads_all or step.plan.has_pictures)

    def _hidden_of_all_rows(self, shape: StepShape, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        with self.adapters.applied_to(batch):
            if self.pictures is not None and self.pictures.fill(batch):
                return self.pictures.executor.body(batch)
            if self._piecewise_steps is not None and self._piecewise_steps.takes(shape):
                return self._piecewise_steps.body(batch)
            return self.executor.body(batch)

    def _hidden_of_sampled_rows(self, plan: StepPlan, batch: Batch, indices: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Of the last block, later tokens need only a prompt's keys and values. So the rest of it is left out, but for
        each prompt's last token, which goes through it as a chunk of its own."""
        with self.adapters.applied_to(batch):
            values = self.executor.write_caches(batch)
        if not plan.sample_rows:
            return values.residual[:0], values.aux
        ends = [own._replace(start=own.end - 1, token_ids=own.token_ids[-1:]) for own in plan.chunks if own.samples]
        prefill = self.slots.block_tables.prefill_metadata(ends) if ends else ()
        sampled = Batch(batch.token_ids.index_select(0, indices), batch.decode, prefill, [len(indices)])
        with self.adapters.applied_to(sampled):
            return self.executor.last_block(values, indices, sampled), values.aux

    def _score_and_pool(self, step: PendingStep, hidden: Tensor, batch: Batch) -> None:
        pooled_chunks = []
        for chunk, first, end in _chunk_rows(step.plan):
            if chunk.pools:
                pooled_chunks.append((chunk, first))
            if chunk.prompt_logprobs is not None and chunk.next_token_ids:
                with self.adapters.applied_to_request(chunk.slot):
                    packed = self._prompt_logprobs(chunk, hidden[first:end], batch)
                step.prompt_logprobs.append((chunk, self._transfers.download(packed)))
        if self.pooler is not None and (pooled := self.pooler.pool(pooled_chunks, hidden, batch)) is not None:
            step.pooled = self._transfers.download(pooled)

    def _prompt_logprobs(self, chunk: PrefillChunk, hidden: Tensor, batch: Batch) -> Tensor:
        targets = self._transfers.upload(chunk.next_token_ids)
        pieces = zip(hidden[: len(targets)].split(_SCORED_AT_ONCE), targets.split(_SCORED_AT_ONCE), strict=True)
        top = chunk.prompt_logprobs or 0
        scored = (self.sampler.logprobs(self.executor.head(rows, batch), target, top) for rows, target in pieces)
        return torch.cat([pack_logprobs(logprobs) for logprobs in scored])


def _chunk_rows(plan: StepPlan) -> Iterator[tuple[PrefillChunk, int, int]]:
    """Each chunk, with where its rows of the batch begin and end."""
    end = len(plan.decodes)
    for chunk in plan.chunks:
        first, end = end, end + len(chunk.token_ids)
        yield chunk, first, end


def _sampled_tokens(plan: StepPlan) -> list[int]:
    """Which of a step's tokens each sample row is."""
    return [*range(len(plan.decodes)), *(end - 1 for chunk, _, end in _chunk_rows(plan) if chunk.samples)]


def _next_token_ids(plan: StepPlan) -> list[int]:
    """The token after each of a step's tokens; 0 where that is still to be sampled."""
    token_ids = [0] * len(plan.decodes)
    for chunk in plan.chunks:
        token_ids += [*chunk.token_ids[1:], chunk.next_token_id or 0]
    return token_ids
