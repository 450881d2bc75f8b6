"""The pages of the cache: who holds them, and which prefix an idle one still remembers."""

from collections import OrderedDict

PageKey = tuple[int, bytes]  # a cache group, and the digest of every token up to the page's end


class PagePool:
    """Pages are numbered from 1, after the null page. Any cache group may take any page."""

    def __init__(self, pages: int) -> None:
        self.total = pages
        self._blank = list(range(pages, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and held by nobody, the oldest first
        self._holders = [0] * (pages + 1)
        self._page_of: dict[PageKey, int] = {}
        self._key_of: dict[int, PageKey] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def find(self, key: PageKey) -> int | None:
        return self._page_of.get(key)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        assert self._holders[page] > 0, f"page {page} is released twice"
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._key_of:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def publish(self, page: int, key: PageKey) -> None:
        """Offer a full page to later requests. It replaces an older copy, which would be evicted sooner."""
        self.withdraw(key)
        self._page_of[key] = page
        self._key_of[page] = key

    def withdraw(self, key: PageKey) -> None:
        page = self._page_of.pop(key, None)
        if page is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
