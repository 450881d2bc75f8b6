"""One request's recurrent states: the one that it advances, and the last one that it left behind.

A snapshot costs no copy. At a snapshot point the request moves on to a fresh state, which the next step fills from the
old one; the old one then stays as it is, for the prefix cache. So a request holds two at most, and a pool with two for
each slot never runs out.
"""

from collections.abc import Iterable

from tokenloom.core.pages import NULL_PAGE
from tokenloom.scheduler.paging import Digests, Paging
from tokenloom.scheduler.pool import PageKey, PagePool

_LEAST_PAGES_SAVED = 4  # a snapshot ends a chunk, which is not worth it for fewer


class HeldStates:
    def __init__(self, pool: PagePool, paging: Paging, digests: Digests) -> None:
        self.entries: list[int] = []  # its row of the page table: the state that takes each page's tokens
        self._pool = pool
        self._paging = paging
        self._digests = digests
        self._current = self._left = NULL_PAGE
        self._left_at = 0  # the tokens that `_left` has seen, or will have
        self._points: list[int] = []
        self._stand_in: PageKey | None = None  # a checkpoint that is cached until a later one is sure
        self._checkpoints_from: int | None = None

    def find(self, tokens: int) -> int | None:
        """The cached state after that many tokens, which are whole pages."""
        return self._pool.find(self._key(tokens))

    def start(self, tokens: int, state: int, points: Iterable[int], checkpoints_from: int | None) -> None:
        """Resume after `tokens`. Snapshots are taken near `points` and, while decoding, from `checkpoints_from` on."""
        size = self._paging.page_size
        self._left, self._left_at, self._checkpoints_from = state, tokens, checkpoints_from
        if state != NULL_PAGE:
            self._pool.share(state)
        self._current = self._pool.allocate()
        self.entries = [NULL_PAGE] * (tokens // size - 1) + [state] * (tokens > 0)
        self._points = []
        for point in sorted(point // size * size for point in points):
            if point >= max(self._points, default=tokens) + _LEAST_PAGES_SAVED * size:
                self._points.append(point)

    def chunk_end(self, start: int, end: int) -> int:
        return next((point for point in self._points if start < point < end), end)

    def reserve(self, end: int, confirmed: int) -> None:
        size, interval = self._paging.page_size, self._paging.state_interval
        assert interval is not None
        for position in range(len(self.entries) * size, end, size):
            decodes = self._checkpoints_from is not None and position >= self._checkpoints_from
            if position in self._points:
                # Not a step sooner: a request that began from it would read it in the kernel that writes it.
                self._pool.publish(self._current, self._key(position))
                self._move_on(position)
            elif decodes and position % interval == 0 and position >= self._left_at + interval:
                if position > confirmed + 1:  # it reserves for drafts, and may end before it gets there
                    self._publish_checkpoint(confirmed)
                self._move_on(position)
            self.entries.append(self._current)

    def release(self, confirmed: int) -> None:
        self._publish_checkpoint(confirmed)
        for state in (self._left, self._current):
            if state != NULL_PAGE:
                self._pool.release(state)
        self.entries, self._points, self._stand_in = [], [], None

    def _publish_checkpoint(self, confirmed: int) -> None:
        """The reply's last one, if it lies within the `confirmed` tokens that were computed."""
        if self._checkpoints_from is not None and self._checkpoints_from <= self._left_at <= confirmed:
            if self._stand_in is not None:
                self._pool.withdraw(self._stand_in)
            self._stand_in = self._key(self._left_at)
            self._pool.publish(self._left, self._stand_in)

    def _move_on(self, position: int) -> None:
        if self._left != NULL_PAGE:
            self._pool.release(self._left)
        self._left, self._left_at = self._current, position
        self._current = self._pool.allocate()

    def _key(self, tokens: int) -> PageKey:
        return len(self._paging.windows), self._digests[tokens // self._paging.page_size - 1]
