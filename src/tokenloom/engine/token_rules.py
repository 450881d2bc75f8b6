"""What one request may sample next: its grammar, allowed ids, bad words and thinking budget, as one token mask.

A mask has a bit for each token, set where it is allowed: bit `id % 32` of word `id // 32`.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import EngineRequest

if TYPE_CHECKING:
    from tokenloom.engine.grammar import Matcher

Mask = NDArray[np.int32]

_TWO_STEPS = 32  # the most tokens that the step under way and the one being planned can add, drafts included


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def allows(mask: Mask, token_id: int) -> bool:
    return bool(mask[token_id // 32] >> token_id % 32 & 1)


def _forbid(mask: Mask, token_ids: Iterable[int]) -> None:
    words = mask.view(np.uint32)
    for token_id in token_ids:
        words[token_id // 32] &= ~np.uint32(1 << token_id % 32)


def _ends_with(token_ids: list[int], ending: list[int]) -> bool:
    return bool(ending) and token_ids[-len(ending) :] == ending


class TokenRules:
    """One request's rules, and where its reply stands in them."""

    def __init__(self, request: EngineRequest, vocab_size: int, grammar: "Matcher | None" = None) -> None:
        self._request, self._vocab_size = request, vocab_size
        self._grammar = grammar
        self._owns_grammar = False  # it is copied at the first token, so that waiting requests cost nothing
        self._reply: list[int] = []
        budget = request.thinking_budget
        self._is_thinking = budget is not None and budget.is_open
        self._thinking_tokens = 0
        self._num_forced = 0  # of the tokens that end the reasoning

    @staticmethod
    def apply_to(request: EngineRequest) -> bool:
        has_lists = request.allowed_token_ids is not None or bool(request.bad_words)
        return has_lists or request.constraint is not None or request.thinking_budget is not None

    @property
    def need_mask(self) -> bool:
        """For the step being planned. A thinking budget alone needs none until it is nearly spent."""
        request, budget = self._request, self._request.thinking_budget
        if budget is None or self._grammar is not None or request.bad_words or request.allowed_token_ids is not None:
            return True
        return self._thinking_tokens + _TWO_STEPS >= budget.max_tokens

    def fill_mask(self, mask: Mask) -> None:
        """Raises InvalidRequestError where no token is left."""
        if self._grammar is None:
            mask[:] = -1
        else:
            self._grammar.fill_mask(mask)
        forced = self._forced_token()
        if forced is not None and allows(mask, forced):  # a grammar that is in mid-reasoning may have to wait
            mask[:] = 0
            mask.view(np.uint32)[forced // 32] = 1 << forced % 32
            return
        mask &= self._constant_mask
        for length, last_tokens in self._bad_endings.items():
            _forbid(mask, last_tokens.get(tuple(self._reply[-length:]), ()))
        if len(self._reply) < self._request.min_tokens:
            _forbid(mask, self._request.stop_token_ids)
        if not mask.any():
            raise InvalidRequestError(
                "No token can come next: allowed_token_ids, bad_words, min_tokens and any grammar rule out all."
            )

    def accept(self, token_id: int) -> None:
        if self._grammar is not None:
            if not self._owns_grammar:
                self._grammar, self._owns_grammar = self._grammar.copy(), True
            self._grammar.accept(token_id)
        was_forced = token_id == self._forced_token()
        self._reply.append(token_id)
        if (budget := self._request.thinking_budget) is None:
            return
        if not self._is_thinking:
            self._is_thinking = _ends_with(self._reply, budget.start_token_ids)
            return
        self._num_forced = self._num_forced + 1 if was_forced else 0
        if _ends_with(self._reply, budget.end_token_ids):
            self._is_thinking, self._num_forced = False, 0
        else:
            self._thinking_tokens += 1

    def copy(self) -> Self:
        """To look ahead over drafts."""
        ahead = copy.copy(self)
        ahead._reply, ahead._owns_grammar = list(self._reply), False
        return ahead

    def _forced_token(self) -> int | None:
        budget = self._request.thinking_budget
        if budget is None or not self._is_thinking or self._thinking_tokens < budget.max_tokens:
            return None
        return budget.end_token_ids[self._num_forced]

    @cached_property
    def _constant_mask(self) -> Mask:
        allowed: Sequence[int] | None = self._request.allowed_token_ids
        bits = np.zeros(32 * mask_words(self._vocab_size), np.bool_)
        bits[slice(self._vocab_size) if allowed is None else list(allowed)] = True
        bits[[word[0] for word in self._request.bad_words if len(word) == 1]] = False
        return np.packbits(bits, bitorder="little").view(np.int32)

    @cached_property
    def _bad_endings(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """For bad words of several tokens: by the length of all but the last token, and by those, the last tokens."""
        endings: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
        for *start, last in self._request.bad_words:
            if start:
                endings[len(start)].setdefault(tuple(start), []).append(last)
        return endings
