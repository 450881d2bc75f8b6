"""Decides on the device how many of a step's tokens hold.

The sampler's noise depends only on a request's seed and position. So each row draws exactly what plain decoding would
draw there, and a draft holds if it equals that draw. Output is then the same with any drafter, sampled or greedy, and a
draft is accepted with the probability that the model gives it, as under rejection sampling.
"""

import torch
from torch import Tensor

from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.drafter import Computed, Drafter, Verified

DROPPED = -1


def count_matches(sampled: Tensor, drafts: Tensor) -> Tensor:
    """How many of each row's leading drafts are what was sampled."""
    return (sampled == drafts).cumprod(1).sum(1, dtype=torch.int32)


def settle(slots: Slots, drafter: Drafter, computed: Computed, token_ids: Tensor) -> Tensor:
    """Advances slots, recurrent states and the drafter over the tokens that hold.

    Returns [draws, width + 1]: the tokens, DROPPED after the last that holds, then the number of matching drafts. A
    step with no drafts still says whether the first would have matched, which tells the pacer when to draft again.
    """
    width = computed.width
    own, positions, sampled = computed.slots[::width], computed.positions[::width], token_ids.view(-1, width)
    compared = max(1, width - 1)
    matches = count_matches(sampled[:, :compared], slots.tokens[own, 1 : 1 + compared])
    kept = (matches + 1).clamp_(max=width)
    if width > 1 and (interval := slots.paging.state_interval):
        kept = torch.minimum(kept, interval - positions % interval)  # the state at a checkpoint may be left behind
    for advance_state in computed.batch.unsettled:
        advance_state(kept)
    slots.advance(own, sampled.gather(1, kept[:, None].long() - 1)[:, 0], positions + kept)
    slots.positions[slots.null :].zero_()
    drafter.observe(computed, Verified(own, positions, sampled, kept))
    dropped = torch.arange(width, device=kept.device) >= kept[:, None]
    return torch.cat([sampled.masked_fill(dropped, DROPPED), matches[:, None]], 1)
