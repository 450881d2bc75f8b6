"""Reads text that arrives in pieces. Each reader is a generator that yields when it needs more text.

A reader decides nothing until the text settles it, so every way of cutting the text gives the same result.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from tokenloom.text.formats import words
from tokenloom.text.markers import Markers

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_IN_JSON_STRING = re.compile(r'["\\]')
_OUTSIDE_JSON_STRING = re.compile(r'["{}\[\],<`]')


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._attempts = 0  # while one runs, read text is kept, so that it can be read again

    def push(self, text: str) -> None:
        if not self._attempts:
            self._text, self._position = self._text[self._position :], 0
        self._text += text

    def attempt(self, reader: Reader[T], *, consume: bool = True) -> Reader[T]:
        """Run a reader, and go back to where it began if its result is false."""
        start = self._position
        self._attempts += 1
        result = yield from reader
        self._attempts -= 1
        if not (result and consume):
            self._position = start
        return result

    def until(self, markers: Markers, sink: Sink) -> Reader[str]:
        """Pass on the text before the next marker, and return that marker unread; at the end of the text, ""."""
        while True:
            rest = self._text[self._position :]
            found = markers.search(rest)
            length = found.start() if found else len(rest) if self.ended else markers.safe_length(rest)
            if length:
                self._position += length
                sink(rest[:length])
            if found or self.ended:
                return found[0] if found else ""
            yield

    def run(self, characters: re.Pattern[str]) -> Reader[str]:
        """Read what the pattern matches here. It must be a repeated class of characters."""
        while (match := characters.match(self._text, self._position)) and match.end() == len(self._text):
            if self.ended:
                break
            yield
        assert match is not None
        self._position = match.end()
        return match[0]

    def next_character(self) -> Reader[str]:
        """Skip whitespace, and return the character after it unread; at the end of the text, ""."""
        yield from self.run(_SPACE)
        return self._text[self._position : self._position + 1]

    def exactly(self, expected: str) -> Reader[bool]:
        """Read this text if it comes next."""
        while not self._text.startswith(expected, self._position):
            if self.ended or not expected.startswith(self._text[self._position :]):
                return False
            yield
        self._position += len(expected)
        return True

    def markup(self, expected: str, *, consume: bool = True) -> Reader[bool]:
        """Read this markup if it comes next, with any whitespace before and between its words."""

        def read() -> Reader[bool]:
            for word in words(expected):
                yield from self.run(_SPACE)
                if not (yield from self.exactly(word)):
                    return False
            return True

        return self.attempt(read(), consume=consume)

    def json_value(self, sink: Sink) -> Reader[None]:
        """Pass on one JSON value as it was written. Markup outside a string ends a value that was left open."""
        depth, in_string, escaped, done = 0, False, False, False
        while True:
            text, end = self._text, self._position
            while end < len(text) and not done:
                if escaped:
                    end, escaped = end + 1, False
                    continue
                found = (_IN_JSON_STRING if in_string else _OUTSIDE_JSON_STRING).search(text, end)
                character, end = (found[0], found.end()) if found else (None, len(text))
                if character == "\\":
                    escaped = True
                elif character == '"':
                    in_string = not in_string
                    done = not in_string and not depth
                elif character in ("{", "["):
                    depth += 1
                elif character in ("<", "`") or (character and not depth):
                    end, done = end - 1, True
                elif character in ("}", "]"):
                    depth -= 1
                    done = not depth
            if end > self._position:
                sink(text[self._position : end])
                self._position = end
            if done or self.ended:
                return
            yield

    def whole_json_value(self) -> Reader[str]:
        pieces: list[str] = []
        yield from self.next_character()
        yield from self.json_value(pieces.append)
        return "".join(pieces)
