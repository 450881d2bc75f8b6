"""Finds fixed strings in text that arrives in pieces."""

import functools
import re
from collections.abc import Iterable


class Markers:
    """A set of strings to look for. Of two that start at the same place, the shorter wins: it is complete first."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(set(strings), key=len)
        self._longest = max(map(len, self._strings), default=0)
        self._whole = re.compile("|".join(map(re.escape, self._strings)) or "(?!)")
        self._first = re.compile("|".join({re.escape(string[0]) for string in self._strings}) or "(?!)")

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(*strings: str) -> "Markers":
        """These markers, compiled once for all the replies that use them."""
        return Markers(strings)

    def search(self, text: str, start: int = 0) -> re.Match[str] | None:
        """The marker that is complete first, so that the answer does not depend on how the text was cut."""
        found = self._whole.search(text, start)
        while found and (inner := self._whole.search(text, found.start() + 1, found.end() - 1)):
            found = inner
        return found

    def safe_length(self, text: str, start: int = 0) -> int:
        """How much of a text without a marker is certain not to belong to one that later pieces complete."""
        for first in self._first.finditer(text, max(start, len(text) - self._longest + 1)):
            tail = text[first.start() :]
            if any(string.startswith(tail) for string in self._strings):
                return first.start()
        return len(text)
