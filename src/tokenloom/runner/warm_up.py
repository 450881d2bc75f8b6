"""Warm-up runs every kind of step once: nothing compiles later, and the memory that steps take is known."""

import numpy as np
import torch

from tokenloom.core.protocol import EngineRequest, Sampling
from tokenloom.runner.model_runner import ModelRunner
from tokenloom.scheduler.step_plan import Admission, PrefillChunk, SampleRow, StepPlan, StepShape

_LOGPROBS = 20  # longer lists are rare, and may compile a kernel
_LONG_CONTEXT = 8192  # behind which a few new tokens get kernels of their own


def warm_up_plans(max_tokens: int, max_num_seqs: int, max_length: int, turning_points: set[int]) -> list[StepPlan]:
    """Made-up steps, the largest first. `turning_points` are the token counts at which some op changes its kernel."""
    # Kernels specialise on powers of two of tokens at most, and only while they are few or the choice changes.
    sizes = sorted({2**power for power in range(8)} | turning_points, reverse=True)
    return [
        _made_up_plan(max_tokens, max_num_seqs, max_length, costliest=True),
        # Its requests again, with a token each. Sampling has one set of kernels with masks, and one without.
        _made_up_plan(min(max_tokens, max_num_seqs), max_num_seqs, max_length, costliest=True),
        *(_made_up_plan(size, max_num_seqs, max_length) for size in sizes if size < max_tokens),
        _made_up_plan(1, max_num_seqs, max_length, past=min(_LONG_CONTEXT, max_length - 1)),
    ]


def pooling_plan(plan: StepPlan) -> StepPlan:
    """The same tokens, all in prompts that are pooled."""
    chunks = [chunk._replace(samples=False, prompt_logprobs=None, pools=True) for chunk in plan.chunks]
    return StepPlan(
        chunks=[*chunks, *(PrefillChunk(row.request_id, row.slot, 0, [0], pools=True) for row in plan.decodes)]
    )


@torch.inference_mode()
def warm_up(runner: ModelRunner, plans: list[StepPlan]) -> None:
    """The block tables are still blank, so every key goes to the null page. Only the first plan has masks."""
    groups, words = runner.executor.plan.layout.data_parallel, -(-runner.sampler.vocab_size // 32)
    steps = [(plan, [plan.num_tokens] * groups, at == 0) for at, plan in enumerate(plans)]
    if groups > 1:  # a prompt in one group alone: shards are uneven, and experts get fewer tokens than there are groups
        is_first = runner.executor.group == 0
        steps += [(plan if is_first else StepPlan(), [plan.num_tokens] + [0] * (groups - 1), False) for plan in plans]
    for plan, group_tokens, is_masked in steps:
        step = runner.forward(plan, StepShape(group_tokens, has_prefill=True))
        runner.sample(step, np.full((len(plan.sample_rows), words), -1) if is_masked else None)
        step.output()
        runner.slots.positions.zero_()


def _made_up_plan(tokens: int, max_num_seqs: int, max_length: int, costliest: bool = False, past: int = 0) -> StepPlan:
    """As many requests as fit, the first with the most tokens. The costliest also asks for all that takes memory."""
    requests = min(tokens, max_num_seqs)
    plan, chunk_rows = StepPlan(), []
    for slot in range(requests):
        length = min(max_length, tokens - (requests - slot - 1))
        tokens -= length
        asks_all = costliest and slot == 0
        sampling = Sampling(presence_penalty=1.0 if asks_all else 0.0)
        request = EngineRequest(id=str(slot), prompt_token_ids=[0], max_tokens=1, sampling=sampling)
        plan.admitted.append(Admission(slot, request))
        row = SampleRow(request.id, slot, logprobs=_LOGPROBS if slot == 0 else None)
        if slot == requests - 1 > 0:
            plan.decodes.append(row)
        else:
            scored = _LOGPROBS if slot == 0 else None  # which also takes every token through the last block
            plan.chunks.append(PrefillChunk(request.id, slot, past, [0] * length, samples=True, prompt_logprobs=scored))
            chunk_rows.append(row)
    plan.sample_rows = plan.decodes + chunk_rows
    return plan
