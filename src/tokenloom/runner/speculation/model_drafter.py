"""Drafts with a small model that reads the target's hidden states: EAGLE-3, or a checkpoint's own MTP layer."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch
from tokenloom.models.draft_model import DraftModel
from tokenloom.parallel.executor import Executor
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.drafter import Computed, Verified
from tokenloom.scheduler.sequence import SequenceState


class ModelDrafter:
    """At position p it reads the target's hidden state at p and the token at p + 1, and guesses the one at p + 2.

    Its keys lie in the request's own pages. Those of further drafts come from its own hidden states, and the next
    step overwrites them with the target's, so only keys of confirmed tokens ever reach the prefix cache.
    """

    drafts_in_passes = True

    def __init__(self, slots: Slots, model: DraftModel, executor: Executor) -> None:
        self._slots = slots
        self._model = model
        self._executor = executor
        self._target_hidden = slots.tokens.new_zeros(slots.count + 1, model.hidden_size, dtype=model.dtype)

    def admit(self, sequences: Sequence[SequenceState]) -> None:
        """All that it knows of a request is in the cache."""

    def observe(self, computed: Computed, verified: Verified) -> None:
        following = verified.sampled.view(-1)
        if computed.rows is not None and computed.following is not None:
            rows, following = computed.rows, computed.following.index_copy(0, computed.rows, following)
        else:
            rows = torch.arange(0, len(following), computed.width, device=following.device) + verified.kept - 1
        target_hidden = self._model.from_target(computed.aux) if len(following) else None
        self._draft(replace(computed.batch, token_ids=following, target_hidden=target_hidden), rows, verified.slots, 1)

    def propose(self, slots: Tensor, drafts: int, group_tokens: Sequence[int], token_mask: Tensor | None) -> None:
        positions = self._slots.positions.index_select(0, slots)
        for known in range(1, drafts):
            token_ids = self._slots.tokens[:, known].index_select(0, slots)
            rows = self._slots.decode_rows(slots, positions + (known - 1))
            batch = Batch(
                token_ids, rows, (), group_tokens, token_mask, target_hidden=self._target_hidden.index_select(0, slots)
            )
            self._draft(batch, None, slots, known + 1)

    def _draft(self, batch: Batch, rows: Tensor | None, slots: Tensor, column: int) -> None:
        hidden, [residual] = self._executor.body(batch)
        if len(slots):
            if rows is not None:
                hidden, residual = hidden.index_select(0, rows), residual.index_select(0, rows)
            self._slots.tokens[:, column].index_copy_(0, slots, self._model.choose(self._executor.head(hidden, batch)))
            self._target_hidden.index_copy_(0, slots, self._model.from_self(residual))
