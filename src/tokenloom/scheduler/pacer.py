"""Adaptive draft length. It reads no clock, so the ranks of a group choose alike."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np

_MOST_TOKENS = 256  # beyond it a step is bound by arithmetic, and a draft costs as much as a token
_DECAY = 0.85  # of a slot's counts, in each step


def decode_query_lens(requests: int, num_speculative_tokens: int, max_num_batched_tokens: int) -> list[int]:
    """The query lengths (one token and its drafts) that a decode step of that batch size may have.

    Each has its own CUDA graph, so they are few.
    """
    drafts = sorted({min(count, num_speculative_tokens) for count in (1, 2, 4, 8, num_speculative_tokens)} - {0})
    room = min(_MOST_TOKENS, max_num_batched_tokens)
    return [1, *(1 + count for count in drafts if requests * (1 + count) <= room)]


class Pacer:
    """Chooses how many drafts a step verifies, from each running request's recent acceptance rate."""

    def __init__(self, costs: Mapping[int, Mapping[int, float]], adaptive: bool) -> None:
        """`costs` estimates a step's time, for each batch size and each of its query lengths."""
        self._costs = costs
        self._buckets = sorted(costs)
        self._adaptive = adaptive
        self._counts = np.ones((self._buckets[-1], 2))  # each slot's recent drafts that matched, and that did not

    def admit(self, slot: int) -> None:
        self._counts[slot] = 0.5

    def record(self, slot: int, query_len: int, matches: int) -> None:
        """Even a step without drafts compares the first one."""
        misses = 1 if matches < max(1, query_len - 1) else 0
        self._counts[slot] = _DECAY * self._counts[slot] + (matches, misses)

    def query_len(self, slots: Sequence[int]) -> int:
        """The query length with the most expected tokens for its time."""
        costs = self._costs[self._buckets[bisect_left(self._buckets, len(slots))]]
        if not self._adaptive:
            return max(costs)
        matched, missed = self._counts[slots].T
        expected = ((matched / (matched + missed))[:, None] ** np.arange(max(costs))).sum(0).cumsum()
        return max(costs, key=lambda query_len: expected[query_len - 1] / costs[query_len])
