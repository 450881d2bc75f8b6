"""Verifies drafts, on the device.

The sampler's noise depends only on a request's seed and position. So each row draws exactly what plain decoding would
draw there, and a draft is accepted if it equals that draw. Output is then the same with any drafter, sampled or greedy,
and a draft is accepted with the probability that the model gives it, as under rejection sampling.
"""

import torch
from torch import Tensor

from tokenloom.runner.forward_output import ForwardOutput
from tokenloom.runner.kv_store import KVStore
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.drafter import Drafter, Verified


def count_matches(sampled: Tensor, drafts: Tensor) -> Tensor:
    """How many of each row's leading drafts are what was sampled."""
    return (sampled == drafts).cumprod(1).sum(1, dtype=torch.int32)


class Verifier:
    """Decides how many of a step's tokens are accepted, and moves slots, recurrent states and the drafter over them."""

    def __init__(self, slots: Slots, kv_store: KVStore, drafter: Drafter) -> None:
        self.drafter = drafter
        self._slots = slots
        self._kv_store = kv_store

    def verify(self, forward: ForwardOutput, token_ids: Tensor) -> Tensor:
        """[2, requests]: how many of each request's tokens are accepted, and how many of its drafts match.

        A step with no drafts still says whether the first would have matched, so the pacer knows when to draft again.
        """
        query_len, slots = forward.query_len, self._slots
        own, positions = forward.slots[::query_len], forward.positions[::query_len]
        sampled, compared = token_ids.view(-1, query_len), max(1, query_len - 1)
        matches = count_matches(sampled[:, :compared], slots.token_ids[own, 1 : 1 + compared])
        accepted = (matches + 1).clamp_(max=query_len)
        if query_len > 1 and (interval := slots.block_tables.paging.state_interval):
            accepted = torch.minimum(accepted, interval - positions % interval)  # a snapshot may be taken there
            self._kv_store.commit_states(forward.batch, accepted)
        slots.advance(own, sampled.gather(1, accepted[:, None].long() - 1)[:, 0], positions + accepted)
        slots.positions[slots.null :].zero_()
        self.drafter.observe(forward, Verified(own, positions, sampled, accepted))
        return torch.stack([accepted, matches])
