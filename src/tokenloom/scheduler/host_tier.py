"""The prefix cache's tier in host memory: which pages and states leave the device, and which come back.

A step's copies run beside it, and are done before the next step begins. A step gets no more of them than it can hide.
So the scheduler never asks whether a copy has ended, and all ranks plan alike.
"""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.core.pages import NULL_PAGE
from tokenloom.scheduler.page_pool import PageKey, PagePool
from tokenloom.scheduler.sequence import PrefixHit, SequenceState
from tokenloom.scheduler.step_plan import Copies, StepPlan


@dataclass(frozen=True)
class HostTierConfig:
    """Times are counted in prompt tokens: how many the model computes meanwhile."""

    num_pages: int
    num_states: int
    page_time: float  # of a copy, either way
    state_time: float
    step_time: float  # of the shortest step
    pages_stored_ahead: int  # so many can be allocated with no wait for a copy


class OffloadingPool(PagePool):
    """A pool whose evicted pages stay findable in a second pool, on the host."""

    def __init__(self, pages: int, host_pages: int, copy_time: float, stored_ahead: int) -> None:
        super().__init__(pages)
        self.host = PagePool(host_pages)
        self.copy_time = copy_time
        self.copies = Copies()  # of the step being planned
        self._stored_ahead = min(stored_ahead, host_pages // 4)
        self._stored: OrderedDict[int, None] = OrderedDict()  # the oldest evictable pages, which the host has too

    @property
    def available(self) -> int:
        return super().available + len(self._stored)

    def find_anywhere(self, key: PageKey) -> int | None:
        if (page := self.find(key)) is not None:
            return page
        host_page = self.host.find(key)
        return None if host_page is None else -host_page

    def uncache_all(self) -> None:
        super().uncache_all()
        self.host.uncache_all()

    def store_ahead(self, time: float) -> float:
        """Copies the pages that are next to be evicted, for up to that time. Returns what is left of it."""
        missing = self._stored_ahead - len(self._free) - len(self._stored)
        if missing * 8 < self._stored_ahead:  # many at once cost hardly more launches than one
            return time
        while missing > 0 and self._evictable and time > 0:
            page, _ = self._evictable.popitem(last=False)
            self._stored[page] = None
            missing -= 1
            if self._store(page, self.copies.stores):
                time -= self.copy_time
        return time

    def _take_evictable(self, page: int) -> bool:
        if page not in self._stored:
            return super()._take_evictable(page)
        del self._stored[page]
        return True

    def _oldest_evictable(self) -> int:
        page = next(iter(self._stored or self._evictable))
        self._store(page, self.copies.urgent_stores)
        return page

    def _store(self, page: int, stores: dict[int, int]) -> bool:
        """Makes the page the host's newest. Returns whether that takes a copy."""
        key = self.key_of(page)
        if (host_page := self.host.find(key)) is not None:
            self.host.share(host_page)
            self.host.release(host_page)
            return False
        if not self.host.available:
            return False
        host_page = self.host.allocate()
        self.host.cache(host_page, key)
        self.host.release(host_page)
        stores[host_page] = page
        return True


class _Load(NamedTuple):
    pool: OffloadingPool
    host_page: int
    page: int


class HostTier:
    """A request whose prefix is partly on the host runs at once, but computes nothing until that part is back."""

    def __init__(self, config: HostTierConfig, num_pages: int, num_states: int) -> None:
        self.pool = OffloadingPool(num_pages, config.num_pages, config.page_time, config.pages_stored_ahead)
        self.state_pool = OffloadingPool(num_states, config.num_states, config.state_time, max(1, num_states // 8))
        self._step_time = config.step_time
        self._queued: dict[SequenceState, deque[_Load]] = {}
        self._under_way: dict[SequenceState, list[_Load]] = {}

    def is_loading(self, sequence: SequenceState) -> bool:
        return sequence in self._queued or sequence in self._under_way

    def load_time(self, hit: PrefixHit) -> float:
        return sum(pool.copy_time for pool, page in self._entries(hit) if page < 0)

    def is_on_its_way(self, hit: PrefixHit) -> bool:
        """Whether another request is loading some of the hit, which this one can then share."""
        return any(page < 0 and pool.host.ref_count(-page) for pool, page in self._entries(hit))

    def start(self, sequence: SequenceState, slot: int, hit: PrefixHit) -> None:
        """As `SequenceState.start`, with fresh pages for those on the host."""
        entries = self._entries(hit)
        for pool, page in entries:  # all of them first, or making room could evict the rest of the hit
            (pool if page > 0 else pool.host).share(abs(page))
        loads = deque(_Load(pool, -page, pool.allocate()) for pool, page in entries if page < 0)
        fresh = {(load.pool, -load.host_page): load.page for load in loads}
        tables = [[fresh.get((self.pool, page), page) for page in table] for table in hit.block_tables]
        hit = hit._replace(block_tables=tables, state=fresh.get((self.state_pool, hit.state), hit.state))
        sequence.start(slot, hit, takes_snapshots=True)
        for pool, page in self._entries(hit):
            pool.release(page)
        self._queued[sequence] = loads

    def drop_loads(self, sequence: SequenceState) -> None:
        for load in [*self._queued.pop(sequence, ()), *self._under_way.pop(sequence, ())]:
            load.pool.host.release(load.host_page)

    def end_loads(self) -> bool:
        """Call it before a step is planned: the loads of the one before are then done. Returns whether it had any."""
        ended, self._under_way = self._under_way, {}
        for loads in ended.values():
            for pool, host_page, page in loads:
                pool.cache(page, pool.host.key_of(host_page))
                pool.host.release(host_page, evict_first=True)  # the device has it now
        return bool(ended)

    def plan_copies(self, plan: StepPlan) -> None:
        """Call it once the step's tokens are planned."""
        time = self._step_time + plan.num_tokens / 2 if plan.num_tokens else math.inf
        for sequence, queued in list(self._queued.items()):
            while queued and time > 0:
                load = queued.popleft()
                load.pool.copies.loads[load.host_page] = load.page
                self._under_way.setdefault(sequence, []).append(load)
                time -= load.pool.copy_time
            if not queued:
                del self._queued[sequence]
        if plan.num_tokens:
            self.state_pool.store_ahead(self.pool.store_ahead(time))
        plan.page_copies, self.pool.copies = self.pool.copies, Copies()
        plan.state_copies, self.state_pool.copies = self.state_pool.copies, Copies()

    def _entries(self, hit: PrefixHit) -> list[tuple[OffloadingPool, int]]:
        entries = [(self.pool, page) for table in hit.block_tables for page in table if page != NULL_PAGE]
        return entries if hit.state == NULL_PAGE else [*entries, (self.state_pool, hit.state)]
