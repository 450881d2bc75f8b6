"""One request's tokens, and the pages that it owns."""

from collections.abc import Iterator
from typing import NamedTuple

from tokenloom.core.pages import NULL_PAGE
from tokenloom.core.protocol import EngineRequest, FinishReason
from tokenloom.scheduler.paging import Digests, PageUpdate, Paging
from tokenloom.scheduler.pool import PagePool
from tokenloom.scheduler.states import HeldStates


class Hit(NamedTuple):
    """A cached prefix, and each group's pages for it; those before a window are null."""

    tokens: int
    pages: list[list[int]]
    state: int  # the recurrent state after it, or null
    branch: int  # how far it would reach if a state had been kept there: others may come to branch off there too


class SequenceState:
    """While it has a slot it is running, and owns pages. Only its own methods take and return them."""

    def __init__(self, request: EngineRequest, pool: PagePool, state_pool: PagePool, paging: Paging) -> None:
        self.request = request
        self.tokens = list(request.prompt_token_ids)  # confirmed ones only
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + request.max_tokens
        self.stop_token_ids = frozenset(request.stop_token_ids)
        self.slot: int | None = None
        self.scheduled = 0  # the most tokens whose keys are cached, or will be by a step that is already planned
        self.unconfirmed = 0  # the most tokens that planned steps will yield
        self.decoding = False  # its next input is the last sample, which lies on the device
        self.ended = False
        self.least_cost = 0.0  # of its prompt when last looked up, which is too slow to do in every step
        self.cached_tokens: int | None = None  # of the prompt, at the first admission
        self.pages: list[list[int]] = [[] for _ in paging.windows]
        self._pool = pool
        self._paging = paging
        self._digests = Digests(self.tokens, request.cache_salt, paging)
        self.states = HeldStates(state_pool, paging, self._digests) if paging.state_interval else None
        self._first_held = [0] * len(paging.windows)
        self._uploaded: list[int] = []
        self._published = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def extend(self, token_ids: list[int]) -> tuple[list[int], FinishReason | None]:
        """Confirms tokens up to the first that ends the request. Returns those, and why it ends."""
        for count, token in enumerate(token_ids, 1):
            self.tokens.append(token)
            if token in self.stop_token_ids:
                return token_ids[:count], "stop"
            if len(self.tokens) == self.max_length:
                return token_ids[:count], "length"
        return token_ids, None

    def find_hit(self, limit: int) -> Hit:
        """The longest prefix of at most `limit` tokens at which every group can resume."""
        paging = self._paging
        found: list[list[int]] = [[] for _ in paging.windows]
        tokens, state, branch = 0, NULL_PAGE, 0
        for branch in self._resumable_lengths(limit, found):
            kept = self.states.find(branch) if self.states else NULL_PAGE
            if kept is not None:
                tokens, state = branch, kept
        firsts = [paging.first_needed(window, tokens) for window in paging.windows]
        pages = [[NULL_PAGE] * at + row[at : tokens // paging.page_size] for row, at in zip(found, firsts, strict=True)]
        return Hit(tokens, pages, state, branch)

    def pages_to_start(self, hit: Hit, end: int) -> int:
        """How many available pages it takes to resume at the hit and reserve up to `end`."""
        idle = sum(page != NULL_PAGE and not self._pool.holders(page) for pages in hit.pages for page in pages)
        return idle + sum(self._missing(hit.pages, end))

    def start(self, slot: int, hit: Hit, keeps_snapshots: bool) -> None:
        self.slot, self.scheduled, self.pages = slot, hit.tokens, hit.pages
        self._published = hit.tokens // self._paging.page_size
        self._first_held = [self._paging.first_needed(window, hit.tokens) for window in self._paging.windows]
        self._uploaded = list(self._first_held)
        for pages, first in zip(self.pages, self._first_held, strict=True):
            for page in pages[first:]:
                self._pool.share(page)
        if self.states:
            known = len(self.tokens)
            points = [min(point, known - 1) for point in (hit.branch, *self.request.resume_points, known)]
            self.states.start(hit.tokens, hit.state, points * keeps_snapshots, known if keeps_snapshots else None)
            self._uploaded.append(max(0, self._published - 1))

    def has_room(self, end: int) -> bool:
        return all(end <= len(row) * self._paging.page_size for row in self._table_rows())

    def reserve(self, end: int) -> bool:
        """Own pages for the positions below `end`, first returning those that left a window. All or nothing."""
        for group, window in enumerate(self._paging.windows):
            first = self._paging.first_needed(window, min(self.scheduled, len(self.tokens) - 1))
            for index in range(self._first_held[group], first):
                self._pool.release(self.pages[group][index])
                self.pages[group][index] = NULL_PAGE
                self._first_held[group] = index + 1
        missing = self._missing(self.pages, end)
        if sum(missing) > self._pool.available:
            return False
        for pages, count in zip(self.pages, missing, strict=True):
            pages += [self._pool.allocate() for _ in range(count)]
        if self.states:
            self.states.reserve(end, confirmed=len(self.tokens) - 1)
        return True

    def take_page_updates(self) -> Iterator[PageUpdate]:
        assert self.slot is not None
        for group, (pages, first) in enumerate(zip(self._table_rows(), self._uploaded, strict=True)):
            if first < len(pages):
                self._uploaded[group] = len(pages)
                yield PageUpdate(group, self.slot, first, pages[first:])

    def publish(self, tokens: int) -> None:
        """Offer the pages that the first `tokens` confirmed tokens fill."""
        tokens = min(tokens, len(self.tokens) - self._paging.lookahead)
        while (self._published + 1) * self._paging.page_size <= tokens:
            for group, pages in enumerate(self.pages):
                if pages[self._published] != NULL_PAGE:
                    self._pool.publish(pages[self._published], (group, self._digests[self._published]))
            self._published += 1

    def release(self) -> int:
        """Return every page, and the slot. The last pages go first, so that they are evicted first."""
        for index in reversed(range(min(self._first_held), max(map(len, self.pages)))):
            for pages in self.pages:
                if index < len(pages) and pages[index] != NULL_PAGE:
                    self._pool.release(pages[index])
        if self.states:
            self.states.release(len(self.tokens) - 1)
        slot = self.slot
        assert slot is not None
        self.slot, self.scheduled, self.decoding, self.pages = None, 0, False, [[] for _ in self.pages]
        return slot

    def _table_rows(self) -> list[list[int]]:
        return [*self.pages, self.states.entries] if self.states else self.pages

    def _resumable_lengths(self, limit: int, found: list[list[int]]) -> Iterator[int]:
        """The prefixes for which every paged group has what it needs. `found` gets each group's pages on the way."""
        paging = self._paging
        last_miss = [-1] * len(found)
        for index in range(limit // paging.page_size):
            length, resumable = (index + 1) * paging.page_size, True
            for group, window in enumerate(paging.windows):
                page = self._pool.find((group, self._digests[index]))
                found[group].append(page or NULL_PAGE)
                if page is None:
                    if window is None:
                        return
                    last_miss[group] = index
                resumable &= last_miss[group] < paging.first_needed(window, length)
            if resumable:
                yield length

    def _missing(self, held: list[list[int]], end: int) -> list[int]:
        """Groups without a window take the pages of all known tokens at once, so a prompt never stalls half-way."""
        paging = self._paging
        return [
            max(0, paging.pages_for(end if window else max(end, len(self.tokens))) - len(pages))
            for window, pages in zip(paging.windows, held, strict=True)
        ]
