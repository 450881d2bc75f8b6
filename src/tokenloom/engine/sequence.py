"""One request's tokens, and the pages that it owns."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.core.cache import NULL_PAGE
from tokenloom.core.protocol import EngineRequest
from tokenloom.engine.pool import PagePool


@dataclass(frozen=True)
class Paging:
    """How tokens map to pages. There is one cache group for each of `windows`; None keeps every token."""

    page_size: int
    windows: Sequence[int | None] = (None,)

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


class Hit(NamedTuple):
    """A cached prefix, and each group's pages for it; those before a window are null."""

    tokens: int
    pages: list[list[int]]


class SequenceState:
    """While it has a slot it is running, and owns pages. Only its own methods take and return them."""

    def __init__(self, request: EngineRequest, pool: PagePool, paging: Paging) -> None:
        self.request = request
        self.tokens = list(request.prompt_token_ids)  # confirmed ones only
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + request.max_tokens
        self.stop_token_ids = frozenset(request.stop_token_ids)
        self.slot: int | None = None
        self.scheduled = 0  # tokens whose keys are cached, or will be by a step that is already planned
        self.unconfirmed = 0  # the most tokens that planned steps will yield
        self.decoding = False  # its next input is the last sample, which lies on the device
        self.ended = False
        self.cached_tokens: int | None = None  # of the prompt, at the first admission
        self.pages: list[list[int]] = [[] for _ in paging.windows]
        self._pool = pool
        self._paging = paging
        self._first_held = [0] * len(paging.windows)
        self._uploaded = [0] * len(paging.windows)
        self._published = 0
        self._digests = [hashlib.sha256(b"salt" + request.cache_salt.encode()).digest()]

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def find_hit(self, limit: int) -> Hit:
        """The longest prefix of at most `limit` tokens at which every group can resume."""
        paging = self._paging
        found: list[list[int]] = [[] for _ in paging.windows]
        last_miss = [-1] * len(found)
        best = 0
        for index in range(limit // paging.page_size):
            resumable = True
            for group, window in enumerate(paging.windows):
                page = self._pool.find((group, self._digest(index)))
                found[group].append(page or NULL_PAGE)
                if page is None:
                    if window is None:
                        return self._hit(found, best)
                    last_miss[group] = index
                resumable &= last_miss[group] < paging.first_needed(window, (index + 1) * paging.page_size)
            best = index + 1 if resumable else best
        return self._hit(found, best)

    def pages_to_start(self, hit: Hit, end: int) -> int:
        """How many available pages it takes to resume at the hit and reserve up to `end`."""
        idle = sum(page != NULL_PAGE and not self._pool.holders(page) for pages in hit.pages for page in pages)
        return idle + sum(self._missing(hit.pages, end))

    def start(self, slot: int, hit: Hit) -> None:
        self.slot, self.scheduled, self.pages = slot, hit.tokens, hit.pages
        self._published = hit.tokens // self._paging.page_size
        self._first_held = [self._paging.first_needed(window, hit.tokens) for window in self._paging.windows]
        self._uploaded = list(self._first_held)
        for pages, first in zip(self.pages, self._first_held, strict=True):
            for page in pages[first:]:
                self._pool.share(page)

    def has_room(self, end: int) -> bool:
        return all(end <= len(pages) * self._paging.page_size for pages in self.pages)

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
        return True

    def take_page_updates(self) -> Iterator[PageUpdate]:
        assert self.slot is not None
        for group, (pages, first) in enumerate(zip(self.pages, self._uploaded, strict=True)):
            if first < len(pages):
                self._uploaded[group] = len(pages)
                yield PageUpdate(group, self.slot, first, pages[first:])

    def publish(self, tokens: int) -> None:
        """Offer the pages that the first `tokens` confirmed tokens fill."""
        while (self._published + 1) * self._paging.page_size <= tokens:
            for group, pages in enumerate(self.pages):
                if pages[self._published] != NULL_PAGE:
                    self._pool.publish(pages[self._published], (group, self._digest(self._published)))
            self._published += 1

    def release(self) -> int:
        """Return every page, and the slot. The last pages go first, so that they are evicted first."""
        for index in reversed(range(min(self._first_held), max(map(len, self.pages)))):
            for pages in self.pages:
                if index < len(pages) and pages[index] != NULL_PAGE:
                    self._pool.release(pages[index])
        slot = self.slot
        assert slot is not None
        self.slot, self.scheduled, self.decoding, self.pages = None, 0, False, [[] for _ in self.pages]
        return slot

    def _missing(self, held: list[list[int]], end: int) -> list[int]:
        """Groups without a window take the pages of all known tokens at once, so a prompt never stalls half-way."""
        paging = self._paging
        return [
            max(0, paging.pages_for(end if window else max(end, len(self.tokens))) - len(pages))
            for window, pages in zip(paging.windows, held, strict=True)
        ]

    def _hit(self, found: list[list[int]], pages: int) -> Hit:
        tokens = pages * self._paging.page_size
        firsts = [self._paging.first_needed(window, tokens) for window in self._paging.windows]
        return Hit(tokens, [[NULL_PAGE] * first + row[first:pages] for row, first in zip(found, firsts, strict=True)])

    def _digest(self, index: int) -> bytes:
        """A cryptographic chain from the salt on, so that two prefixes cannot share a key, even on purpose."""
        size = self._paging.page_size
        for page in range(len(self._digests) - 1, index + 1):
            tokens = array("I", self.tokens[page * size : (page + 1) * size])
            self._digests.append(hashlib.sha256(self._digests[-1] + tokens.tobytes()).digest())
        return self._digests[index + 1]
