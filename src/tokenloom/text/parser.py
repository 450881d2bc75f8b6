"""The one place that knows where a reply stands: in its prefill, in reasoning, in the answer or in a call.

It splits the reply as it arrives. Streamed and whole replies both come this way.
"""

import functools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from tokenloom.text.calls import CallReader, OfferedTools
from tokenloom.text.conversation import Tool
from tokenloom.text.formats import CallSyntax, Formats
from tokenloom.text.markers import Markers
from tokenloom.text.scanner import Reader, Scanner, UnreadableError, discard

ReasoningState = Literal["open", "possible", "over"]
Kind = Literal["reasoning", "text", "call", "arguments"]
Piece = tuple[Kind, str]  # a call's text is the tool's name; arguments are JSON text, and belong to the last call

# A stream cannot take a call back, so one is held until it is whole, or has this many characters of arguments.
HELD_ARGUMENTS = 128
BROKEN_CALL = "The model's tool call turned out to be malformed after it had begun to stream. Send the request again."

_HEADER_END = Markers.of("<|message|>")
_BODY_END = Markers.of("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>", "<|eom|>", "<|eot|>")
_HEADER_MARKUP = re.compile(
    r"(<\|start\|>assistant(?: to=(?:self|user)\b)?|<\|channel\|>(?:analysis|commentary|final)|<\|\w+\|>)"
)
_LINE_BREAKS = re.compile(r"\n*")
_RECIPIENT = re.compile(r"to=(?!(?:assistant|self|user)(?![^\s<]))([^\s<]+)")


class ReplySyntax(msgspec.Struct, frozen=True, dict=True):
    """What the replies to one prompt may hold, and where they start."""

    formats: Formats
    reasoning: ReasoningState = "possible"  # as the prompt left it
    tools: Sequence[Tool] = ()  # without any, markup for calls is only text
    parallel_calls: bool = True
    prefill: str | None = None  # of a reply that continues a message: what the prompt holds of its answer

    @functools.cached_property
    def offered(self) -> OfferedTools:
        return OfferedTools(self.tools)

    @functools.cached_property
    def markup(self) -> set[str]:
        """The tags that the parser reads in these replies."""
        return self.formats.markup if self.tools else self.formats.reasoning_markup

    @functools.cached_property
    def calls(self) -> list[CallSyntax]:
        """The syntaxes to try, in order. Models sometimes leave out the tag that opens a section of calls."""
        calls = list(self.formats.calls) if self.tools else []
        return calls + [replace(call, section_open="") for call in calls if call.section_open and call.call_open]


class Span(NamedTuple):
    """A piece, with the offset at which a piece of text starts in the reply."""

    kind: Kind
    text: str
    start: int = 0


class _EndOfReply(Exception):
    """Nothing more is to be read: the reply was cut off inside a call, or must end here."""


