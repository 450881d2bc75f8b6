"""Reads text that arrives in pieces. Each reader is a generator that yields when it needs more text.

A reader decides nothing until the text settles it, so every way of cutting the text gives the same result.
"""

import re
import sys
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from tokenloom.text.formats import words
from tokenloom.text.markers import Markers

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class UnreadableError(Exception):
    """The text is not what its reader expects, and what was meant is not plain."""


class Scanner:
    """A position in a growing text. Text that has been read is set aside, so that a push never copies it."""

    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.ended = ended
        self.is_cut = False  # the writer did not choose this end
        self.ran_out = False  # a reader wanted more text than there is
        self._earlier: list[str] = []
        self._start = 0  # the offset of `_text` in the whole text
        self._text = text
        self._position = 0

    @property
    def offset(self) -> int:
        return self._start + self._position

    def push(self, text: str) -> None:
        if self._position:
            self._earlier.append(self._text[: self._position])
        self._start, self._text, self._position = self.offset, self._text[self._position :] + text, 0

    def rewind(self, offset: int) -> None:
        """Go back to an earlier offset."""
        if offset < self._start:
            chunks = [self._text]
            while self._start > offset:
                chunk = self._earlier.pop()
                if (surplus := len(chunk) - (self._start - offset)) > 0:
                    self._earlier.append(chunk[:surplus])
                    chunk = chunk[surplus:]
                chunks.append(chunk)
                self._start -= len(chunk)
            self._text = "".join(reversed(chunks))
        self._position = offset - self._start

    def since(self, offset: int) -> str:
        """The text that has been read from an offset on."""
        length = self.offset - offset
        self.rewind(offset)
        return self.take(length)

    def take(self, length: int) -> str:
        """Read characters that are known to be there."""
        text = self._text[self._position : self._position + length]
        self._position += len(text)
        return text

    def attempt(self, reader: Reader[T], *, consume: bool = True) -> Reader[T]:
        """Run a reader, and go back to where it began if its result is false."""
        start = self.offset
        result = yield from reader
        if not (result and consume):
            self.rewind(start)
        return result

    def until(self, markers: Markers, sink: Sink) -> Reader[str]:
        """Pass on the text before the next marker, and return that marker unread; at the end of the text, ""."""
        while True:
            text, start = self._text, self._position
            found = markers.search(text, start)
            end = found.start() if found else len(text) if self.ended else markers.safe_length(text, start)
            if end > start:
                sink(self.take(end - start))
            if found:
                return found[0]
            if not (yield from self._more()):
                return ""

    def available(self, characters: re.Pattern[str], limit: int = sys.maxsize) -> str:
        """Read what the pattern matches in the text that has come. It must be a repeated class of characters."""
        match = characters.match(self._text, self._position, min(len(self._text), self._position + limit))
        assert match is not None
        self._position = match.end()
        return match[0]

    def run(self, characters: re.Pattern[str], limit: int = sys.maxsize) -> Reader[str]:
        """Read a whole run of a class of characters, or its first `limit`."""
        pieces = []
        while True:
            pieces.append(self.available(characters, limit))
            limit -= len(pieces[-1])
            if not limit or self._position < len(self._text) or not (yield from self._more()):
                return "".join(pieces)

    def space(self) -> Reader[str]:
        return self.run(_SPACE)

    def peek(self) -> Reader[str]:
        """The next character, unread; at the end of the text, ""."""
        while self._position == len(self._text) and (yield from self._more()):
            pass
        return self._text[self._position : self._position + 1]

    def next_character(self) -> Reader[str]:
        """Skip whitespace, and return the character after it unread; at the end of the text, ""."""
        yield from self.space()
        return (yield from self.peek())

    def exactly(self, expected: str) -> Reader[bool]:
        """Read this text if it comes next."""
        while (ahead := self._text[self._position : self._position + len(expected)]) != expected:
            if not (expected.startswith(ahead) and (yield from self._more())):
                return False
        self._position += len(expected)
        return True

    def markup(self, expected: str, *, consume: bool = True) -> Reader[bool]:
        """Read this markup if it comes next, with any whitespace before and between its words."""

        def read() -> Reader[bool]:
            for word in words(expected):
                yield from self.space()
                if not (yield from self.exactly(word)):
                    return False
            return True

        return self.attempt(read(), consume=consume)

    def at_any(self, markups: Iterable[str]) -> Reader[bool]:
        """Whether one of these comes next. Reads nothing."""
        for markup in markups:
            if (yield from self.markup(markup, consume=False)):
                return True
        return False

    def _more(self) -> Reader[bool]:
        """Wait for the next piece of text. False if there is none."""
        if self.ended:
            self.ran_out = True
            return False
        yield
        return True


def discard(text: str) -> None:
    """A sink that keeps nothing."""
