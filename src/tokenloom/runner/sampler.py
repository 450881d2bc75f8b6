"""Each slot's sampling settings, on the device, and the launch that turns logits into tokens."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from tokenloom.core.protocol import EngineRequest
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
from tokenloom.runner.transfer import Transfers
from tokenloom.scheduler.scheduler import Draw
from tokenloom.scheduler.sequence import SequenceState


def _needs_penalties(request: EngineRequest) -> bool:
    s = request.sampling
    return bool(
        s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty or s.logit_bias or request.min_tokens
    )


class Sampler:
    def __init__(
        self, slots: int, vocab_size: int, dtype: torch.dtype, kernels: Registry, transfers: Transfers, seed: int
    ) -> None:
        device = transfers.device
        self._transfers = transfers
        self._seeds = random.Random(seed)
        self._draws = SamplingTensors(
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

    def seeded(self, request: EngineRequest) -> EngineRequest:
        """With a seed for good, so that its draws are the same after preemption."""
        if request.sampling.seed is not None:
            return request
        return replace(request, sampling=replace(request.sampling, seed=self._seeds.getrandbits(63)))

    def admit(self, sequences: Sequence[SequenceState]) -> None:
        if not sequences:
            return
        upload = self._transfers.upload
        settings, seeds = [], []
        for sequence in sequences:
            s, slot = sequence.request.sampling, sequence.slot
            assert slot is not None
            self._is_penalized[slot] = _needs_penalties(sequence.request)
            if self._is_penalized[slot]:
                self._reset_penalties(sequence, slot)
            temperature = 0.0 if s.top_k == 1 else s.temperature  # top-k keeps ties, and greedy does not
            penalties = (self._is_penalized[slot], s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
            settings.append(((temperature, s.top_k, s.top_p, s.min_p), penalties))
            seeds.append(s.seed or 0)
        slots = upload([sequence.slot for sequence in sequences])
        self._draws.filters[slots], self._penalties.strengths[slots] = upload(settings, np.float32).unbind(1)
        self._draws.seeds[slots] = upload(seeds)

    def sample(
        self, draws: Sequence[Draw], logits: Tensor, slots: Tensor, positions: Tensor, allowed: Tensor | None
    ) -> Tensor:
        """A token for each row. Each draw has equally many rows."""
        width = len(logits) // len(draws)
        if not self._penalizes(draws):
            return self._sample_rows(logits, slots, positions, allowed, penalize=allowed is not None)
        # A draw's rows go in turn, since each is penalised for the tokens before it.
        columns = []
        for column in range(width):
            rows, own, at = (x[column::width].contiguous() for x in (logits, slots, positions))
            masks = None if allowed is None else allowed[column::width].contiguous()
            columns.append(self._sample_rows(rows, own, at, masks, penalize=True))
            self._penalties.counts[own, columns[-1]] += GENERATED
        return torch.stack(columns, 1).view(-1) if width > 1 else columns[0]

    def forget(self, draws: Sequence[Draw], slots: Tensor, token_ids: Tensor, kept: Tensor) -> None:
        """Stop counting the rows' tokens that `kept` [draws, width] no longer has."""
        if self._penalizes(draws):
            counts = self._penalties.counts
            dropped = (kept.flatten() != token_ids).int()
            counts.view(-1).index_add_(0, slots * counts.shape[1] + token_ids, dropped, alpha=-GENERATED)

    def _penalizes(self, draws: Sequence[Draw]) -> bool:
        return any(self._is_penalized[draw.slot] for draw in draws)

    def _sample_rows(
        self, logits: Tensor, slots: Tensor, positions: Tensor, allowed: Tensor | None, penalize: bool
    ) -> Tensor:
        if penalize:
            logits = self._penalize[len(logits)](logits, slots, positions, self._penalties, allowed)
        return self._sample[len(logits)](logits, slots, positions, self._draws)

    def _reset_penalties(self, sequence: SequenceState, slot: int) -> None:
        """From all its tokens so far, since it may be coming back from preemption."""
        request, upload = sequence.request, self._transfers.upload
        sizes = [sequence.prompt_length, sequence.generated, len(sequence.stop_token_ids)]
        prompt, generated, stops = upload([*sequence.tokens, *sequence.stop_token_ids]).split(sizes)
        counts = self._penalties.counts[slot].zero_().index_fill_(0, prompt, IN_PROMPT)
        for token_ids, mark in ((generated, GENERATED), (stops, STOPS)):
            counts.index_add_(0, token_ids, counts.new_full(token_ids.shape, mark))
        self._penalties.stop_from[slot].fill_(sequence.prompt_length - 1 + request.min_tokens)
        row, bias = self._penalties.bias[slot].zero_(), request.sampling.logit_bias
        if bias:
            row[upload(list(bias))] = upload(list(bias.values()), np.float32)
