"""One request's tokens, and its block tables: the pages that it owns."""

from collections.abc import Iterator
from typing import NamedTuple

from tokenloom.core.pages import NULL_PAGE
from tokenloom.core.protocol import EngineRequest, FinishReason, TokenLogprobs
from tokenloom.scheduler.page_pool import PagePool
from tokenloom.scheduler.paging import Paging
from tokenloom.scheduler.prefix_hash import PrefixHashes
from tokenloom.scheduler.states import RecurrentStates
from tokenloom.scheduler.step_plan import BlockTableUpdate


class PrefixHit(NamedTuple):
    """A prefix that the cache holds. Pages and states in host memory have negative numbers."""

    num_tokens: int
    block_tables: list[list[int]]  # one for each paged group; pages before a window are null
    state: int  # the recurrent state after it, or null
    # How far the pages alone match. A hit stops short of this for want of a state, so a snapshot there helps others.
    num_paged_tokens: int
    num_host_tokens: int = 0  # how much shorter it would be without the host's pages


class SequenceState:
    """A request inside the scheduler. While it has a slot it is running, and owns pages.

    Only its own methods take and return pages.
    """

    def __init__(
        self, request: EngineRequest, first_step: int, pool: PagePool, state_pool: PagePool, paging: Paging
    ) -> None:
        self.request = request
        self.first_step = first_step  # earlier plans that name its id meant another request
        self.token_ids = list(request.prompt_token_ids)  # confirmed ones only
        self.prompt_length = len(self.token_ids)
        self.max_length = self.prompt_length + request.max_tokens
        self.slot: int | None = None
        self.num_computed_tokens = 0  # at most; it counts the steps that are planned and not yet committed
        self.num_pending_tokens = 0  # the most that those steps will yield
        self.num_reserved_tokens = 0  # that every block table has room for
        self.num_cached_tokens: int | None = None  # of the prompt, at the first admission
        self.is_decoding = False  # its next input is the last sample, which lies on the device
        self.prefill_cost = 0.0  # as of the last prefix look-up, which is too slow to repeat in every step
        # Gathered chunk by chunk; None if nobody asked, and once they are sent.
        self.prompt_logprobs: list[TokenLogprobs] | None = None if request.prompt_logprobs is None else []
        self.block_tables: list[list[int]] = [[] for _ in paging.windows]
        self._stop_token_ids = frozenset(request.stop_token_ids)
        self._pool = pool
        self._paging = paging
        self._hashes = PrefixHashes(self.token_ids, request, paging)
        self.states = RecurrentStates(state_pool, paging, self._hashes) if paging.state_interval else None
        self._first_held = [0] * len(paging.windows)
        self._num_uploaded: list[int] = []  # of each block table's entries
        self._num_cached_pages = 0

    def extend(self, token_ids: list[int]) -> tuple[list[int], FinishReason | None]:
        """Confirms tokens up to the first that ends the request. Returns those, and why it ends."""
        for count, token in enumerate(token_ids, 1):
            self.token_ids.append(token)
            if token in self._stop_token_ids:
                return token_ids[:count], "stop"
            if len(self.token_ids) == self.max_length:
                return token_ids[:count], "length"
        return token_ids, None

    def find_prefix(self, limit: int, on_host_too: bool = False) -> PrefixHit:
        """The longest cached prefix of at most `limit` tokens at which every group can resume."""
        paging = self._paging
        found: list[list[int]] = [[] for _ in paging.windows]
        tokens, state, paged_tokens = 0, NULL_PAGE, 0
        uncut = {at for p in self.request.pictures if p.is_bidirectional for at in range(p.start + 1, p.end)}
        for paged_tokens in self._resumable_lengths(limit, found, on_host_too):
            snapshot = self.states.find(paged_tokens, on_host_too) if self.states else NULL_PAGE
            if snapshot is not None and paged_tokens not in uncut:
                tokens, state = paged_tokens, snapshot
        tables = []
        for pages, window in zip(found, paging.windows, strict=True):
            first = paging.first_needed(window, tokens)
            tables.append([NULL_PAGE] * first + pages[first : tokens // paging.page_size])
        return PrefixHit(tokens, tables, state, paged_tokens)

    def pages_to_start(self, hit: PrefixHit, end: int) -> int:
        """How many available pages it takes to resume at the hit and reserve up to `end`."""
        pages = [page for table in hit.block_tables for page in table if page != NULL_PAGE]
        unheld = [page for page in pages if page < 0 or not self._pool.ref_count(page)]
        return len(unheld) + sum(self._missing(hit.block_tables, end))

    def start(self, slot: int, hit: PrefixHit, takes_snapshots: bool) -> None:
        self.slot, self.num_computed_tokens, self.block_tables = slot, hit.num_tokens, hit.block_tables
        self._num_cached_pages = hit.num_tokens // self._paging.page_size
        self._first_held = [self._paging.first_needed(window, hit.num_tokens) for window in self._paging.windows]
        self._num_uploaded = list(self._first_held)
        for table, first in zip(self.block_tables, self._first_held, strict=True):
            for page in table[first:]:
                self._pool.share(page)
        if self.states is None:
            return
        self._num_uploaded.append(max(0, self._num_cached_pages - 1))
        if takes_snapshots:
            known = len(self.token_ids)
            points = [min(point, known - 1) for point in (hit.num_paged_tokens, *self.request.resume_points, known)]
            self.states.start(hit.num_tokens, hit.state, points, reply_start=known)
        else:
            self.states.start(hit.num_tokens, hit.state)

    def reserve(self, end: int) -> bool:
        """Own pages for the positions below `end`, first returning those that left a window. All or nothing."""
        for group, window in enumerate(self._paging.windows):
            first = self._paging.first_needed(window, min(self.num_computed_tokens, len(self.token_ids) - 1))
            for index in range(self._first_held[group], first):
                self._pool.release(self.block_tables[group][index])
                self.block_tables[group][index] = NULL_PAGE
                self._first_held[group] = index + 1
        missing = self._missing(self.block_tables, end)
        if sum(missing) > self._pool.available:
            return False
        for table, count in zip(self.block_tables, missing, strict=True):
            table += [self._pool.allocate() for _ in range(count)]
        if self.states:
            self.states.reserve(end, confirmed=len(self.token_ids) - 1)
        self.num_reserved_tokens = min(map(len, self._all_tables())) * self._paging.page_size
        return True

    def take_block_table_updates(self) -> Iterator[BlockTableUpdate]:
        """The entries that the device has not seen yet."""
        assert self.slot is not None
        for group, (table, first) in enumerate(zip(self._all_tables(), self._num_uploaded, strict=True)):
            if first < len(table):
                self._num_uploaded[group] = len(table)
                yield BlockTableUpdate(group, self.slot, first, table[first:])

    def cache_pages(self, tokens: int) -> None:
        """Put the pages that the first `tokens` confirmed tokens fill into the prefix cache."""
        tokens = min(tokens, len(self.token_ids) - self._paging.lookahead)
        for index in range(self._num_cached_pages, tokens // self._paging.page_size):
            for group, table in enumerate(self.block_tables):
                if table[index] != NULL_PAGE:
                    self._pool.cache(table[index], (group, self._hashes[index]))
            self._num_cached_pages = index + 1

    def release(self) -> int:
        """Return every page, and the slot. The last pages go first, so that they are evicted first."""
        for index in reversed(range(min(self._first_held), max(map(len, self.block_tables)))):
            for table in self.block_tables:
                if index < len(table) and table[index] != NULL_PAGE:
                    self._pool.release(table[index])
        if self.states:
            self.states.release(len(self.token_ids) - 1)
        slot = self.slot
        assert slot is not None
        self.slot, self.num_computed_tokens, self.num_reserved_tokens, self.is_decoding = None, 0, 0, False
        self.block_tables = [[] for _ in self.block_tables]
        return slot

    def _all_tables(self) -> list[list[int]]:
        return [*self.block_tables, self.states.block_table] if self.states else self.block_tables

    def _resumable_lengths(self, limit: int, found: list[list[int]], on_host_too: bool) -> Iterator[int]:
        """The prefixes for which every paged group has what it needs. `found` gets each group's pages on the way."""
        paging = self._paging
        find = self._pool.find_anywhere if on_host_too else self._pool.find
        last_miss = [-1] * len(found)
        for index in range(limit // paging.page_size):
            length, resumable = (index + 1) * paging.page_size, True
            for group, window in enumerate(paging.windows):
                page = find((group, self._hashes[index]))
                found[group].append(page or NULL_PAGE)
                if page is None:
                    if window is None:
                        return
                    last_miss[group] = index
                resumable &= last_miss[group] < paging.first_needed(window, length)
            if resumable:
                yield length

    def _missing(self, tables: list[list[int]], end: int) -> list[int]:
        """Groups without a window take the pages of all known tokens at once, so a prompt never stalls half-way."""
        paging = self._paging
        return [
            max(0, paging.pages_for(end if window else max(end, len(self.token_ids))) - len(table))
            for window, table in zip(paging.windows, tables, strict=True)
        ]
