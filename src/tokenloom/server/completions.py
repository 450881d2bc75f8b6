"""OpenAI's Completions."""

import codecs
from collections.abc import Sequence
from typing import Any, ClassVar

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import TokenLogprobs
from tokenloom.server.bodies import read_body
from tokenloom.server.choices import ChoicesBody, ChoicesExchange
from tokenloom.server.encoding import Json, pre_encoded
from tokenloom.server.exchange import ServedModel
from tokenloom.server.logprobs import finite
from tokenloom.server.refusals import COMPLETIONS, Refusals
from tokenloom.session.reply import Reply
from tokenloom.session.session import Prompt, Request
from tokenloom.text.detokenizer import Delta
from tokenloom.text.tokenizer import Tokenizer

_KIND = "text_completion"


class CompletionsBody(ChoicesBody, kw_only=True):
    refusals: ClassVar[Refusals] = COMPLETIONS

    prompt: str | list[int | str | list[int]]
    max_tokens: int = 16
    logprobs: int | None = None
    add_special_tokens: bool = True


class _Offsets:
    """Where each token starts in a choice's text. A character may span tokens, and a token may be left out."""

    def __init__(self, tokenizer: Tokenizer | None, skips_special: bool = False, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = tokenizer.special_ids if tokenizer and skips_special else frozenset()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = start

    def of_prompt(self, token_ids: list[int], text: str) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._length)
            piece = self._decode(token_id)
            for form in (piece, piece.removeprefix(" ")):  # the tokeniser may have added a BOS, or a first space
                if text.startswith(form, self._length):
                    self._length += len(form)
                    break
            else:
                self._length += len(piece) if self._length else 0
        return offsets

    def of_reply(self, token_ids: list[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._length)
            self._length += 0 if token_id in self._hidden_ids else len(self._decode(token_id))
        return offsets

    def _decode(self, token_id: int) -> str:
        return self._decoder.decode(self._tokenizer.token_bytes(token_id)) if self._tokenizer else ""


class Completions(ChoicesExchange):
    body_type = CompletionsBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        self._body = body = read_body(data, CompletionsBody)
        prompts = _read_prompts(body.prompt)
        params = body.sampling_params(max_tokens=body.max_tokens, logprobs=body.logprobs)
        if body.echo and body.logprobs is not None:
            counts = body.logprobs, body.prompt_logprobs or 0
            params.prompt_logprobs = -1 if -1 in counts else max(counts)
        request = Request(prompts, params, add_special_tokens=body.add_special_tokens)
        self._prepare_choices(body, request, served, "cmpl-")
        self._echoes = list(map(self._prompt_text, prompts, self.replies[:: body.n])) if body.echo else []
        self._echoed_logprobs: dict[int, Json] = {}  # by prompt
        self._offsets: dict[int, _Offsets] = {}  # of the choices that have begun
        self._held: dict[int, list[tuple[Reply, Delta]]] = {}

    def whole(self) -> Json:
        choices = [
            self._choice(reply, reply.joined("text"), reply.token_ids, reply.logprobs) | self._ending(reply)
            for reply in self.replies
        ]
        if (count := self._body.prompt_logprobs) is not None:
            scores = [self._prompt_logprobs(first, count) for first in self.replies[:: self._n]]
            for choice in choices:
                choice["prompt_logprobs"] = scores[choice["index"] // self._n]
        return self._envelope(_KIND, choices) | {"usage": self._usage()}

    def _update(self, reply: Reply, delta: Delta) -> bytes:
        first = reply.index - reply.index % self._n
        if self._body.echo and reply.index != first and first not in self._offsets:
            self._held.setdefault(first, []).append((reply, delta))  # the prompt's logprobs come with the first reply
            return b""
        choice = self._choice(reply, delta.text, delta.token_ids, delta.logprobs or ())
        chunk = self._chunk(_KIND, choice | self._ending(reply, delta))
        if reply.index in self._held:
            return chunk + b"".join(self._update(*held) for held in self._held.pop(reply.index))
        return chunk

    def closing(self) -> bytes:
        return self._last_chunks(_KIND)

    def _choice(self, reply: Reply, text: str, token_ids: list[int], rows: Sequence[TokenLogprobs]) -> Json:
        body, prompt_index, is_first = self._body, reply.index // self._n, reply.index not in self._offsets
        choice: Json = {"index": reply.index, "text": text, "logprobs": None}
        if is_first:
            echo = self._echoes[prompt_index] if body.echo else ""
            self._offsets[reply.index] = _Offsets(self.tokenizer, body.skip_special_tokens, len(echo))
            choice["text"] = echo + text
            if body.return_token_ids:
                choice["prompt_token_ids"] = pre_encoded(reply.request.prompt_token_ids)
        if body.logprobs is not None:
            columns = self._columns(token_ids, rows, self._offsets[reply.index].of_reply(token_ids))
            if is_first and body.echo:
                columns = {name: start + columns[name] for name, start in self._prompt_columns(prompt_index).items()}
            choice["logprobs"] = pre_encoded(columns)
        return choice

    def _columns(self, token_ids: list[int], rows: Sequence[TokenLogprobs | None], offsets: list[int]) -> Json:
        """A choice's logprobs: four lists, with an entry a token."""
        writer, count = self._logprob_writer, self._body.logprobs or 0
        return {
            "tokens": list(map(writer.name, token_ids)),
            "token_logprobs": [row and finite(row.logprob) for row in rows],
            "top_logprobs": [row and writer.top(id_, row, count) for id_, row in zip(token_ids, rows, strict=True)],
            "text_offset": offsets,
        }

    def _prompt_columns(self, index: int) -> Json:
        if index not in self._echoed_logprobs:
            first = self.replies[index * self._n]
            token_ids = first.request.prompt_token_ids
            offsets = _Offsets(self.tokenizer).of_prompt(token_ids, self._echoes[index])
            self._echoed_logprobs[index] = self._columns(token_ids, [None, *(first.prompt_logprobs or ())], offsets)
        return self._echoed_logprobs[index]

    def _prompt_text(self, prompt: Prompt, first: Reply) -> str:
        if isinstance(prompt, str) and self._body.truncate_prompt_tokens is None:
            return prompt
        return self.tokenizer.decode(first.request.prompt_token_ids) if self.tokenizer else ""


def _read_prompts(prompt: str | list[int | str | list[int]]) -> list[Prompt]:
    if isinstance(prompt, str):
        return [prompt]
    several: list[Prompt] = [item for item in prompt if not isinstance(item, int)]
    if several and len(several) < len(prompt):
        raise InvalidRequestError("prompt mixes token ids with whole prompts.", "prompt")
    return several or [[item for item in prompt if isinstance(item, int)]]
