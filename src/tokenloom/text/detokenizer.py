"""Turns one reply's engine events into text and its parts, and ends it at a stop string."""

import bisect
import codecs
from collections.abc import Sequence

import msgspec

from tokenloom.core.protocol import FinishReason, RequestEvent, TokenLogprobs
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.text.markers import Markers
from tokenloom.text.parser import Piece, ReplyParser, ReplySyntax, Span
from tokenloom.text.tokenizer import Tokenizer


class Delta(msgspec.Struct):
    """What one event added to a reply. Text may lag behind the ids, until it is certain."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None  # the stop string, or the user's stop id
    pieces: Sequence[Piece] = ()  # the text, parsed
    error: str | None = None
    # Of a parsed reply with logprobs: the tokens that spell this delta's pieces of kind "text". Each comes once.
    text_token_ids: list[int] = []
    text_logprobs: list[TokenLogprobs] = []


class _StopStrings:
    """Finds the first stop string in a text that comes in pieces, and holds back what may become one."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self.found: str | None = None
        self.end = 0  # the offset at which it ends
        self._markers = Markers.of(*stops)
        self._include = include
        self._held = ""
        self._offset = 0

    def feed(self, text: str, start: int, search_from: int) -> Span:
        """The text that is certain now. `start` is the offset of `text`; no stop string starts before `search_from`."""
        self._offset, start, text = start + len(text), start - len(self._held), self._held + text
        skipped = min(max(search_from - start, 0), len(text))
        if stop := self._markers.search(text, skipped):
            self.found, self.end, self._held = stop[0], start + stop.end(), ""
            return Span("text", text[: stop.end() if self._include else stop.start()], start)
        safe = self._markers.safe_length(text, skipped)
        self._held = text[safe:]
        return Span("text", text[:safe], start)

    def flush(self) -> Span:
        text, self._held = self._held, ""
        return Span("text", text, self._offset - len(text))