class ReplyParser:
    """The streaming parser of reasoning and tool calls.

    A call's arguments are a valid JSON object, unless the reply is cut off inside them. A call that cannot be mended,
    or that names no offered tool, stays text. Whitespace next to markup is dropped, but for the indentation of a
    line of text; no other is.
    """

    def __init__(self, syntax: ReplySyntax, stream: bool = False) -> None:
        """`stream`: a long call is passed on before it is whole."""
        self.done = False  # the caller ends the reply: a second call began where only one is allowed, or see `error`
        self.error: str | None = None
        self._syntax = syntax
        self._stream = stream
        prefill = (syntax.prefill or "") if syntax.tools else ""  # it is read again, since it may have opened a call
        self._in = Scanner(prefill)
        self._prefill_length = len(prefill)
        self._spans: list[Span] = []
        self._space: list[str] = []  # held back: it is dropped if markup follows
        self._gap: list[str] | None = None  # the whitespace after markup, until something else comes
        self._has_call = False
        self._call: CallReader | None = None  # the one being read
        self._held: list[Span] = []  # what has not been passed on of that call
        self._call_length = 0
        self._is_call_out = False
        self._tentative: list[list[Span]] | None = None  # calls inside reasoning, which count only if the reply ends
        self._text_until = 0  # no call starts before this offset
        self._reader = self._read()

    def feed(self, text: str, *, end: bool = False, cut: bool = False) -> list[Span]:
        """`cut`: the model did not choose this end, so arguments that are open stay open."""
        self._in.push(text)
        self._in.ended, self._in.is_cut = end, cut
        next(self._reader, None)
        if self._call is not None and self._tentative is None:
            self._hold_fragments(self._call)
            if self._stream and self._call_length > HELD_ARGUMENTS:
                self._release_call()
        spans, self._spans = self._spans, []
        return spans

    def _read(self) -> Reader[None]:
        try:
            if self._syntax.formats.has_headers:
                yield from self._messages()
            else:
                yield from self._reasoning()
                yield from self._answer()
        except _EndOfReply:
            pass

    def _emit(self, kind: Kind, text: str, end: int | None = None) -> None:
        """Pass on reasoning or text that ends at `end`, or here, but none of the prefill."""
        start = (self._in.offset if end is None else end) - len(text) - self._prefill_length
        if text := text[max(-start, 0) :]:
            self._spans.append(Span(kind, text, max(start, 0)))

    def _prose(self, kind: Kind, text: str) -> None:
        if self._gap is not None:
            rest = text.lstrip()
            self._gap.append(text.removesuffix(rest))
            if not rest:
                return
            _, line_break, indentation = "".join(self._gap).rpartition("\n")
            self._gap, text = None, indentation + rest if line_break and kind == "text" else rest
        body = text.rstrip() if kind == "reasoning" or self._syntax.calls else text
        if body:
            self._emit(kind, "".join(self._space) + body, self._in.offset - len(text) + len(body))
            self._space.clear()
        self._space.append(text[len(body) :])

    def _saw_markup(self) -> None:
        self._space.clear()
        self._gap = []

    def _reasoning(self) -> Reader[None]:
        tags, state = self._syntax.formats.reasoning, self._syntax.reasoning
        if tags is not None and state == "over" and self._syntax.prefill is None:
            yield from self._in.run(_LINE_BREAKS)  # GLM's prompt ends with the closing tag, and the model adds these
        if tags is None or (state == "over" and not tags.open.startswith("<|")):  # Gemma may think though told not to
            return
        if not ((yield from self._in.markup(tags.open)) or state == "open"):
            return
        if self._syntax.prefill is None or state != "open":
            self._saw_markup()
        markers = Markers.of(tags.close, *self._triggers)
        prose = functools.partial(self._prose, "reasoning")
        while (marker := (yield from self._in.until(markers, prose))) not in (tags.close, ""):
            if (yield from self._calls_that_end_the_reply(marker, tags.close)):
                return
            prose(self._in.take(len(marker)))
        self._in.take(len(marker))
        self._saw_markup()
        self._text_until = 0

    def _calls_that_end_the_reply(self, trigger: str, reasoning_close: str) -> Reader[bool]:
        """Read calls inside reasoning. The model means them if it then stops; otherwise it only quotes them."""
        start = self._in.offset
        calls: list[list[Span]] = []
        self._tentative = calls
        try:
            is_meant = (yield from self._calls(trigger)) and not (yield from self._in.next_character())
        except _EndOfReply:
            is_meant = False
        self._tentative = self._call = None
        if is_meant and not self._in.is_cut and reasoning_close not in self._in.since(start):
            self._saw_markup()
            for spans in calls if self._syntax.parallel_calls else calls[:1]:
                self._spans += spans
            return True
        self._text_until = max(self._text_until, self._in.offset)
        self._in.rewind(start)
        return False

    def _answer(self) -> Reader[None]:
        yield from self._calls("")
        controls = self._syntax.formats.control_tags if self._syntax.tools else self._syntax.formats.frames
        markers = Markers.of(*self._triggers, *controls)
        prose = functools.partial(self._prose, "text")
        while marker := (yield from self._in.until(markers, prose)):
            if (yield from self._calls(marker)):
                continue
            self._in.take(len(marker))
            if marker in controls:
                self._emit("text", "".join(self._space), self._in.offset - len(marker))
                self._space.clear()
            else:
                prose(marker)
        self._emit("text", "".join(self._space))

    @property
    def _triggers(self) -> list[str]:
        return [syntax.trigger for syntax in self._syntax.calls if syntax.trigger]

    def _calls(self, trigger: str) -> Reader[bool]:
        """Read the calls that start here with this tag, if any do."""
        for syntax in self._syntax.calls:
            may_start = syntax.trigger == trigger and self._in.offset >= self._text_until
            if may_start and (yield from self._in.attempt(self._section(syntax))):
                if self._tentative is None:
                    self._saw_markup()
                return True
        return False

    def _section(self, syntax: CallSyntax) -> Reader[bool]:
        self._in.ran_out = False
        has_opening = yield from self._in.markup(syntax.section_open)
        if (
            has_opening
            and syntax.trigger
            and syntax.section_close
            and (yield from self._in.markup(syntax.section_close))
        ):
            return True
        if not (has_opening and (yield from self._one_call(syntax, is_first=True))):
            if syntax.trigger and self._ran_into_cut:
                raise _EndOfReply
            return False
        while (yield from self._in.attempt(self._one_call(syntax, is_first=False))):
            pass
        if not (yield from self._in.markup(syntax.section_close)) and self._ran_into_cut:
            raise _EndOfReply
        return True

    def _one_call(self, syntax: CallSyntax, is_first: bool) -> Reader[bool]:
        if not is_first:
            yield from self._in.markup(syntax.separator)
        call = CallReader(self._in, syntax, self._syntax.offered)
        if (yield from call.head(is_first)):
            return (yield from self._rest_of_call(call))
        if not is_first and self._ran_into_cut:
            raise _EndOfReply
        return False

    def _rest_of_call(self, call: CallReader) -> Reader[bool]:
        if self._has_call and not self._syntax.parallel_calls:
            self.done = True
            raise _EndOfReply
        self._call, self._held, self._call_length, self._is_call_out = call, [Span("call", call.name)], 0, False
        self._in.ran_out = False
        try:
            yield from call.rest()
        except UnreadableError:
            self._call = None
            if self._ran_into_cut:
                self._finish_call(call)
                raise _EndOfReply from None
            if self._is_call_out:
                self.done, self.error = True, BROKEN_CALL
                raise _EndOfReply from None
            self._text_until = self._in.offset
            return False
        self._call = None
        if self._in.offset > self._prefill_length:
            self._finish_call(call)
        return True

    @property
    def _ran_into_cut(self) -> bool:
        return self._in.is_cut and self._in.ran_out

    def _hold_fragments(self, call: CallReader) -> None:
        if text := "".join(call.fragments):
            self._held.append(Span("arguments", text))
            self._call_length += len(text)
        call.fragments.clear()

    def _release_call(self) -> None:
        self._spans += self._held
        self._held, self._is_call_out = [], True

    def _finish_call(self, call: CallReader) -> None:
        self._hold_fragments(call)
        if self._tentative is None:
            self._has_call = True
            self._release_call()
        else:
            self._tentative.append(self._held)

    def _messages(self) -> Reader[None]:
        """Messages of the form `HEADER<|message|>BODY<|end|>`. The header holds the channel and any recipient."""
        if self._syntax.reasoning != "possible":  # the prompt has opened a message
            kind: Kind = "reasoning" if self._syntax.reasoning == "open" else "text"
            yield from self._in.until(_BODY_END, functools.partial(self._emit, kind))
        while True:
            start = self._in.offset
            found = yield from self._in.until(_HEADER_END, discard)
            header = self._in.since(start)
            kind = "reasoning" if "<|channel|>analysis" in header or header.endswith("to=self") else "text"
            if not found:
                if not self._in.is_cut:
                    self._unfinished_header(kind, header, start)
                return
            self._in.take(len(found))
            if self._syntax.tools and (recipient := _RECIPIENT.search(header)):
                kind = "text"
                if (yield from self._in.attempt(self._addressed_call(recipient[1]))):
                    yield from self._in.until(_BODY_END, discard)
                    continue
            yield from self._in.until(_BODY_END, functools.partial(self._emit, kind))

    def _unfinished_header(self, kind: Kind, header: str, start: int) -> None:
        """The model left `<|message|>` out, so what it wrote beside the header's markup is the message."""
        for index, text in enumerate(_HEADER_MARKUP.split(header)):
            start += len(text)
            if index % 2 == 0 and text.strip():
                self._emit(kind, text, start)

    def _addressed_call(self, recipient: str) -> Reader[bool]:
        """Read the body of a message to a tool."""
        syntax, offered = self._syntax.calls[0], self._syntax.offered
        if not self._syntax.formats.is_harmony:
            return (yield from self._calls(syntax.trigger))
        name = offered.find(recipient)
        return name is not None and (yield from self._rest_of_call(CallReader(self._in, syntax, offered, name)))
