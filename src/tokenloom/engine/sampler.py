"""Each slot's sampling settings, on the device, and the launch that turns logits into tokens."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenloom.core.protocol import EngineRequest
from tokenloom.engine.scheduler import Draw
from tokenloom.engine.sequence import SequenceState
from tokenloom.engine.transfer import Transfers
from tokenloom.kernels.ops.sampling import PENALIZE, SAMPLE, Draws, Penalties, PenaltyCase, SampleCase
from tokenloom.kernels.registry import Registry

# Finite, so that a grammar which allows only the end still gets it.
_FORBIDDEN = -1e30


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
        self._draws = Draws(torch.zeros(slots, 4, device=device), torch.zeros(slots, dtype=torch.int64, device=device))
        self._penalties = Penalties(
            torch.zeros(slots, 4, device=device),
            torch.empty(slots, vocab_size, dtype=torch.int32, device=device),
            torch.empty(slots, vocab_size, device=device),
        )
        self._is_penalized = [False] * slots
        self._penalize = kernels.bind(PENALIZE, PenaltyCase(vocabulary=vocab_size, dtype=dtype))
        self._sample = kernels.bind(SAMPLE, SampleCase(vocabulary=vocab_size, dtype=dtype))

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
            seeds.append(self._seeds.getrandbits(63) if s.seed is None else s.seed)
        slots = upload([sequence.slot for sequence in sequences])
        self._draws.filters[slots], self._penalties.strengths[slots] = upload(settings, np.float32).unbind(1)
        self._draws.seeds[slots] = upload(seeds)

    def sample(
        self, draws: Sequence[Draw], logits: Tensor, slots: Tensor, positions: Tensor, allowed: Tensor | None
    ) -> Tensor:
        rows = len(draws)
        penalized = [draw for draw in draws if self._is_penalized[draw.slot]]
        for draw in penalized:
            if 0 < draw.sequence.request.min_tokens == draw.generated:
                self._set_bias(draw.sequence.request, draw.slot, may_stop=True)
        if penalized or allowed is not None:
            logits = self._penalize[rows](logits, slots, self._penalties, allowed)
        token_ids = self._sample[rows](logits, slots, positions, self._draws)
        if penalized:
            self._penalties.counts[slots, token_ids] += 2
        return token_ids

    def _reset_penalties(self, sequence: SequenceState, slot: int) -> None:
        """From all its tokens so far, since it may be coming back from preemption."""
        counts = self._penalties.counts[slot].zero_()
        prompt, generated = self._transfers.upload(sequence.tokens).split([sequence.prompt_length, sequence.generated])
        counts.index_fill_(0, prompt, 1).index_add_(0, generated, counts.new_full(generated.shape, 2))
        self._set_bias(sequence.request, slot, may_stop=sequence.generated >= sequence.request.min_tokens)

    def _set_bias(self, request: EngineRequest, slot: int, may_stop: bool) -> None:
        bias = request.sampling.logit_bias | dict.fromkeys(() if may_stop else request.stop_token_ids, _FORBIDDEN)
        row = self._penalties.bias[slot].zero_()
        if bias:
            row[self._transfers.upload(list(bias))] = self._transfers.upload(list(bias.values()), np.float32)
