"""One request's recurrent states, and their snapshots for the prefix cache.

A snapshot costs no copy. At a snapshot point the request moves on to a fresh state, which the next step fills from the
old one; the old one then stays as it is. So a request holds two at most, the current state and its last snapshot, and
a pool with two for each slot never runs out.
"""

from collections.abc import Iterable

from tokenloom.core.pages import NULL_PAGE
from tokenloom.scheduler.page_pool import PageKey, PagePool
from tokenloom.scheduler.paging import Paging
from tokenloom.scheduler.prefix_hash import PrefixHashes

_LEAST_PAGES_SAVED = 4  # a snapshot ends a prefill chunk, which is not worth it for fewer


class RecurrentStates:
    """Snapshots are taken at given points of the prompt, and at every `state_interval` tokens of the reply. Of the
    reply's, only the last is cached."""

    def __init__(self, pool: PagePool, paging: Paging, hashes: PrefixHashes) -> None:
        self.block_table: list[int] = []  # for each page, the state that takes its tokens
        self._pool = pool
        self._paging = paging
        self._hashes = hashes
        self._current = self._snapshot = NULL_PAGE
        self._snapshot_length = 0  # the tokens that `_snapshot` has seen, or will have
        self._points: list[int] = []
        self._reply_start: int | None = None  # None: the reply gets no snapshots
        self._reply_key: PageKey | None = None  # of the reply's cached snapshot, until a later one replaces it

    def find(self, tokens: int, on_host_too: bool) -> int | None:
        """The cached state after that many tokens, which are whole pages."""
        return (self._pool.find_anywhere if on_host_too else self._pool.find)(self._key(tokens))

    def start(self, tokens: int, state: int, points: Iterable[int] = (), reply_start: int | None = None) -> None:
        """Resume from `state`, after `tokens`. Each of `points` is rounded down to a page."""
        size = self._paging.page_size
        self._snapshot, self._snapshot_length, self._reply_start = state, tokens, reply_start
        if state != NULL_PAGE:
            self._pool.share(state)
        self._current = self._pool.allocate()
        self.block_table = [*[NULL_PAGE] * (tokens // size - 1), state] if tokens else []
        self._points = []
        for point in sorted(point // size * size for point in points):
            if point >= max(self._points, default=tokens) + _LEAST_PAGES_SAVED * size:
                self._points.append(point)

    def chunk_end(self, start: int, end: int) -> int:
        """A prefill chunk ends at the first snapshot point within it."""
        return next((point for point in self._points if start < point < end), end)

    def reserve(self, end: int, confirmed: int) -> None:
        size, interval = self._paging.page_size, self._paging.state_interval
        assert interval is not None
        for position in range(len(self.block_table) * size, end, size):
            in_reply = self._reply_start is not None and position >= self._reply_start
            if position in self._points:
                # Cached only when the next chunk is planned. A step sooner, a request that hit it would read the state
                # in the same kernel that writes it.
                self._pool.cache(self._current, self._key(position))
                self._take_snapshot(position)
            elif in_reply and position % interval == 0 and position >= self._snapshot_length + interval:
                if position > confirmed + 1:  # it reserves for drafts, and may end before it gets there
                    self._cache_reply_snapshot(confirmed)
                self._take_snapshot(position)
            self.block_table.append(self._current)

    def release(self, confirmed: int) -> None:
        self._cache_reply_snapshot(confirmed)
        for state in (self._snapshot, self._current):
            if state != NULL_PAGE:
                self._pool.release(state)
        self.block_table, self._points, self._reply_key = [], [], None

    def _cache_reply_snapshot(self, confirmed: int) -> None:
        """The reply's last one, if it lies within the `confirmed` tokens that were computed."""
        if self._reply_start is not None and self._reply_start <= self._snapshot_length <= confirmed:
            if self._reply_key is not None:
                self._pool.uncache(self._reply_key)
            self._reply_key = self._key(self._snapshot_length)
            self._pool.cache(self._snapshot, self._reply_key)

    def _take_snapshot(self, position: int) -> None:
        if self._snapshot != NULL_PAGE:
            self._pool.release(self._snapshot)
        self._snapshot, self._snapshot_length = self._current, position
        self._current = self._pool.allocate()

    def _key(self, tokens: int) -> PageKey:
        return len(self._paging.windows), self._hashes[tokens // self._paging.page_size - 1]
