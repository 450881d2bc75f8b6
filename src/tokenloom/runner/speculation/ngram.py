"""Drafts by looking a request's last tokens up in its own prompt and output."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.runner.forward_output import ForwardOutput
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.drafter import Verified
from tokenloom.scheduler.step_plan import Admission

_COMPARED = 16  # tokens by which the places found are ranked
_MOST_ENTRIES = 2**18


class NgramDrafter:
    """Prompt lookup. Each slot has its tokens on the device, and a hash table from n-grams to where each last ended.

    A step adds and looks up a fixed number of entries. What is found is compared with the tokens, so a collision only
    loses a draft.
    """

    drafts_in_passes = False

    def __init__(self, slots: Slots, shortest: int, longest: int) -> None:
        self._slots = slots
        self._shortest, self._longest = shortest, longest
        self._entries = min(_MOST_ENTRIES, 1 << (4 * slots.max_length).bit_length())
        self._history = slots.token_ids.new_zeros(slots.count + 1, slots.max_length + 1)
        self._index = slots.token_ids.new_zeros(slots.count + 1, self._entries)
        self._followed = slots.token_ids.new_zeros(
            slots.count + 1, dtype=torch.int64
        )  # where the last drafts came from
        self._steps = torch.arange(_COMPARED + 1, device=slots.transfers.device)
        draw = random.Random(0)
        self._multipliers = slots.transfers.upload([draw.getrandbits(40) | 1 for _ in range(longest)])

    def admit(self, admitted: Sequence[Admission]) -> None:
        upload = self._slots.transfers.upload
        for admission in admitted:
            slot, token_ids = admission.slot, admission.token_ids
            self._history[slot, : len(token_ids)] = upload(token_ids)
            self._index[slot].zero_()
            self._followed[slot].zero_()
            self._add(upload([[slot]]), torch.arange(len(token_ids), device=self._steps.device)[None])

    def observe(self, forward: ForwardOutput, verified: Verified) -> None:
        slots, accepted = verified.slots[:, None], verified.num_accepted[:, None]
        rows = verified.positions[:, None] + self._steps[: forward.query_len]
        last = rows[:, :1] + accepted
        self._history[slots, rows + 1] = verified.sampled
        self._add(slots, torch.minimum(rows, last - 1))

        # The place that the last drafts came from goes first, and wins ties: a copy stays on its track.
        found = self._index[slots, self._keys(slots, last)[:, 0]].flip(1)
        places = torch.cat([self._followed[slots] + accepted, found], 1).minimum(last - 1)
        same = self._before(slots, places, _COMPARED) == self._before(slots, last, _COMPARED)
        length, best = same.cumprod(2).sum(2).max(1, keepdim=True)
        place = torch.where(length >= self._shortest, places.gather(1, best), places[:, :1])
        self._followed[slots] = place
        ahead = self._steps[: self._slots.token_ids.shape[1] - 1] % (last - place)  # a short cycle repeats itself
        self._slots.token_ids[verified.slots, 1:] = self._history[slots, place + 1 + ahead]

    def propose(self, slots: Tensor, drafts: int, group_tokens: Sequence[int], token_mask: Tensor | None) -> None:
        """`observe` has left all of them."""

    def _before(self, slots: Tensor, ends: Tensor, count: int) -> Tensor:
        """[slots, ends, count]: the tokens from each end backwards."""
        return self._history[slots[:, :, None], (ends[:, :, None] - self._steps[:count]).clamp_(min=0)]

    def _keys(self, slots: Tensor, ends: Tensor) -> Tensor:
        """[slots, ends, sizes]: the entries of the n-grams that end there, the shortest first."""
        sums = ((self._before(slots, ends, self._longest) + 1) * self._multipliers).cumsum(2)
        return sums[:, :, self._shortest - 1 :] >> 20 & self._entries - 1

    def _add(self, slots: Tensor, ends: Tensor) -> None:
        keys = self._keys(slots, ends) + slots[:, :, None] * self._entries
        self._index.view(-1).scatter_reduce_(
            0, keys.flatten(), ends[:, :, None].expand_as(keys).flatten().int(), "amax"
        )
