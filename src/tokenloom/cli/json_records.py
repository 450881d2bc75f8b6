"""Splits a text into JSON records, in linear time however many of them are malformed."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_GAP = re.compile(r"[\s\ufeff\x1a\x1e]*")  # files that were joined have a BOM in the middle
_COMMA = re.compile(r"\s*,")
_INDENT = re.compile(r"[ \t]*")
_ARRAY_START = re.compile(r"[\s\ufeff]*\[(?=\s*[{\]])")
_NEXT_ARRAY = re.compile(r"\]\s*\n\[")
_DECODER = json.JSONDecoder()


class RawRecord(NamedTuple):
    line: int
    text: str
    problem: str | None = None  # why it is not JSON; `line` is then where that shows


def split_records(text: str) -> Iterator[RawRecord]:
    """Records may span lines, and the text may be one JSON array of them."""
    array = _ARRAY_START.match(text)
    stop = len(text.rstrip(" \t\n\x1a"))
    if not array or text[stop - 1] != "]" or _NEXT_ARRAY.search(text):
        yield from _Splitter(text).records(0)
        return
    inside = text[: stop - 1].rstrip()
    yield from _Splitter(inside).records(array.end())
    if inside.endswith(","):
        yield RawRecord(inside.count("\n") + 1, "", "a comma follows the last record")


class _Splitter:
    """Parses in a window of whole lines, since the parser's errors count the lines of all that it was given."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._window = ""
        self._window_start = 0

    def records(self, position: int) -> Iterator[RawRecord]:
        text, line, counted = self._text, 1, 0
        while (start := _end_of(_GAP, text, position)) < len(text):
            line, counted = line + text.count("\n", counted, start), start
            try:
                end = self._end_of_value(start)
            except (ValueError, RecursionError) as error:
                end = self._end_of_malformed(start)
                yield self._malformed(line, start, end, error)
                self._window = ""  # it may have grown, and further errors would each count its lines
            else:
                yield RawRecord(line, text[start:end])
            position = _end_of(_COMMA, text, end)

    def _end_of_value(self, start: int) -> int:
        if start >= self._window_start + len(self._window):
            self._open_window(start, 0)
        while True:
            try:
                return self._window_start + _DECODER.raw_decode(self._window, start - self._window_start)[1]
            except json.JSONDecodeError as error:
                window_end = self._window_start + len(self._window)
                if error.pos < len(self._window) or window_end == len(self._text):
                    raise
                self._open_window(start, 2 * (window_end - start))

    def _open_window(self, start: int, least: int) -> None:
        self._window_start, self._window = start, self._text[start : self._end_of_line(start + least)]

    def _end_of_line(self, position: int) -> int:
        end = self._text.find("\n", position)
        return len(self._text) if end < 0 else end

    def _end_of_malformed(self, start: int) -> int:
        """A malformed record is its first line, those that are indented further, and one that closes it."""
        text, end = self._text, self._end_of_line(start)
        line_start = text.rfind("\n", 0, start) + 1
        indent = _end_of(_INDENT, text, line_start) - line_start
        while end < len(text):
            first = _end_of(_INDENT, text, end + 1)
            if first - (end + 1) <= indent and not text.startswith(("}", "]", "\n"), first):
                break
            end = self._end_of_line(first)
        return end

    def _malformed(self, line: int, start: int, end: int, error: Exception) -> RawRecord:
        if not isinstance(error, json.JSONDecodeError):
            return RawRecord(line, "", "it is nested too deeply, or holds a number that is too long")
        text, at = self._text, self._window_start + error.pos
        before = text[start : min(at, end)].rstrip()
        if at >= end:
            return RawRecord(line + before.count("\n"), "", "the record breaks off here")
        if before.endswith(",") and text[at] in "]}":
            return RawRecord(line + before.count("\n"), "", f"a comma comes before the closing {text[at]}")
        column = at - text.rfind("\n", 0, at)
        return RawRecord(line + text.count("\n", start, at), "", f"{error.msg.removesuffix(' at')} at column {column}")


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
