"""Splits a reply into reasoning, text and tool calls as it arrives. Streamed and whole replies both come this way."""

import functools
import re
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from tokenloom.text import schemas
from tokenloom.text.conversation import Tool
from tokenloom.text.formats import CallSyntax, Formats, TaggedArguments, to_json, words
from tokenloom.text.markers import Markers
from tokenloom.text.scanner import Reader, Scanner

Kind = Literal["reasoning", "text", "call", "arguments"]
Piece = tuple[Kind, str]  # a call's text is the tool's name; arguments are JSON text, and belong to the last call

_ARGUMENT_KEYS = ("arguments", "parameters")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates print them, and so models do
_KEY = re.compile(r"[^<>\n]{0,256}")
_HARMONY_HEADER_END = Markers(["<|message|>"])
_HARMONY_BODY_END = Markers(["<|end|>", "<|call|>", "<|return|>", "<|start|>"])


class ReplySyntax(msgspec.Struct, frozen=True):
    """What the replies to one prompt may hold."""

    formats: Formats
    reasoning: Literal["open", "possible", "over"] = "possible"  # as the prompt left it
    tools: Sequence[Tool] = ()  # without any, markup for calls is only text
    parallel_calls: bool = True


class _Head(msgspec.Struct):
    """A call, as far as it must be read to know that it is one."""

    name: str
    arguments: str | None = None  # those that came before the name


