"""A step that is launched, and its results on their way to the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenloom.core.protocol import TokenLogprobs
from tokenloom.kernels.ops.sampling import INVALID_TOKEN
from tokenloom.runner.forward_output import ForwardOutput
from tokenloom.runner.logprobs import unpack_logprobs
from tokenloom.runner.transfer import Download
from tokenloom.scheduler.step_plan import PrefillChunk, StepOutput, StepPlan, StepShape


@dataclass
class PendingStep:
    """`ModelRunner.forward` makes it, and `ModelRunner.sample` completes it. Only its methods wait for the device."""

    plan: StepPlan
    shape: StepShape
    forward: ForwardOutput | None = None  # until it is sampled
    drafts: Download | None = None
    prompt_logprobs: list[tuple[PrefillChunk, Download]] = field(default_factory=list)
    pooled: Download | None = None  # a row for each chunk that pools and ends its prompt
    token_ids: Download | None = None  # `query_len` for each sample row
    verdicts: Download | None = None  # with a drafter, as `Verifier.verify` gives them
    logprobs: Download | None = None

    def draft_token_ids(self) -> list[list[int]]:
        """The drafts of each sample row, if `forward` was asked for them. It does not wait for the forward pass."""
        return self.drafts.tolist() if self.drafts else [[] for _ in self.plan.sample_rows]

    def output(self) -> StepOutput:
        rows, query_len = self.plan.sample_rows, self.shape.query_len
        token_ids, matches = self.token_ids.tolist() if self.token_ids else [], []
        if self.verdicts is not None:
            accepted, matches = self.verdicts.tolist()
            token_ids = [own[:count] for own, count in zip(token_ids, accepted, strict=True)]
        logprobs = self._logprobs(token_ids)
        prompt_logprobs = {
            chunk.request_id: [unpack_logprobs(row, chunk.prompt_logprobs or 0) for row in packed.tolist()]
            for chunk, packed in self.prompt_logprobs
        }
        failed = {request_id for request_id, entries in prompt_logprobs.items() if _first_nan(entries) is not None}
        pooled = {}
        if self.pooled is not None:
            ended = [chunk.request_id for chunk in self.plan.chunks if chunk.pools and chunk.is_last]
            pooled = dict(zip(ended, self.pooled.tolist(), strict=True))
            failed |= {request_id for request_id, vector in pooled.items() if not math.isfinite(sum(vector))}
        for row, own in zip(rows, token_ids, strict=True):
            # A mask can hide a NaN from the sampler, but not from the logprobs.
            end = own.index(INVALID_TOKEN) if INVALID_TOKEN in own else _first_nan(logprobs.get(row.request_id, ()))
            if end is not None or row.request_id in failed:
                del own[end or 0 :]
                failed.add(row.request_id)
        return StepOutput(token_ids, query_len, matches, logprobs, prompt_logprobs, pooled, failed)

    def _logprobs(self, token_ids: list[list[int]]) -> dict[str, list[TokenLogprobs]]:
        if self.logprobs is None:
            return {}
        packed, logprobs = self.logprobs.tolist(), {}
        for index, (row, accepted) in enumerate(zip(self.plan.sample_rows, token_ids, strict=True)):
            if row.logprobs is not None:
                first = index * self.shape.query_len
                entries = packed[first : first + len(accepted)]
                logprobs[row.request_id] = [unpack_logprobs(entry, row.logprobs) for entry in entries]
        return logprobs


def _first_nan(entries: Sequence[TokenLogprobs]) -> int | None:
    for at, entry in enumerate(entries):
        if math.isnan(entry.logprob):
            return at
    return None
