"""The page allocator and the prefix cache's index."""

from collections import OrderedDict

PageKey = tuple[int, bytes]  # a cache group, and the prefix hash of the page


class PagePool:
    """Reference-counted pages. A cached page that nobody holds stays findable until it is evicted, the oldest first.

    Pages are numbered from 1, after the null page. Any cache group may take any page.
    """

    def __init__(self, pages: int) -> None:
        self.total = pages
        self._free = list(range(pages, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._ref_counts = [0] * (pages + 1)
        self._page_of: dict[PageKey, int] = {}
        self._key_of: dict[int, PageKey] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def num_cached(self) -> int:
        return len(self._key_of)

    def ref_count(self, page: int) -> int:
        return self._ref_counts[page]

    def find(self, key: PageKey) -> int | None:
        return self._page_of.get(key)

    def find_anywhere(self, key: PageKey) -> int | None:
        """As `find`, but where there is a host tier, a page that only the host has is given as a negative number."""
        return self.find(key)

    def key_of(self, page: int) -> PageKey:
        return self._key_of[page]

    def allocate(self) -> int:
        page = self._free.pop() if self._free else self._evict()
        self._ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        self._take_evictable(page)
        self._ref_counts[page] += 1

    def release(self, page: int, evict_first: bool = False) -> None:
        assert self._ref_counts[page] > 0, f"page {page} is released twice"
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        if page in self._key_of:
            self._evictable[page] = None
            self._evictable.move_to_end(page, last=not evict_first)
        else:
            self._free.append(page)

    def cache(self, page: int, key: PageKey) -> None:
        """Put a full page in the prefix cache. It replaces an older copy, which would be evicted sooner."""
        self.uncache(key)
        self._page_of[key] = page
        self._key_of[page] = key

    def uncache(self, key: PageKey) -> None:
        page = self._page_of.pop(key, None)
        if page is not None:
            del self._key_of[page]
            if self._take_evictable(page):
                self._free.append(page)

    def uncache_all(self) -> None:
        for key in list(self._page_of):
            self.uncache(key)

    def _evict(self) -> int:
        page = self._oldest_evictable()
        self._take_evictable(page)
        del self._page_of[self._key_of.pop(page)]
        return page

    def _oldest_evictable(self) -> int:
        return next(iter(self._evictable))

    def _take_evictable(self, page: int) -> bool:
        if page not in self._evictable:
            return False
        del self._evictable[page]
        return True
