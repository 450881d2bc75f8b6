"""How a request's tokens map to the pages of the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Paging:
    """The shape of the KV cache, as the scheduler sees it.

    Each of `windows` is a cache group with a block table of its own; None keeps every token. Recurrent states are one
    more group, the last.
    """

    page_size: int
    windows: Sequence[int | None] = (None,)
    state_interval: int | None = None  # decoding may snapshot a state at multiples of this; None without states
    lookahead: int = 0  # tokens after a page that its content depends on: a drafter reads one ahead

    @property
    def table_windows(self) -> list[int | None]:
        """The window of each block table."""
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
