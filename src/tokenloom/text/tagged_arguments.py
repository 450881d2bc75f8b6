"""Reads arguments that are written as tags around plain text, such as `<parameter=city>Paris</parameter>`.

Nothing is escaped in these formats, so a tag inside a value may be text, or may follow a closing tag that the model
dropped. What comes after it decides.
"""

import re
from collections.abc import Callable

from tokenloom.text.argument_types import ArgumentTypes
from tokenloom.text.formats import CallSyntax, to_json
from tokenloom.text.json_reader import mended_json
from tokenloom.text.markers import Markers
from tokenloom.text.scanner import Reader, Scanner, Sink, UnreadableError, discard

_KEY = re.compile(r"[^<>\n]*")
_QUOTED_KEY = re.compile(r'[^"<>\n]*')
_MAX_KEY_LENGTH = 256
_TAG_AT_END = re.compile(r"(<[^\s<>]*>?|/[^\s<>]+>)\s*$")


class TaggedReader:
    """One call's tagged arguments, passed on as a JSON object."""

    def __init__(
        self,
        scanner: Scanner,
        syntax: CallSyntax,
        types: ArgumentTypes,
        sink: Sink,
        at_next_call: Callable[[], Reader[bool]],
    ) -> None:
        assert syntax.tagged is not None
        self._in = scanner
        self._syntax = syntax
        self._tags = syntax.tagged
        self._types = types
        self._sink = sink
        self._at_next_call = at_next_call
        self._closer = self._tags.value_close.strip()
        self._texts: dict[str, str] = {}
        self._written = 0
        self._dropped_closer = False
        self._has_stray_tags = False

    def arguments(self) -> Reader[tuple[list[str], bool]]:
        """The keys, and whether all tags were there."""
        waiting = []
        while found := (yield from self._in.attempt(self._key())):
            key, label = found
            if key in self._texts:
                if (yield from self._value(key, discard)) != self._texts[key]:
                    raise UnreadableError
            elif self._types.is_string(key) or (label == self._tags.string_label and key not in self._types.names):
                self._begin(key, '"')
                self._texts[key] = yield from self._value(key, lambda text: self._sink(to_json(text)[1:-1]))
                self._sink('"')
            else:
                self._texts[key] = yield from self._value(key, discard)
                if self._types.depends_on_others(key):
                    waiting.append(key)
                else:
                    self._begin(key, self._typed(key, label))
        is_closed = yield from self._at_end_of_call()
        if not is_closed and ((yield from self._in.next_character()) or self._in.is_cut):
            raise UnreadableError
        if self._has_stray_tags and not self._types.names <= self._texts.keys():
            raise UnreadableError
        for key in waiting:
            self._begin(key, self._typed(key, None))
        self._sink("}" if self._written else "{}")
        return list(self._texts), is_closed and not self._dropped_closer

    def _typed(self, key: str, label: str | None) -> str:
        text = self._texts[key]
        if label is not None and self._types.allows_string(key):  # the schema leaves the choice to the model
            return (label != self._tags.string_label and mended_json(text)) or to_json(text)
        return self._types.to_json(key, self._texts)

    def _begin(self, key: str, value: str) -> None:
        self._sink(f"{', ' if self._written else '{'}{to_json(key)}: {value}")
        self._written += 1

    def _key(self) -> Reader[tuple[str, str | None] | None]:
        """An argument's opening tags: its key, and the label of its type if the format has one."""
        tags = self._tags
        if not (yield from self._in.markup(tags.key_open)):
            return None
        key = yield from self._in.run(_QUOTED_KEY if tags.key_open.endswith('"') else _KEY, _MAX_KEY_LENGTH)
        label = None
        if tags.label_open and (yield from self._in.exactly(tags.label_open)):
            label = yield from self._in.run(_QUOTED_KEY, _MAX_KEY_LENGTH)
        if not (yield from self._in.markup(tags.key_close)):
            return None
        if tags.key_close.endswith("\n"):
            yield from self._in.exactly("\n")
        if key not in self._types.names:
            key = key.strip().strip("\"'")
        return (key, label) if key else None

    def _value(self, key: str, sink: Sink) -> Reader[str]:
        """Pass on a value's text, read its closing tag, and return the text."""
        pieces: list[str] = []

        def keep(text: str) -> None:
            pieces.append(text)
            sink(text)

        others = [self._tags.key_open, *self._syntax.closers]
        gaps = {"", "\n", self._tags.value_close.replace(self._closer, "")}  # what is left where only that tag is gone
        markers = Markers.of(
            self._closer, self._tags.value_close.rstrip(), *(gap + tag for gap in sorted(gaps) for tag in others)
        )
        quoted = 0  # arguments that the value itself has opened
        text_until = 0  # up to here, the call's closing tags are known to be text
        while marker := (yield from self._in.until(markers, keep)):
            tag, start = marker.strip(), self._in.offset
            if tag == self._closer:
                self._in.take(len(marker))
                if not quoted and (yield from self._at_tag()):
                    return self._checked("".join(pieces), is_closed=True)
                quoted = max(quoted - 1, 0)
                keep(marker)
                continue
            if tag == self._tags.key_open:
                found = yield from self._in.attempt(self._key(), consume=False)
                starts_line = marker != tag or not self._tags.value_close.startswith("\n")
                if found and not quoted and self._is_expected(found[0], key, starts_line):
                    return self._checked("".join(pieces), is_closed=False)
                if found and starts_line:
                    quoted += 1
            elif start >= text_until:
                text_until = yield from self._in.attempt(self._next_closer(), consume=False)
                if not text_until:
                    return self._checked("".join(pieces), is_closed=False)
            keep(self._in.take(len(marker)))
        raise UnreadableError

    def _is_expected(self, key: str, current: str, starts_line: bool) -> bool:
        """Whether the call may still get this argument."""
        is_new = key != current and key not in self._texts
        return is_new and (key in self._types.names if self._types.names else starts_line)

    def _next_closer(self) -> Reader[int]:
        """The offset of the next tag that closes a value, or 0 if the next call or the reply's end comes first."""
        opening = self._syntax.call_open.split()[0]
        while (marker := (yield from self._in.until(Markers.of(self._closer, opening), discard))) == opening:
            if (yield from self._at_next_call()):
                return 0
            self._in.take(len(marker))
        if not marker and self._in.is_cut:
            raise UnreadableError
        return self._in.offset if marker else 0

    def _checked(self, text: str, is_closed: bool) -> str:
        """The value, unless it ends in damaged markup. One with such markup inside may have swallowed an argument."""
        name = re.escape(self._tags.tag_name)
        has_control_tag = self._closer.startswith("<|") and ("<|" in text or "|>" in text)
        self._has_stray_tags |= has_control_tag
        if not is_closed:
            self._dropped_closer = True
            if (
                has_control_tag
                or _TAG_AT_END.search(text[-_MAX_KEY_LENGTH:])
                or re.search(rf"[</]{name}|{name}[=>]", text)
            ):
                raise UnreadableError
        elif self._tags.tag_name in text and mended_json(text) is None:
            rest = r"[^<>\n]{0,256}"
            opened = set(re.findall(rf"<({name}\w*){rest}>", text))
            closed = set(re.findall(rf"</({name}\w*)>(?=[\n<])", text))
            torn = rf"</?{name}{rest}(<|$)|(?<!<)/{name}\w*>|^{name}{rest}>|<{name}\w*>$"
            self._has_stray_tags |= bool(closed - opened or re.search(torn, text, re.MULTILINE))
        return text

    def _at_end_of_call(self) -> Reader[bool]:
        return (yield from self._in.at_any(self._syntax.closers)) or (yield from self._at_next_call())

    def _at_tag(self) -> Reader[bool]:
        """Whether an argument, the call's end or the reply's end comes next. Reads nothing."""
        if not (yield from self._in.attempt(self._in.next_character(), consume=False)):
            return True
        return (yield from self._in.at_any([self._tags.key_open])) or (yield from self._at_end_of_call())
