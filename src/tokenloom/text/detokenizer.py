"""Turns one reply's engine events into text, and ends it at a stop string."""

import codecs
from collections.abc import Collection, Sequence

import msgspec

from tokenloom.core.protocol import FinishReason, RequestEvent, TokenLogprobs
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.text.markers import Markers
from tokenloom.text.parser import Piece
from tokenloom.text.tokenizer import Tokenizer


class Delta(msgspec.Struct):
    """What one event added to a reply. Text may lag behind the ids, until it is certain."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None  # the stop string, or the user's stop id
    pieces: Sequence[Piece] = ()  # the text, parsed


class Detokenizer:
    """The incremental detokeniser of one reply.

    A delta that is finished while its event is not has met a stop string: the caller then cancels the request.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        params: SamplingParams,
        *,
        visible_ids: Collection[int] = (),
        starts_text: bool = False,
    ) -> None:
        """`visible_ids` are special tokens that a parser needs. `starts_text`: the reply continues no other text."""
        self._params = params
        self._tokenizer = tokenizer if params.detokenize or params.stop else None
        self._hidden_ids = tokenizer.special_ids if tokenizer and params.skip_special_tokens else frozenset()
        self._visible_ids = visible_ids
        self._stops = Markers(params.stop_strings) if params.stop else None
        self._drop_space = starts_text and tokenizer is not None and tokenizer.prefixes_space
        self._open_bytes = b""  # an unfinished character
        self._held = ""  # what may become a stop string
        self._count = 0

    def feed(self, event: RequestEvent) -> Delta:
        ids, finish = event.token_ids, event.finish_reason
        delta = Delta("", ids, event.logprobs, finish)
        printed = ids
        if finish == "stop" and ids:
            if ids[-1] in (self._params.stop_token_ids or ()):
                delta.stop_reason = ids[-1]
            if not self._params.include_stop_str_in_output:
                printed = ids[:-1]
        if self._tokenizer is None:
            return delta
        for position, token_id in enumerate(printed, 1):
            self._count += 1
            if token_id in self._hidden_ids and token_id not in self._visible_ids:
                continue
            text = self._decode(self._tokenizer.token_bytes(token_id))
            if self._stops is None or self._count < self._params.min_tokens:
                delta.text += text
                continue
            text = self._held + text
            if stop := self._stops.search(text):
                text = delta.text + text[: stop.end() if self._params.include_stop_str_in_output else stop.start()]
                return Delta(text, ids[:position], event.logprobs and event.logprobs[:position], "stop", stop[0])
            safe = self._stops.safe_length(text)
            delta.text += text[:safe]
            self._held = text[safe:]
        if finish:
            delta.text += self._held + self._open_bytes.decode(errors="replace")
        return delta

    def _decode(self, piece: bytes) -> str:
        if self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        data = self._open_bytes + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._open_bytes = data[used:]
        return text
