"""Reads JSON as models write it, and passes on strict JSON while the text still arrives.

Valid JSON passes unchanged. A slip is mended only where it has one meaning; anything else is unreadable.
"""

import json
import math
import re
import sys
from collections.abc import Sequence

from tokenloom.text.formats import JSON, PYTHON, Notation, to_json
from tokenloom.text.json_input import MAX_NESTING, valid_unicode
from tokenloom.text.markers import Markers
from tokenloom.text.scanner import Reader, Scanner, Sink, UnreadableError

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates print them, and so models do

_SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MAX_SCALAR_LENGTH = 1000  # readers refuse much longer numbers
_BARE_KEY = re.compile(r"[\w$@./-]*")
_GEMMA_KEY = re.compile(r"[^:,{}\[\]<\n]*")
_PLAIN_CHARACTERS = re.compile(r"""[^"'\\\x00-\x1f]*""")
_HEX = re.compile(r"[0-9a-fA-F]*")
_PYTHON_ESCAPE_DIGITS = {"x": 2, "U": 8}
_DRIVE = re.compile(r"[A-Za-z]:")


class JsonReader:
    """Mends quotes, escapes, commas and Python's constants, and closes what is open when a closing tag comes."""

    def __init__(self, scanner: Scanner, notation: Notation = JSON, closers: Sequence[str] = ()) -> None:
        self.guessed_end = False  # a closing tag ended an object or array, so something may be missing
        self._in = scanner
        self._notation = notation
        self._closers = closers

    def arguments(self, sink: Sink) -> Reader[list[str]]:
        """Pass on a call's arguments as an object, and return its keys."""
        opening, closing = self._notation.brackets[0], self._notation.brackets[1]
        if not (yield from self._in.markup(opening)):
            raise UnreadableError
        return (yield from self._members(sink, "{}", closing, self._notation.assign, depth=1))

    def whole_value(self) -> Reader[str]:
        pieces: list[str] = []
        yield from self._in.space()
        yield from self._value(pieces.append, depth=0)
        return "".join(pieces)

    def key(self) -> Reader[str]:
        """An object's key, as a JSON string."""
        pieces: list[str] = []
        if (yield from self._string(pieces.append)):
            return "".join(pieces)
        if key := (yield from self._in.run(_GEMMA_KEY if self._notation.quote else _BARE_KEY)).strip():
            return to_json(key)
        raise UnreadableError

    def _value(self, sink: Sink, depth: int) -> Reader[None]:
        if depth >= MAX_NESTING:
            raise UnreadableError
        if (yield from self._in.exactly("{")):
            yield from self._members(sink, "{}", "}", ":", depth + 1)
        elif (yield from self._in.exactly("[")):
            yield from self._members(sink, "[]", "]", "", depth + 1)
        elif not (yield from self._string(sink)):
            word = yield from self._in.run(_SCALAR_CHARACTERS, _MAX_SCALAR_LENGTH)
            if not _SCALAR.fullmatch(word := PYTHON_CONSTANTS.get(word, word)) or (
                word[-1].isdigit() and math.isinf(float(word))
            ):
                raise UnreadableError
            sink(word)

    def _members(self, sink: Sink, brackets: str, closing: str, assign: str, depth: int) -> Reader[list[str]]:
        """The rest of an object or, without `assign`, of an array."""
        sink(brackets[0])
        keys: list[str] = []
        is_first = True
        while True:
            gap = yield from self._in.space()
            has_comma = not is_first and (yield from self._in.exactly(","))
            after_comma = yield from self._in.space()
            if (yield from self._in.exactly(closing)):
                sink(gap + brackets[1])
                return keys
            if not is_first and not has_comma:
                if (yield from self._in.at_any(self._closers)):
                    self.guessed_end = True
                    sink(brackets[1])
                    return keys
                if not (assign and gap and (yield from self._in.peek()) == '"'):  # else only a comma is missing
                    raise UnreadableError
            sink(gap if is_first else f"{gap},{after_comma}" if self._notation == JSON else ", ")
            is_first = False
            if assign:
                key = yield from self.key()
                keys.append(json.loads(key))
                gap = yield from self._in.space()
                if not (yield from self._in.exactly(assign)):
                    raise UnreadableError
                after_colon = yield from self._in.space()
                sink(f"{key}{gap}:{after_colon}" if self._notation == JSON else f"{key}: ")
            yield from self._value(sink, depth)

    def _string(self, sink: Sink) -> Reader[bool]:
        """Pass on a string, if one comes next."""
        if (quote := self._notation.quote) and (yield from self._in.exactly(quote)):
            sink('"')
            start = self._in.offset
            is_closed = yield from self._in.until(Markers.of(quote), lambda text: sink(to_json(text)[1:-1]))
            if not is_closed or quote[1:-1] in self._in.since(start):  # or a damaged quote was taken for text
                raise UnreadableError
            self._in.take(len(quote))
        elif (yield from self._in.peek()) in ('"', "'"):
            sink('"')
            yield from self._escaped_characters(sink, self._in.take(1))
        else:
            return False
        sink('"')
        return True

    def _escaped_characters(self, sink: Sink, quote: str) -> Reader[None]:
        start = self._in.offset
        escapes: set[str] = set()
        has_stray = is_path = False
        is_python = quote == "'" or self._notation == PYTHON
        while True:
            sink(self._in.available(_PLAIN_CHARACTERS))
            character = yield from self._in.peek()
            if not character:
                raise UnreadableError
            self._in.take(1)
            if character == quote:
                break
            if character != "\\":
                sink(to_json(character)[1:-1])
                continue
            if self._in.offset == start + 3:
                is_path = bool(_DRIVE.match(self._in.since(start)))
            if is_path and has_stray and (yield from self._in.peek()) not in (quote, "\\"):
                sink("\\\\")  # as in C:\Users\tom
            elif escape := (yield from self._in.attempt(self._escape(is_python and not is_path))):
                escapes.add(escape)
                sink(escape)
            else:
                has_stray = True
                sink("\\\\")
        # Beside a backslash that was meant as itself, \t or \b may have been meant so too.
        if has_stray and not escapes.isdisjoint(["\\b", "\\f", "\\t", "\\r", *(["\\n"] if is_path else [])]):
            raise UnreadableError

    def _escape(self, is_python: bool) -> Reader[str]:
        """The escape whose backslash has been read, as JSON's, or "" if it is none."""
        yield from self._in.peek()
        letter = self._in.take(1)
        if letter == "'":
            return letter
        if is_python and letter in _PYTHON_ESCAPE_DIGITS:
            digits = yield from self._in.run(_HEX, _PYTHON_ESCAPE_DIGITS[letter])
            if len(digits) < _PYTHON_ESCAPE_DIGITS[letter] or int(digits, 16) > sys.maxunicode:
                return ""
            return to_json(valid_unicode(chr(int(digits, 16))))[1:-1]
        if letter != "u":
            return "\\" + letter if letter and letter in '"\\/bfnrt' else ""
        digits = yield from self._in.run(_HEX, 4)
        if len(digits) < 4:
            return ""
        if not 0xD800 <= int(digits, 16) < 0xE000:
            return "\\u" + digits
        if int(digits, 16) < 0xDC00 and (low := (yield from self._in.attempt(self._low_surrogate()))):
            return f"\\u{digits}\\u{low}"
        return "\\ufffd"

    def _low_surrogate(self) -> Reader[str]:
        digits = (yield from self._in.run(_HEX, 4)) if (yield from self._in.exactly("\\u")) else ""
        return digits if digits and 0xDC00 <= int(digits, 16) < 0xE000 else ""


def mended_json(text: str) -> str | None:
    """A whole text as strict JSON, or None if it is not one readable value."""
    scanner = Scanner(text.strip(), ended=True)
    try:
        next(JsonReader(scanner).whole_value())
    except StopIteration as stop:
        return None if scanner.take(1) else str(stop.value)
    except UnreadableError:
        pass
    return None
