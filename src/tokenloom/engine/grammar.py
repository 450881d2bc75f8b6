"""Token masks for constrained requests, computed by llguidance on the host."""

import llguidance
import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import Constraint, Vocabulary

_WORD_BITS = 32


class Grammars:
    """Holds the vocabulary's trie, which takes most of a second to build, and makes a matcher for each request."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # Room for thousands of optional fields. Verbose errors would quote the user's text.
        self._limits = llguidance.LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)
        try:
            self.tokenizer = llguidance.LLTokenizer(
                vocabulary.tokenizer_json, eos_token=vocabulary.eos_token_ids or None
            )
        except ValueError as error:
            raise InvalidRequestError(f"This model's tokeniser does not support structured output: {error}") from None

    def matcher(self, constraint: Constraint) -> "Matcher":
        matcher = llguidance.LLMatcher(self.tokenizer, constraint.grammar, log_level=0, limits=self._limits)
        matcher.consume_tokens(constraint.prefix_token_ids)
        return Matcher(matcher, constraint.after_token_ids, min(self._vocab_size, self.tokenizer.vocab_size))


class Matcher:
    """One request's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, after_token_ids: list[int], known_tokens: int) -> None:
        self._matcher = matcher
        self._awaited = set(after_token_ids)
        self._known_tokens = known_tokens  # to both the model and the tokeniser: either may be the wider
        self._check()

    def fill_mask(self, row: NDArray[np.int32]) -> None:
        """Set the bit of each token that may come next: bit `id % 32` of word `id // 32`."""
        if self._awaited:
            row[:] = -1
            return
        mask = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.int32)
        self._check()
        words, bits = divmod(self._known_tokens, _WORD_BITS)
        row[:words] = mask[:words]
        row[words:] = 0
        if bits:
            row[words] = mask[words] & ((1 << bits) - 1)
        if not row.any():
            raise InvalidRequestError("The grammar failed: it allows none of the model's tokens here.")

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), list(self._awaited), self._known_tokens)

    def accept(self, token_id: int) -> None:
        if self._awaited:
            if token_id in self._awaited:
                self._awaited.clear()
        elif not self._matcher.is_stopped():  # after the grammar's end, only the end token comes
            self._matcher.consume_token(token_id)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().replace("<non-verbose/>", "").strip()
            raise InvalidRequestError(f"The grammar failed: {reason}")
