"""How a request's tokens map to pages, and the keys under which later requests find them."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Paging:
    """There is one cache group for each of `windows`; None keeps every token. Recurrent states are one more."""

    page_size: int
    windows: Sequence[int | None] = (None,)
    state_interval: int | None = None  # decoding leaves a state behind at multiples of this; None without states
    lookahead: int = 0  # tokens after a page that its content depends on: a drafter reads one ahead

    @property
    def table_windows(self) -> list[int | None]:
        """One for each page table."""
        return [*self.windows, None] if self.state_interval else list(self.windows)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_needed(self, window: int | None, position: int) -> int:
        """The index of the oldest page that a query at this position reads."""
        return max(0, position + 1 - window) // self.page_size if window else 0

    def most_held(self, tokens: int, longest_step: int) -> int:
        """The most pages that one request of this length ever holds."""
        whole = self.pages_for(tokens)
        return sum(
            min(whole, self.pages_for(window + longest_step) + 1) if window else whole for window in self.windows
        )


class PageUpdate(NamedTuple):
    """New entries for the page table on the device."""

    group: int
    slot: int
    first: int
    pages: list[int]


class Digests:
    """For each page of a growing list of tokens, a digest of everything up to its end.

    It is a cryptographic chain from the salt on, so that two prefixes cannot share a key, even on purpose.
    """

    def __init__(self, tokens: list[int], salt: str, paging: Paging) -> None:
        self._tokens = tokens
        self._paging = paging
        self._chain = [hashlib.sha256(b"salt" + salt.encode()).digest()]

    def __getitem__(self, index: int) -> bytes:
        size, lookahead = self._paging.page_size, self._paging.lookahead
        for page in range(len(self._chain) - 1, index + 1):
            tokens = array("I", self._tokens[page * size : (page + 1) * size + lookahead])
            assert len(tokens) == size + lookahead
            self._chain.append(hashlib.sha256(self._chain[-1] + tokens.tobytes()).digest())
        return self._chain[index + 1]
