"""A step that is launched, and its results on their way to the host."""

from dataclasses import dataclass, field

from tokenloom.core.protocol import TokenLogprobs
from tokenloom.runner.forward_output import ForwardOutput
from tokenloom.runner.logprobs import unpack_logprobs
from tokenloom.runner.speculation.verifier import REJECTED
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
    sampled: Download | None = None  # [sample rows, 1], or as `Verifier.verify` gives them
    is_verified: bool = False
    logprobs: Download | None = None

    def draft_token_ids(self) -> list[list[int]]:
        """The drafts of each sample row, if `forward` was asked for them. It does not wait for the forward pass."""
        return self.drafts.tolist() if self.drafts else [[] for _ in self.plan.sample_rows]

    def output(self) -> StepOutput:
        token_ids, matches = self.sampled.tolist() if self.sampled else [], []
        if self.is_verified:
            matches = [row[-1] for row in token_ids]
            token_ids = [[token for token in row[:-1] if token != REJECTED] for row in token_ids]
        prompt_logprobs = {
            chunk.request_id: [unpack_logprobs(row, chunk.prompt_logprobs or 0) for row in packed.tolist()]
            for chunk, packed in self.prompt_logprobs
        }
        return StepOutput(token_ids, self.shape.query_len, matches, self._logprobs(token_ids), prompt_logprobs)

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
