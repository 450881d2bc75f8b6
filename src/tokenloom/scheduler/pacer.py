"""Chooses how many drafts a step verifies. It reads no clock, so the ranks of a group choose alike."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np

from tokenloom.scheduler.sequence import SequenceState

_MOST_ROWS = 256  # beyond it a step is bound by arithmetic, and a draft costs as much as a token
_MEMORY = 0.85  # what a step leaves of the counts before it


def step_widths(requests: int, drafts: int, max_step_tokens: int) -> list[int]:
    """The tokens a request that a step of that batch size may take. Each has its own CUDA graph."""
    counts = sorted({min(count, drafts) for count in (0, 1, 2, 4, 8, drafts)})
    return [1 + count for count in counts if not count or requests * (1 + count) <= min(_MOST_ROWS, max_step_tokens)]


class Pacer:
    def __init__(self, costs: Mapping[int, Mapping[int, float]], adaptive: bool) -> None:
        """`costs` estimates a step's time, for each batch size and each of its widths."""
        self._costs = costs
        self._buckets = sorted(costs)
        self._adaptive = adaptive
        self._counts = np.ones((self._buckets[-1], 2))  # each slot's recent drafts that matched, and that did not

    def admit(self, sequences: Sequence[SequenceState]) -> None:
        for sequence in sequences:
            self._counts[sequence.slot] = 0.5

    def record(self, slot: int, width: int, matches: int) -> None:
        self._counts[slot] = _MEMORY * self._counts[slot] + (matches, matches < max(1, width - 1))

    def width(self, slots: Sequence[int]) -> int:
        """The one with the most expected tokens for its time."""
        costs = self._costs[self._buckets[bisect_left(self._buckets, len(slots))]]
        if not self._adaptive:
            return max(costs)
        matched, missed = self._counts[slots].T
        expected = ((matched / (matched + missed))[:, None] ** np.arange(max(costs))).sum(0).cumsum()
        return max(costs, key=lambda width: expected[width - 1] / costs[width])