class Detokenizer:
    """The incremental detokeniser of one reply.

    A delta that is finished while its event is not has ended here, as at a stop string: the caller cancels the request.
    In a parsed reply, stop strings end only the answer. One that holds a tag, such as `</think>`, is meant for the raw
    text, and is looked for there.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        params: SamplingParams,
        *,
        syntax: ReplySyntax | None = None,
        parse: bool = True,
        stream: bool = False,
    ) -> None:
        """`syntax` is that of a chat's reply. `parse`: split it into parts. `stream`: the client reads the deltas."""
        self._params = params
        self._tokenizer = tokenizer if params.detokenize or params.stop else None
        self._hidden_ids = tokenizer.special_ids if tokenizer and params.skip_special_tokens else frozenset()
        markup = syntax.markup if syntax else set()
        self._visible_ids = tokenizer.added_ids_in(frozenset(markup)) if tokenizer else frozenset()
        self._parser = ReplyParser(syntax, stream) if syntax and parse else None
        tags = [word for word in markup if word[0] in "<[" and len(word) > 1]
        raw = [stop for stop in params.stop_strings if not self._parser or any(tag in stop for tag in tags)]
        self._raw_stops, self._answer_stops = (
            _StopStrings(stops, params.include_stop_str_in_output) if stops else None
            for stops in (raw, [stop for stop in params.stop_strings if stop not in raw])
        )
        starts_text = syntax is not None and syntax.prefill is None
        self._drop_space = starts_text and tokenizer is not None and tokenizer.prefixes_space
        self._open_bytes = b""  # an unfinished character
        self._length = 0  # of the raw text
        self._ends: list[int] = []  # for each token, the offset at which its text ends
        self._unassigned: list[tuple[int, int, int, TokenLogprobs]] = []  # start, end, id and logprobs
        self._next_unassigned = 0

    def feed(self, event: RequestEvent) -> Delta:
        ids, finish = event.token_ids, event.finish_reason
        delta = Delta("", ids, event.logprobs, finish, error=event.error)
        printed = ids
        if finish == "stop" and ids:
            if ids[-1] in (self._params.stop_token_ids or ()):
                delta.stop_reason = ids[-1]
            if not self._params.include_stop_str_in_output:
                printed = ids[:-1]
        if self._tokenizer is None:
            return delta
        start, earlier = self._length, len(self._ends)
        delta.text = self._decode(self._tokenizer, printed, event)
        if stops := self._raw_stops:
            delta.text = stops.feed(delta.text, start, self._search_from).text
            if stops.found:
                self._stop(delta, stops, earlier)
            elif finish:
                delta.text += stops.flush().text
        if self._parser is not None:
            self._parse(self._parser, delta, earlier)
        elif delta.text:
            delta.pieces = (("text", delta.text),)
        return delta

    def _decode(self, tokenizer: Tokenizer, token_ids: list[int], event: RequestEvent) -> str:
        texts = []
        for position, token_id in enumerate(token_ids):
            if token_id not in self._hidden_ids or token_id in self._visible_ids:
                piece = tokenizer.token_bytes(token_id)
                if self._drop_space:
                    piece, self._drop_space = piece.removeprefix(b" "), False
                data = self._open_bytes + piece
                text, used = codecs.utf_8_decode(data, "replace", False)
                self._open_bytes = data[used:]
                texts.append(text)
                start, self._length = self._length, self._length + len(text)
                if event.logprobs and self._parser is not None:
                    end = self._length + 1 if self._open_bytes else self._length
                    self._unassigned.append((start, end, token_id, event.logprobs[position]))
            if self._params.stop:
                self._ends.append(self._length)
        if event.finish_reason:
            texts.append(self._open_bytes.decode(errors="replace"))
        return "".join(texts)

    @property
    def _search_from(self) -> int:
        """The offset of the token at which `min_tokens` is reached."""
        before = self._params.min_tokens - 1
        return 0 if before <= 0 else self._ends[before - 1] if before <= len(self._ends) else self._length

    def _stop(self, delta: Delta, stops: _StopStrings, earlier: int) -> None:
        """End the delta with the token that completes the stop string. `earlier` tokens came in other deltas."""
        count = max(bisect.bisect_left(self._ends, stops.end) + 1 - earlier, 1)
        delta.token_ids, delta.logprobs = delta.token_ids[:count], delta.logprobs and delta.logprobs[:count]
        delta.finish_reason, delta.stop_reason, delta.error = "stop", stops.found, None

    def _parse(self, parser: ReplyParser, delta: Delta, earlier: int) -> None:
        finish = delta.finish_reason
        is_cut = finish is not None and (finish != "stop" or isinstance(delta.stop_reason, str))
        spans = parser.feed(delta.text, end=finish is not None, cut=is_cut)
        if parser.done:
            delta.finish_reason, delta.error = "error" if parser.error else "stop", parser.error
        if stops := self._answer_stops:
            spans = self._until_stop(stops, spans, is_last=delta.finish_reason is not None)
            if stops.found:
                self._stop(delta, stops, earlier)
        pieces: list[Piece] = []
        for kind, text, start in spans:
            if not text:
                continue
            if kind == "text":
                self._assign_tokens(delta, start, start + len(text))
            if kind in ("text", "reasoning") and pieces and pieces[-1][0] == kind:
                text = pieces.pop()[1] + text
            pieces.append((kind, text))
        delta.pieces = pieces

    def _until_stop(self, stops: _StopStrings, spans: list[Span], is_last: bool) -> list[Span]:
        kept: list[Span] = []
        for span in spans:
            if span.kind != "text":
                kept += [stops.flush(), span]
                continue
            kept.append(stops.feed(span.text, span.start, self._search_from))
            if stops.found:
                break
        return [*kept, stops.flush()] if is_last else kept

    def _assign_tokens(self, delta: Delta, start: int, end: int) -> None:
        """Give the delta the tokens that overlap this stretch of the answer, unless an earlier one has them."""
        while self._next_unassigned < len(self._unassigned):
            token_start, token_end, token_id, logprobs = self._unassigned[self._next_unassigned]
            if token_start >= end:
                return
            if token_end > start:
                delta.text_token_ids.append(token_id)
                delta.text_logprobs.append(logprobs)
            self._next_unassigned += 1
