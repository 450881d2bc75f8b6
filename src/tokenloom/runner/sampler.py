"""The sampler: from logits to tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenloom.core.options import LogprobsMode
from tokenloom.core.protocol import EngineRequest
from tokenloom.kernels.ops.logprobs import LOGPROBS, Logprobs, LogprobsCase
from tokenloom.kernels.ops.sampling import (
    GENERATED,
    IN_PROMPT,
    PENALIZE,
    SAMPLE,
    STOPS,
    Penalties,
    PenaltyCase,
    SampleCase,
    SamplingTensors,
)
from tokenloom.kernels.registry import Registry
from tokenloom.runner.processed_logits import processed_logits
from tokenloom.runner.transfer import Transfers
from tokenloom.scheduler.step_plan import Admission, SampleRow


def _needs_penalties(request: EngineRequest) -> bool:
    s = request.sampling
    return bool(
        s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty or s.logit_bias or request.min_tokens
    )


def _interleaved(columns: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(columns), 1).flatten(0, 1) if len(columns) > 1 else columns[0]


class Sampler:
    """Applies penalties, masks and filters, and draws. Each slot's settings and token counts stay on the device."""

    def __init__(
        self,
        slots: int,
        vocab_size: int,
        dtype: torch.dtype,
        kernels: Registry,
        transfers: Transfers,
        logprobs_mode: LogprobsMode = "raw_logprobs",
    ) -> None:
        device = transfers.device
        self.vocab_size = vocab_size
        self._transfers = transfers
        self._settings = SamplingTensors(
            torch.zeros(slots, 4, device=device), torch.zeros(slots, dtype=torch.int64, device=device)
        )
        self._penalties = Penalties(
            torch.zeros(slots, 4, device=device),
            torch.empty(slots, vocab_size, dtype=torch.int32, device=device),
            torch.empty(slots, vocab_size, device=device),
            torch.zeros(slots, dtype=torch.int32, device=device),
        )
        self._is_penalized = [False] * slots
        self._penalize = kernels.bind(PENALIZE, PenaltyCase(vocabulary=vocab_size, dtype=dtype))
        self._sample = kernels.bind(SAMPLE, SampleCase(vocabulary=vocab_size, dtype=dtype))
        is_processed = logprobs_mode == "processed_logprobs"
        self._logprobs = {
            own: kernels.bind(LOGPROBS, LogprobsCase(vocabulary=vocab_size, dtype=own))
            for own in ((dtype, torch.float32) if is_processed else (dtype,))
        }
        self._process = processed_logits if is_processed else None
        self._most_kept = [0] * slots

    @property
    def scratch(self) -> list[Tensor]:
        """Large tensors whose rows are written anew for each request."""
        return [self._penalties.counts, self._penalties.bias]

    def logprobs(self, logits: Tensor, token_ids: Tensor, top: int) -> Logprobs:
        return self._logprobs[logits.dtype][len(logits)](logits, token_ids, top)

    def admit(self, admitted: Sequence[Admission]) -> None:
        if not admitted:
            return
        upload = self._transfers.upload
        settings, seeds = [], []
        for admission in admitted:
            s, slot = admission.request.sampling, admission.slot
            self._is_penalized[slot] = _needs_penalties(admission.request)
            if self._is_penalized[slot]:
                self._reset_penalties(admission)
            temperature = 0.0 if s.top_k == 1 else s.temperature  # top-k keeps ties, and greedy does not
            self._most_kept[slot] = min(s.top_k, self.vocab_size) or (self.vocab_size if s.top_p < 1 else 0)
            penalties = (self._is_penalized[slot], s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
            settings.append(((temperature, s.top_k, s.top_p, s.min_p), penalties))
            seeds.append(s.seed or 0)
        slots = upload([admission.slot for admission in admitted])
        self._settings.filters[slots], self._penalties.strengths[slots] = upload(settings, np.float32).unbind(1)
        self._settings.seeds[slots] = upload(seeds)

    def sample(
        self, rows: Sequence[SampleRow], logits: Tensor, slots: Tensor, positions: Tensor, allowed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A token, or INVALID_TOKEN, for each row of logits: one for each of `rows`, and one after each draft.

        The second result is the logits that their logprobs are taken from.
        """
        processes = self._process is not None and any(row.logprobs is not None for row in rows)
        if self._penalizes(rows):
            token_ids, penalized = self._draw_in_turn(len(logits) // len(rows), logits, slots, positions, allowed)
        else:
            token_ids, only = self._draw(logits, slots, positions, allowed, penalize=allowed is not None)
            penalized = [only]
        if not processes or self._process is None:
            return token_ids, logits
        most_kept = max(self._most_kept[row.slot] for row in rows if row.logprobs is not None)
        filters = self._settings.filters[slots]
        return token_ids, self._process(_interleaved(penalized), filters, token_ids.clamp(min=0), most_kept)

    def _draw_in_turn(
        self, query_len: int, logits: Tensor, slots: Tensor, positions: Tensor, allowed: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Each of a request's positions is penalised for the tokens before it."""
        columns, penalized = [], []
        for column in range(query_len):
            own_logits, own_slots, at = (x[column::query_len].contiguous() for x in (logits, slots, positions))
            masks = None if allowed is None else allowed[column::query_len].contiguous()
            token_ids, own_logits = self._draw(own_logits, own_slots, at, masks, penalize=True)
            self._penalties.counts[own_slots, token_ids] += GENERATED
            columns.append(token_ids)
            penalized += [own_logits] if self._process is not None else []
        return _interleaved(columns), penalized

    def uncount_rejected(self, rows: Sequence[SampleRow], slots: Tensor, token_ids: Tensor, accepted: Tensor) -> None:
        """Takes all but each row's first `accepted` tokens out of the penalties' counts."""
        if self._penalizes(rows):
            counts = self._penalties.counts
            columns = torch.arange(len(token_ids) // len(rows), device=token_ids.device)
            rejected = (columns >= accepted[:, None]).flatten().int()
            counts.view(-1).index_add_(0, slots * counts.shape[1] + token_ids, rejected, alpha=-GENERATED)

    def _penalizes(self, rows: Sequence[SampleRow]) -> bool:
        return any(self._is_penalized[row.slot] for row in rows)

    def _draw(
        self, logits: Tensor, slots: Tensor, positions: Tensor, allowed: Tensor | None, penalize: bool
    ) -> tuple[Tensor, Tensor]:
        if penalize:
            logits = self._penalize[len(logits)](logits, slots, positions, self._penalties, allowed)
        return self._sample[len(logits)](logits, slots, positions, self._settings), logits

    def _reset_penalties(self, admission: Admission) -> None:
        """From all its tokens so far, since it may be coming back from preemption."""
        slot, request, upload = admission.slot, admission.request, self._transfers.upload
        sizes = [len(request.prompt_token_ids), len(admission.output_token_ids), len(request.stop_token_ids)]
        prompt, generated, stops = upload([*admission.token_ids, *request.stop_token_ids]).split(sizes)
        counts = self._penalties.counts[slot].zero_().index_fill_(0, prompt, IN_PROMPT)
        for token_ids, mark in ((generated, GENERATED), (stops, STOPS)):
            counts.index_add_(0, token_ids, counts.new_full(token_ids.shape, mark))
        self._penalties.stop_from[slot].fill_(len(prompt) - 1 + request.min_tokens)
        row, bias = self._penalties.bias[slot].zero_(), request.sampling.logit_bias
        if bias:
            row[upload(list(bias))] = upload(list(bias.values()), np.float32)
