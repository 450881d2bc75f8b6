"""Runs every kind of step once before serving: nothing compiles later, and the memory that steps take is known."""

import numpy as np
import torch

from tokenloom.core.protocol import EngineRequest, Sampling
from tokenloom.core.sampling_params import MAX_LOGPROBS
from tokenloom.kernels.registry import Registry
from tokenloom.runner.logprobs import pack_logprobs
from tokenloom.runner.model_runner import ModelRunner, StepShape
from tokenloom.runner.sampler import Sampler
from tokenloom.scheduler.pool import PagePool
from tokenloom.scheduler.scheduler import Chunk, Draw, Limits, StepPlan
from tokenloom.scheduler.sequence import SequenceState

_LONG_CONTEXT = 8192  # behind which a few new tokens get kernels of their own


@torch.inference_mode()
def warm_up(
    runner: ModelRunner, sampler: Sampler, kernels: Registry, limits: Limits, max_length: int, groups: int
) -> None:
    """The page tables are still blank, so every key goes to the null page."""
    most, transfers = limits.max_step_tokens, runner.slots.transfers
    # Kernels specialise on powers of two of tokens at most, and only while they are few or the choice changes.
    sizes = {2**power for power in range(8)} | kernels.turning_points()
    plans = [_made_up_step(most, limits, max_length, scored=True)]
    plans += [_made_up_step(size, limits, max_length) for size in sorted(sizes, reverse=True) if size < most]
    plans.append(_made_up_step(1, limits, max_length, past=min(_LONG_CONTEXT, max_length - 1)))
    for plan in plans:
        sampler.admit(plan.admitted)
        forward = runner.forward(plan, StepShape([plan.rows] * groups, prefills=True))
        if plan is plans[0]:
            words = -(-forward.logits.shape[1] // 32)
            allowed = transfers.upload(np.full((len(plan.draws), words), -1), np.int32)
            sampler.sample(plan.draws, forward.logits, forward.slots, forward.positions, allowed)
        token_ids = sampler.sample(plan.draws, forward.logits, forward.slots, forward.positions, None)
        transfers.download(pack_logprobs(forward.logits, token_ids, MAX_LOGPROBS)).tolist()
        forward.settle(token_ids)
        runner.slots.positions.zero_()


def _made_up_step(tokens: int, limits: Limits, max_length: int, scored: bool = False, past: int = 0) -> StepPlan:
    """As many requests as fit, the first with the most tokens. The largest step also asks for all that costs memory."""
    requests = min(tokens, limits.max_num_seqs)
    plan = StepPlan()
    for slot in range(requests):
        length = min(max_length, tokens - (requests - slot - 1))
        tokens -= length
        request = EngineRequest(
            id=str(slot),
            prompt_token_ids=[0] * (past + length),
            max_tokens=1,
            sampling=Sampling(presence_penalty=float(scored and slot == 0)),
            prompt_logprobs=MAX_LOGPROBS if scored and slot == 0 else None,
        )
        sequence = SequenceState(request, PagePool(0), PagePool(0), limits.paging)
        sequence.slot = slot
        plan.admitted.append(sequence)
        if slot == requests - 1 > 0:
            plan.decodes.append(Draw(sequence, slot))
        else:
            plan.chunks.append(Chunk(sequence, slot, past, past + length, samples=True))
    plan.draws = plan.decodes + [Draw(chunk.sequence, chunk.slot) for chunk in plan.chunks]
    return plan