class ReplyParser:
    """The streaming parser of reasoning and tool calls. Markup that is no call stays text."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self.done = False  # a second call began where only one is allowed: the caller ends the reply
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in syntax.tools}
        self._calls = syntax.formats.calls if self._tools else ()
        self._in = Scanner()
        self._pieces: list[Piece] = []
        self._space = ""  # held back: it is dropped if markup follows
        self._after_markup = False
        self._has_call = False
        self._is_cut = False
        is_harmony = syntax.formats.is_harmony and syntax.reasoning != "over"
        self._reader = self._harmony() if is_harmony else self._reply()

    def feed(self, text: str, *, end: bool = False, cut: bool = False) -> list[Piece]:
        """`cut`: the model did not choose this end, so arguments that are open stay open."""
        self._in.push(text)
        self._in.ended, self._is_cut = end, cut
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _emit(self, kind: Kind, text: str) -> None:
        if text and not self.done:
            self._pieces.append((kind, text))

    def _prose(self, kind: Kind, text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
            self._after_markup = not text
        if kind == "reasoning" or self._calls:
            whole = self._space + text
            text = whole.rstrip()
            self._space = whole[len(text) :]
        self._emit(kind, text)

    def _saw_markup(self) -> None:
        self._space, self._after_markup = "", True

    def _reply(self) -> Reader[None]:
        yield from self._reasoning()
        for syntax in self._calls:
            if not syntax.trigger:
                yield from self._section(syntax)
        triggers = [syntax.trigger for syntax in self._calls if syntax.trigger]
        markers, text = Markers(triggers), functools.partial(self._prose, "text")
        while trigger := (yield from self._in.until(markers, text)):
            for syntax in self._calls:
                if syntax.trigger == trigger and (yield from self._section(syntax)):
                    break
            else:
                yield from self._in.exactly(trigger)
                text(trigger)
        self._emit("text", self._space)

    def _reasoning(self) -> Reader[None]:
        tags, state = self._syntax.formats.reasoning, self._syntax.reasoning
        if tags is None or state == "over":
            return
        if (yield from self._in.markup(tags.open)) or state == "open":
            self._saw_markup()
            yield from self._in.until(Markers([tags.close]), functools.partial(self._prose, "reasoning"))
            yield from self._in.exactly(tags.close)
            self._saw_markup()

    def _section(self, syntax: CallSyntax) -> Reader[bool]:
        head = yield from self._in.attempt(self._head(syntax, is_first=True))
        if head is None:
            return False
        while head is not None:
            self._begin_call(head.name)
            if syntax.name_close is None:
                yield from self._rest_of_object(head)
            elif syntax.tagged is None:
                yield from self._json_arguments()
            else:
                yield from self._tagged_arguments(syntax, syntax.tagged, head.name)
            for word in words(syntax.call_close):
                yield from self._in.markup(word)
            head = yield from self._in.attempt(self._head(syntax, is_first=False))
        yield from self._in.markup(syntax.section_close)
        return True

    def _begin_call(self, name: str) -> None:
        self.done = self._has_call and not self._syntax.parallel_calls
        self._has_call = True
        self._saw_markup()
        self._emit("call", name)

    def _head(self, syntax: CallSyntax, is_first: bool) -> Reader[_Head | None]:
        if not (yield from self._in.markup(syntax.section_open if is_first else syntax.separator)) and is_first:
            return None
        if not (yield from self._in.markup(syntax.call_open)):
            return None
        if syntax.name_close is None:
            return (yield from self._object_head(is_marked=bool(syntax.trigger)))
        name_characters = re.compile(rf'[^\s<>\[\]{{}}"`{re.escape(syntax.id_open[:1])}]{{0,256}}')
        yield from self._in.next_character()
        name = yield from self._in.run(name_characters)
        if syntax.id_open and (yield from self._in.exactly(syntax.id_open)):
            yield from self._in.run(name_characters)
        if not name or not (yield from self._in.markup(syntax.name_close)):
            return None
        if syntax.tagged and not words(syntax.name_close) and not (yield from self._at_tag(syntax, syntax.tagged)):
            return None
        return _Head(name)

    def _object_head(self, is_marked: bool) -> Reader[_Head | None]:
        """With no tag to mark it, an object is a call only if it starts like one and names a known tool."""
        if not (yield from self._in.markup("{")):
            return None
        arguments = None
        while (key := (yield from self._object_key())) is not None:
            if not is_marked and key not in ("name", "type", *_ARGUMENT_KEYS):
                return None
            value = yield from self._in.whole_json_value()
            if key in _ARGUMENT_KEYS:
                arguments = value
            elif key == "name":
                name = _loads(value)
                is_call = isinstance(name, str) and name and (is_marked or name in self._tools)
                return _Head(name, arguments) if is_call else None
        return None

    def _object_key(self) -> Reader[str | None]:
        yield from self._in.markup(",")
        if (yield from self._in.next_character()) != '"':
            return None
        key = yield from self._in.whole_json_value()
        return key.strip('"') if (yield from self._in.markup(":")) else None

    def _rest_of_object(self, head: _Head) -> Reader[None]:
        has_arguments = head.arguments is not None
        if head.arguments is not None:
            self._emit("arguments", _as_object_text(head.arguments))
        while (key := (yield from self._object_key())) is not None:
            if key in _ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                yield from self._json_arguments()
            else:
                yield from self._in.whole_json_value()
        if not has_arguments:
            yield from self._close_arguments("{}")
        yield from self._in.markup("}")

    def _json_arguments(self) -> Reader[None]:
        first = yield from self._in.next_character()
        if first == "{":
            yield from self._in.json_value(functools.partial(self._emit, "arguments"))
        elif first in ('"', "n"):
            self._emit("arguments", _as_object_text((yield from self._in.whole_json_value())))
        else:
            yield from self._close_arguments("{}")

    def _close_arguments(self, text: str) -> Reader[None]:
        if (yield from self._in.next_character()) or not self._is_cut:
            self._emit("arguments", text)

    def _tagged_arguments(self, syntax: CallSyntax, tags: TaggedArguments, name: str) -> Reader[None]:
        root = self._tools[name].parameters if name in self._tools else None
        opening = "{"
        while key := (yield from self._in.attempt(self._tagged_key(tags))):
            self._emit("arguments", f"{opening}{to_json(key)}: ")
            opening = ", "
            types = schemas.allowed_types(schemas.properties(root).get(key), root)
            if not (yield from self._tagged_value(syntax, tags, types)):
                return
        if (yield from self._in.markup(words(syntax.call_close)[0], consume=False)) or not self._was_cut():
            self._emit("arguments", "{}" if opening == "{" else "}")

    def _was_cut(self) -> bool:
        return self._in.ended and self._is_cut

    def _tagged_key(self, tags: TaggedArguments) -> Reader[str]:
        if not (yield from self._in.markup(tags.key_open)):
            return ""
        key = yield from self._in.run(_KEY)
        if not (yield from self._in.markup(tags.key_close)):
            return ""
        if tags.key_close.endswith("\n"):
            yield from self._in.exactly("\n")
        return key.strip()

    def _tagged_value(self, syntax: CallSyntax, tags: TaggedArguments, types: set[str]) -> Reader[bool]:
        """A string streams. Any other value must be whole before its type is known. False if it was cut off."""
        is_string = types == {"string"}
        held: list[str] = []
        sink = (lambda text: self._emit("arguments", to_json(text)[1:-1])) if is_string else held.append
        if is_string:
            self._emit("arguments", '"')
        closers = Markers([tags.value_close.rstrip(), tags.value_close.strip()])
        while closer := (yield from self._in.until(closers, sink)):
            yield from self._in.exactly(closer)
            if (yield from self._at_tag(syntax, tags)):
                break
            sink(closer)  # no markup follows, so the value itself holds this tag
        if not closer and self._is_cut:
            return False
        self._emit("arguments", '"' if is_string else _typed_json("".join(held), types))
        return True

    def _at_tag(self, syntax: CallSyntax, tags: TaggedArguments) -> Reader[bool]:
        """Whether an argument, the call's end or the reply's end comes next. Reads nothing."""

        def look() -> Reader[bool]:
            if not (yield from self._in.next_character()):
                return not self._is_cut
            return (yield from self._in.markup(tags.key_open)) or (
                yield from self._in.markup(words(syntax.call_close)[0])
            )

        return self._in.attempt(look(), consume=False)

    def _harmony(self) -> Reader[None]:
        """Messages of the form `HEADER<|message|>BODY<|end|>`. The header holds the channel and any recipient."""
        while True:
            pieces: list[str] = []
            found = yield from self._in.until(_HARMONY_HEADER_END, pieces.append)
            header = "".join(pieces)
            if not found:
                self._emit("text", "" if "<|" in header or self._is_cut else header)
                return
            yield from self._in.exactly(found)
            kind: Kind = "reasoning" if "<|channel|>analysis" in header else "text"
            if self._tools and (recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header)):
                self._begin_call(recipient[1])
                yield from self._json_arguments()
                yield from self._in.until(_HARMONY_BODY_END, _discard)
            else:
                yield from self._in.until(_HARMONY_BODY_END, functools.partial(self._emit, kind))


def _discard(text: str) -> None:
    pass


def _loads(text: str) -> Any:
    """The value, or Ellipsis if the text is not strict JSON."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.MsgspecError, RecursionError):
        return ...


def _as_object_text(value: str) -> str:
    """Some models quote the arguments' JSON once more, or write null for none."""
    parsed = _loads(value)
    return (parsed or "{}") if parsed is None or isinstance(parsed, str) else value


def _typed_json(text: str, types: set[str]) -> str:
    """An unquoted value as JSON: of a type that the schema allows if it reads as one, and else a string."""
    literal = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
    value = _loads(literal)
    if value is ... or isinstance(value, str) or ("string" in types and schemas.type_name(value) not in types):
        return to_json(text)
    return literal
