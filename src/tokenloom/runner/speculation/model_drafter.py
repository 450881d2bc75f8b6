"""Drafts with a small model that reads the target's hidden states: EAGLE-3, or a checkpoint's own MTP layer."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch
from tokenloom.models.draft_model import DraftModel
from tokenloom.parallel.executor import Executor
from tokenloom.runner.forward_output import ForwardOutput
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.drafter import Verified
from tokenloom.scheduler.step_plan import Admission


class ModelDrafter:
    """A draft model. At position p it reads the target's hidden state and the token at p + 1, and guesses the next.

    Its keys lie in the request's own pages. Those of further drafts come from its own hidden states, and the next
    step overwrites them with the target's, so only keys of confirmed tokens ever reach the prefix cache.
    """

    drafts_in_passes = True

    def __init__(self, slots: Slots, model: DraftModel, executor: Executor) -> None:
        self._slots = slots
        self.model = model
        self._executor = executor
        self._target_hidden = slots.token_ids.new_zeros(slots.count + 1, model.carried_size, dtype=model.dtype)

    def admit(self, admitted: Sequence[Admission]) -> None:
        """All that it knows of a request is in the cache."""

    def observe(self, forward: ForwardOutput, verified: Verified) -> None:
        token_ids = verified.sampled.view(-1)
        if forward.logits_indices is not None and forward.next_token_ids is not None:
            rows = forward.logits_indices
            token_ids = forward.next_token_ids.index_copy(0, rows, token_ids)
        else:
            rows = (
                torch.arange(0, len(token_ids), forward.query_len, device=token_ids.device) + verified.num_accepted - 1
            )
        hidden = self.model.from_target(forward.aux) if len(token_ids) else None
        self.draft(replace(forward.batch, token_ids=token_ids, target_hidden=hidden), rows, verified.slots, 1)

    def propose(self, slots: Tensor, drafts: int, group_tokens: Sequence[int], token_mask: Tensor | None) -> None:
        positions = self._slots.positions.index_select(0, slots)
        for known in range(1, drafts):
            token_ids = self._slots.token_ids[:, known].index_select(0, slots)
            metadata = self._slots.block_tables.decode_metadata(slots, positions + (known - 1))
            hidden = self._target_hidden.index_select(0, slots)
            batch = Batch(token_ids, metadata, (), group_tokens, token_mask, target_hidden=hidden)
            self.draft(batch, None, slots, known + 1)

    def draft(self, batch: Batch, rows: Tensor | None, slots: Tensor, column: int) -> None:
        hidden, [residual] = self._executor.body(batch)
        if len(slots):
            if rows is not None:
                hidden, residual = hidden.index_select(0, rows), residual.index_select(0, rows)
            drafts = self.model.choose(self._executor.head(hidden, batch))
            self._slots.token_ids[:, column].index_copy_(0, slots, drafts)
            self._target_hidden.index_copy_(0, slots, self.model.from_self(residual))
